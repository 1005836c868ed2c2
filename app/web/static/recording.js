// Sound that is being recorded. It is saved with the chat's draft as it grows, as WAV, which is whole at any length.

import { newId } from "./format.js";
import { PIECE_MS, wav } from "./microphone.js";

const PIECES_A_SECOND = 1000 / PIECE_MS;

export class Recording {
  /** Of the attachment that holds what has been saved. A stored file never changes, so each save has a new one. */
  id = null;
  /** The chat's field that it goes to. */
  box;
  #chat;
  #name;
  #pieces;
  #nextSave = PIECES_A_SECOND;

  constructor(chat, name, pieces = []) {
    this.#chat = chat;
    this.box = chat.box;
    this.#name = name;
    this.#pieces = pieces;
    chat.recording = this;
  }

  get seconds() {
    return this.#pieces.length / PIECES_A_SECOND;
  }

  add(piece) {
    const count = this.#pieces.push(piece);
    if (count < this.#nextSave) return;
    // Each save writes all of it, so they grow rarer: in all, about 20 times its size is written.
    this.#nextSave = count + Math.max(PIECES_A_SECOND, count / 20);
    this.#save(this.#pieces);
  }

  /** Keep this many pieces, or all. */
  finish(count = Infinity) {
    this.#chat.recording = null;
    if (this.#pieces.length) this.#save(this.#pieces.slice(0, count));
  }

  #save(pieces) {
    const replaced = this.id;
    this.id = newId();
    this.#chat.attach({ id: this.id, kind: "audio", name: this.#name, blob: wav(pieces) }, this.box, replaced);
  }
}
