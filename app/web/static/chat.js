// A chat in this tab. All that a person has typed or been told is in its record, the draft too, and only `change`
// alters that: so whatever is on the screen is being saved, and no message is ever written over another.

import { NO_DRAFT, attachmentsOf, inWriting, isBlank, isEmpty, newId } from "./format.js";

export class Chat {
  record;
  /** Whether the database has held it. If it no longer does, another tab has deleted it. */
  stored;
  deleted = false;
  /** What the database has yet to get: names of fields, and "#" + the ids of messages. A value marks one change. */
  unsaved = new Map();
  /** The Reply that is being written. */
  live = null;
  /** Where the last request began, if the chat has outgrown the model: a message's `id`, and that `context`. */
  window = null;
  #savedFiles;
  #changed;

  /** `changed(chat, hurry)` follows each change. */
  constructor(record, stored, changed) {
    [this.record, this.stored, this.#changed] = [record, stored, changed];
    this.#savedFiles = new Set(stored ? fileIds(record) : []);
  }

  get id() {
    return this.record.id;
  }

  get title() {
    return this.record.messages.length ? this.record.title : titleOf(this.record.draft);
  }

  /** Set fields, and add or update a `message`. Keystrokes and tokens are in no `hurry` to be saved. */
  change({ message, ...fields }, { hurry = true } = {}) {
    const messages = message ? [...byId(this.record.messages).set(message.id, message).values()] : this.record.messages;
    for (const key of [...Object.keys(fields), ...(message ? [`#${message.id}`] : [])]) this.unsaved.set(key, Symbol());
    this.record = { ...this.record, messages, ...fields };
    this.#changed(this, hurry);
  }

  /** `saved`, which another tab may have changed, with this tab's unsaved changes. */
  over(saved) {
    const [messages, ours] = [byId(saved.messages), byId(this.record.messages)];
    const fields = {};
    for (const key of this.unsaved.keys()) {
      const id = key.slice(1);
      if (!key.startsWith("#")) fields[key] = this.record[key];
      else if (ours.has(id)) messages.set(id, ours.get(id));
      else if (!saved.messages.some(({ parent }) => parent === id)) messages.delete(id);
    }
    return { ...saved, ...fields, messages: [...messages.values()] };
  }

  /** The database holds `saved`, which includes the changes that were `saving`. */
  synced(saved, saving) {
    for (const [key, mark] of saving) if (this.unsaved.get(key) === mark) this.unsaved.delete(key);
    [this.record, this.stored, this.#savedFiles] = [this.over(saved), !isBlank(saved), new Set(fileIds(saved))];
  }

  get hasUnsavedFiles() {
    return fileIds(this.record).some((id) => !this.#savedFiles.has(id));
  }

  /** The messages from the first down to this one. */
  path(id) {
    const [messages, path] = [byId(this.record.messages), []];
    for (let message = messages.get(id); message; message = messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** The messages to show: down to `current`, and from there the latest version of each. */
  get thread() {
    if (this.live) return [...this.path(this.live.message.parent), this.live.message];
    const thread = this.path(this.record.current);
    const latest = new Map(this.record.messages.map((message) => [message.parent, message]));
    for (let next; (next = latest.get(thread.at(-1)?.id ?? null)); ) thread.push(next);
    return thread;
  }

  /** What the composer holds: an edit, for which the draft waits, or the draft. */
  get writing() {
    return this.record.edit ?? this.record.draft;
  }

  write(changes, options) {
    this.change({ [this.record.edit ? "edit" : "draft"]: { ...this.writing, ...changes } }, options);
  }

  beginEdit(message) {
    const { id, text, attachments = [] } = inWriting(message);
    this.change({ edit: { of: id, text, attachments } });
  }

  /** Add a message of the user's, and give it. */
  addQuestion({ text, attachments }, parent = this.thread.at(-1)?.id ?? null, fields = {}) {
    const message = { id: newId(), parent, role: "user", text: text.trim() ? text : "", attachments };
    const title = this.record.messages.length ? this.record.title : titleOf(message);
    this.change({ ...fields, message, title, current: message.id, updated: Date.now() });
    return message;
  }

  /** Make a `question` of what the composer holds. `takeBack(attachments)` undoes that. */
  submit() {
    const [{ edit }, shown] = [this.record, this.thread.at(-1)?.id ?? null];
    const question = this.addQuestion(this.writing, this.path(edit?.of).at(-1)?.parent, edit ? { edit: null } : { draft: NO_DRAFT });
    const takeBack = (attachments) => {
      const { draft, messages } = this.record;
      if (messages.some(({ parent }) => parent === question.id)) return; // Another tab has gone on from it.
      this.record = { ...this.record, messages: messages.filter(({ id }) => id !== question.id) };
      this.unsaved.set(`#${question.id}`, Symbol());
      if (edit) return this.change({ current: shown, edit: { ...edit, attachments } });
      // The next message may have been begun meanwhile.
      const text = [question.text, draft.text].filter(Boolean).join("\n\n");
      this.change({ current: shown, draft: { text, attachments: [...attachments, ...draft.attachments] } });
    };
    return { question, takeBack };
  }
}

const byId = (messages) => new Map(messages.map((message) => [message.id, message]));
const fileIds = (record) => attachmentsOf(record).map(({ id }) => id);

export function titleOf(message) {
  if (isEmpty(message)) return "";
  return [...(inWriting(message).text.trim() || message.attachments[0].name).slice(0, 400).replace(/\s+/g, " ")].slice(0, 80).join("");
}
