// The open chat: it ties the composer, the transcript, the saved chats and the server together.

import { Composer } from "./composer.js";
import { byId, dismiss, notify } from "./dom.js";
import { KINDS, newChat } from "./format.js";
import { Library } from "./library.js";
import { recall, remember } from "./preferences.js";
import { Server } from "./server.js";
import { applyTheme, editSettings, lastSettings } from "./settings.js";
import { Transcript } from "./transcript.js";

const SAVE_EVERY_MS = 2000;
const narrow = matchMedia("(max-width: 50rem)");

class Page {
  #server = new Server();
  #composer = new Composer(() => this.#send());
  #transcript = new Transcript({
    edit: (message) => this.#composer.edit(message),
    regenerate: () => this.#regenerate(),
  });
  #library = new Library({
    open: (id) => this.#open(id),
    forget: (id) => id === this.#chat.id && this.#open(null),
  });
  #chat = newChat(lastSettings());
  /** The reply being written: its `message`, its `controller`, and a promise that it has `ended` and been saved. */
  #live = null;
  #frame = null;

  async start() {
    applyTheme();
    showSidebar(!narrow.matches);
    narrow.onchange = () => showSidebar(!narrow.matches);
    byId("toggle-sidebar").onclick = () => showSidebar(!document.body.classList.contains("sidebar"));
    byId("backdrop").onclick = () => showSidebar(false);
    byId("new-chat").onclick = () => this.#open(null);
    byId("stop").onclick = () => this.#live?.controller.abort();
    byId("think").onclick = () => this.#configure({ thinking: !this.#thinks });
    byId("open-settings").onclick = () => editSettings(this.#chat.settings, this.#server, (changes) => this.#configure(changes));
    addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && this.#escape());
    await Promise.all([this.#connect(), this.#library.refresh().then(() => this.#open(recall("chat") || null))]);
  }

  #escape() {
    if (document.querySelector("dialog[open]")) return;
    if (narrow.matches && document.body.classList.contains("sidebar")) showSidebar(false);
    else if (this.#live) this.#live.controller.abort();
    else this.#composer.cancelEdit();
  }

  async #connect() {
    dismiss("server");
    try {
      await this.#server.connect();
    } catch (error) {
      return notify("server", error.message, { label: "Try again", run: () => this.#connect() });
    }
    const { model, device, modalities, can_think } = this.#server.config;
    const names = KINDS.filter((kind) => modalities.includes(kind)).map((kind) => (kind === "image" ? "images" : kind));
    const media = new Intl.ListFormat("en-GB", { type: "disjunction" }).format(names);
    byId("offer").textContent = media ? `Write a message, and attach, paste or drop ${media}.` : "This server takes text only.";
    Object.assign(byId("model"), { textContent: model.split(/[\\/]/).findLast(Boolean), title: model });
    Object.assign(byId("device"), { textContent: device, hidden: false });
    byId("docs-link").hidden = Boolean(this.#server.key); // A link cannot carry the key.
    byId("think").hidden = !can_think;
    this.#composer.configure(this.#server.config);
    this.#draw();
  }

  get #thinks() {
    return this.#chat.settings.thinking ?? this.#server.config?.thinks ?? false;
  }

  /** Open a saved chat, or with null a new one. */
  async #open(id) {
    if (narrow.matches) showSidebar(false);
    if (id === this.#chat.id) return;
    const chat = id === null ? newChat(lastSettings()) : await this.#library.load(id);
    if (!chat) return this.#markOpen();
    this.#live?.controller.abort();
    await this.#live?.ended;
    this.#chat = chat;
    this.#markOpen();
    this.#composer.cancelEdit();
    this.#draw();
    this.#transcript.follow();
    this.#composer.focus();
  }

  #markOpen() {
    // A new chat is marked too, or a reload would fall back on the chat that another tab has open.
    remember("chat", this.#chat.messages.length ? this.#chat.id : "");
    this.#library.current = this.#chat.id;
    document.title = this.#chat.title ? `${this.#chat.title} · gemma-server` : "gemma-server";
  }

  #configure(changes) {
    remember("settings", Object.assign(this.#chat.settings, changes));
    if (this.#chat.messages.length) this.#save();
    this.#draw();
  }

  async #save() {
    this.#chat.updated = Date.now();
    this.#markOpen();
    await this.#library.save(this.#chat);
    this.#markOpen(); // It may have become a copy, with a new id.
  }

  async #send() {
    if (!this.#server.config) await this.#connect();
    if (this.#live || !this.#server.config) return;
    const { messages } = this.#chat;
    const replacing = this.#composer.editing;
    const message = this.#composer.take();
    if (!message) return;
    if (replacing) messages.length = messages.indexOf(replacing);
    if (!messages.length) this.#chat.title = titleOf(message);
    messages.push(message);
    this.#ask();
  }

  async #regenerate() {
    if (!this.#server.config) await this.#connect();
    if (this.#live || !this.#server.config) return;
    this.#composer.focus();
    this.#ask(this.#chat.messages.pop());
  }

  /** Have the last message answered. If no answer comes, the reply that it was to replace is put back. */
  #ask(replaced = null) {
    const { messages } = this.#chat;
    const [message, controller] = [{ role: "assistant", text: "" }, new AbortController()];
    const chunks = this.#server.answer([...messages], this.#chat.settings, controller.signal);
    messages.push(message);
    dismiss("regenerate");
    const ended = this.#write(message, chunks, controller.signal, !replaced).then(async () => {
      if (replaced?.text && !message.text) {
        messages.splice(-1, 1, replaced);
        if (message.error) notify("regenerate", message.error);
      }
      byId("spoken").textContent = message.error ?? message.text;
      await this.#save();
      this.#live = null;
      this.#draw();
    });
    this.#live = { message, controller, ended };
    this.#draw();
    this.#transcript.follow();
  }

  /** Fill `message` from the stream, and save it now and then, so that a reload loses little. */
  async #write(message, chunks, signal, saveAtOnce) {
    const started = performance.now();
    let first = null;
    let saved = started;
    if (saveAtOnce) this.#save();
    try {
      for await (const { notice, choices, usage } of chunks) {
        const { delta, finish_reason: ending } = choices?.[0] ?? {};
        const now = performance.now();
        if (notice) message.notice = notice;
        if (delta?.content) message.text += delta.content;
        if (delta?.reasoning_content) message.reasoning = (message.reasoning ?? "") + delta.reasoning_content;
        if (ending) message.ending = ending;
        if (delta && usage?.completion_tokens) {
          const tokens = usage.completion_tokens;
          first ??= { now, tokens };
          message.stats = { tokens, first_token_seconds: (first.now - started) / 1000 };
          if (tokens > first.tokens) message.stats.tokens_per_second = (1000 * (tokens - first.tokens)) / Math.max(now - first.now, 1);
        }
        if (now - saved > SAVE_EVERY_MS && (saveAtOnce || message.text)) {
          saved = Infinity;
          this.#save().then(() => (saved = performance.now()));
        }
        this.#frame ??= requestAnimationFrame(() => this.#draw());
      }
    } catch (error) {
      Object.assign(message, signal.aborted ? { ending: "stopped" } : { ending: "error", error: error.message });
    }
  }

  #draw() {
    this.#frame = null;
    this.#transcript.show(this.#chat.messages, this.#live?.message);
    this.#composer.busy = this.#live !== null;
    byId("think").ariaPressed = String(this.#thinks);
  }
}

function titleOf({ text, attachments }) {
  return [...(text.trim() || attachments[0].name).slice(0, 400).replace(/\s+/g, " ")].slice(0, 80).join("");
}

function showSidebar(shown) {
  document.body.classList.toggle("sidebar", shown);
  byId("toggle-sidebar").ariaExpanded = String(shown);
  // On a phone it covers the page, so the keyboard must not wander behind it.
  document.querySelector("main").inert = shown && narrow.matches;
  if (narrow.matches && (shown || document.activeElement?.closest("#sidebar"))) byId(shown ? "new-chat" : "toggle-sidebar").focus();
}

await new Page().start();
