// Markdown as models write it. markdown-it parses, and its tokens become elements, so nothing is parsed as HTML.

import { copyButton, element, patchChildren } from "./dom.js";
import MarkdownIt from "./markdown-it.esm.min.mjs";

const MAX_DEPTH = 32;
// TeX and names such as __init__ keep their stars, underscores and backslashes. The bounds keep the search linear.
const VERBATIM = /\$\$[^]{1,1000}?\$\$|\\\([^]{1,1000}?\\\)|\\\[[^]{1,1000}?\\\]|\$[^\s$\d*](?:[^$\n]{0,200}[^\s$])?\$(?!\d)|__\w{1,100}__/y;
const LINE_BREAK = /<br ?\/?>/y; // A table's cell has no other way to break a line.

const parser = new MarkdownIt({ html: false, linkify: true });
parser.validateLink = (href) => /^(https?:\/\/|mailto:)/i.test(href);
parser.linkify.set({ fuzzyLink: false, fuzzyEmail: false }); // main.py is no address.
// The first would hide a source listed as "[1]: https://...". The second would make a heading of a line above "=" or "-".
parser.disable(["reference", "lheading"]);
parser.inline.ruler.before("escape", "verbatim", inlineRule(VERBATIM, "text"));
parser.inline.ruler.before("escape", "line_break", inlineRule(LINE_BREAK, "hardbreak"));

// markdown-it drops blocks that are nested too deeply. Show them as a paragraph instead.
const paragraph = parser.block.ruler.getRules("").at(-1);
parser.block.ruler.before("table", "too_deep", (state, ...lines) => state.level >= MAX_DEPTH && paragraph(state, ...lines));

// Two departures from CommonMark: 2*3*4 has no emphasis, and **注意：**这 is bold although no space follows the colon.
parser.inline.State = class extends parser.inline.State {
  scanDelims(start, canSplitWord) {
    const run = super.scanDelims(start, canSplitWord);
    if (this.src[start] !== "*") return run;
    const before = this.src[start - 1] ?? " ";
    const after = this.src[start + run.length] ?? " ";
    if (run.length === 1 && /\w/.test(before)) return { ...run, can_open: false };
    if (run.length === 2) return { ...run, can_open: /\S/.test(after), can_close: /\S/.test(before) };
    return run;
  }
};

/** Bring `container` up to date with `text`, which may be cut off anywhere. */
export function renderMarkdown(container, text) {
  patchChildren(container, build(parser.parse(text, {})));
}

/** A markdown-it rule that makes one token of whatever the sticky `pattern` matches. */
function inlineRule(pattern, type) {
  return (state, silent) => {
    pattern.lastIndex = state.pos;
    const match = pattern.exec(state.src);
    if (!match || pattern.lastIndex > state.posMax) return false;
    if (!silent) state.push(type, "", 0).content = match[0];
    state.pos = pattern.lastIndex;
    return true;
  };
}

/** The nodes for a flat list of tokens, in which `nesting` is 1 for an opening tag and -1 for a closing one. */
function build(tokens) {
  const root = element("div");
  const open = [root];
  for (const token of tokens) {
    const parent = open.at(-1);
    if (token.nesting === -1) {
      open.pop();
    } else if (token.nesting === 0) {
      for (const node of leaf(token)) parent.append(node);
    } else if (open.length > 2 * MAX_DEPTH) {
      open.push(parent); // Emphasis can nest without limit, and a browser's layout cannot.
    } else {
      const made = branch(token);
      parent.append(token.tag === "table" ? element("div", { className: "table" }, made) : made);
      open.push(made);
    }
  }
  for (const anchor of root.querySelectorAll("a")) if (!anchor.textContent) anchor.append(anchor.title);
  return [...root.childNodes];
}

function branch(token) {
  switch (token.type) {
    case "link_open":
      return link(token.attrGet("href"));
    case "paragraph_open":
    case "heading_open":
      return element(token.tag, { dir: "auto" });
    case "ordered_list_open":
      return element("ol", { start: token.attrGet("start") ?? 1 });
    case "th_open":
    case "td_open":
      // The content security policy allows no style attribute.
      return element(token.tag, { className: token.attrGet("style")?.replace("text-align:", "") ?? "" });
    default:
      return element(token.tag);
  }
}

function leaf(token) {
  switch (token.type) {
    case "inline":
      return build(token.children);
    case "fence":
    case "code_block":
      return [codeBlock(token.content.replace(/\n$/, ""), token.info.trim())];
    case "code_inline":
      return [element("code", {}, token.content)];
    case "image":
      // Fetching it could carry the chat to its host, so it becomes a link.
      return [link(token.attrGet("src"), build(token.children))];
    case "softbreak":
    case "hardbreak":
      return [element("br")];
    case "hr":
      return [element("hr")];
    default:
      return [token.content];
  }
}

function link(href, label = []) {
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}

function codeBlock(text, language) {
  const header = element("header", {}, element("span", {}, language), copyButton("Copy the code", () => text));
  return element("div", { className: "code" }, header, element("pre", {}, element("code", {}, text)));
}
