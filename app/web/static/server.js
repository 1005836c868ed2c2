// The page's requests. URLs are relative, so that it works under a proxy's prefix.

import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

export const SAMPLING = ["temperature", "top_p", "top_k", "max_tokens", "seed"];

export class Server {
  /** What /web/config said, once it has answered. */
  config = null;
  key = recall("key");
  #asking = null;

  async connect() {
    this.config = await (await this.#fetch("web/config")).json();
  }

  /** The chunks of the answer to `messages`. The first carries only the server's notice, if it has one. */
  async *answer(messages, settings, signal) {
    const body = JSON.stringify(this.#request(messages, settings));
    const { size } = new Blob([body]);
    if (size > this.config.max_body_bytes) {
      // A browser reports a refusal in mid-upload as a lost connection.
      const limit = megabytes(this.config.max_body_bytes);
      throw new Error(`This chat is ${megabytes(size)}, and the server takes ${limit}. Send less, or start a new chat.`);
    }
    const response = await this.#fetch("v1/chat/completions", { method: "POST", body, signal });
    yield { notice: response.headers.get("x-gemma-notice") };
    for await (const line of lines(response)) {
      if (!line.startsWith("data:")) continue;
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
    throw new Error("The connection was lost before the reply ended.");
  }

  #request(messages, settings) {
    const turns = alternating(messages).map(turn);
    return {
      messages: settings.system?.trim() ? [{ role: "system", content: settings.system }, ...turns] : turns,
      ...Object.fromEntries(SAMPLING.map((name) => [name, settings[name]])),
      enable_thinking: this.config.can_think ? settings.thinking : undefined,
      stream: true,
      stream_options: { include_usage: true, continuous_usage_stats: true },
    };
  }

  async #fetch(path, options = {}) {
    for (;;) {
      let response;
      try {
        // Not Authorization, which a proxy in front may be using for its own log-in.
        const headers = { "content-type": "application/json", ...(this.key ? { "x-api-key": this.key } : {}) };
        response = await fetch(path, { ...options, headers });
      } catch (error) {
        throw options.signal?.aborted ? error : new Error("The server cannot be reached. Is it still running?");
      }
      if (response.ok) return response;
      const body = await response.json().catch(() => null);
      const failure = new Error(body?.error?.message ?? `The server answered ${response.status} ${response.statusText}.`);
      if (response.status !== 401 || !(await (this.#asking ??= this.#askForKey()))) throw failure;
    }
  }

  async #askForKey() {
    const dialog = byId("key-dialog");
    const form = dialog.querySelector("form");
    byId("wrong-key").hidden = !this.key;
    form.elements.key.value = dialog.returnValue = "";
    dialog.showModal();
    await new Promise((resolve) => (dialog.onclose = resolve));
    this.#asking = null;
    if (!dialog.returnValue) return false;
    this.key = form.elements.key.value.trim();
    remember("key", this.key, { beyondThisTab: form.elements.remember.checked });
    return true;
  }
}

export const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumSignificantDigits: 3 })} MB`;

/** A reply that failed is left out. Some models' templates refuse two questions in a row, so those are joined. */
function alternating(messages) {
  const kept = [];
  for (const { role, text, attachments = [] } of messages) {
    if (role === "assistant" && !text) continue;
    const joined = [kept.at(-1)?.role === role && kept.pop(), { text, attachments }].filter(Boolean);
    const texts = joined.map((part) => part.text).filter(Boolean);
    kept.push({ role, text: texts.join("\n\n"), attachments: joined.flatMap((part) => part.attachments) });
  }
  return kept;
}

function turn({ role, text, attachments }) {
  if (!attachments.length) return { role, content: text };
  const media = attachments.map(({ kind, data }) => ({ type: `${kind}_url`, [`${kind}_url`]: { url: data } }));
  // Google advises images before the text and audio after it.
  const [seen, heard] = [media.filter((part) => !part.audio_url), media.filter((part) => part.audio_url)];
  return { role, content: [...seen, ...(text ? [{ type: "text", text }] : []), ...heard] };
}

/** A broken connection just ends them; the missing [DONE] tells. */
async function* lines(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) return;
    const whole = (rest + value).split("\n");
    rest = whole.pop();
    yield* whole;
  }
}
