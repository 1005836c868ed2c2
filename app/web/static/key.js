// The server's API key: asking for it, keeping it and forgetting it.

import { byId } from "./dom.js";
import { newId } from "./format.js";
import { allTabs, thisTab } from "./preferences.js";

export class ApiKey {
  value = thisTab.get("key") ?? allTabs.get("key");
  #asking = null;

  constructor() {
    byId("cancel-key").onclick = () => byId("key-dialog").close();
    addEventListener("storage", () => this.#catchUp());
    addEventListener("pageshow", () => this.#catchUp());
    this.#catchUp();
  }

  /** False if the user gives none. */
  ask() {
    this.#asking ??= this.#showDialog().finally(() => (this.#asking = null));
    return this.#asking;
  }

  /** In every tab. A new mark tells those too that are asleep or closed now, and come back later. */
  forget() {
    this.value = null;
    allTabs.set("key", null);
    allTabs.set("key-forgotten", newId());
    this.#catchUp();
  }

  #catchUp() {
    const mark = allTabs.get("key-forgotten");
    if (thisTab.get("key-forgotten") === mark) return;
    thisTab.set("key-forgotten", mark);
    thisTab.set("key", null);
    this.value = allTabs.get("key");
  }

  async #showDialog() {
    const dialog = byId("key-dialog");
    const { key, remember } = dialog.querySelector("form").elements;
    byId("wrong-key").hidden = !this.value;
    dialog.returnValue = "";
    dialog.showModal();
    await new Promise((resolve) => (dialog.onclose = resolve));
    const typed = key.value.trim();
    key.value = "";
    if (!dialog.returnValue) return false;
    this.value = typed;
    thisTab.set("key", typed);
    allTabs.set("key", remember.checked ? typed : null);
    return true;
  }
}
