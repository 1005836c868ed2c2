// The server's refusals advise a programmer. Here they become advice for someone who has only this page.

import { SAMPLING } from "./settings.js";

const MUTE = "choose “Send videos without sound” in the settings";
const REASONS = new Map([
  ["unusable_soundtrack", `its sound cannot be used. To send only the pictures, ${MUTE}`],
  ["unknown_file_type", "it is not an image, a sound, a video, a PDF, a Word (DOCX) file or text. Save it as one of those"],
  ["unknown_text_encoding", "its letters cannot be read for certain. Open it, choose “Save as”, and pick UTF-8 as the encoding"],
]);

/** Why the server refused a file, without a full stop. */
export function whyRefused({ code, message, param }) {
  if (REASONS.has(code)) return REASONS.get(code);
  // The server's name for the part comes first, and may be followed by a page.
  const [, page] = param.split(", ");
  const reason = message.replace(param, "").replace(/^[\w.]*:? /, "").replace(/\.$/, "");
  return page ? `on ${page}, ${reason}` : reason;
}

/** The `message` for a question that was refused, and any `setting` that is to blame. `file` is the one at fault. */
export function explain(error, file, question, settings) {
  if (error.code === "context_length_exceeded") {
    if (file) return { message: fileTooLong(file, error.overflow ?? {}, question, settings) };
    if (settings.system?.length > question.text.length) {
      return { message: "The system prompt is too long for the model. Shorten it in the settings.", setting: "system" };
    }
    const fix = question.attachments?.length ? "Shorten it, or send fewer files." : "Shorten it, or send it in parts.";
    return { message: `This message is too long for the model. ${fix}` };
  }
  if (file) return { message: `${file.name} was refused: ${whyRefused(error)}.` };
  if (Object.hasOwn(SAMPLING, error.param)) {
    return { message: `${error.message.replaceAll(error.param, SAMPLING[error.param])} Change it in the settings.`, setting: error.param };
  }
  if (error.status === 413) return { message: "This message is larger than the server, or a proxy in front of it, takes. Send less at once." };
  return { message: error.message };
}

function fileTooLong(file, { pages, pages_that_fit: fit }, question, settings) {
  const crowded = question.attachments.length > 1;
  const sentences = [`${file.name} is too long for the model${crowded ? ", together with the other files" : ""}.`];
  if (fit) sentences.push(`Only ${fit} of its ${pages} pages ${fit === 1 ? "fits" : "fit"}.`);

  const fixes = [pages > 1 ? "Send fewer pages" : "Send a part of it"];
  if (crowded) fixes.push("remove a file");
  if (file.kind === "video" && !settings.mute_videos) fixes.push(MUTE);
  if (settings.system?.trim()) fixes.push("shorten the system prompt");
  return [...sentences, `${fixes.join(", or ")}.`].join(" ");
}
