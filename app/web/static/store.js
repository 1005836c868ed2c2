// Chats in IndexedDB. Their files are in a table of their own, each written once, so saving a chat costs only its text.

import { attachmentsOf, isBlank, newChat, readChat, withBlobs, withoutBytes } from "./format.js";

function settled(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** A file's key is [the chat's id, its own]. Arrays sort after all strings. */
const filesOf = (id) => IDBKeyRange.bound([id], [id, []]);

export class Store {
  #database = null;

  async #open() {
    const request = indexedDB.open("gemma-server", 2);
    request.onupgradeneeded = ({ oldVersion }) => {
      if (oldVersion < 1) request.result.createObjectStore("chats", { keyPath: "id" });
      request.result.createObjectStore("files");
    };
    const database = await settled(request).catch((error) => {
      if (error.name !== "VersionError") throw error;
      return settled(indexedDB.open("gemma-server")); // A later release has upgraded it.
    });
    database.onclose = database.onversionchange = () => {
      database.close();
      this.#database = null;
    };
    return database;
  }

  /** Run `work` on the two tables. Only a transaction's end tells of a full disk, so this waits for it. */
  async #transact(mode, work) {
    this.#database ??= await this.#open();
    const transaction = this.#database.transaction(["chats", "files"], mode);
    const ended = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("The browser gave no reason."));
    });
    const [result] = await Promise.all([work(transaction.objectStore("chats"), transaction.objectStore("files")), ended]);
    return result;
  }

  /** Pass each record, or the one with this id, to `visit`: one at a time, since those of version 1 hold their media. */
  each(visit, id = null) {
    return this.#transact("readonly", async (chats) => {
      const request = chats.openCursor(id);
      for (let cursor; (cursor = await settled(request)); cursor.continue()) visit(cursor.value);
    });
  }

  /** The record as it is, readable or not, and its files' `blobs` by id. */
  get(id) {
    return this.#transact("readonly", async (chats, files) => {
      const [record, keys, blobs] = await Promise.all([chats.get(id), files.getAllKeys(filesOf(id)), files.getAll(filesOf(id))].map(settled));
      return { record, blobs: new Map(keys.map(([, file], at) => [file, blobs[at]])) };
    });
  }

  /**
   * Write a chat's unsaved changes over what is stored, and give the result; null if the chat has been deleted.
   * A record that cannot be read throws, and stays as it is.
   */
  sync(chat) {
    const { id } = chat;
    return this.#transact("readwrite", async (chats, files) => {
      const [found, keys] = await Promise.all([chats.get(id), files.getAllKeys(filesOf(id))].map(settled));
      if (!found && chat.stored && chat.record.messages.length) return null;
      const lost = chat.stored ? { ...newChat(chat.record.settings), id } : chat.record;
      const merged = chat.over(found ? readChat(found) : lost);
      const writes = chat.unsaved.size > 0;

      const blobs = new Map(attachmentsOf(chat.record).map((attachment) => [attachment.id, attachment.blob]));
      const held = new Set(keys.map(([, file]) => file));
      await Promise.all([...held].map(async (file) => blobs.get(file) ?? blobs.set(file, await settled(files.get([id, file])))));
      const record = withBlobs(merged, blobs);
      if (!writes) return record;

      const used = new Map(attachmentsOf(record).map((attachment) => [attachment.id, attachment.blob]));
      for (const [file, blob] of used) if (blob && !held.has(file)) files.put(blob, [id, file]);
      for (const file of held) if (!used.has(file)) files.delete([id, file]);
      if (isBlank(record)) chats.delete(id);
      else chats.put(withoutBytes(record));
      return record;
    });
  }

  delete(id) {
    return this.#transact("readwrite", (chats, files) => Promise.all([chats.delete(id), files.delete(filesOf(id))].map(settled)));
  }
}
