// The page's requests. URLs are relative, so that it works under a proxy's prefix.

import { ApiKey } from "./key.js";
import { allTabs, thisTab } from "./preferences.js";

/** How long the server may take over something that costs it no work. */
export const TIMEOUT_MS = 20_000;
export const HUNG = "The server does not answer. It may be stuck: try again, or restart it.";

export class Server {
  /** What /web/config said, once it has answered. */
  config = null;
  key = new ApiKey();
  #connected;
  /** The name that was picked, or null for the main model. */
  #model = thisTab.get("model") ?? allTabs.get("model");

  /** `connected` is given each config. */
  constructor(connected) {
    this.#connected = connected;
  }

  /** This comes before every request, since the server may have been restarted with another model or other limits. */
  async connect({ askForKey = true } = {}) {
    for (;;) {
      try {
        const response = await this.#fetch(`web/config${this.#query}`, { signal: AbortSignal.timeout(TIMEOUT_MS) });
        this.config = await response.json();
        break;
      } catch (error) {
        if (error.status === 500 && this.#model) await this.pick(null); // The picker must not show one that cannot be used.
        if (error.status !== 401 || !askForKey || !(await this.key.ask())) throw error;
      }
    }
    this.#connected(this.config);
    return this.config;
  }

  /** Another of `config.models`, for this tab and for new ones. */
  pick(name) {
    this.#model = name;
    for (const storage of [thisTab, allTabs]) storage.set("model", name);
    return this.connect();
  }

  get #query() {
    return this.#model ? `?${new URLSearchParams({ model: this.#model })}` : "";
  }

  /** Once the server has taken the request: its `notice`, if it has one, and the `chunks` of its answer. */
  async answer(body, signal) {
    const response = await this.#fetch("v1/chat/completions", { method: "POST", body, signal });
    return { notice: response.headers.get("x-gemma-notice") ?? "", chunks: chunks(response) };
  }

  async transcribe(sound) {
    const body = new FormData();
    body.set("file", sound);
    body.set("model", this.config.model);
    const response = await this.#fetch("v1/audio/transcriptions", { method: "POST", body });
    return (await response.json()).text;
  }

  /** A socket can have no headers, so a subprotocol carries the key. */
  realtime() {
    const url = new URL(`v1/realtime${this.#query}`, location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const key = this.key.value && btoa(this.key.value).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    return new WebSocket(url, key ? ["realtime", `api-key-base64url.${key}`] : ["realtime"]);
  }

  /** A refusal is thrown, with its `status` and the fields of the server's error. */
  async #fetch(path, options) {
    // Not Authorization, which a proxy in front may be using for its own log-in.
    const headers = this.key.value ? { "x-api-key": this.key.value } : {};
    const response = await fetch(path, { ...options, headers }).catch((error) => {
      throw new Error(error.name === "TimeoutError" ? HUNG : "The server cannot be reached. Is it still running?");
    });
    if (response.ok) return response;
    const { status } = response;
    const body = await response.json().catch(() => null);
    const failure = new Error(`The server, or a proxy in front of it, failed with status ${status}. Try again in a moment.`);
    Object.assign(failure, body?.error, { status });
    if (status === 401) failure.message = "This server answers only with its key. Whoever runs the server has it.";
    throw failure;
  }
}

async function* chunks(response) {
  for await (const line of lines(response)) {
    if (!line.startsWith("data:")) continue;
    if (line.slice(5).trim() === "[DONE]") return;
    const chunk = JSON.parse(line.slice(5));
    if (chunk.error) throw new Error(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection was lost before the reply ended.");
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
