// Files as attachments, and attachments on the screen.

import { element, icon } from "./dom.js";
import { newId } from "./format.js";

// Browsers give no type for a format that the system does not know. The server reads these all the same.
const EXTENSIONS = {
  image: ["png", "jpg", "jpeg", "webp", "gif", "heic", "heif", "avif", "tif", "tiff", "bmp"],
  audio: ["wav", "mp3", "m4a", "aac", "flac", "ogg", "oga", "opus"],
  video: ["mp4", "webm", "mov", "mkv", "avi"],
};
const WORD = "application/vnd.openxmlformats-officedocument.wordprocessingml.document";

export const isOffered = (kind, config) => kind === "document" || config.modalities.includes(kind);
export const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumSignificantDigits: 3 })} MB`;

/** Throws, with the reason, for a file that the server would not take. */
export async function readAttachment(file, config) {
  if (!file.size) throw new Error("it is empty.");
  let { kind, type } = await classify(file);
  if (kind === "video" && !isOffered(kind, config) && isOffered("audio", config)) kind = "audio"; // Its sound, then.
  if (!isOffered(kind, config)) throw new Error(`this server takes no ${kind}.`);
  const room = config.max_body_bytes * 0.75; // Base64 adds a third.
  if (file.size > room) throw new Error(`it is ${megabytes(file.size)}, and the server takes ${megabytes(room)}.`);
  // A copy, since the file on the disk may change.
  const blob = await new Response(file.stream()).blob();
  return { id: newId(), kind, name: file.name, blob: blob.slice(0, blob.size, type) };
}

async function classify(file) {
  const [extension, type] = [file.name.split(".").pop().toLowerCase(), file.type.split(";")[0]];
  if (extension === "pdf" || type === "application/pdf") return { kind: "document", type: "application/pdf" };
  if (extension === "docx" || type === WORD) return { kind: "document", type: WORD };
  const kinds = Object.keys(EXTENSIONS);
  const named = kinds.find((kind) => EXTENSIONS[kind].includes(extension));
  // Source code has any name, and systems take TypeScript for a video. But only UTF-16, after its mark, has zero bytes.
  const head = new Uint8Array(await file.slice(0, 4096).arrayBuffer());
  if (!named && (!head.includes(0) || head[0] + head[1] === 0xff + 0xfe)) return { kind: "document", type: "text/plain" };
  const kind = kinds.find((kind) => type.startsWith(`${kind}/`)) ?? named;
  if (!kind) throw new Error("it is not an image, a sound, a video, a PDF, a Word (DOCX) file or text.");
  return { kind, type };
}

/** A list item with the file's name, which gives way to a picture or a player once the browser has read the format. */
export function preview({ kind, name, blob, refused }, ...controls) {
  const label = element("span", { className: "file" }, icon("clip"), name, refused && element("small", {}, "Refused, so it is not sent"));
  const item = element("li", {}, label, controls);
  if (!blob || refused || kind === "document") return item;
  // Opened in a tab of its own, an SVG or HTML blob would be a document of this origin.
  const safe = /^(image(?!\/svg)|audio|video)\/[\w.-]+$/.test(blob.type);
  const src = (item.dataset.src = URL.createObjectURL(safe ? blob : blob.slice(0, blob.size, "application/octet-stream")));
  const player = (tag) => element(tag, { controls: true, preload: "metadata", ariaLabel: name, title: name, src });
  const shown = kind === "image" ? element("img", { alt: name, title: name, src }) : player(kind);
  shown.onload = shown.onloadedmetadata = () => label.replaceWith(shown.videoWidth === 0 ? player("audio") : shown);
  return item;
}

/** Free the previews inside an element that is about to go. */
export function release(container) {
  for (const item of container.querySelectorAll("[data-src]")) URL.revokeObjectURL(item.dataset.src);
}
