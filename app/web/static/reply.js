// A reply that is being written. It belongs to its chat, whichever chat is open, and joins it only with its first word.

import { byId, dismiss, dismissStale, notify } from "./dom.js";
import { newId } from "./format.js";
import { ChatRequest } from "./request.js";
import { disown } from "./settings.js";

const SILENCE_SECONDS = 30;

export class Reply {
  message;
  /** What it is waiting for, if that is worth saying. */
  status = "";
  /** Resolves once it has ended, in any way. */
  done;
  #chat;
  #takeBack;
  #onText;
  #controller = new AbortController();
  #begun = false;
  #started = performance.now();
  #first = null;
  #silence = null;

  /** Have `question` answered. If that fails before the first word, a question that was just sent is taken back. */
  constructor(server, chat, { question, takeBack }, onText = () => {}) {
    this.message = { id: newId(), parent: question.id, role: "assistant", text: "" };
    this.#chat = chat;
    this.#takeBack = takeBack;
    this.#onText = onText;
    dismissStale();
    chat.live = this;
    chat.failure = null;
    this.#setStatus(question.attachments?.length ? "Sending the files…" : "");
    const { settings } = chat.record;
    this.done = this.#write(server, question).catch((error) => this.#fail(error, settings));
  }

  stop() {
    this.#controller.abort();
    this.#end({ ending: "stopped" });
  }

  /** Stop it. If it has no word yet, its question goes back to the composer, to be continued. */
  interrupt() {
    this.stop();
    if (!this.message.text) this.#takeBack?.(this.message.id);
  }

  async #write(server, question) {
    const { signal } = this.#controller;
    this.#watchForSilence();
    const config = await server.connect();
    signal.throwIfAborted();
    if (config.models.length > 1) this.message = { ...this.message, model: config.model };
    const request = new ChatRequest(this.#chat, question, config);
    const { notice, chunks } = await request.send(server, signal);
    signal.throwIfAborted();
    this.#chat.cut = request.selection.cut;
    if (notice) this.message = { ...this.message, notice };
    this.#setStatus("");

    let used = 0;
    for await (const chunk of chunks) {
      signal.throwIfAborted();
      this.#add(chunk);
      used = chunk.usage?.total_tokens ?? used;
    }
    signal.throwIfAborted();
    // The reply ran into the context's end. Regenerating gives it room.
    if (used >= config.context && request.selection.shorten()) this.#chat.cut = request.selection.cut;
    this.#end();
    byId("spoken").textContent = this.message.text;
  }

  #add({ choices, usage }) {
    const { delta, finish_reason: ending } = choices?.[0] ?? {};
    const { content: text, reasoning_content: reasoning } = delta ?? {};
    const message = { ...this.message };
    if (text) message.text += text;
    if (reasoning) message.reasoning = (message.reasoning ?? "") + reasoning;
    if (ending) message.ending = ending;
    if (delta && usage?.completion_tokens) message.stats = this.#stats(usage.completion_tokens);
    this.message = message;
    this.#watchForSilence();
    if (this.status) this.#setStatus("");

    if (this.#begun) {
      this.#chat.change({ message }, { hurry: false });
    } else if (text || reasoning || ending) {
      this.#begun = true;
      this.#chat.moveTo(message.id, { message, updated: Date.now() });
    }
    if (text) this.#onText(text);
  }

  #fail(error, settings) {
    if (this.#controller.signal.aborted) return;
    const chat = this.#chat;
    this.#end({ ending: "error", error: error.message });
    if (this.#begun) {
      byId("spoken").textContent = error.message;
      return;
    }
    if (error.setting) disown(error.setting, settings[error.setting]);
    chat.failure = { text: `No reply came in the chat “${chat.title}”: ${error.message}`, file: error.file?.id };
    this.#takeBack?.();
    chat.change({});
    showFailure(chat);
  }

  #end(fields = {}) {
    clearTimeout(this.#silence);
    this.message = { ...this.message, ...fields };
    this.#chat.live = null;
    this.#chat.change(this.#begun ? { message: this.message } : {});
  }

  /** A long prompt or a queue can be silent for minutes, so this only tells. */
  #watchForSilence() {
    clearTimeout(this.#silence);
    const status = `Nothing has come from the server for ${SILENCE_SECONDS} seconds. It may be busy or stuck. Wait, or stop and try again.`;
    this.#silence = setTimeout(() => this.#setStatus(status), SILENCE_SECONDS * 1000);
  }

  #setStatus(status) {
    this.status = status;
    this.#chat.change({});
  }

  #stats(tokens) {
    const now = performance.now();
    const first = (this.#first ??= { now, tokens });
    const stats = { tokens, first_token_seconds: (first.now - this.#started) / 1000 };
    if (tokens > first.tokens) stats.tokens_per_second = (1000 * (tokens - first.tokens)) / Math.max(now - first.now, 1);
    return stats;
  }
}

export function showFailure(chat) {
  if (chat.failure) notify(`reply ${chat.id}`, chat.failure.text);
}

export function clearFailure(chat) {
  chat.failure = null;
  dismiss(`reply ${chat.id}`);
}
