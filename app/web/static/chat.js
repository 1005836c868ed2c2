// A chat in this tab. All that a person has typed or been told is in its record, the draft too, and only `change`
// alters that: so whatever is on the screen is being saved, and no message is ever written over another.

import { NO_DRAFT, attachmentsOf, inWriting, isBlank, isEmpty, newId } from "./format.js";

const MESSAGE = "#";
const SETTING = "settings.";

export class Chat {
  record;
  /** Whether the database has held it. If it no longer does, another tab has deleted it. */
  stored;
  deleted = false;
  /** What the database has yet to get: fields, MESSAGE + an id, and SETTING + a name. A value marks one change. */
  unsaved = new Map();
  /** The Reply that is being written, and the Recording that is being made. */
  live = null;
  recording = null;
  /** What the last request had to leave out: its Selection's `cut`. */
  cut = null;
  /** If the last question got no reply: the `text` that says why, and the id of any `file` that is to blame. */
  failure = null;
  #savedFiles;
  #changed;

  /** `changed(chat, hurry)` follows each change. */
  constructor(record, stored, changed) {
    this.record = record;
    this.stored = stored;
    this.#changed = changed;
    this.#savedFiles = new Set(stored ? fileIds(record) : []);
  }

  get id() {
    return this.record.id;
  }

  get title() {
    return chatTitle(this.record);
  }

  /** Set fields, and add or update a `message`. Keystrokes and tokens are in no `hurry` to be saved. */
  change({ message, ...fields }, { hurry = true } = {}) {
    this.record = { ...this.record, ...fields };
    for (const key of Object.keys(fields)) this.unsaved.set(key, Symbol());
    if (message) {
      this.record.messages = [...byId(this.record.messages).set(message.id, message).values()];
      this.unsaved.set(MESSAGE + message.id, Symbol());
    }
    this.#changed(this, hurry);
  }

  configure(name, value) {
    this.record = { ...this.record, settings: { ...this.record.settings, [name]: value } };
    this.unsaved.set(SETTING + name, Symbol());
    this.change(name === "system" ? { own_system: true } : {});
  }

  /** `saved`, which another tab may have changed, with this tab's unsaved changes. */
  over(saved) {
    const record = { ...saved, settings: { ...saved.settings } };
    const [messages, ours] = [byId(saved.messages), byId(this.record.messages)];
    const removed = new Set();
    for (const key of this.unsaved.keys()) {
      if (key.startsWith(SETTING)) {
        const name = key.slice(SETTING.length);
        record.settings[name] = this.record.settings[name];
      } else if (key.startsWith(MESSAGE)) {
        const id = key.slice(MESSAGE.length);
        if (ours.has(id)) messages.set(id, ours.get(id));
        else removed.add(id);
      } else {
        record[key] = this.record[key];
      }
    }
    return { ...record, messages: without([...messages.values()], removed) };
  }

  /** The database holds `saved`, which includes the changes that were `saving`. */
  synced(saved, saving) {
    for (const [key, mark] of saving) if (this.unsaved.get(key) === mark) this.unsaved.delete(key);
    this.record = this.over(saved);
    this.stored = !isBlank(saved);
    this.#savedFiles = new Set(fileIds(saved));
  }

  /** Whether it has a file or a sound that closing the tab would lose. */
  get hasUnsavedFiles() {
    return this.recording !== null || fileIds(this.record).some((id) => !this.#savedFiles.has(id));
  }

  /** The messages from the first down to this one. */
  path(id) {
    const [messages, path] = [byId(this.record.messages), []];
    for (let message = messages.get(id); message; message = messages.get(message.parent)) path.push(message);
    return path.reverse();
  }

  /** The messages to show. */
  get thread() {
    return this.live ? [...this.path(this.live.message.parent), this.live.message] : this.#branch;
  }

  /** Down to `current`, and from there the version of each message that was last shown, or else the latest. */
  get #branch() {
    const { messages, current, chosen } = this.record;
    const preferred = [...messages, ...messages.filter(({ id }) => chosen.includes(id))];
    const next = new Map(preferred.map((message) => [message.parent, message]));
    const branch = this.path(current);
    for (let message; (message = next.get(branch.at(-1)?.id ?? null)); ) branch.push(message);
    return branch;
  }

  /** Show the branch with this message, and remember the way through the one that is left. */
  moveTo(id, changes = {}) {
    const versions = Map.groupBy(this.record.messages, ({ parent }) => parent);
    const chosen = new Set(this.record.chosen);
    for (const message of this.#branch) {
      const siblings = versions.get(message.parent);
      for (const sibling of siblings) chosen.delete(sibling.id);
      if (siblings.length > 1) chosen.add(message.id);
    }
    this.change({ ...changes, current: id, chosen: [...chosen] });
  }

  /** The field that the composer shows: an edit, for which the draft waits, or the draft. */
  get box() {
    return this.record.edit ? "edit" : "draft";
  }

  get writing() {
    return this.record[this.box];
  }

  write(changes, options) {
    this.change({ [this.box]: { ...this.writing, ...changes } }, options);
  }

  /** Add a file to the `box` that was open when it was begun, in place of the one with the id `replaced`. */
  attach(file, box, replaced = null) {
    const field = this.record[box] ? box : "draft";
    const others = this.record[field].attachments.filter(({ id }) => id !== replaced);
    this.change({ [field]: { ...this.record[field], attachments: [...others, file] } });
  }

  beginEdit(message) {
    const { id, text, attachments = [] } = inWriting(message);
    this.change({ edit: { of: id, text, attachments } });
  }

  /** The question that the edit will be a version of. In another branch it is the one in that place, if any is. */
  get edited() {
    const { edit } = this.record;
    const depth = edit ? this.path(edit.of).length : 0;
    return depth ? this.thread.slice(depth - 1).find(({ role }) => role === "user") : undefined;
  }

  /** Whether the edit differs from its message. */
  get editHasWork() {
    const { edit } = this.record;
    const message = this.path(edit.of).at(-1);
    const content = ({ text, attachments = [] }) => JSON.stringify([text, attachments.map(({ id }) => id)]);
    return !message || content(edit) !== content(inWriting(message));
  }

  /** Make a `question` of what the composer holds. `takeBack` undoes that, and removes the reply whose id it is given. */
  submit() {
    const { edit, title } = this.record;
    const { text, attachments } = this.writing;
    const shown = this.thread.at(-1)?.id ?? null;
    const parent = this.edited ? this.edited.parent : shown;
    const question = { id: newId(), parent, role: "user", text: text.trim() ? text : "", attachments };
    const emptied = edit ? { edit: null } : { draft: NO_DRAFT };
    this.moveTo(question.id, { ...emptied, message: question, title: title || titleOf(question), updated: Date.now() });

    const takeBack = (reply) => {
      const removed = new Set([question.id, reply].filter(Boolean));
      const messages = without(this.record.messages, removed);
      if (messages.some(({ id }) => id === question.id)) return; // Another tab has gone on from it.
      this.record = { ...this.record, messages };
      for (const id of removed) this.unsaved.set(MESSAGE + id, Symbol());
      const restored = edit ? { edit } : { draft: joined(question, this.record.draft) };
      if (this.record.title === titleOf(question)) restored.title = title;
      this.change({ ...restored, current: shown });
    };
    return { question, takeBack };
  }

  /** Note what was said in one of a message's files. */
  transcribed(messageId, fileId, transcript) {
    const before = this.path(messageId).at(-1);
    if (!before) return;
    const attachments = before.attachments.map((file) => (file.id === fileId ? { ...file, transcript } : file));
    const message = { ...before, attachments };
    const gaveTitle = before === this.record.messages[0] && this.record.title === titleOf(before);
    this.change(gaveTitle ? { message, title: titleOf(message) } : { message });
  }
}

const byId = (messages) => new Map(messages.map((message) => [message.id, message]));
const fileIds = (record) => attachmentsOf(record).map(({ id }) => id);

/** A message stays as long as another follows it. */
function without(messages, removed) {
  const kept = [];
  const parents = new Set();
  for (const message of messages.toReversed()) {
    if (removed.has(message.id) && !parents.has(message.id)) continue;
    kept.push(message);
    parents.add(message.parent);
  }
  return kept.reverse();
}

/** The next message may have been begun while a question was out. */
function joined(question, draft) {
  const text = [question.text, draft.text].filter(Boolean).join("\n\n");
  return { text, attachments: [...question.attachments, ...draft.attachments] };
}

export function chatTitle({ title, draft, settings }) {
  return title || titleOf(draft) || shortened(settings.system ?? "", 80) || "Untitled";
}

function titleOf(message) {
  return isEmpty(message) ? "" : shortened(inWriting(message).text.trim() || message.attachments[0].name, 80);
}

/** On one line, and never cut between a letter and its marks. */
export function shortened(text, letters) {
  const line = text.trim().slice(0, 1000).replace(/\s+/g, " ");
  return Array.from(new Intl.Segmenter().segment(line), ({ segment }) => segment).slice(0, letters).join("");
}
