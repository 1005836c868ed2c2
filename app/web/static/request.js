// The request for a question, typed or spoken. A chat is never too much for the server: older parts are left out.

import { megabytes } from "./attachments.js";
import { jsonBlob, jsonSize } from "./json.js";
import { explain, whyRefused } from "./refusals.js";
import { Selection } from "./selection.js";
import { SAMPLING } from "./settings.js";

/** How the server names a part of a message. */
const PLACE = /messages\[(\d+)\]\.content\[(\d+)\](?:\.\w+)*/g;

export class ChatRequest {
  selection;
  #settings;
  #config;

  constructor(chat, question, config) {
    this.selection = new Selection(chat, chat.path(question.id), question.id, config);
    this.#settings = chat.record.settings;
    this.#config = config;
  }

  /** Send as much of the chat as the server takes. Gives the answer's `chunks`, and a `notice` of what is left out. */
  async send(server, signal) {
    for (;;) {
      const body = await jsonBlob(this.#bodyWithinLimit());
      try {
        const { notice, chunks } = await server.answer(body, signal);
        const named = notice.replace(PLACE, (place) => this.#fileAt(place)?.name ?? place);
        return { chunks, notice: `${this.selection.notice} ${named}`.trim() };
      } catch (error) {
        this.#recover(error);
      }
    }
  }

  /** A browser would report a refusal in mid-upload as a lost connection. */
  #bodyWithinLimit() {
    const limit = this.#config.max_body_bytes;
    for (;;) {
      const body = this.#body();
      const size = jsonSize(body);
      if (size <= limit) return body;
      if (!this.#lighten()) throw new Error(`This message is ${megabytes(size)}, and the server takes ${megabytes(limit)}. Send less at once.`);
    }
  }

  /** With Blobs for files. */
  #body() {
    return {
      model: this.#config.model,
      messages: this.#turns().map(({ role, parts }) => ({ role, content: contentOf(parts) })),
      ...Object.fromEntries(Object.keys(SAMPLING).map((name) => [name, this.#settings[name]])),
      enable_thinking: this.#config.can_think ? this.#settings.thinking : undefined,
      use_audio_in_video: this.#settings.mute_videos ? false : undefined,
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    };
  }

  /** Leave out what the server's refusal calls for. If the fault is not in the earlier messages, throw it. */
  #recover(error) {
    const { selection } = this;
    if (error.code === "context_length_exceeded" && selection.shorten()) return;
    const file = this.#fileAt(error.overflow?.param ?? error.param ?? "");
    if (selection.earlierFiles.includes(file)) return selection.omit(file, whyRefused(error));
    if (!file && error.status === 413 && this.#lighten()) return;
    const { message, setting } = explain(error, file, selection.messages.at(-1), this.#settings);
    throw Object.assign(new Error(message), { file, setting });
  }

  #lighten() {
    const [oldest] = this.selection.earlierFiles;
    if (!oldest) return this.selection.shorten();
    this.selection.omit(oldest, "the chat's files are too large to send together");
    return true;
  }

  #fileAt(place) {
    const [[, turn, index] = []] = place.matchAll(PLACE);
    const part = this.#turns()[turn]?.parts[index];
    return typeof part === "string" ? undefined : part;
  }

  /** Each turn's `parts` are text and attachments. */
  #turns() {
    const { selection } = this;
    const turns = selection.messages.map((message) => ({ role: message.role, parts: inOrder(message.text, selection.filesOf(message)) }));
    const { system } = this.#settings;
    return system?.trim() ? [{ role: "system", parts: [system] }, ...turns] : turns;
  }
}

/** Google advises images before the text and audio after it. */
function inOrder(text, files) {
  if (!files.length) return [text || "(A file was left out.)"];
  const seen = files.filter(({ kind }) => kind !== "audio");
  const heard = files.filter(({ kind }) => kind === "audio");
  return text ? [...seen, text, ...heard] : [...seen, ...heard];
}

function contentOf(parts) {
  if (parts.every((part) => typeof part === "string")) return parts[0];
  return parts.map((part) => {
    if (typeof part === "string") return { type: "text", text: part };
    if (part.kind === "document") return { type: "file", file: { filename: part.name, file_data: part.blob } };
    return { type: `${part.kind}_url`, [`${part.kind}_url`]: { url: part.blob } };
  });
}
