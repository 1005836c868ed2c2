// Small things that the page remembers: the theme, the key, the open chat and the last settings. Losing one is
// harmless, so a browser that refuses storage is not reported here.

const AREAS = ["sessionStorage", "localStorage"];

/** This tab's value, or else the last that any tab gave. */
export function recall(name) {
  for (const area of AREAS) {
    try {
      const text = window[area].getItem(`gemma-server.${name}`);
      if (text !== null) return JSON.parse(text);
    } catch {}
  }
  return null;
}

export function remember(name, value, { beyondThisTab = true } = {}) {
  for (const area of AREAS) {
    try {
      if (value === null || (area === "localStorage" && !beyondThisTab)) window[area].removeItem(`gemma-server.${name}`);
      else window[area].setItem(`gemma-server.${name}`, JSON.stringify(value));
    } catch {}
  }
}
