// Which of a thread's messages and files the model is given. Every request is made from a Selection, and so are the
// transcript's marks, so that nothing is left out unseen.

import { isOffered } from "./attachments.js";
import { inWriting } from "./format.js";

export class Selection {
  /** The messages that count, whether or not they fit. */
  #messages;
  #unanswered;
  #question;
  #conditions;
  /** The index of the first message that is sent, and by their ids why some files are not. */
  #start = 0;
  #omitted = new Map();

  /** `question` is the id of the message that is being answered, if one is. `config` is null until the server is known. */
  constructor(chat, thread, question, config) {
    const isAnswer = (message) => message?.role === "assistant" && message.text.trim() !== "";
    const isAsked = (message, next) => message.role === "user" && (message.id === question || isAnswer(next));
    const counted = new Set(thread.filter((message, at) => isAnswer(message) || isAsked(message, thread[at + 1])));
    this.#messages = [...counted].map(inWriting);
    this.#unanswered = thread.filter((message) => message.role === "user" && !counted.has(message));
    this.#question = question;

    const { system = "", mute_videos = false } = chat.record.settings;
    this.#conditions = JSON.stringify([system, mute_videos, config]);
    this.#resume(chat.cut);

    for (const file of this.#messages.flatMap((message) => this.filesOf(message))) {
      if (!file.blob) this.omit(file, "the browser no longer has it");
    }
    for (const file of this.earlierFiles) {
      if (config && !isOffered(file.kind, config)) this.omit(file, `this server takes no ${file.kind}`);
    }
  }

  /** What had to be left out. Later requests start from it, which spares the server's prefix cache. */
  get cut() {
    return { conditions: this.#conditions, question: this.#question, start: this.#start, omitted: this.#omitted };
  }

  /** A cut holds only as long as all that caused it does. */
  #resume(cut) {
    if (cut?.conditions !== this.#conditions || !this.#messages.some(({ id }) => id === cut.question)) return;
    this.#start = cut.start;
    this.#omitted = new Map(cut.omitted);
  }

  /** The messages that are sent. */
  get messages() {
    return this.#messages.slice(this.#start);
  }

  /** Those of a message's files that are sent with it. */
  filesOf({ attachments = [] }) {
    return attachments.filter(({ id }) => !this.#omitted.has(id));
  }

  get earlierFiles() {
    return this.messages.filter(({ id }) => id !== this.#question).flatMap((message) => this.filesOf(message));
  }

  omit(file, reason) {
    this.#omitted.set(file.id, reason);
  }

  /** Leave out the oldest quarter of the messages, in whole exchanges. False if only the question is left. */
  shorten() {
    const { length } = this.messages;
    if (length === 1) return false;
    const from = this.#start + Math.ceil(length / 4);
    this.#start = this.#messages.findIndex(({ role }, at) => at >= from && role === "user");
    return true;
  }

  /** For the transcript: what to say of the `messages` and the `files` that are left out, by their ids. */
  get marks() {
    const messages = new Map();
    for (const { id } of this.#unanswered) messages.set(id, "Not answered, so it is left out.");
    for (const { id } of this.#messages.slice(0, this.#start)) messages.set(id, "Left out: the chat is too long for the model.");
    const files = new Map([...this.#omitted].map(([id, reason]) => [id, `Left out: ${reason}.`]));
    return { messages, files };
  }

  /** For the reply: what it was written without. */
  get notice() {
    const attachments = (messages) => messages.flatMap((message) => message.attachments ?? []);
    const sentences = [];
    if (this.#start) {
      const names = attachments(this.#messages.slice(0, this.#start)).map(({ name }) => name);
      const withFiles = names.length ? `, with ${new Intl.ListFormat("en").format(new Set(names))}` : "";
      sentences.push(`The chat is too long for the model, so its first ${this.#start} messages were left out${withFiles}.`);
    }
    for (const { id, name } of attachments(this.messages)) {
      if (this.#omitted.has(id)) sentences.push(`${name} was left out: ${this.#omitted.get(id)}.`);
    }
    return sentences.join(" ");
  }
}
