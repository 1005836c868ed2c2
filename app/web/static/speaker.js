// Reads a reply aloud as it arrives. Browsers' other voices send the text to a service, so only the device's are used.

import { byId, element, notify } from "./dom.js";
import { renderMarkdown } from "./markdown.js";
import { allTabs } from "./preferences.js";

const SENTENCE_END = /[.!?…]\s|[。！？\n]/g;
const FENCE = /^\s*(```|~~~)/gm;

export class Speaker {
  #choice = byId("voice");
  #synthesis = window.speechSynthesis;
  /** What has arrived of a sentence; null once the reply has been hushed. */
  #rest = null;

  constructor() {
    this.#choice.onchange = () => allTabs.set("voice", this.#choice.value);
  }

  /** Offer the voices. A browser begins to load them when it is first asked. */
  offer() {
    if (this.#synthesis) this.#synthesis.onvoiceschanged = () => this.offer();
    const [voices, chosen] = [this.#voices, this.#voice];
    this.#choice.replaceChildren(...voices.map((voice) => element("option", { value: voice.voiceURI, selected: voice === chosen }, voice.name)));
    [this.#choice.hidden, byId("no-voice").hidden] = [!chosen, Boolean(chosen)];
  }

  get speaking() {
    return Boolean(this.#synthesis?.speaking);
  }

  begin() {
    this.#rest = "";
  }

  add(text) {
    if (this.#rest === null) return;
    const all = this.#rest + text;
    const outsideCode = (end) => (all.slice(0, end).match(FENCE) ?? []).length % 2 === 0;
    const ends = outsideCode(all.length) ? [...all.matchAll(SENTENCE_END)].map((end) => end.index + end[0].length) : [];
    const end = ends.findLast(outsideCode) ?? 0;
    this.#rest = all.slice(end);
    this.#say(all.slice(0, end));
  }

  finish() {
    this.#say(this.#rest ?? "");
    this.#rest = null;
  }

  hush() {
    this.#rest = null;
    this.#synthesis?.cancel();
  }

  get #voices() {
    return this.#synthesis?.getVoices().filter((voice) => voice.localService) ?? [];
  }

  get #voice() {
    const [wanted, { language }] = [allTabs.get("voice"), navigator];
    const voices = this.#voices.sort((a, b) => b.default - a.default);
    const tests = [({ voiceURI }) => voiceURI === wanted, ({ lang }) => lang === language, ({ lang }) => lang.startsWith(language.split("-")[0])];
    return tests.map((test) => voices.find(test)).find(Boolean) ?? voices[0];
  }

  #say(markdown) {
    const text = markdown && plain(markdown);
    const voice = text && this.#voice;
    if (!voice) return; // Given none, the browser would choose, and perhaps a remote one.
    const onerror = ({ error }) => {
      if (!["canceled", "interrupted"].includes(error)) notify("voice", `The voice “${voice.name}” failed: ${error}. Choose another.`);
    };
    this.#synthesis.speak(Object.assign(new SpeechSynthesisUtterance(text), { voice, lang: voice.lang, onerror }));
  }
}

/** The words, without markup or blocks of code. Emphasis that spans sentences leaves stray stars. */
function plain(markdown) {
  const box = element("div");
  // Apart from its list, an indented item would be taken for code.
  renderMarkdown(box, markdown.replace(/^[ \t]+/gm, ""));
  for (const code of box.querySelectorAll(".code")) code.remove();
  for (const block of box.querySelectorAll("p, br, th, td, h1, h2, h3, h4, h5, h6")) block.after(" ");
  return box.textContent.replaceAll("**", "").replace(/\s+/g, " ").trim();
}
