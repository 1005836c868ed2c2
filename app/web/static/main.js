// The page: it shows the open chat in the composer and the transcript, and ties them to the server.

import { Composer } from "./composer.js";
import { byId, dismiss, notify } from "./dom.js";
import { inWriting, isEmpty, newChat } from "./format.js";
import { HandsFree } from "./hands-free.js";
import { Library } from "./library.js";
import { recall, remember } from "./preferences.js";
import { ask } from "./reply.js";
import { Server } from "./server.js";
import { applyTheme, configure, editSettings, lastSettings } from "./settings.js";
import { Transcript } from "./transcript.js";

const narrow = matchMedia("(max-width: 50rem)");

class Page {
  #server = new Server((config) => this.#connected(config));
  #composer = new Composer((chat) => this.#send(chat));
  #handsFree = new HandsFree(this.#server);
  #transcript = new Transcript({
    edit: (message) => {
      this.#chat.beginEdit(message);
      byId("prompt").focus();
    },
    answer: (id) => this.#ask(this.#chat, () => ({ question: this.#chat.path(id).at(-1) })),
    choose: (id) => {
      this.#handsFree.end();
      this.#chat.change({ current: id });
    },
  });
  #library = new Library({ open: (id) => this.#open(id), show: (chat, hurry) => this.#changed(chat, hurry) });
  #chat = null;
  #frame = null;

  async start() {
    applyTheme();
    showSidebar(!narrow.matches);
    narrow.onchange = () => showSidebar(!narrow.matches);
    byId("toggle-sidebar").onclick = () => showSidebar(!document.body.classList.contains("sidebar"));
    byId("backdrop").onclick = () => showSidebar(false);
    byId("new-chat").onclick = () => this.#open(null);
    byId("stop").onclick = () => this.#chat.live?.stop();
    byId("think").onclick = () => configure(this.#chat, { thinking: !this.#thinks });
    byId("open-settings").onclick = () => editSettings(this.#chat, this.#server);
    addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && this.#escape());
    // Whoever comes back to the page may have restarted the server. If it is down, sending will tell.
    addEventListener("focus", () => this.#server.config && this.#server.connect().catch(() => {}));

    const [last, typed] = [recall("chat"), byId("prompt").value || recall("draft")];
    remember("draft", null); // Version 1 kept it in the tab.
    const first = this.#library.add(newChat(lastSettings()));
    this.#show(first);
    if (typed) first.write({ text: typed });
    await this.#library.start();
    // Whoever has begun to write meanwhile stays where they are.
    if (last && this.#chat === first && isEmpty(first.writing)) await this.#open(last);
    await this.#connect();
  }

  #escape() {
    if (document.querySelector("dialog[open]")) return;
    const { live, record } = this.#chat;
    if (narrow.matches && document.body.classList.contains("sidebar")) showSidebar(false);
    else if (live) live.stop();
    else if (this.#handsFree.escape()) return;
    // An edit that has work in it is given up only by its button.
    else if (record.edit && isSame(record.edit, this.#chat.path(record.edit.of).at(-1))) this.#chat.change({ edit: null });
  }

  async #connect() {
    try {
      await this.#server.connect();
    } catch (error) {
      notify("server", error.message, { label: "Try again", run: () => this.#connect() });
    }
  }

  #connected(config) {
    dismiss("server");
    const { model, device, modalities, can_think } = config;
    const names = [...modalities.map((kind) => (kind === "image" ? "images" : kind)), "PDFs", "Word files", "text files"];
    byId("offer").textContent = `Write a message, and attach, paste or drop ${new Intl.ListFormat("en", { type: "disjunction" }).format(names)}.`;
    Object.assign(byId("model"), { textContent: model.split(/[\\/]/).findLast(Boolean), title: model });
    Object.assign(byId("device"), { textContent: device, hidden: false });
    byId("docs-link").hidden = Boolean(this.#server.key); // A link cannot carry the key.
    byId("think").hidden = !can_think;
    this.#composer.configure(config);
    this.#handsFree.configure(config);
    this.#draw();
  }

  get #thinks() {
    return this.#chat.record.settings.thinking ?? this.#server.config?.thinks ?? false;
  }

  /** Open a saved chat, or with null a new one. */
  async #open(id) {
    if (narrow.matches) showSidebar(false);
    const chat = id === null ? this.#library.add(newChat(lastSettings())) : await this.#library.load(id);
    if (chat) this.#show(chat);
  }

  #show(chat) {
    this.#chat = chat;
    // A new chat is remembered too, or a reload would fall back on the chat that another tab has open.
    remember("chat", chat.id);
    this.#library.current = chat.id;
    this.#draw();
    this.#transcript.follow();
    this.#composer.focus();
  }

  #send(chat) {
    const { text, attachments } = chat.writing;
    if (!isEmpty({ text, attachments: attachments.filter((file) => !file.refused) })) this.#ask(chat, () => chat.submit());
  }

  #ask(chat, asking) {
    dismiss("attachment");
    this.#handsFree.end(); // Its session would not know of this turn. It may add one of its own, which comes first.
    ask(this.#server, chat, asking());
    this.#transcript.follow();
    this.#composer.focus();
  }

  #changed(chat, hurry) {
    if (chat !== this.#chat) return;
    if (chat.deleted) this.#open(null);
    else if (hurry) this.#draw();
    else this.#frame ??= requestAnimationFrame(() => this.#draw());
  }

  #draw() {
    this.#frame = null;
    const chat = this.#chat;
    this.#transcript.show(chat);
    this.#composer.show(chat);
    this.#handsFree.show(chat);
    byId("think").ariaPressed = String(this.#thinks);
    document.title = chat.record.messages.length ? `${chat.title} · gemma-server` : "gemma-server";
  }
}

function isSame(edit, message) {
  const content = ({ text, attachments = [] } = {}) => JSON.stringify([text, attachments.map(({ id }) => id)]);
  return content(edit) === content(message && inWriting(message));
}

function showSidebar(shown) {
  document.body.classList.toggle("sidebar", shown);
  byId("toggle-sidebar").ariaExpanded = String(shown);
  // On a phone it covers the page, so the keyboard must not wander behind it.
  document.querySelector("main").inert = shown && narrow.matches;
  if (narrow.matches && (shown || document.activeElement?.closest("#sidebar"))) byId(shown ? "new-chat" : "toggle-sidebar").focus();
}

await new Page().start();
