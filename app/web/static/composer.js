// The open chat's draft on the screen, and attaching to it: by button, paste or drop.

import { chip, markPreview, preview, readAttachment, release } from "./attachments.js";
import { KeyedList, byId, dismiss, element, iconButton, isTouch, notify, say } from "./dom.js";
import { clearFailure } from "./reply.js";

export class Composer {
  #field = byId("prompt");
  #files = new KeyedList(byId("pending"), release);
  #chat = null;
  #live = null;
  #config = null;
  /** Files are read one at a time. Each that waits has its `file`, its `chat` and `box`, and a `progress` bar. */
  #queue = Promise.resolve();
  #unread = new Set();
  /** How many picks had a file that was not attached, and whether the user has gone on since the last. */
  #refusals = 0;
  #refusalSeen = false;

  /** `send` is given the chat whose draft the user wants sent. */
  constructor(send) {
    byId("composer").onsubmit = (event) => {
      event.preventDefault();
      this.focus();
      if (this.#refusalSeen) dismiss("attachment");
      this.#refusalSeen = true;
      send(this.#chat);
    };
    this.#field.onkeydown = (event) => {
      // A touch keyboard has no Shift+Enter, and an input method uses Enter to pick a word (in Safari, as key 229).
      const plain = !event.shiftKey && !isTouch();
      if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
      if (!plain && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
    this.#field.oninput = () => {
      this.#refusalSeen = true;
      this.hint("");
      this.#chat.write({ text: this.#field.value }, { hurry: false });
      this.#resize();
    };
    byId("cancel-edit").onclick = () => {
      if (!this.#chat.editHasWork || confirm("Discard your changes to this message?")) this.#chat.change({ edit: null });
    };
    this.#listenForFiles();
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

  configure(config) {
    this.#config = config;
  }

  show(chat) {
    if (chat !== this.#chat || chat.live !== this.#live) this.hint("");
    this.#chat = chat;
    this.#live = chat.live;
    byId("stop").hidden = !chat.live;
    byId("editing").hidden = !chat.record.edit;
    if (chat.record.edit) {
      const elsewhere = "This version of the chat is shorter, so your edit will be added at its end.";
      say(byId("editing-note"), chat.edited ? "Editing. The old version is kept, with all that follows it." : elsewhere);
    }
    if (this.#field.value !== chat.writing.text) {
      this.#field.value = chat.writing.text;
      this.#resize();
    }
    this.#drawFiles();
  }

  /** Say why nothing has been sent, or with "" nothing. */
  hint(text) {
    say(byId("hint"), text);
  }

  focus() {
    if (!isTouch()) this.#field.focus(); // There it would raise the keyboard.
  }

  /** Wait for the files that are being read. False if one of them was not attached. */
  async filesRead() {
    if (!this.#unread.size) return true;
    const refusals = this.#refusals;
    this.hint("Your message will go as soon as its files have been read.");
    while (this.#unread.size) await this.#queue;
    const whole = this.#refusals === refusals;
    this.hint(whole ? "" : "Nothing was sent, because a file was not attached. Send again to go without it.");
    return whole;
  }

  #resize() {
    this.#field.style.height = "auto";
    this.#field.style.height = `${this.#field.scrollHeight}px`;
  }

  #drawFiles() {
    const chat = this.#chat;
    const attached = chat.writing.attachments.filter(({ id }) => id !== chat.recording?.id);
    const unread = [...this.#unread].filter((entry) => entry.chat === chat);
    const items = this.#files.show([
      ...attached.map((file) => [`${chat.id} ${file.id}`, () => preview(file, this.#removeButton(file))]),
      ...unread.map((entry) => [entry, () => element("li", {}, chip(entry.file.name, entry.progress))]),
    ]);
    attached.forEach(({ id, blob }, at) => {
      if (!blob) markPreview(items[at], "The browser no longer has it.");
      else markPreview(items[at], id === chat.failure?.file ? "Refused" : "");
    });
  }

  #removeButton({ id, name }) {
    return iconButton("cross", `Remove ${name}`, () => {
      const chat = this.#chat;
      if (chat.failure?.file) clearFailure(chat); // Without this one, the other may fit.
      chat.write({ attachments: chat.writing.attachments.filter((other) => other.id !== id) });
    });
  }

  #attach(files) {
    const chat = this.#chat;
    const { box } = chat;
    const progress = (file) => element("progress", { max: file.size || 1, value: 0, ariaLabel: `Reading ${file.name}` });
    const entries = files.map((file) => ({ file, chat, box, progress: progress(file) }));
    if (!this.#unread.size) dismiss("attachment");
    for (const entry of entries) this.#unread.add(entry);
    this.hint("");
    this.#drawFiles();
    this.focus();
    this.#queue = this.#queue.then(() => this.#read(entries));
  }

  async #read(entries) {
    const notices = [];
    for (const entry of entries) {
      const { file, chat, box, progress } = entry;
      try {
        if (!this.#config) throw new Error("the page is not connected to the server.");
        const attachment = await readAttachment(file, this.#config, (bytes) => (progress.value = bytes));
        chat.attach(attachment, box);
        if (attachment.kind === "audio" && file.type.startsWith("video/")) notices.push(`This server takes no video, so ${file.name} is attached as sound.`);
      } catch (error) {
        const reason = error.name === "Error" ? error.message : "it cannot be read. It may be a folder, or have been moved.";
        notices.push(`${file.name} was not attached: ${reason}`);
        entry.refused = true;
      }
      this.#unread.delete(entry);
      this.#drawFiles();
    }
    if (entries.some(({ refused }) => refused)) this.#refusals++;
    if (!notices.length) return;
    this.#refusalSeen = false;
    notify("attachment", notices.join(" "), { lasting: true });
  }
}
