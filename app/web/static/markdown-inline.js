// Markdown within a block. HTML stays text, and an image becomes a link: fetching it could carry the chat to its host.

import { element } from "./dom.js";

const MAX_DEPTH = 6;

// At any position the first rule that matches wins. Spans are bounded, so that unclosed marks cost linear time.
const RULES = {
  code: /(?<!`)(?<ticks>`{1,8})(?!`)(?<source>[^]{1,1000}?)(?<!`)\k<ticks>(?!`)/,
  // TeX is left as written, so that its stars, underscores and backslashes survive.
  tex: /\$\$[^]{1,1000}?\$\$|\\\([^]{1,1000}?\\\)|\\\[[^]{1,1000}?\\\]|\$[^\s$\d*](?:[^$\n]{0,200}[^\s$])?\$(?!\d)/,
  escape: /\\[!-\/:-@\[-`\{-~]/,
  link: /!?\[(?<label>[^\[\]]{0,500})\]\((?<target>(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})(?: +"[^"]{0,200}")?\)/,
  url: /\bhttps?:\/\/(?:[^\s<>()*"`]|\([^\s<>()]{0,200}\)){1,2000}(?<![.,;:!?'\]])/,
  both: /\*\*\*(?![\s*])[^*]{1,1000}(?<!\s)\*\*\*/,
  strong: /\*\*(?!\s)[^]{1,1000}?(?<!\s)\*\*(?!\*)|(?<![\p{L}\p{N}_])__(?!\s)(?!\w+__)[^]{1,1000}?(?<!\s)__(?![\p{L}\p{N}_])/u,
  em: /(?<![\w*])\*(?![\s*])(?:[^*]|\*\*[^*]{1,200}\*\*){1,1000}?(?<!\s)\*(?!\*)|(?<![\p{L}\p{N}_])_(?![\s_])[^_]{1,1000}(?<!\s)_(?![\p{L}\p{N}_])/u,
  del: /~~(?!\s)[^]{1,1000}?(?<!\s)~~/,
  br: /\n|<br ?\/?>/,
};
const ANY = new RegExp(Object.entries(RULES).map(([name, rule]) => `(?<${name}>${rule.source})`).join("|"), "gu");

export function inline(text, depth = 0) {
  if (depth > MAX_DEPTH) return [text];
  const nodes = [];
  let at = 0;
  for (const match of text.matchAll(ANY)) {
    nodes.push(text.slice(at, match.index), span(match[0], match.groups, depth + 1));
    at = match.index + match[0].length;
  }
  return [...nodes, text.slice(at)];
}

function span(text, groups, depth) {
  const inside = (width) => inline(text.slice(width, -width), depth);
  if (groups.code) return element("code", {}, groups.source.replace(/^ (.*) $/, "$1"));
  if (groups.escape) return text[1];
  if (groups.link) return link(groups.target, groups.label ? inline(groups.label, depth) : groups.target) ?? text;
  if (groups.url) return link(text, text);
  if (groups.both) return element("strong", {}, element("em", {}, inside(3)));
  if (groups.strong) return element("strong", {}, inside(2));
  if (groups.em) return element("em", {}, inside(1));
  if (groups.del) return element("del", {}, inside(2));
  if (groups.br) return element("br");
  return text;
}

function link(href, label) {
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return null;
  return element("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
