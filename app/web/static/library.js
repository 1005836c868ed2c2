// The chats: saving them, and keeping them the same in every tab.

import { Chat, chatTitle, shortened } from "./chat.js";
import { ChatList } from "./chat-list.js";
import { byId, dismiss, download, notify } from "./dom.js";
import { VERSION, inWriting, isBlank, mapAttachments, newId, readChat, withBlobs, withoutBytes } from "./format.js";
import { jsonBlob } from "./json.js";
import { thisTab } from "./preferences.js";
import { Store } from "./store.js";

const SAVE_EVERY_MS = 1000;

export class Library {
  #store = new Store();
  #chatList = new ChatList({
    open: (id) => this.#actions.open(id),
    rename: (id) => this.#rename(id),
    download: (id) => this.#export(id),
    delete: (id) => this.#delete(id),
  });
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
    addEventListener("beforeunload", (event) => {
      if (this.#failing.size || [...this.#chats.values()].some((chat) => chat.hasUnsavedFiles)) event.preventDefault();
    });
    // A page that is closing cannot wait for the database, so the next one in this tab finishes saving its text.
    addEventListener("pagehide", () => {
      thisTab.set("unsaved", this.#unsaved.map(noteOf).filter(({ keys }) => keys.length));
    });
  }

  async start() {
    for (const { record, stored, keys } of thisTab.get("unsaved") ?? []) {
      if (record.version <= VERSION) this.add(readChat(record), stored).unsaved = new Map(keys.map((key) => [key, Symbol()]));
    }
    this.#flush();
    await this.#list();
    thisTab.set("unsaved", null);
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
        notify("open", text, { action: { label: "Download it", run: () => this.#export(id) } });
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
          if (chat.id === this.#current || chat.live) notify("deleted", `“${chat.title}” was deleted in another tab.`, { action, lasting: true });
          return this.#forget(chat.id);
        }
        chat.synced(saved, saving);
        if (saving.size) this.#tabs.postMessage(chat.id);
        this.#failing.delete(chat.id);
        dismiss(`unsaved ${chat.id}`);
      } catch (error) {
        const reason = error.name === "QuotaExceededError" ? "the browser's storage is full." : error.message;
        const text = `“${chat.title}” is not saved, and will be lost when this tab closes: ${reason}`;
        const action = { label: "Download it", run: () => this.#export(chat.id) };
        if (!this.#failing.has(chat.id)) notify(`unsaved ${chat.id}`, text, { action, lasting: true });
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
      const { title, unreadable } = entryFor(record);
      if (!chat && !unreadable) record = withBlobs(readChat(record), blobs);
      if (!unreadable) record = mapAttachments(record, ({ blob, ...attachment }) => ({ ...attachment, data: blob }));
      else if (blobs?.size) record = { ...record, files: Object.fromEntries(blobs) };
      const name = shortened(title.replace(/[^\p{L}\p{M}\p{N}\p{Join_Control}]+/gu, " "), 60);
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
      const reason = error instanceof SyntaxError ? "It is not a saved chat" : error.message;
      return notify(`import ${file.name}`, `${file.name} was not imported. ${reason}. Choose a file that was downloaded from the list of chats, unchanged.`);
    }
    chat.change({ title: chat.record.title });
    await this.#actions.open(chat.id);
  }

  async #rename(id) {
    const chat = await this.load(id);
    const title = chat && prompt("Name this chat", chat.title)?.trim();
    if (title) chat.change({ title: shortened(title, 200) });
  }

  #delete(id) {
    const title = this.#chats.get(id)?.title ?? this.#entries.get(id).title;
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
    dismiss(`reply ${id}`);
    this.#draw();
    if (!chat) return;
    chat.deleted = true;
    chat.live?.stop();
    this.#actions.show(chat, true);
  }

  #draw() {
    const entries = new Map(this.#entries);
    for (const [id, chat] of this.#chats) {
      if (isBlank(chat.record)) entries.delete(id);
      else entries.set(id, this.#entry(chat));
    }
    this.#chatList.show([...entries.values()], this.#current);
  }

  /** This tab knows more of its own chats than their records tell. */
  #entry({ id, record, live, failure }) {
    const entry = describe(record);
    if (this.#failing.has(id)) return { ...entry, trouble: "Not saved" };
    if (live) return { ...entry, state: "Answering…", trouble: null };
    return failure ? { ...entry, trouble: "No reply" } : entry;
  }
}

/** A note holds no files, so of a box with a recording it would keep the name and lose the sound that is stored. */
function noteOf({ record, stored, unsaved, recording }) {
  return { record: withoutBytes(record), stored, keys: [...unsaved.keys()].filter((key) => key !== recording?.box) };
}

function describe(record) {
  const { id, updated, messages, draft } = record;
  return {
    id,
    updated,
    title: chatTitle(record),
    texts: [...messages, draft].flatMap((message) => [inWriting(message).text, ...(message.attachments ?? []).map(({ name }) => name)]),
    state: messages.length ? null : "Draft",
    trouble: messages.at(-1)?.ending === "error" ? "Reply failed" : null,
  };
}

function entryFor(record) {
  try {
    return describe(readChat(record));
  } catch (error) {
    const title = (typeof record.title === "string" && record.title) || "Untitled";
    return { id: record.id, title, updated: Number(record.updated) || 0, texts: [], trouble: error.message, unreadable: true };
  }
}
