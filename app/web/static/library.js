// The list of saved chats, and everything that the user is told about saving.

import { byId, dismiss, download, element, iconButton, notify } from "./dom.js";
import { newId, readChat } from "./format.js";
import { Store } from "./store.js";

export class Library {
  #store = new Store();
  #entries = new Map();
  #current = null;
  #actions;

  /** `actions` has `open(id)`, and `forget(id)`, which is awaited before a chat is deleted. */
  constructor(actions) {
    this.#actions = actions;
    byId("import").onclick = () => byId("import-file").click();
    byId("import-file").onchange = async ({ target }) => {
      for (const file of [...target.files]) await this.#import(file);
      target.value = "";
    };
    addEventListener("beforeunload", (event) => this.#store.unsaved.size && event.preventDefault());
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh()); // Other tabs save too.
  }

  async refresh() {
    const entries = new Map();
    try {
      await this.#store.each((record) => entries.set(record.id, entryFor(record)));
    } catch (error) {
      notify("library", `Saved chats cannot be read in this browser: ${error.message}`);
    }
    for (const chat of this.#store.unsaved.values()) entries.set(chat.id, entryFor(chat));
    this.#entries = entries;
    this.#draw();
  }

  set current(id) {
    this.#current = id;
    this.#draw();
  }

  /** The chat, or null once the user has been told why not. */
  async load(id) {
    dismiss("open");
    try {
      const record = await this.#store.get(id);
      if (record) return readChat(record);
      notify("open", "That chat is no longer in this browser.");
    } catch (error) {
      const text = `That chat cannot be opened. ${error.message.replace(/\.$/, "")}. It has been left as it is.`;
      notify("open", text, { label: "Download it", run: () => this.#export(id) });
    }
    return null;
  }

  async save(chat) {
    const id = chat.id;
    try {
      if (await this.#store.save(chat)) {
        notify("conflict", "This chat had been changed in another tab, so this version is saved beside it as a copy.");
        await this.refresh();
      }
      dismiss(`unsaved ${id}`);
    } catch (error) {
      const reason = error.name === "QuotaExceededError" ? "the browser's storage is full." : error.message;
      const text = `“${chat.title}” is not saved, and will be lost when this tab closes: ${reason}`;
      notify(`unsaved ${id}`, text, { label: "Download it", run: () => this.#export(id) });
    }
    this.#entries.set(chat.id, entryFor(chat));
    this.#draw();
  }

  async #export(id) {
    try {
      const record = await this.#store.get(id);
      if (!record) throw new Error("it is no longer in this browser.");
      const name = entryFor(record).title.replace(/[^\p{L}\p{N}]+/gu, " ").trim().slice(0, 60);
      download(`${name || "chat"}.json`, JSON.stringify(record, null, 1));
    } catch (error) {
      notify("library", `That chat cannot be downloaded: ${error.message}`);
    }
  }

  async #import(file) {
    let chat;
    try {
      chat = { ...readChat(JSON.parse(await file.text())), id: newId(), revision: 0 };
    } catch (error) {
      const reason = error instanceof SyntaxError ? "It is not JSON" : error.message;
      return notify(`import ${file.name}`, `${file.name} was not imported. ${reason}.`);
    }
    await this.save(chat);
    await this.#actions.open(chat.id);
  }

  async #delete({ id, title }) {
    if (!confirm(`Delete “${title}” for good?`)) return;
    await this.#actions.forget(id);
    try {
      await this.#store.delete(id);
      dismiss(`unsaved ${id}`);
    } catch (error) {
      notify("library", `That chat cannot be deleted: ${error.message}`);
    }
    await this.refresh();
  }

  #draw() {
    const entries = [...this.#entries.values()].sort((a, b) => b.updated - a.updated);
    const rows = entries.map((entry) => this.#row(entry));
    const list = byId("chats");
    // Drawing the same again would take the keyboard's focus away, and a reply is saved every few seconds.
    if (rows.length === list.children.length && rows.every((row, at) => row.isEqualNode(list.children[at]))) return;
    list.replaceChildren(...rows);
  }

  #row(entry) {
    const { id, title } = entry;
    const trouble = entry.trouble ?? (this.#store.unsaved.has(id) && "Not saved");
    const properties = { className: "title", title, value: id, onclick: () => this.#actions.open(id) };
    const open = element("button", properties, title, trouble && element("small", {}, trouble));
    if (id === this.#current) open.ariaCurrent = "true";
    const save = iconButton("down", `Download ${title}`, () => this.#export(id));
    return element("li", {}, open, save, iconButton("bin", `Delete ${title}`, () => this.#delete(entry)));
  }
}

function entryFor(record) {
  const title = (typeof record.title === "string" && record.title) || "Untitled";
  const entry = { id: record.id, title, updated: Number(record.updated) || 0 };
  try {
    readChat(record);
  } catch (error) {
    entry.trouble = error.message;
  }
  return entry;
}
