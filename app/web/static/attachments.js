// Files as attachments, and attachments on the screen.

import { element, icon, say } from "./dom.js";
import { newId } from "./format.js";

export const isOffered = (kind, config) => kind === "document" || config.modalities.includes(kind);
export const largestFile = (config) => config.max_body_bytes * 0.75; // Base64 adds a third.
export const megabytes = (bytes) => `${(bytes / 2 ** 20).toLocaleString("en", { maximumSignificantDigits: 3 })} MB`;

/** Throws, with the reason, for a file that the server would not take. `onProgress` is given the bytes read so far. */
export async function readAttachment(file, config, onProgress) {
  if (!file.size) throw new Error("it is empty.");
  const room = largestFile(config);
  if (file.size > room) throw new Error(`it is ${megabytes(file.size)}, and the server takes ${megabytes(room)}. Send a smaller one.`);
  let kind = await kindOf(file);
  if (kind === "video" && !isOffered(kind, config) && isOffered("audio", config)) kind = "audio"; // Its sound, then.
  if (!isOffered(kind, config)) throw new Error(`this server takes no ${kind}.`);

  let bytes = 0;
  const counter = new TransformStream({
    transform(chunk, output) {
      bytes += chunk.length;
      onProgress(bytes);
      output.enqueue(chunk);
    },
  });
  // A copy, since the file on the disk may change.
  const blob = await new Response(file.stream().pipeThrough(counter)).blob();
  return { id: newId(), kind, name: file.name, blob: blob.slice(0, blob.size, file.type.split(";")[0]) };
}

/** Whatever is not plainly media is a document, whose kind the server tells from its bytes. */
async function kindOf(file) {
  const [kind] = file.type.split("/");
  if (!["image", "audio", "video"].includes(kind)) return "document";
  // Systems take TypeScript for a video, and an SVG is text too. Text has no zero bytes, but for UTF-16 after its mark.
  const head = new Uint8Array(await file.slice(0, 4096).arrayBuffer());
  const isText = !head.includes(0) || head[0] + head[1] === 0xff + 0xfe;
  return isText ? "document" : kind;
}

export function chip(name, ...more) {
  return element("span", { className: "file", title: name }, icon("clip"), element("bdi", {}, name), more);
}

/** A list item with the file's name, which gives way to a picture or a player once the browser has read the format. */
export function preview({ kind, name, blob }, ...controls) {
  const label = chip(name);
  const item = element("li", {}, label, element("small", { hidden: true }), controls);
  if (!blob || kind === "document") return item;
  // Opened in a tab of its own, an SVG or HTML blob would be a document of this origin.
  const safe = /^(image(?!\/svg)|audio|video)\/[\w.-]+$/.test(blob.type);
  const src = (item.dataset.src = URL.createObjectURL(safe ? blob : blob.slice(0, blob.size, "application/octet-stream")));
  const player = (tag) => element(tag, { controls: true, preload: "metadata", ariaLabel: name, title: name, src });
  const shown = kind === "image" ? element("img", { alt: name, title: name, src }) : player(kind);
  shown.onload = shown.onloadedmetadata = () => label.replaceWith(shown.videoWidth === 0 ? player("audio") : shown);
  return item;
}

/** Say something under a preview, or with "" nothing. */
export function markPreview(item, text) {
  say(item.querySelector("small"), text);
}

/** Free the previews in an element that has gone. */
export function release(container) {
  for (const { dataset } of [container, ...container.querySelectorAll("[data-src]")]) {
    if (dataset.src) URL.revokeObjectURL(dataset.src);
  }
}
