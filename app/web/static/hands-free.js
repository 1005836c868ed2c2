// The hands-free button, and the line that says what the mode is doing.

import { byId, dismiss } from "./dom.js";
import { Speaker } from "./speaker.js";
import { VoiceSession } from "./voice-session.js";

const STATES = { connecting: "Connecting…", listening: "Listening. Speak when you like.", hearing: "Hearing you…", answering: "Answering. Speak to interrupt." };
const UNUSED = { top_p: "top p", top_k: "top k", seed: "the seed" };

export class HandsFree {
  #button = byId("talk");
  #speaker = new Speaker();
  #session = null;
  #chat = null;

  constructor(server) {
    this.#button.onclick = () => {
      if (this.#on) return this.end();
      dismiss("hands-free");
      this.#speaker.offer();
      this.#session = new VoiceSession(server, this.#chat, this.#speaker, () => this.#draw());
      this.#session.start();
      this.#draw();
    };
  }

  configure(config) {
    this.#button.hidden = !config.modalities.includes("audio");
  }

  show(chat) {
    this.#chat = chat;
    if (chat === this.#session?.chat) this.#session.configure();
    else this.end();
    this.#draw();
  }

  end() {
    this.#session?.end();
  }

  /** Silence the voice, or else end the mode. False if it was off. */
  escape() {
    if (!this.#on) return false;
    if (this.#speaker.speaking) this.#speaker.hush();
    else this.end();
    return true;
  }

  get #on() {
    return this.#session !== null && this.#session.state !== "ended";
  }

  #draw() {
    this.#button.ariaPressed = String(this.#on);
    this.#button.disabled = !this.#on && Boolean(this.#chat.live);
    byId("hands-free").hidden = !this.#on;
    if (!this.#on) return;
    byId("hands-free").dataset.state = this.#session.state;
    byId("voice-state").textContent = STATES[this.#session.state];
    const unused = Object.keys(UNUSED).filter((name) => this.#chat.record.settings[name] !== undefined);
    byId("unused").textContent = unused.length ? `This mode does not use ${new Intl.ListFormat("en", { type: "disjunction" }).format(unused.map((name) => UNUSED[name]))}.` : "";
  }
}
