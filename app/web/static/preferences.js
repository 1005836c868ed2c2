// Small things that the page remembers: the theme, the key, the open chat and the last settings. Losing one is
// harmless, so a browser that refuses storage is not reported here.

function area(storage) {
  return {
    get(name) {
      try {
        return JSON.parse(window[storage].getItem(`gemma-server.${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        if (value === null) window[storage].removeItem(`gemma-server.${name}`);
        else window[storage].setItem(`gemma-server.${name}`, JSON.stringify(value));
      } catch {}
    },
  };
}

export const thisTab = area("sessionStorage");
export const allTabs = area("localStorage");
