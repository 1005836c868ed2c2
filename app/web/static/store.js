// Chats in IndexedDB. None is dropped or overwritten unasked: one that cannot be read stays where it is, one that
// cannot be written stays in memory, and one that another tab has changed meanwhile is saved as a copy.

import { newId, readChat } from "./format.js";

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

export class Store {
  /** Chats whose latest state is only in memory, by id. */
  unsaved = new Map();
  #database = null;
  #writes = Promise.resolve();

  async #open() {
    // With no version asked for, a database that a later release has upgraded opens too.
    const request = indexedDB.open("gemma-server");
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    const database = await settled(request);
    database.onclose = database.onversionchange = () => {
      database.close();
      this.#database = null;
    };
    return database;
  }

  /** Run `work` on the table. Only a transaction's end tells of a full disk, so this waits for it. */
  async #transact(mode, work) {
    this.#database ??= await this.#open();
    const transaction = this.#database.transaction("chats", mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("The browser gave no reason."));
    });
    const [result] = await Promise.all([work(transaction.objectStore("chats")), ended]);
    return result;
  }

  #inTurn(write) {
    const done = this.#writes.then(write);
    this.#writes = done.catch(() => {});
    return done;
  }

  /** Pass each record to `visit`, one at a time, since they hold their media. */
  each(visit) {
    return this.#transact("readonly", async (table) => {
      const request = table.openCursor();
      for (let cursor; (cursor = await settled(request)); cursor.continue()) visit(cursor.value);
    });
  }

  /** The record as it is, readable or not. */
  async get(id) {
    return this.unsaved.get(id) ?? this.#transact("readonly", (table) => settled(table.get(id)));
  }

  /** Write `chat`. If that would replace something other than what it was read from, it gets a new id: then true. */
  save(chat) {
    return this.#inTurn(async () => {
      const before = chat.id;
      try {
        const written = await this.#transact("readwrite", async (table) => {
          const free = isStillOurs(await settled(table.get(chat.id)), chat);
          const stamp = { revision: chat.revision + 1, ...(free ? {} : { id: newId(), title: `${chat.title} (copy)` }) };
          table.put({ ...chat, ...stamp });
          return stamp;
        });
        Object.assign(chat, written);
      } catch (error) {
        this.unsaved.set(chat.id, chat);
        throw error;
      }
      this.unsaved.delete(before);
      return chat.id !== before;
    });
  }

  delete(id) {
    return this.#inTurn(async () => {
      const wasStored = this.unsaved.get(id)?.revision !== 0;
      if (wasStored) await this.#transact("readwrite", (table) => settled(table.delete(id)));
      this.unsaved.delete(id);
    });
  }
}

function isStillOurs(stored, chat) {
  try {
    return stored === undefined || readChat(stored).revision === chat.revision;
  } catch {
    return false;
  }
}
