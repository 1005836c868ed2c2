// Hands-free mode. Speech goes into the composer, and a pause sends it, as Enter would. The reply is read aloud.

import { byId, dismiss, notify, say } from "./dom.js";
import { isEmpty } from "./format.js";
import { Listener } from "./listener.js";
import { Reply } from "./reply.js";
import { Speaker } from "./speaker.js";

const STATES = {
  connecting: "Connecting…",
  listening: "Listening. Speak when you like.",
  hearing: "Hearing you…",
  answering: "Answering. Speak to interrupt.",
};

export class HandsFree {
  #button = byId("talk");
  #speaker = new Speaker();
  #server;
  #filesRead;
  #chat = null;
  /** Null while the mode is off. */
  #listener = null;
  #state = "connecting";
  /** Stands for the turn that is being answered, until more speech or the mode's end supersedes it. */
  #turn = null;
  /** The ids of the attachments that were spoken and are yet to be written down. */
  #unwritten = new Set();

  /** `filesRead()` waits for the files that are being attached, and tells whether all of them were. */
  constructor(server, filesRead) {
    this.#server = server;
    this.#filesRead = filesRead;
  }

  configure(config) {
    this.#button.hidden = !config.modalities.includes("audio");
  }

  show(chat) {
    this.#chat = chat;
    this.#draw();
  }

  toggle() {
    if (this.#listener) return this.end();
    dismiss("microphone");
    this.#speaker.offer();
    this.#listener = new Listener(this.#server, this.#chat, {
      ready: () => this.#enter("listening"),
      started: () => this.#interrupt(),
      stopped: (id) => {
        this.#unwritten.add(id);
        this.#answer(this.#chat);
      },
      failed: (reason) => {
        this.end();
        notify("microphone", `Hands-free mode has ended. ${reason}`);
      },
    });
    this.#enter("connecting");
    this.#listener.open();
  }

  /** Stop listening and speaking. A reply or a transcript still arrives. */
  end() {
    const listener = this.#listener;
    if (!listener) return;
    this.#listener = this.#turn = null;
    listener.close();
    this.#speaker.hush();
    this.#draw();
  }

  /** Silence the voice, or else end the mode. False if it was off. */
  escape() {
    if (!this.#listener) return false;
    if (this.#speaker.speaking) this.#speaker.hush();
    else this.end();
    return true;
  }

  #interrupt() {
    this.#turn = null;
    this.#speaker.hush();
    this.#chat.live?.interrupt();
    this.#enter("hearing");
  }

  async #answer(chat) {
    const turn = (this.#turn = Symbol());
    this.#enter("answering");
    const whole = await this.#filesRead();
    if (this.#turn !== turn) return;
    if (!whole) return this.end();
    if (isEmpty(chat.writing)) return this.#enter("listening"); // Another tab has sent it.

    const asked = chat.submit();
    const firstWord = Promise.withResolvers();
    this.#speaker.begin();
    const reply = new Reply(this.#server, chat, asked, (text) => {
      firstWord.resolve();
      if (this.#turn === turn) this.#speaker.add(text);
    });
    // Any sooner, and it would delay the reply.
    Promise.race([firstWord.promise, reply.done]).then(() => this.#writeDown(chat, asked.question.id));

    await reply.done;
    if (this.#turn !== turn) return;
    if (chat.failure) return this.end(); // The turn is back in the composer, and needs a look.
    if (reply.message.ending === "stopped") this.#speaker.hush();
    else this.#speaker.finish();
    this.#enter("listening");
  }

  /** Without a transcript, the sound stands for itself. */
  async #writeDown(chat, question) {
    for (const { id, blob } of chat.path(question).at(-1)?.attachments ?? []) {
      if (!this.#unwritten.delete(id)) continue;
      const transcript = await this.#server.transcribe(blob).catch(() => "");
      if (transcript.trim()) chat.transcribed(question, id, transcript.trim());
    }
  }

  #enter(state) {
    this.#state = state;
    this.#draw();
  }

  #draw() {
    const on = this.#listener !== null;
    this.#button.ariaPressed = String(on);
    this.#button.disabled = !on && Boolean(this.#chat.live);
    byId("hands-free").hidden = !on;
    if (!on) return;
    byId("hands-free").dataset.state = this.#state;
    say(byId("voice-state"), STATES[this.#state]);
    byId("goes-along").hidden = this.#state !== "listening" || isEmpty(this.#chat.writing);
  }
}
