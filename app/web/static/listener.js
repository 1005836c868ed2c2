// Finds where speech begins and ends, over /v1/realtime, and records it into a chat's composer.

import { Microphone, PIECE_MS } from "./microphone.js";
import { Recording } from "./recording.js";
import { HUNG, TIMEOUT_MS } from "./server.js";

/** The server tells of speech a little after it began. This much is kept for that, however slow the server is. */
const KEPT_PIECES = 300_000 / PIECE_MS;
// "all" covers the system's voices too. A browser that does not know it takes it for true.
// Automatic gain and noise suppression make the room's noise swell and fade, which the server would take for speech.
const CONSTRAINTS = { echoCancellation: "all", autoGainControl: false, noiseSuppression: false };
// Above the default, since the speaker is near, and a noise taken for speech would cut a reply short.
const DETECTION = { type: "server_vad", threshold: 0.8, create_response: false };

export class Listener {
  #server;
  #chat;
  #events;
  #microphone = new Microphone();
  #socket = null;
  #closed = false;
  /** Whether the server has the session's settings, and whether it has answered since they were last sent. */
  #ready = false;
  #responsive = false;
  #heartbeat = null;
  /** The latest sound, and how many pieces came before it. */
  #pieces = [];
  #dropped = 0;
  #recording = null;
  #firstPiece = 0;

  /** `events` has `ready()`, `started()`, `stopped(id)` with the id of the attachment, and `failed(reason)`. */
  constructor(server, chat, events) {
    this.#server = server;
    this.#chat = chat;
    this.#events = events;
  }

  async open() {
    try {
      await this.#server.connect();
    } catch (error) {
      return this.#fail(error.message);
    }
    if (!this.#closed) await this.#microphone.open(CONSTRAINTS, (piece) => this.#hear(piece), (reason) => this.#fail(reason));
    if (!this.#closed) this.#connect();
  }

  /** What was being said stays in the composer. */
  close() {
    this.#closed = true;
    this.#microphone.close();
    this.#socket?.close();
    clearInterval(this.#heartbeat);
    this.#recording?.finish();
    this.#recording = null;
  }

  #fail(reason) {
    if (!this.#closed) this.#events.failed(reason);
  }

  #connect() {
    this.#socket = this.#server.realtime();
    const refused = "The server opened no session. It may have too many, or a proxy may not pass WebSockets.";
    this.#socket.onopen = () => this.#configure();
    this.#socket.onclose = () => this.#fail(this.#ready ? "The connection was lost." : refused);
    this.#socket.onmessage = ({ data }) => this.#handle(JSON.parse(data));
    // The server says nothing while nobody speaks, so a hung one would pass for a quiet room.
    this.#heartbeat = setInterval(() => (this.#responsive ? this.#configure() : this.#fail(HUNG)), TIMEOUT_MS);
  }

  #configure() {
    this.#responsive = false;
    this.#send({ type: "session.update", session: { type: "realtime", audio: { input: { turn_detection: DETECTION } } } });
  }

  #send(event) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }

  #hear(piece) {
    if (this.#pieces.push(piece) > KEPT_PIECES && this.#ready) {
      this.#pieces.shift();
      this.#dropped++;
    }
    this.#recording?.add(piece);
    if (this.#ready) this.#append(piece);
  }

  #append(piece) {
    this.#send({ type: "input_audio_buffer.append", audio: btoa(String.fromCharCode(...new Uint8Array(piece.buffer))) });
  }

  #handle(event) {
    if (this.#closed) return;
    this.#responsive = true;
    switch (event.type) {
      case "session.updated":
        return this.#begin();
      case "input_audio_buffer.speech_started":
        return this.#speechStarted(Math.floor(event.audio_start_ms / PIECE_MS));
      case "input_audio_buffer.speech_stopped":
        return this.#speechStopped(Math.floor(event.audio_end_ms / PIECE_MS));
      case "conversation.item.done": // The page sends the turn itself, so the server need not hold it.
        return this.#send({ type: "conversation.item.delete", item_id: event.item.id });
      case "error":
        return this.#fail(event.error.message);
    }
  }

  #begin() {
    if (this.#ready) return;
    this.#ready = true;
    this.#events.ready();
    for (const piece of this.#pieces) this.#append(piece);
  }

  #speechStarted(piece) {
    this.#events.started();
    this.#firstPiece = Math.max(piece, this.#dropped);
    this.#recording = new Recording(this.#chat, "Speech", this.#pieces.slice(this.#firstPiece - this.#dropped));
  }

  #speechStopped(piece) {
    const recording = this.#recording;
    this.#recording = null;
    recording.finish(piece - this.#firstPiece);
    this.#events.stopped(recording.id);
  }
}
