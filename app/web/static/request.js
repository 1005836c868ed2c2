// What is sent for a question. A chat is never too much for the server: older parts are left out, and the reply says so.

import { isOffered, megabytes } from "./attachments.js";
import { inWriting } from "./format.js";
import { jsonSize } from "./json.js";

export const SAMPLING = ["temperature", "top_p", "top_k", "max_tokens", "seed"];

/** The messages that the model is shown again: a question counts only if it was answered. */
export function answered(messages) {
  const isAnswer = (message) => message?.role === "assistant" && message.text !== "";
  return messages.filter((message, at) => isAnswer(message) || (message.role === "user" && isAnswer(messages[at + 1])));
}

export class ChatRequest {
  #messages;
  #settings;
  #config;
  /** The index of the first message that is sent, and why each of some earlier attachments is not. */
  #start = 0;
  #omitted = new Map();

  /** `thread` ends with the question. Starting where the last request did, at its `window`, spares the prefix cache. */
  constructor(thread, settings, config, window) {
    this.#messages = [...answered(thread.slice(0, -1)), thread.at(-1)].map(inWriting);
    [this.#settings, this.#config] = [settings, config];
    if (window?.context === config.context) this.#start = Math.max(0, this.#messages.findIndex(({ id }) => id === window.id));
    for (const file of this.#messages.flatMap((message) => this.#files(message))) {
      if (!file.blob) this.#omitted.set(file, "the browser no longer has it");
    }
    for (const file of this.#earlierFiles) {
      if (!isOffered(file.kind, config)) this.#omitted.set(file, `this server takes no ${file.kind}`);
    }
  }

  get window() {
    return this.#start ? { id: this.#messages[this.#start].id, context: this.#config.context } : null;
  }

  get notice() {
    const files = this.#sent.flatMap(({ attachments = [] }) => attachments).filter((file) => this.#omitted.has(file));
    const notices = files.map((file) => `${file.name} was left out: ${this.#omitted.get(file)}.`);
    if (this.#start) notices.unshift(`The chat is too long for the server, so its first ${this.#start} messages were left out.`);
    return notices.join(" ");
  }

  /** The body, with Blobs for files. It is within the limit: a browser reports a refusal in mid-upload as a lost connection. */
  body() {
    for (;;) {
      const body = {
        messages: this.#turns().map(({ role, parts }) => ({ role, content: contentOf(parts) })),
        ...Object.fromEntries(SAMPLING.map((name) => [name, this.#settings[name]])),
        enable_thinking: this.#config.can_think ? this.#settings.thinking : undefined,
        use_audio_in_video: this.#settings.mute_videos ? false : undefined,
        stream: true,
        stream_options: { include_usage: true, continuous_usage_stats: true },
      };
      const [size, limit] = [jsonSize(body), this.#config.max_body_bytes];
      if (size <= limit) return body;
      if (!this.#lighten()) throw new Error(`This message is ${megabytes(size)}, and the server takes ${megabytes(limit)}. Send less at once.`);
    }
  }

  /**
   * Leave out what the server's refusal calls for, so that the request can be sent again. If the fault is not in the
   * earlier messages, throw it, with the `file` or the `setting` that is to blame.
   */
  mend(error) {
    const tooLong = error.code === "context_length_exceeded";
    if (tooLong && this.shorten()) return;
    const aboutSound = error.message.includes("use_audio_in_video");
    error.message = error.message.replace("Set use_audio_in_video to false", "Choose “Send videos without sound” in the settings");
    const [where, turn, part] = /^messages\[(\d+)\]\.content\[(\d+)\]/.exec(error.param) ?? [];
    const file = this.#turns()[turn]?.parts[part];
    if (file?.name !== undefined) {
      const reason = error.message.replace(where, "").replace(/^[\w.]*:? /, "");
      if (this.#earlierFiles.includes(file)) return void this.#omitted.set(file, reason.replace(/\.$/, ""));
      throw Object.assign(new Error(`${file.name} was refused: ${reason}`), { file: aboutSound ? undefined : file });
    }
    if (error.status === 413 && this.#lighten()) return;
    if (tooLong && this.#settings.system?.length > this.#messages.at(-1).text.length) {
      throw Object.assign(new Error(`${error.message} The system prompt is in the settings.`), { setting: "system" });
    }
    throw Object.assign(error, { setting: SAMPLING.find((name) => name === error.param) });
  }

  /** Leave out the oldest quarter of the messages, in whole exchanges. False if only the question is left. */
  shorten() {
    const from = this.#start + Math.ceil(this.#sent.length / 4);
    if (this.#sent.length === 1) return false;
    this.#start = this.#messages.findIndex(({ role }, at) => at >= from && role === "user");
    return true;
  }

  #lighten() {
    const [oldest] = this.#earlierFiles;
    return oldest ? this.#omitted.set(oldest, "the chat's files are too large to send together") : this.shorten();
  }

  get #sent() {
    return this.#messages.slice(this.#start);
  }

  get #earlierFiles() {
    return this.#sent.slice(0, -1).flatMap((message) => this.#files(message));
  }

  #files({ attachments = [] }) {
    return attachments.filter((file) => !file.refused && !this.#omitted.has(file));
  }

  /** Each turn's `parts` are text and attachments. */
  #turns() {
    const turns = this.#sent.map((message) => ({ role: message.role, parts: inOrder(message.text, this.#files(message)) }));
    const { system } = this.#settings;
    return system?.trim() ? [{ role: "system", parts: [system] }, ...turns] : turns;
  }
}

/** Google advises images before the text and audio after it. */
export function inOrder(text, files) {
  const [seen, heard] = [files.filter(({ kind }) => kind !== "audio"), files.filter(({ kind }) => kind === "audio")];
  return files.length ? [...seen, ...(text ? [text] : []), ...heard] : [text || "(A file was left out.)"];
}

function contentOf(parts) {
  if (parts.every((part) => typeof part === "string")) return parts[0];
  return parts.map((part) => {
    if (typeof part === "string") return { type: "text", text: part };
    if (part.kind === "document") return { type: "file", file: { filename: part.name, file_data: part.blob } };
    return { type: `${part.kind}_url`, [`${part.kind}_url`]: { url: part.blob } };
  });
}
