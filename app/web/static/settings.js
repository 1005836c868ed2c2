// The settings dialog and the theme.

import { byId } from "./dom.js";
import { isSettings } from "./format.js";
import { recall, remember } from "./preferences.js";
import { SAMPLING } from "./server.js";

export function applyTheme(theme = recall("theme")) {
  document.documentElement.dataset.theme = theme ?? "";
}

/** What a new chat starts with. */
export function lastSettings() {
  const settings = recall("settings");
  return isSettings(settings) ? settings : {};
}

/** Show the dialog. If the user saves, `apply` gets the changes, with undefined for a default. */
export function editSettings(settings, server, apply) {
  const dialog = byId("settings");
  const form = dialog.querySelector("form");
  const fields = form.elements;
  for (const name of ["system", ...SAMPLING]) fields[name].value = settings[name] ?? "";
  for (const [name, value] of Object.entries(server.config?.defaults ?? {})) fields[name].placeholder = value ?? "";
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
    apply({ system: fields.system.value, ...Object.fromEntries(numbers) });
  };
  dialog.showModal();
}
