// The microphone button.

import { byId, dismiss, notify } from "./dom.js";
import { openMicrophone } from "./microphone.js";

export class Recorder {
  #button = byId("record");
  #recorder = null;
  #busy = null;

  /** `begin` is called as a recording starts, and gives the function that is to get it, as a file. */
  constructor(begin) {
    this.#button.onclick = () => {
      if (this.#recorder) this.finish();
      else this.#busy ??= this.#record(begin()).finally(() => (this.#busy = null));
    };
  }

  get recording() {
    return this.#recorder !== null;
  }

  /** Stop any recording, and wait until it has been delivered. */
  async finish() {
    if (!this.#recorder) return;
    this.#recorder.stop();
    await this.#busy;
  }

  async #record(deliver) {
    let stream, clock;
    dismiss("microphone");
    try {
      stream = await openMicrophone();
      const recorder = new MediaRecorder(stream);
      const pieces = [];
      recorder.ondataavailable = ({ data }) => pieces.push(data);
      recorder.start();
      const started = Date.now();
      this.#show(recorder, 0);
      clock = setInterval(() => this.#show(recorder, Math.floor((Date.now() - started) / 1000)), 250);
      await new Promise((resolve) => (recorder.onstop = resolve));
      deliver(new File(pieces, "Recording", { type: pieces[0]?.type || "audio/webm" }));
    } catch (error) {
      notify("microphone", `The microphone cannot be used: ${error.message}`);
    } finally {
      clearInterval(clock);
      stream?.getTracks().forEach((track) => track.stop());
      this.#show(null);
    }
  }

  #show(recorder, seconds) {
    this.#recorder = recorder;
    this.#button.ariaPressed = String(this.recording);
    this.#button.title = recorder ? "Stop recording" : "Record audio";
    this.#button.lastChild.textContent = recorder ? `${Math.floor(seconds / 60)}:${String(seconds % 60).padStart(2, "0")}` : "";
  }
}
