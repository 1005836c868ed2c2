// JSON that holds files, as data URIs. It is a Blob made piece by piece: as one string, a video would freeze the page.

import { newId } from "./format.js";

const PIECE_BYTES = 3 << 20; // A multiple of three, so that only the last piece of base64 is padded.

/** The JSON of `value` as strings, and between them each Blob that it holds. */
function pieces(value, indent) {
  const [blobs, mark] = [[], newId()];
  const marked = (_, item) => {
    if (!(item instanceof Blob)) return item;
    blobs.push(item);
    return `data:${item.type || "application/octet-stream"};base64,${mark}`;
  };
  return JSON.stringify(value, marked, indent).split(mark).flatMap((text, at) => (blobs[at] ? [text, blobs[at]] : [text]));
}

export function jsonSize(value) {
  return pieces(value).reduce((sum, piece) => sum + (piece instanceof Blob ? 4 * Math.ceil(piece.size / 3) : new Blob([piece]).size), 0);
}

export async function jsonBlob(value, indent) {
  const parts = [];
  for (const piece of pieces(value, indent)) {
    if (!(piece instanceof Blob)) parts.push(piece);
    else for (let at = 0; at < piece.size; at += PIECE_BYTES) parts.push(new Blob([await base64(piece.slice(at, at + PIECE_BYTES))]));
  }
  return new Blob(parts, { type: "application/json" });
}

export async function base64(blob) {
  const reader = new FileReader();
  reader.readAsDataURL(blob);
  await new Promise((resolve) => (reader.onloadend = resolve));
  if (reader.error) throw reader.error;
  return reader.result.slice(reader.result.indexOf(",") + 1);
}
