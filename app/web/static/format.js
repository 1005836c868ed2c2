// The saved form of a chat, in the browser's database and in exported files. docs/chat-page.md describes it.
//
// Every later release must open version 1. To change the form, raise VERSION, upgrade older records in `readChat`, and
// add a fixture beside tests/ops/chat-v1.json. Fields that this release does not know are kept as they are.

export const VERSION = 1;
export const KINDS = ["image", "audio", "video"];

export class Unreadable extends Error {}

export function newId() {
  // crypto.randomUUID is missing over plain HTTP.
  return Array.from(crypto.getRandomValues(new Uint8Array(12)), (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export function newChat(settings) {
  return { version: VERSION, id: newId(), revision: 0, updated: Date.now(), title: "", settings, messages: [] };
}

/** The chat that `record` holds. Throws Unreadable, with the reason, unless all of it can be shown. */
export function readChat(record) {
  if (record?.version > VERSION) throw new Unreadable("A newer release saved it");
  if (record?.version !== VERSION) throw new Unreadable("It is not a saved chat");
  const sound =
    isText(record.id) &&
    isText(record.title) &&
    Number.isFinite(record.updated) &&
    Number.isInteger(record.revision) &&
    isSettings(record.settings) &&
    isListOf(record.messages, isMessage);
  if (!sound) throw new Unreadable("It is damaged");
  return record;
}

const isText = (value) => typeof value === "string";
const isObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);
const isListOf = (value, test) => Array.isArray(value) && value.every(test);
const absentOr = (value, test) => value === undefined || test(value);

export const isSettings = (settings) => isObject(settings) && absentOr(settings.system, isText);

function isMessage(message) {
  return (
    ["user", "assistant"].includes(message?.role) &&
    isText(message.text) &&
    ["reasoning", "ending", "error", "notice"].every((name) => absentOr(message[name], isText)) &&
    absentOr(message.stats, isObject) &&
    absentOr(message.attachments, (attachments) => isListOf(attachments, isAttachment))
  );
}

/** Only a data URI will do: the server would fetch a URL, or read a path, that an imported file had named. */
function isAttachment(attachment) {
  return KINDS.includes(attachment?.kind) && isText(attachment.name) && isText(attachment.data) && attachment.data.startsWith("data:");
}
