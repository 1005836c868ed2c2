// The list of chats on the screen, and its search. It is one stop for Tab, and the arrow keys move within it.

import { KeyedList, byId, element, iconButton, keepingFocus, say } from "./dom.js";

export class ChatList {
  #list = byId("chats");
  #search = byId("search");
  #rows = new KeyedList(this.#list);
  #entries = [];
  #current = null;
  /** Where the open chat stood when it was last scrolled to. */
  #revealed = null;
  #actions;

  /** `actions` has `open`, `rename`, `download` and `delete`, and each is given a chat's id. */
  constructor(actions) {
    this.#actions = actions;
    this.#search.oninput = () => this.#draw();
    this.#list.onkeydown = (event) => this.#move(event);
    this.#list.addEventListener("focusin", ({ target }) => this.#makeTabStop(target.closest("li")));
    new ResizeObserver(() => this.#reveal()).observe(this.#list); // It has no size while the sidebar is closed.
  }

  /** Each entry has an `id`, a `title`, `updated`, the `texts` to search, and any `state` or `trouble`. */
  show(entries, current) {
    this.#entries = entries.toSorted((a, b) => b.updated - a.updated);
    this.#current = current;
    this.#draw();
  }

  #draw() {
    const words = folded(this.#search.value).split(/\s+/).filter(Boolean);
    const found = this.#entries.filter((entry) => matches(entry, words));
    byId("no-match").hidden = found.length > 0 || !words.length;

    const focusedAt = [...this.#list.children].findIndex((row) => row.contains(document.activeElement));
    const neighbor = () => this.#list.children[Math.min(focusedAt, found.length - 1)]?.firstChild ?? byId("new-chat");
    keepingFocus(() => {
      const rows = this.#rows.show(found.map(({ id }) => [id, () => this.#row(id)]));
      found.forEach((entry, at) => this.#update(rows[at], entry));
    }, neighbor);

    const at = found.findIndex(({ id }) => id === this.#current);
    this.#makeTabStop(this.#list.querySelector("li:focus-within") ?? this.#list.children[Math.max(at, 0)]);
    const place = `${this.#current} ${at}`;
    if (place !== this.#revealed) this.#reveal();
    this.#revealed = place;
  }

  #row(id) {
    const actions = this.#actions;
    const details = element("small", {}, element("span"), element("time"));
    return element(
      "li",
      {},
      element("button", { className: "open", onclick: () => actions.open(id) }, element("span", { className: "title", dir: "auto" }), details),
      iconButton("pen", "Rename", () => actions.rename(id)),
      iconButton("down", "Download", () => actions.download(id)),
      iconButton("bin", "Delete", () => actions.delete(id)),
    );
  }

  #update(row, { id, title, updated, state, trouble }) {
    const isCurrent = id === this.#current;
    const drawn = JSON.stringify([title, updated, state, trouble, isCurrent]);
    if (row.dataset.drawn === drawn) return;
    row.dataset.drawn = drawn;

    const [open, ...buttons] = row.children;
    const [note, time] = open.lastChild.children;
    say(open.firstChild, title);
    say(note, trouble || state || "");
    say(time, updated ? when(updated) : "");
    note.className = trouble ? "trouble" : "state";
    const ariaDescription = `${note.textContent} ${time.textContent}`;
    Object.assign(open, { title, ariaLabel: title, ariaDescription, ariaCurrent: isCurrent ? "true" : null });
    for (const button of buttons) button.ariaLabel = `${button.title} ${title}`;
  }

  #makeTabStop(row) {
    for (const button of this.#list.querySelectorAll("button")) {
      const index = button.parentNode === row ? 0 : -1;
      if (button.tabIndex !== index) button.tabIndex = index;
    }
  }

  #move(event) {
    const row = event.target.closest("li");
    const targets = { ArrowUp: row?.previousSibling, ArrowDown: row?.nextSibling, Home: this.#list.firstChild, End: this.#list.lastChild };
    if (!targets[event.key]) return;
    event.preventDefault();
    targets[event.key].firstChild.focus();
  }

  #reveal() {
    this.#list.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
  }
}

const folded = (text) => text.normalize().toLowerCase();

function matches({ title, texts }, words) {
  if (!words.length) return true;
  const all = folded([title, ...texts].join("\n"));
  return words.every((word) => all.includes(word));
}

function when(time) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
  return date.toLocaleString(undefined, { year, month: "short", day: "numeric", hour: "numeric", minute: "2-digit" });
}
