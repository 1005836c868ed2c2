// A reply that is being written. It belongs to its chat, whichever chat is open, and joins it only with its first word.

import { byId, dismiss, notify } from "./dom.js";
import { newId } from "./format.js";
import { jsonBlob } from "./json.js";
import { ChatRequest } from "./request.js";
import { disown } from "./settings.js";

export class Reply {
  message;
  /** Asks whoever is writing it to stop. */
  stop;
  begun = false;
  #chat;
  #started = performance.now();
  #first = null;

  constructor(chat, question, stop) {
    this.message = { id: newId(), parent: question.id, role: "assistant", text: "" };
    [this.#chat, this.stop] = [chat, stop];
    chat.live = this;
    chat.change({});
  }

  /** `tokens` is the count so far. */
  add({ text, reasoning, notice, ending, tokens }) {
    const message = { ...this.message };
    if (text) message.text += text;
    if (reasoning) message.reasoning = (message.reasoning ?? "") + reasoning;
    if (notice) message.notice = [message.notice, notice].filter(Boolean).join(" ");
    if (ending) message.ending = ending;
    if (tokens) message.stats = this.#stats(tokens);
    this.message = message;
    if (this.begun) return this.#chat.change({ message }, { hurry: false });
    this.begun = Boolean(text || reasoning || ending);
    if (this.begun) this.#chat.change({ message, current: message.id, updated: Date.now() });
  }

  end(fields = {}) {
    const message = { ...this.message, ...fields };
    this.#chat.live = null;
    this.#chat.change(this.begun ? { message } : {});
  }

  #stats(tokens) {
    const now = performance.now();
    const first = (this.#first ??= { now, tokens });
    const stats = { tokens, first_token_seconds: (first.now - this.#started) / 1000 };
    if (tokens > first.tokens) stats.tokens_per_second = (1000 * (tokens - first.tokens)) / Math.max(now - first.now, 1);
    return stats;
  }
}

/** Have `question` answered. If that fails before the first word, a question that was just sent is taken back. */
export async function ask(server, chat, { question, takeBack }) {
  const controller = new AbortController();
  const reply = new Reply(chat, question, () => controller.abort());
  const { settings } = chat.record;
  dismiss("reply");
  try {
    const config = await server.connect(controller.signal);
    const request = new ChatRequest(chat.path(question.id), settings, config, chat.window);
    let used = 0;
    for await (const { notice, choices, usage } of answer(server, request, controller.signal)) {
      const { delta, finish_reason: ending } = choices?.[0] ?? {};
      reply.add({ text: delta?.content, reasoning: delta?.reasoning_content, notice, ending, tokens: delta && usage?.completion_tokens });
      used = usage?.total_tokens ?? used;
    }
    if (used >= config.context) request.shorten(); // The reply ran into the context's end. Regenerating gives it room.
    chat.window = request.window;
    reply.end();
    byId("spoken").textContent = reply.message.text;
  } catch (error) {
    if (controller.signal.aborted) return reply.end({ ending: "stopped" });
    reply.end({ ending: "error", error: error.message });
    if (reply.begun) return void (byId("spoken").textContent = error.message);
    if (error.setting) disown(error.setting, settings[error.setting]);
    notify("reply", `No reply came in the chat “${chat.title}”: ${error.message}`);
    takeBack?.(question.attachments.map((file) => (file.id === error.file?.id ? { ...file, refused: true } : file)));
  }
}

/** The chunks of the answer, to as much of the chat as the server takes. */
async function* answer(server, request, signal) {
  for (;;) {
    const chunks = server.answer(await jsonBlob(request.body()), signal);
    const first = await chunks.next().catch((error) => request.mend(error));
    if (!first) continue;
    yield* [{ notice: request.notice }, first.value];
    return yield* chunks;
  }
}
