// The open chat's draft on the screen, and attaching to it: by button, paste, drop or microphone.

import { preview, readAttachment, release } from "./attachments.js";
import { byId, dismiss, iconButton, notify } from "./dom.js";
import { Recorder } from "./recorder.js";

export class Composer {
  #field = byId("prompt");
  #chat = null;
  #config = null;
  #drawn = null;
  #reading = Promise.resolve();
  #recorder = new Recorder(() => {
    const chat = this.#chat;
    return (file) => this.#attach([file], chat);
  });

  /** `send` is given the chat whose draft the user wants sent. */
  constructor(send) {
    byId("composer").onsubmit = async (event) => {
      event.preventDefault();
      const chat = this.#chat;
      this.focus();
      await this.#recorder.finish();
      await this.#reading;
      if (chat.live) byId("hint").hidden = !chat.writing.text && !chat.writing.attachments.length;
      else send(chat);
    };
    this.#field.onkeydown = (event) => {
      // A touch keyboard has no Shift+Enter, and an input method uses Enter to pick a word (in Safari, as key 229).
      const plain = !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
      if (!plain && !event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    };
    this.#field.oninput = () => {
      this.#chat.write({ text: this.#field.value }, { hurry: false });
      this.#resize();
    };
    byId("cancel-edit").onclick = () => this.#chat.change({ edit: null });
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
    byId("record").hidden = !config.modalities.includes("audio");
  }

  show(chat) {
    if (chat !== this.#chat) this.#recorder.finish(); // It goes to the chat in which it began.
    if (chat !== this.#chat || !chat.live) byId("hint").hidden = true;
    if (!chat.live && document.activeElement.id === "stop") this.focus();
    this.#chat = chat;
    byId("stop").hidden = !chat.live;
    byId("editing").hidden = !chat.record.edit;

    const { text, attachments } = chat.writing;
    if (this.#field.value !== text) {
      this.#field.value = text;
      this.#resize();
    }
    const drawn = JSON.stringify([chat.id, attachments]);
    if (drawn === this.#drawn) return;
    this.#drawn = drawn;
    release(byId("pending"));
    const remove = ({ id, name }) =>
      iconButton("cross", `Remove ${name}`, () => {
        chat.write({ attachments: chat.writing.attachments.filter((other) => other.id !== id) });
        this.focus();
      });
    byId("pending").replaceChildren(...attachments.map((attachment) => preview(attachment, remove(attachment))));
  }

  focus() {
    if (!matchMedia("(pointer: coarse)").matches) this.#field.focus(); // There it would raise the keyboard.
  }

  #resize() {
    this.#field.style.height = "auto";
    this.#field.style.height = `${this.#field.scrollHeight}px`;
  }

  #attach(files, chat = this.#chat) {
    this.#reading = this.#reading.then(async () => {
      const notices = [];
      for (const file of files) {
        try {
          if (!this.#config) throw new Error("the page is not connected to the server.");
          const attachment = await readAttachment(file, this.#config);
          chat.write({ attachments: [...chat.writing.attachments, attachment] });
          if (attachment.kind === "audio" && file.type.startsWith("video/")) notices.push(`This server takes no video, so ${file.name} is attached as sound.`);
        } catch (error) {
          notices.push(`${file.name} was not attached: ${error.message}`);
        }
      }
      if (notices.length) notify("attachment", notices.join(" "));
      else dismiss("attachment");
      this.focus();
    });
  }
}
