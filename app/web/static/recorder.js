// The microphone button.

import { largestFile } from "./attachments.js";
import { byId, dismiss, notify, say } from "./dom.js";
import { BYTES_A_SECOND, Microphone } from "./microphone.js";
import { Recording } from "./recording.js";

export class Recorder {
  #button = byId("record");
  #microphone = null;
  #recording = null;
  #mostSeconds = 0;

  configure(config) {
    this.#button.hidden = !config.modalities.includes("audio");
    this.#mostSeconds = (0.95 * largestFile(config)) / BYTES_A_SECOND; // The rest of the request needs room too.
  }

  toggle(chat) {
    if (this.#microphone) return this.finish();
    dismiss("microphone");
    this.#microphone = new Microphone();
    this.#recording = new Recording(chat, "Recording");
    this.#draw();
    this.#microphone.open(true, (piece) => this.#add(piece), (reason) => this.#fail(reason));
  }

  finish() {
    if (!this.#microphone) return;
    this.#microphone.close();
    this.#recording.finish();
    this.#microphone = this.#recording = null;
    this.#draw();
  }

  #add(piece) {
    this.#recording.add(piece);
    this.#draw();
    if (this.#recording.seconds >= this.#mostSeconds) this.#fail("The recording has stopped, because the server takes no longer one. It is in the message box.");
  }

  #fail(reason) {
    this.finish();
    notify("microphone", reason);
  }

  #draw() {
    const on = this.#recording !== null;
    const seconds = Math.floor(this.#recording?.seconds ?? 0);
    this.#button.ariaPressed = String(on);
    this.#button.title = on ? "Stop recording" : "Record audio";
    say(this.#button.lastChild, on ? `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}` : "");
  }
}
