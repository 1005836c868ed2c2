// Files as attachments, and attachments on the screen.

import { element } from "./dom.js";
import { KINDS } from "./format.js";
import { megabytes } from "./server.js";

// Browsers give no type for a format that the system does not know. The server reads these all the same.
export const EXTENSIONS = {
  image: ["png", "jpg", "jpeg", "webp", "gif", "heic", "heif", "avif", "tif", "tiff", "bmp"],
  audio: ["wav", "mp3", "m4a", "aac", "flac", "ogg", "oga", "opus"],
  video: ["mp4", "webm", "mov", "mkv", "avi"],
};

/** Throws, with the reason, for a file that the server would not take. */
export async function readAttachment(file, config) {
  const extension = file.name.split(".").pop().toLowerCase();
  const kind =
    KINDS.find((kind) => file.type.startsWith(`${kind}/`)) ?? KINDS.find((kind) => EXTENSIONS[kind].includes(extension));
  if (!kind) throw new Error("it is not an image, a sound or a video.");
  if (!config.modalities.includes(kind)) throw new Error(`this server takes no ${kind}.`);
  if (!file.size) throw new Error("it is empty.");
  const room = config.max_body_bytes * 0.75; // Base64 adds a third.
  if (file.size > room) throw new Error(`it is ${megabytes(file.size)}, and the server takes ${megabytes(room)}.`);

  const reader = new FileReader();
  reader.readAsDataURL(new Blob([file], { type: file.type.split(";")[0] }));
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw reader.error;
  return { kind, name: file.name, data: reader.result };
}

/** A picture or a player; or the file's name, where the browser cannot show its format. */
export function preview({ kind, name, data }) {
  const label = element("span", { className: "file" }, name);
  const blob = decoded(data);
  if (!blob) return label;
  const shown = kind === "image" ? element("img", { alt: name }) : element(kind, { controls: true, ariaLabel: name });
  shown.onerror = () => {
    URL.revokeObjectURL(shown.src);
    shown.replaceWith(label);
  };
  return Object.assign(shown, { title: name, src: URL.createObjectURL(blob) });
}

/** Free the previews inside an element that is about to go. */
export function release(container) {
  for (const shown of container.querySelectorAll("[src^='blob:']")) URL.revokeObjectURL(shown.src);
}

function decoded(uri) {
  const comma = uri.indexOf(",");
  // Opened in a tab of its own, an SVG or HTML blob would be a document of this origin.
  const type = /^data:((?:image(?!\/svg)|audio|video)\/[\w.-]+);/.exec(uri.slice(0, comma))?.[1];
  try {
    const text = atob(uri.slice(comma + 1));
    const bytes = new Uint8Array(text.length);
    for (let at = 0; at < text.length; at++) bytes[at] = text.charCodeAt(at);
    return new Blob([bytes], { type: type ?? "application/octet-stream" });
  } catch {
    return null;
  }
}
