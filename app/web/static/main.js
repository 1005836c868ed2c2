// The page: it shows the open chat in the composer and the transcript, and ties them to the server.

import { Composer } from "./composer.js";
import { byId, dismiss, keepingFocus, notify } from "./dom.js";
import { isBlank, isEmpty, newChat } from "./format.js";
import { HandsFree } from "./hands-free.js";
import { Library } from "./library.js";
import { allTabs, thisTab } from "./preferences.js";
import { Recorder } from "./recorder.js";
import { Reply, clearFailure, showFailure } from "./reply.js";
import { Server } from "./server.js";
import { SettingsDialog, applyTheme, configure, lastSettings } from "./settings.js";
import { closeDrawer, setUpSidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

class Page {
  #server = new Server((config) => this.#connected(config));
  #composer = new Composer((chat) => this.#send(chat));
  #recorder = new Recorder();
  #handsFree = new HandsFree(this.#server, () => this.#composer.filesRead());
  #settings = new SettingsDialog(this.#server);
  #transcript = new Transcript({
    edit: (message) => {
      this.#stopListening();
      this.#chat.beginEdit(message);
      byId("prompt").focus();
    },
    answer: (id) => {
      this.#handsFree.end();
      this.#ask(this.#chat, { question: this.#chat.path(id).at(-1) });
    },
    choose: (id) => this.#chat.moveTo(id),
  });
  #library = new Library({ open: (id) => this.#open(id), show: (chat, hurry) => this.#changed(chat, hurry) });
  #chat = null;
  #frame = null;

  async start() {
    applyTheme();
    setUpSidebar();
    this.#listen();

    const last = thisTab.get("chat") ?? allTabs.get("chat");
    const typed = byId("prompt").value || thisTab.get("draft");
    thisTab.set("draft", null); // Version 1 kept it in the tab.
    const first = this.#library.add(newChat(lastSettings()));
    this.#show(first);
    if (typed) first.write({ text: typed });
    await this.#library.start();
    // Whoever has begun to write meanwhile stays where they are.
    if (last && this.#chat === first && isBlank(first.record)) await this.#open(last);
    await this.#connect();
  }

  #listen() {
    byId("new-chat").onclick = () => this.#open(null);
    byId("models").onchange = (event) => {
      this.#stopListening();
      this.#connect(this.#server.pick(event.target.value));
    };
    byId("stop").onclick = () => this.#chat.live?.stop();
    byId("think").onclick = () => configure(this.#chat, "thinking", !this.#thinks);
    byId("record").onclick = () => {
      this.#handsFree.end();
      this.#recorder.toggle(this.#chat);
    };
    byId("talk").onclick = () => {
      this.#recorder.finish();
      this.#handsFree.toggle();
    };
    addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && this.#escape());
    // Whoever comes back to the page may have restarted the server. If it is down, sending will tell.
    addEventListener("focus", () => this.#server.config && this.#server.connect({ askForKey: false }).catch(() => {}));
    // Another tab has changed the settings. A chat that is still new has those of new chats.
    addEventListener("storage", () => {
      applyTheme();
      if (isBlank(this.#chat.record)) this.#chat.change({ settings: lastSettings() });
    });
  }

  #escape() {
    const chat = this.#chat;
    if (document.querySelector("dialog[open]") || closeDrawer()) return;
    if (document.activeElement === byId("search")) return; // There it clears the search.
    if (chat.live) return chat.live.stop();
    if (this.#handsFree.escape()) return;
    // An edit that has work in it is given up only by its button.
    if (chat.record.edit && !chat.editHasWork) chat.change({ edit: null });
  }

  async #connect(connecting = this.#server.connect()) {
    try {
      await connecting;
    } catch (error) {
      const label = error.status === 401 ? "Enter the key" : "Try again";
      notify("server", error.message, { action: { label, run: () => this.#connect() } });
    }
  }

  #connected(config) {
    dismiss("server");
    const { model, models, device, modalities, can_think } = config;
    const names = [...modalities.map((kind) => (kind === "image" ? "images" : kind)), "PDFs", "Word files", "text files"];
    byId("offer").textContent = `Write a message, and attach, paste or drop ${new Intl.ListFormat("en", { type: "disjunction" }).format(names)}.`;
    Object.assign(byId("model"), { textContent: model.split(/[\\/]/).findLast(Boolean), title: model, hidden: models.length > 1 });
    const picker = Object.assign(byId("models"), { hidden: models.length === 1 });
    if (String([...picker.options].map((option) => option.value)) !== String(models)) picker.replaceChildren(...models.map((name) => new Option(name, name)));
    picker.value = model;
    Object.assign(byId("device"), { textContent: device ?? "not loaded", hidden: false });
    byId("docs-link").hidden = Boolean(this.#server.key.value); // A link cannot carry the key.
    byId("think").hidden = !can_think;
    for (const part of [this.#composer, this.#recorder, this.#handsFree]) part.configure(config);
    this.#draw();
  }

  get #thinks() {
    return this.#chat.record.settings.thinking ?? this.#server.config?.thinks ?? false;
  }

  /** Open a saved chat, or with null a new one. */
  async #open(id) {
    closeDrawer();
    const chat = id === null ? this.#library.add(newChat(lastSettings())) : await this.#library.load(id);
    if (chat) this.#show(chat);
  }

  #show(chat) {
    if (this.#chat && chat !== this.#chat) {
      this.#stopListening();
      clearFailure(this.#chat); // It has been seen.
    }
    this.#chat = chat;
    // A new chat is remembered too, or a reload would fall back on the chat that another tab has open.
    thisTab.set("chat", chat.id);
    allTabs.set("chat", chat.id);
    this.#library.current = chat.id;
    this.#draw();
    showFailure(chat);
    this.#transcript.follow();
    this.#composer.focus();
  }

  /** What was being said goes to the box in which it began. */
  #stopListening() {
    this.#recorder.finish();
    this.#handsFree.end();
  }

  async #send(chat) {
    this.#recorder.finish();
    if (!(await this.#composer.filesRead())) return;
    const empty = isEmpty(chat.writing) && !chat.recording;
    if (chat.live) return this.#composer.hint(empty ? "" : "Wait for this reply, or stop it. Your message stays here.");
    if (empty) return this.#composer.hint("There is nothing to send yet. Write a message, or attach a file.");
    if (chat === this.#chat) this.#stopListening();
    this.#ask(chat, chat.submit());
  }

  #ask(chat, asked) {
    new Reply(this.#server, chat, asked);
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
    keepingFocus(() => {
      this.#transcript.show(chat, this.#server.config);
      for (const part of [this.#composer, this.#handsFree, this.#settings]) part.show(chat);
    });
    byId("think").ariaPressed = String(this.#thinks);
    const title = chat.record.messages.length ? `${chat.title} · gemma-server` : "gemma-server";
    if (document.title !== title) document.title = title;
  }
}

await new Page().start();
