// The saved form of a chat, in the browser's database and in downloaded files.
// docs/development/formats.md describes it.
//
// Messages are a tree: an edit or a second answer stands beside the first and replaces nothing. Records are never
// changed in place. Every later release must open every version: raise VERSION, upgrade older records in `readChat`,
// and add a fixture beside tests/web/chat-v1.json. Fields that this release does not know are kept as they are.

export const VERSION = 3;
export const KINDS = ["image", "audio", "video", "document"];
export const NO_DRAFT = Object.freeze({ text: "", attachments: Object.freeze([]) });

export function newId() {
  // crypto.randomUUID is missing over plain HTTP.
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newChat(settings) {
  const empty = { title: "", own_system: false, messages: [], current: null, chosen: [], draft: NO_DRAFT, edit: null };
  return { version: VERSION, id: newId(), updated: Date.now(), settings, ...empty };
}

export const isEmpty = ({ text, attachments }) => !text.trim() && !attachments.length;

/** Whether nothing was typed in it, so that it is not worth a place in the list. */
export function isBlank({ messages, draft, settings, own_system }) {
  return !messages.length && isEmpty(draft) && !(own_system && settings.system?.trim());
}

/** A message with the speech that has been written down as its text, in place of the sound. */
export function inWriting(message) {
  const { text, attachments = [] } = message;
  const transcripts = attachments.map(({ transcript }) => transcript).filter(Boolean);
  if (!transcripts.length) return message;
  return { ...message, text: [text, ...transcripts].join(" ").trim(), attachments: attachments.filter(({ transcript }) => !transcript) };
}

/** The chat that `record` holds, in today's form. Throws, with the reason, unless all of it can be shown. */
export function readChat(record) {
  if (record?.version > VERSION) throw new Error("A newer release saved it");
  if (![1, 2, VERSION].includes(record?.version)) throw new Error("It is not a saved chat");
  if (!isListOf(record.messages, isMessage)) throw new Error("It is damaged");
  let chat = record;
  if (chat.version === 1) chat = fromVersion1(chat);
  if (chat.version === 2) chat = fromVersion2(chat);
  const sound =
    isText(chat.id) &&
    isText(chat.title) &&
    Number.isFinite(chat.updated) &&
    isSettings(chat.settings) &&
    isTree(chat.messages) &&
    isListOf(chat.chosen, isText) &&
    isDraft(chat.draft) &&
    (chat.edit === null || isDraft(chat.edit)) &&
    attachmentsOf(chat).every(({ id }) => isText(id));
  if (!sound) throw new Error("It is damaged");
  return chat;
}

/** Its messages were one list. The ids come from positions, so that every tab gives the same ones. */
function fromVersion1({ revision, ...record }) {
  const messages = record.messages.map((message, at) => ({
    ...message,
    id: `${at}`,
    parent: at ? `${at - 1}` : null,
    ...(message.attachments && { attachments: message.attachments.map((file, index) => ({ ...file, id: `${at}.${index}` })) }),
  }));
  return { ...record, version: 2, messages, current: null, draft: NO_DRAFT, edit: null };
}

/** It showed a title only once there was a message. */
function fromVersion2(record) {
  return { ...record, version: 3, title: record.messages.length ? record.title : "", own_system: false, chosen: [] };
}

export function attachmentsOf({ messages, draft, edit }) {
  return [...messages, draft, edit].flatMap((holder) => holder?.attachments ?? []);
}

/** `record`, with `change` applied to each attachment. */
export function mapAttachments(record, change) {
  const mapped = (holder) => (holder?.attachments ? { ...holder, attachments: holder.attachments.map(change) } : holder);
  return { ...record, messages: record.messages.map(mapped), draft: mapped(record.draft), edit: mapped(record.edit) };
}

export const withoutBytes = (record) => mapAttachments(record, ({ blob, data, ...attachment }) => attachment);

/** In memory an attachment has a `blob`: its `data` decoded, or else one from `blobs`, by id. */
export function withBlobs(record, blobs = new Map()) {
  return mapAttachments(record, ({ data, ...attachment }) => ({ ...attachment, blob: blobs.get(attachment.id) ?? (data && decoded(data)) }));
}

function decoded(uri) {
  const comma = uri.lastIndexOf(",");
  try {
    const text = atob(uri.slice(comma + 1));
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    return new Blob([bytes], { type: uri.slice("data:".length, comma).split(";")[0] });
  } catch {
    return new Blob([uri]); // Of no use to the model, but it is not ours to throw away.
  }
}

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isListOf = (value, test) => Array.isArray(value) && value.every(test);
const absentOr = (value, test) => value === undefined || test(value);
const isDraft = (draft) => isText(draft?.text) && isListOf(draft.attachments, isAttachment);

export const isSettings = (settings) => isObject(settings) && absentOr(settings.system, isText);

/** Parents come first, so there is no cycle. */
function isTree(messages) {
  const seen = new Set([null]);
  return messages.every(({ id, parent }) => isText(id) && !seen.has(id) && seen.has(parent) && seen.add(id));
}

function isMessage(message) {
  return (
    ["user", "assistant"].includes(message?.role) &&
    isText(message.text) &&
    ["reasoning", "ending", "error", "notice", "model"].every((name) => absentOr(message[name], isText)) &&
    absentOr(message.stats, isObject) &&
    absentOr(message.attachments, (attachments) => isListOf(attachments, isAttachment))
  );
}

function isAttachment(attachment) {
  const isUri = (data) => isText(data) && data.startsWith("data:");
  return KINDS.includes(attachment?.kind) && isText(attachment.name) && absentOr(attachment.transcript, isText) && absentOr(attachment.data, isUri);
}
