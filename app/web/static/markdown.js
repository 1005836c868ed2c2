// The blocks of the Markdown that models write. A reply is cut off anywhere while it streams, so nothing is an error.

import { copyButton, element, patchChildren } from "./dom.js";
import { inline } from "./markdown-inline.js";

const MAX_DEPTH = 12;
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})(.*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)]) +/;

/** Bring `container` up to date with `text`. */
export function renderMarkdown(container, text) {
  patchChildren(container, blocks(text.split(/\r\n?|\n/), 0));
}

function blocks(lines, depth) {
  if (depth > MAX_DEPTH) return [element("p", {}, lines.join("\n"))];
  const made = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [block, next] = (readerFor(lines, at) ?? paragraph)(lines, at, depth);
    made.push(block);
    at = next;
  }
  return made;
}

/** A reader takes the lines and where its block starts, and returns the element and where the next block starts. */
function readerFor(lines, at) {
  const line = lines[at];
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && isTableRule(lines[at + 1], cells(line).length)) return table;
  return null;
}

/** The first line after `start` that does not belong. */
function endOf(lines, start, belongs) {
  let end = start + 1;
  while (end < lines.length && belongs(lines[end], end)) end++;
  return end;
}

const spaced = (line) => line.replace(/^\t+/, (tabs) => "    ".repeat(tabs.length));
const indentOf = (line) => spaced(line).search(/[^ ]|$/);
const dedent = (line, width) => (width ? spaced(line).slice(Math.min(width, indentOf(line))) : line);

function paragraph(lines, start) {
  const end = endOf(lines, start, (line, at) => line.trim() && !readerFor(lines, at));
  const text = lines.slice(start, end).map((line) => line.trim());
  return [element("p", { dir: "auto" }, inline(text.join("\n"))), end];
}

function heading(lines, start) {
  const [, marks, text] = HEADING.exec(lines[start]);
  return [element(`h${marks.length}`, { dir: "auto" }, inline(text)), start + 1];
}

function code(lines, start) {
  const [, indent, fence, language] = FENCE.exec(lines[start]);
  const closing = new RegExp(`^\\s*${fence[0]}{${fence.length},}\\s*$`);
  const end = endOf(lines, start, (line) => !closing.test(line));
  const body = lines.slice(start + 1, end).map((line) => dedent(line, indent.length));
  const text = body.join("\n");
  const header = element("header", {}, element("span", {}, language.trim()), copyButton("Copy the code", () => text));
  return [element("div", { className: "code" }, header, element("pre", {}, element("code", {}, text))), end + 1];
}

function quote(lines, start, depth) {
  const end = endOf(lines, start, (line) => QUOTE.test(line));
  const inner = lines.slice(start, end).map((line) => line.replace(QUOTE, ""));
  return [element("blockquote", {}, blocks(inner, depth + 1)), end];
}

function list(lines, start, depth) {
  const isNumbered = (item) => /\d/.test(item[2]);
  const first = ITEM.exec(lines[start]);
  const made = isNumbered(first) ? element("ol", { start: parseInt(first[2]) }) : element("ul");
  let at = start;
  for (let item = first; item && isNumbered(item) === isNumbered(first); item = ITEM.exec(lines[at] ?? "")) {
    if (RULE.test(lines[at])) break;
    // Models indent loosely, so two spaces past the marker's own indent are enough to belong to an item.
    const end = endOf(lines, at, (line) => !line.trim() || indentOf(line) >= item[1].length + 2);
    const rest = lines.slice(at + 1, end).map((line) => dedent(line, item[0].length));
    made.append(element("li", {}, blocks([lines[at].slice(item[0].length), ...rest], depth + 1)));
    at = end;
  }
  return [made, at];
}

function cells(line) {
  const inner = line.trim().replace(/^\|/, "").replace(/(?<!\\)\|$/, "");
  return inner.split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
}

function isTableRule(line, width) {
  return line?.includes("|") && cells(line).length === width && cells(line).every((cell) => /^:?-+:?$/.test(cell));
}

function table(lines, start) {
  const end = endOf(lines, start + 1, (line) => line.includes("|"));
  const sides = cells(lines[start + 1]).map((cell) => (cell.endsWith(":") ? (cell[0] === ":" ? "center" : "right") : ""));
  const row = (tag, line) =>
    element("tr", {}, cells(line).map((cell, at) => element(tag, { className: sides[at] ?? "" }, inline(cell))));
  const head = element("thead", {}, row("th", lines[start]));
  const body = element("tbody", {}, lines.slice(start + 2, end).map((line) => row("td", line)));
  return [element("div", { className: "table" }, element("table", {}, head, body)), end];
}
