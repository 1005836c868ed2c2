// The page's requests. URLs are relative, so that it works under a proxy's prefix.

import { byId } from "./dom.js";
import { recall, remember } from "./preferences.js";

export class Server {
  /** What /web/config said, once it has answered. */
  config = null;
  key = recall("key");
  #asking = null;
  #connected;

  /** `connected` is given each config. */
  constructor(connected) {
    this.#connected = connected;
  }

  /** This comes before every request, since the server may have been restarted with another model or other limits. */
  async connect(signal) {
    this.config = await (await this.#fetch("web/config", { signal })).json();
    this.#connected(this.config);
    return this.config;
  }

  /** The chunks of the answer to a request. The first carries only the server's notice, if it has one. */
  async *answer(body, signal) {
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

  /** A socket can have no headers, so a subprotocol carries the key. */
  realtime() {
    const url = new URL("v1/realtime", location.href);
    url.protocol = url.protocol.replace("http", "ws");
    const key = this.key && btoa(this.key).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
    return new WebSocket(url, key ? ["realtime", `api-key-base64url.${key}`] : ["realtime"]);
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
      Object.assign(failure, { status: response.status, code: body?.error?.code, param: body?.error?.param });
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
