// Every element on the page is made here, from names and text nodes. Nothing is ever parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) made.append(child);
  return made;
}

/** Children that are unchanged stay, and with them a selection, the keyboard's focus or a click that has begun. */
export function patchChildren(container, fresh) {
  fresh.forEach((child, index) => {
    const old = container.children[index];
    if (!old) container.append(child);
    else if (!old.isEqualNode(child)) old.replaceWith(child);
  });
  while (container.children.length > fresh.length) container.lastChild.remove();
}

/** The children of a container, each made once for its key. */
export class KeyedList {
  #container;
  #onRemove;
  #children = new Map();

  constructor(container, onRemove = () => {}) {
    this.#container = container;
    this.#onRemove = onRemove;
  }

  /** `items` are pairs of a key and a function that makes its element. Gives the elements. */
  show(items) {
    const children = new Map(items.map(([key, make]) => [key, this.#children.get(key) ?? make()]));
    for (const [key, child] of this.#children) {
      if (children.has(key)) continue;
      child.remove();
      this.#onRemove(child);
    }
    this.#children = children;
    let next = this.#container.firstChild;
    for (const child of children.values()) {
      if (child === next) next = next.nextSibling;
      else this.#container.insertBefore(child, next);
    }
    return items.map(([key]) => children.get(key));
  }
}

/** Set an element's text, and hide it while it has none. */
export function say(target, text) {
  target.toggleAttribute("hidden", !text);
  if (target.textContent !== text) target.textContent = text;
}

export const isTouch = () => matchMedia("(pointer: coarse)").matches;

/** Make a change. If it takes away the element that has the focus, that goes to the one that `fallback` gives. */
export function keepingFocus(change, fallback = () => byId(isTouch() ? "scroller" : "prompt")) {
  const focused = document.activeElement;
  change();
  if (focused === document.body) return;
  const usable = focused.checkVisibility() && !focused.disabled;
  if (!usable) fallback().focus({ preventScroll: true });
  else if (document.activeElement === document.body) focused.focus({ preventScroll: true }); // It was moved.
}

export function icon(name) {
  const [svg, use] = ["svg", "use"].map((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag));
  use.setAttribute("href", `#${name}`);
  svg.append(use);
  return svg;
}

export function iconButton(name, label, onclick) {
  return element("button", { type: "button", className: "icon", title: label, ariaLabel: label, onclick }, icon(name));
}

export function copyButton(label, text) {
  const button = iconButton("copy", label, async () => {
    try {
      await navigator.clipboard.writeText(text());
    } catch {
      // Over plain HTTP to another machine there is no clipboard API.
      const field = document.body.appendChild(element("textarea", { value: text(), className: "unseen" }));
      field.select();
      const copied = document.execCommand("copy");
      field.remove();
      button.focus();
      if (!copied) return notify("copy", "The browser would not let this page copy.");
    }
    button.querySelector("use").setAttribute("href", "#tick");
    setTimeout(() => button.querySelector("use").setAttribute("href", "#copy"), 1200);
  });
  return button;
}

/**
 * Show a notice, with any `action`, until it is dismissed or replaced by another on the same topic. Unless it is
 * `lasting`, it also goes when the next message is sent.
 */
export function notify(topic, text, { action, lasting = false } = {}) {
  dismiss(topic);
  const notice = element(
    "div",
    { className: lasting ? "notice lasting" : "notice" },
    element("span", {}, text),
    action && element("button", { onclick: () => action.run() }, action.label),
    iconButton("cross", "Dismiss", () => dismiss(topic)),
  );
  notice.dataset.topic = topic;
  byId("notices").append(notice);
  byId("notices").dispatchEvent(new Event("notice"));
  notice.scrollIntoView({ block: "nearest" });
}

export function dismiss(topic) {
  removeNotices((notice) => notice.dataset.topic === topic);
}

export function dismissStale() {
  removeNotices((notice) => !notice.classList.contains("lasting"));
}

function removeNotices(test) {
  keepingFocus(() => {
    for (const notice of [...byId("notices").children].filter(test)) notice.remove();
  });
}

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
