// The settings dialog and the theme. Each change is saved as it is typed.

import { byId } from "./dom.js";
import { isSettings } from "./format.js";
import { allTabs } from "./preferences.js";

/** By their names in a request, with their labels. */
export const SAMPLING = { temperature: "Temperature", top_p: "Top p", top_k: "Top k", max_tokens: "Max tokens", seed: "Seed" };
const FIELDS = ["system", "mute_videos", ...Object.keys(SAMPLING)];

export function applyTheme(theme = allTabs.get("theme")) {
  document.documentElement.dataset.theme = theme ?? "";
}

/** What a new chat starts with. */
export function lastSettings() {
  const settings = allTabs.get("settings");
  return isSettings(settings) ? settings : {};
}

/** Only what was changed passes to new chats, not the rest of an old chat's settings. */
export function configure(chat, name, value) {
  allTabs.set("settings", { ...lastSettings(), [name]: value });
  chat.configure(name, value);
}

/** The server has refused this value, so new chats do not start with it. */
export function disown(name, value) {
  const settings = lastSettings();
  if (settings[name] === value) allTabs.set("settings", { ...settings, [name]: undefined });
}

export class SettingsDialog {
  #dialog = byId("settings");
  #fields = this.#dialog.querySelector("form").elements;
  #server;
  #chat = null;
  /** The settings when it was opened, and those that its fields show. */
  #before = {};
  #shown = {};

  constructor(server) {
    this.#server = server;
    byId("open-settings").onclick = () => this.#open();
    byId("forget-key").onclick = () => {
      server.key.forget();
      byId("close-settings").focus();
      byId("forget-key").hidden = true;
    };
    for (const name of FIELDS) this.#fields[name].oninput = () => this.#save(name);
    this.#fields.theme.oninput = ({ target }) => {
      allTabs.set("theme", target.value);
      applyTheme(target.value);
    };
  }

  /** Another tab may change a setting while the dialog is open. */
  show(chat) {
    this.#chat = chat;
    if (this.#dialog.open) this.#fill(FIELDS.filter((name) => chat.record.settings[name] !== this.#shown[name]));
  }

  #open() {
    this.#before = this.#chat.record.settings;
    this.#fill(FIELDS);
    for (const [name, value] of Object.entries(this.#server.config?.defaults ?? {})) this.#fields[name].placeholder = value ?? "";
    this.#fields.theme.value = document.documentElement.dataset.theme;
    byId("forget-key").hidden = !this.#server.key.value;
    this.#dialog.showModal();
  }

  #fill(names) {
    for (const name of names) {
      const value = this.#chat.record.settings[name];
      this.#shown[name] = value;
      if (name === "mute_videos") this.#fields[name].checked = Boolean(value);
      else this.#fields[name].value = value ?? "";
    }
  }

  #save(name) {
    const field = this.#fields[name];
    // On the way to an invalid 25, a valid 2 was saved.
    this.#shown[name] = field.validity.valid ? valueOf(field) : this.#before[name];
    configure(this.#chat, name, this.#shown[name]);
  }
}

function valueOf(field) {
  if (field.type === "checkbox") return field.checked || undefined;
  if (field.value === "") return undefined;
  return field.type === "number" ? field.valueAsNumber : field.value;
}
