// The message being written, and its attachments: by button, paste, drop or microphone.

import { EXTENSIONS, preview, readAttachment, release } from "./attachments.js";
import { byId, dismiss, element, iconButton, notify } from "./dom.js";
import { recall, remember } from "./preferences.js";
import { Recorder } from "./recorder.js";

export class Composer {
  #field = byId("prompt");
  #attachments = [];
  #reading = Promise.resolve();
  #recorder = new Recorder((file) => this.#attach([file]));
  #config = null;
  /** The earlier message that is being edited, if any, and the draft that was set aside for it. */
  editing = null;
  #aside = null;

  /** `send` is called when the user asks to send; it calls `take` if it can. */
  constructor(send) {
    byId("composer").onsubmit = async (event) => {
      event.preventDefault();
      await this.#recorder.finish();
      await this.#reading;
      send();
    };
    this.#field.onkeydown = (event) => {
      // A touch keyboard has no Shift+Enter, and an input method uses Enter to pick a word (in Safari, as key 229).
      const plain = !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
      if (!plain && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
    this.#field.oninput = () => this.#typed();
    byId("cancel-edit").onclick = () => this.cancelEdit();
    this.#listenForFiles();
    this.#fill({ text: this.#field.value || (recall("draft") ?? "") });
  }

  #listenForFiles() {
    byId("attach").onclick = () => byId("files").click();
    byId("files").onchange = ({ target }) => {
      this.#attach([...target.files]);
      target.value = "";
    };
    addEventListener("paste", (event) => {
      // Office programs copy a picture of the selected text along with it. Then the text is what was meant.
      const { files, types } = event.clipboardData;
      if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
      event.preventDefault();
      this.#attach([...files]);
    });
    for (const type of ["dragover", "dragleave", "drop"]) {
      addEventListener(type, (event) => {
        if (!event.dataTransfer.types.includes("Files")) return;
        event.preventDefault();
        document.body.classList.toggle("dropping", type === "dragover");
        if (type === "drop") this.#attach([...event.dataTransfer.files]);
      });
    }
  }

  /** Offer only what the server has switched on. */
  configure(config) {
    this.#config = config;
    const accepted = config.modalities.flatMap((kind) => [`${kind}/*`, ...EXTENSIONS[kind].map((name) => `.${name}`)]);
    byId("files").accept = accepted.join(",");
    byId("attach").hidden = !accepted.length;
    byId("record").hidden = !config.modalities.includes("audio");
  }

  set busy(busy) {
    if (["send", "stop"].includes(document.activeElement?.id)) this.focus();
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
  }

  focus() {
    if (!matchMedia("(pointer: coarse)").matches) this.#field.focus(); // There it would raise the keyboard.
  }

  /** The message, which leaves the composer; null if there is nothing to send. */
  take() {
    const text = this.#field.value.trim() ? this.#field.value : "";
    if (!text && !this.#attachments.length) return null;
    const message = { role: "user", text, attachments: this.#attachments };
    if (this.editing) this.cancelEdit();
    else this.#fill({ text: "" });
    dismiss("attachment");
    return message;
  }

  edit(message) {
    this.#aside ??= { text: this.#field.value, attachments: this.#attachments };
    this.editing = message;
    this.#fill(message);
    this.#field.focus();
  }

  cancelEdit() {
    const draft = this.#aside;
    this.#aside = this.editing = null;
    if (draft) this.#fill(draft);
  }

  #fill({ text, attachments = [] }) {
    byId("editing").hidden = !this.editing;
    this.#field.value = text;
    this.#typed();
    release(byId("pending"));
    byId("pending").replaceChildren();
    this.#attachments = [];
    attachments.forEach((attachment) => this.#add(attachment));
  }

  #typed() {
    if (!this.editing) remember("draft", this.#field.value, { beyondThisTab: false });
    this.#field.style.height = "auto";
    this.#field.style.height = `${this.#field.scrollHeight}px`;
  }

  #attach(files) {
    this.#reading = this.#reading.then(async () => {
      const refusals = [];
      for (const file of files) {
        try {
          if (!this.#config) throw new Error("the page is not connected to the server.");
          this.#add(await readAttachment(file, this.#config));
        } catch (error) {
          refusals.push(`${file.name} was not attached: ${error.message}`);
        }
      }
      if (refusals.length) notify("attachment", refusals.join(" "));
      else dismiss("attachment");
      this.focus();
    });
  }

  #add(attachment) {
    const remove = () => {
      this.#attachments.splice(this.#attachments.indexOf(attachment), 1);
      release(item);
      item.remove();
      this.focus();
    };
    const item = element("li", {}, preview(attachment), iconButton("cross", `Remove ${attachment.name}`, remove));
    this.#attachments.push(attachment);
    byId("pending").append(item);
  }
}
