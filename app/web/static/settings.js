// The settings dialog and the theme.

import { byId } from "./dom.js";
import { isSettings } from "./format.js";
import { recall, remember } from "./preferences.js";
import { SAMPLING } from "./request.js";

export function applyTheme(theme = recall("theme")) {
  document.documentElement.dataset.theme = theme ?? "";
}

/** What a new chat starts with. */
export function lastSettings() {
  const settings = recall("settings");
  return isSettings(settings) ? settings : {};
}

/** Only what was changed passes to new chats, not the rest of an old chat's settings. */
export function configure(chat, changes) {
  remember("settings", { ...lastSettings(), ...changes });
  chat.change({ settings: { ...chat.record.settings, ...changes } });
}

/** The server has refused this value, so new chats do not start with it. */
export function disown(name, value) {
  const settings = lastSettings();
  if (settings[name] === value) remember("settings", { ...settings, [name]: undefined });
}

export function editSettings(chat, server) {
  const { settings } = chat.record;
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const fields = form.elements;
  for (const name of ["system", ...SAMPLING]) fields[name].value = settings[name] ?? "";
  for (const [name, value] of Object.entries(server.config?.defaults ?? {})) fields[name].placeholder = value ?? "";
  fields.mute_videos.checked = Boolean(settings.mute_videos);
  fields.theme.value = document.documentElement.dataset.theme;

  byId("cancel-settings").onclick = () => dialog.close();
  byId("forget-key").hidden = !server.key;
  byId("forget-key").onclick = () => {
    remember("key", (server.key = null));
    byId("forget-key").hidden = true;
  };
  form.onsubmit = () => {
    remember("theme", fields.theme.value);
    applyTheme(fields.theme.value);
    const numbers = SAMPLING.map((name) => [name, fields[name].value === "" ? undefined : fields[name].valueAsNumber]);
    const values = [["system", fields.system.value], ["mute_videos", fields.mute_videos.checked || undefined], ...numbers];
    configure(chat, Object.fromEntries(values.filter(([name, value]) => (value ?? "") !== (settings[name] ?? ""))));
  };
  dialog.showModal();
}
