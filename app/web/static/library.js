// The chats: their list, their saving, and keeping them the same in every tab.

import { Chat, titleOf } from "./chat.js";
import { byId, dismiss, download, element, iconButton, notify, patchChildren } from "./dom.js";
import { isBlank, mapAttachments, newId, readChat, withBlobs, withoutBytes } from "./format.js";
import { jsonBlob } from "./json.js";
import { recall, remember } from "./preferences.js";
import { Store } from "./store.js";

const SAVE_EVERY_MS = 1000;

export class Library {
  #store = new Store();
  #tabs = new BroadcastChannel("gemma-server");
  /** The chats that this tab has opened, by id; and what the list shows of those in the database. */
  #chats = new Map();
  #entries = new Map();
  /** The database is used by one task at a time. These chats are waiting for their turn. */
  #turns = Promise.resolve();
  #waiting = new Set();
  #failing = new Set();
  #timer = null;
  #current = null;
  #actions;

  /** `actions` has `open(id)`, and `show(chat, hurry)` for a chat that has changed. */
  constructor(actions) {
    this.#actions = actions;
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = async ({ target }) => {
      for (const file of [...target.files]) await this.#import(file);
      target.value = "";
    };
    this.#tabs.onmessage = ({ data: id }) => (this.#chats.has(id) ? this.#sync(this.#chats.get(id)) : this.#list(id));
    addEventListener("blur", () => this.#flush());
    document.addEventListener("visibilitychange", () => (document.hidden ? this.#flush() : this.#list()));
    addEventListener("beforeunload", (event) => (this.#failing.size || this.#unsaved.some((chat) => chat.hasUnsavedFiles)) && event.preventDefault());
    // A page that is closing cannot wait for the database, so the next one in this tab finishes saving its text.
    addEventListener("pagehide", () => {
      const notes = this.#unsaved.map(({ record, stored, unsaved }) => ({ record: withoutBytes(record), stored, keys: [...unsaved.keys()] }));
      remember("unsaved", notes, { beyondThisTab: false });
    });
  }

  async start() {
    for (const { record, stored, keys } of recall("unsaved") ?? []) {
      this.add(record, stored).unsaved = new Map(keys.map((key) => [key, Symbol()]));
    }
    this.#flush();
    await this.#list();
    remember("unsaved", null);
  }

  set current(id) {
    this.#current = id;
    this.#draw();
  }

  add(record, stored = false) {
    const chat = new Chat(record, stored, (chat, hurry) => {
      if (hurry) this.#sync(chat);
      else this.#timer ??= setTimeout(() => this.#flush(), SAVE_EVERY_MS);
      if (hurry) this.#draw();
      this.#actions.show(chat, hurry);
    });
    this.#chats.set(chat.id, chat);
    return chat;
  }

  /** The chat; or null, and if it is there but cannot be opened the user is told why. */
  load(id) {
    dismiss("open");
    if (this.#chats.has(id)) return this.#chats.get(id);
    return this.#inTurn(async () => {
      try {
        const { record, blobs } = await this.#store.get(id);
        if (record) return this.#chats.get(id) ?? this.add(withBlobs(readChat(record), blobs), true);
      } catch (error) {
        const text = `That chat cannot be opened. ${error.message.replace(/\.$/, "")}. It has been left as it is.`;
        notify("open", text, { label: "Download it", run: () => this.#export(id) });
      }
      return null;
    });
  }

  get #unsaved() {
    return [...this.#chats.values()].filter((chat) => chat.unsaved.size);
  }

  #flush() {
    clearTimeout(this.#timer);
    this.#timer = null;
    for (const chat of this.#unsaved) this.#sync(chat);
  }

  #inTurn(task) {
    const done = this.#turns.then(task);
    this.#turns = done.catch(() => {});
    return done;
  }

  /** Save this tab's changes to a chat, and take in those of other tabs. */
  #sync(chat) {
    if (this.#waiting.has(chat)) return;
    this.#waiting.add(chat);
    this.#inTurn(async () => {
      this.#waiting.delete(chat);
      if (chat.deleted) return;
      const saving = new Map(chat.unsaved);
      try {
        const saved = await this.#store.sync(chat);
        if (!saved) {
          const action = { label: "Download it", run: () => this.#export(chat.id, chat) };
          if (chat.id === this.#current || chat.live) notify("deleted", `“${chat.title}” was deleted in another tab.`, action);
          return this.#forget(chat.id);
        }
        chat.synced(saved, saving);
        if (saving.size) this.#tabs.postMessage(chat.id);
        this.#failing.delete(chat.id);
        dismiss(`unsaved ${chat.id}`);
      } catch (error) {
        const reason = error.name === "QuotaExceededError" ? "the browser's storage is full." : error.message;
        const text = `“${chat.title}” is not saved, and will be lost when this tab closes: ${reason}`;
        if (!this.#failing.has(chat.id)) notify(`unsaved ${chat.id}`, text, { label: "Download it", run: () => this.#export(chat.id) });
        this.#failing.add(chat.id);
      }
      this.#draw();
      this.#actions.show(chat, true);
    });
  }

  /** Read the list again, or one chat's entry. */
  #list(id = null) {
    return this.#inTurn(async () => {
      const entries = new Map(id ? this.#entries : []);
      entries.delete(id);
      try {
        await this.#store.each((record) => entries.set(record.id, entryFor(record)), id);
      } catch (error) {
        notify("library", `Saved chats cannot be read in this browser: ${error.message}`);
      }
      this.#entries = entries;
      this.#draw();
    });
  }

  async #export(id, chat = this.#chats.get(id)) {
    try {
      let { record, blobs } = chat ?? (await this.#store.get(id));
      if (!record) throw new Error("it is no longer in this browser.");
      const { title, trouble } = entryFor(record);
      if (!chat && !trouble) record = withBlobs(readChat(record), blobs);
      if (!trouble) record = mapAttachments(record, ({ blob, ...attachment }) => ({ ...attachment, data: blob }));
      else if (blobs?.size) record = { ...record, files: Object.fromEntries(blobs) };
      const name = title.replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 60);
      download(`${name || "chat"}.json`, await jsonBlob(record, 1));
    } catch (error) {
      notify("library", `That chat cannot be downloaded: ${error.message}`);
    }
  }

  async #import(file) {
    let chat;
    try {
      chat = this.add({ ...withBlobs(readChat(JSON.parse(await file.text()))), id: newId() });
    } catch (error) {
      const reason = error instanceof SyntaxError ? "It is not JSON" : error.message;
      return notify(`import ${file.name}`, `${file.name} was not imported. ${reason}.`);
    }
    chat.change({ title: chat.record.title });
    await this.#actions.open(chat.id);
  }

  #delete({ id, title }) {
    if (!confirm(`Delete “${title}” for good?`)) return;
    this.#inTurn(async () => {
      try {
        if (this.#chats.get(id)?.stored !== false) await this.#store.delete(id);
      } catch (error) {
        return notify("library", `That chat cannot be deleted: ${error.message}`);
      }
      this.#tabs.postMessage(id);
      this.#forget(id);
    });
  }

  #forget(id) {
    const chat = this.#chats.get(id);
    for (const collection of [this.#chats, this.#entries, this.#failing]) collection.delete(id);
    dismiss(`unsaved ${id}`);
    this.#draw();
    if (!chat) return;
    chat.deleted = true;
    chat.live?.stop();
    this.#actions.show(chat, true);
  }

  #draw() {
    const entries = new Map(this.#entries);
    for (const [id, { record, live }] of this.#chats) {
      if (isBlank(record)) entries.delete(id);
      else entries.set(id, { ...describe(record), live, trouble: this.#failing.has(id) && "Not saved" });
    }
    const rows = [...entries.values()].sort((a, b) => b.updated - a.updated).map((entry) => this.#row(entry));
    patchChildren(byId("chats"), rows);
  }

  #row(entry) {
    const { id, title, trouble } = entry;
    const state = entry.live ? "Answering…" : entry.unsent && "Draft";
    const note = (trouble || state) && element("small", { className: trouble ? "trouble" : "" }, trouble || state);
    const properties = { className: "title", title, ariaLabel: trouble ? null : title, value: id, onclick: () => this.#actions.open(id) };
    const open = element("button", properties, title, note);
    if (id === this.#current) open.ariaCurrent = "true";
    const save = iconButton("down", `Download ${title}`, () => this.#export(id));
    return element("li", {}, open, save, iconButton("bin", `Delete ${title}`, () => this.#delete(entry)));
  }
}

function describe({ id, title, updated, messages, draft }) {
  return { id, updated, title: (messages.length ? title : titleOf(draft)) || "Untitled", unsent: !messages.length };
}

function entryFor(record) {
  try {
    return describe(readChat(record));
  } catch (error) {
    const title = (typeof record.title === "string" && record.title) || "Untitled";
    return { id: record.id, title, updated: Number(record.updated) || 0, trouble: error.message };
  }
}
