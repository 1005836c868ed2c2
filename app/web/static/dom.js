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

/** Show a notice until it is dismissed, or replaced by another on the same topic. */
export function notify(topic, text, action = null) {
  dismiss(topic);
  const notice = element(
    "div",
    { className: "notice" },
    element("span", {}, text),
    action && element("button", { onclick: () => action.run() }, action.label),
    iconButton("cross", "Dismiss", () => dismiss(topic)),
  );
  notice.dataset.topic = topic;
  byId("notices").append(notice);
}

export function dismiss(topic) {
  for (const notice of [...byId("notices").children]) if (notice.dataset.topic === topic) notice.remove();
}

export function download(name, blob) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
