// The conversation on the screen.

import { markPreview, preview, release } from "./attachments.js";
import { KeyedList, byId, copyButton, element, iconButton, say } from "./dom.js";
import { inWriting } from "./format.js";
import { renderMarkdown } from "./markdown.js";
import { Selection } from "./selection.js";

const ENDINGS = new Map([
  ["length", "Cut off at the token limit."],
  ["stopped", "Stopped."],
  ["abort", "The server stopped this reply."],
  [undefined, "This reply is unfinished."],
]);

export class Transcript {
  #list = byId("messages");
  #scroller = byId("scroller");
  #articles = new KeyedList(this.#list, release);
  /** For each message's element: the function that updates it, and the `message` and `state` that it shows. */
  #views = new WeakMap();
  /** All that the last drawing was made from. */
  #sources = [];
  #following = true;
  #actions;

  /** `actions` has `edit(message)`, `answer(id)` for a question, and `choose(id)` for a version. */
  constructor(actions) {
    this.#actions = actions;
    let last = 0;
    this.#scroller.onscroll = () => {
      const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
      if (scrollHeight - scrollTop - clientHeight < 8) this.#following = true;
      else if (scrollTop < last) this.#following = false;
      last = scrollTop;
    };
    // Pictures and the composer change size after the fact, so this watches sizes rather than messages.
    const observer = new ResizeObserver(() => {
      if (this.#following) this.#scroller.scrollTop = this.#scroller.scrollHeight;
    });
    observer.observe(this.#list);
    observer.observe(this.#scroller);
    this.#list.onclick = ({ target }) => {
      if (target.closest("summary")) this.#following = false; // Whoever unfolds a thought wants to read from its top.
    };
  }

  follow() {
    this.#following = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  /** Show a chat's thread. A keystroke in the composer changes none of its sources, and so costs nothing here. */
  show(chat, config) {
    const { live, record, cut } = chat;
    const sources = [chat, record.messages, record.current, record.settings, record.edit?.of, live?.message, live?.status, cut, config];
    if (sources.every((source, at) => source === this.#sources[at])) return;
    this.#sources = sources;

    const { thread, edited } = chat;
    const { marks } = new Selection(chat, thread, live?.message.parent, config);
    const children = Map.groupBy(record.messages, ({ parent }) => parent);
    // Ids are unique only within a chat.
    const articles = this.#articles.show(thread.map((message) => [`${chat.id} ${message.id}`, () => this.#article(message)]));
    thread.forEach((message, at) => {
      const isLive = message === live?.message;
      this.#update(articles[at], message, {
        live: isLive,
        status: isLive ? live.status : "",
        editable: !live && !record.edit,
        edited: message === edited,
        last: !live && at === thread.length - 1,
        versions: live ? [] : children.get(message.parent).map(({ id }) => id),
        mark: marks.messages.get(message.id) ?? "",
        fileMarks: (message.attachments ?? []).map(({ id }) => marks.files.get(id) ?? ""),
      });
    });
  }

  #article(message) {
    const { article, update } = message.role === "user" ? this.#question(message) : this.#reply(message);
    this.#views.set(article, { update });
    return article;
  }

  #update(article, message, state) {
    const view = this.#views.get(article);
    if (!isSame(view.message, message) || !isSame(view.state, state)) {
      view.update(message, state);
      article.classList.toggle("left-out", state.mark !== "");
    }
    Object.assign(view, { message, state });
  }

  /** The arrows that step through a message's versions. */
  #stepper(id) {
    let ids = [];
    const arrow = (icon, label, step) =>
      iconButton(icon, label, () => {
        const place = [...this.#list.children].indexOf(box.closest("article"));
        this.#following = false;
        this.#actions.choose(ids[ids.indexOf(id) + step]);
        const arrows = [...this.#list.children[place].querySelectorAll(".versions button:enabled")];
        arrows.at(step < 0 ? 0 : -1).focus(); // This message's own have gone with it.
      });
    const [back, count, forth] = [arrow("left", "Previous version", -1), element("span"), arrow("right", "Next version", 1)];
    const box = element("span", { className: "versions" }, back, count, forth);
    const update = (versions) => {
      ids = versions;
      box.hidden = ids.length < 2;
      [back.disabled, forth.disabled] = [ids[0] === id, ids.at(-1) === id];
      say(count, `${ids.indexOf(id) + 1}/${ids.length}`);
    };
    return { box, update };
  }

  #question(message) {
    const edit = iconButton("pen", "Edit", () => this.#actions.edit(message));
    const again = iconButton("again", "Answer", () => this.#actions.answer(message.id));
    const files = element("ul", { className: "attachments" }, (message.attachments ?? []).map((file) => preview(file)));
    const [remark, stepper] = [element("span", { className: "remark" }), this.#stepper(message.id)];
    const bubble = element("div", { className: "bubble", dir: "auto" });
    const article = element("article", { className: "message user", ariaLabel: "You" }, files, element("footer", {}, remark, again, edit, stepper.box));
    const update = (latest, { editable, edited, last, versions, mark, fileMarks }) => {
      message = latest;
      fileMarks.forEach((text, at) => markPreview(files.children[at], text));
      say(bubble, inWriting(message).text);
      if (!bubble.hidden && !bubble.parentNode) files.after(bubble);
      edit.hidden = !editable;
      again.hidden = !last;
      article.classList.toggle("edited", edited);
      say(remark, edited ? "You are editing this message." : mark);
      stepper.update(versions);
    };
    return { article, update };
  }

  #reply(message) {
    const [summary, thought] = [element("summary"), element("div", { className: "markdown" })];
    const fold = element("details", { className: "thought" }, summary, thought);
    const answer = element("div", { className: "answer markdown" });
    const [remark, failure] = ["remark", "failure"].map((className) => element("p", { className }));
    const copy = copyButton("Copy the reply", () => message.text);
    const again = iconButton("again", "Regenerate", () => this.#actions.answer(message.parent));
    const [stats, stepper] = [element("span", { className: "stats" }), this.#stepper(message.id)];
    const parts = [fold, answer, remark, failure, element("footer", {}, stepper.box, copy, again, stats)];
    const article = element("article", { className: "message assistant", ariaLabel: "Model" }, parts);

    let drawn = {};
    const update = (latest, { live, status, last, versions, mark }) => {
      message = latest;
      if (drawn.text !== message.text) renderMarkdown(answer, message.text);
      if (drawn.reasoning !== message.reasoning) renderMarkdown(thought, message.reasoning ?? "");
      drawn = message;
      article.ariaBusy = String(live);
      fold.hidden = !message.reasoning;
      copy.hidden = live || !message.text;
      again.hidden = !last || message.parent === null;
      stepper.update(versions);
      say(summary, live && !message.text ? "Thinking…" : "Thought");
      say(remark, [message.notice, live ? status : ENDINGS.get(message.ending), mark].filter(Boolean).join(" "));
      say(failure, message.error ?? "");
      say(stats, [message.model, describe(message.stats ?? {})].filter(Boolean).join(" · "));
    };
    return { article, update };
  }
}

/** Saving a chat gives it new objects for the same messages. */
const isSame = (a, b) => a === b || JSON.stringify(a) === JSON.stringify(b);

function describe({ tokens, tokens_per_second: speed, first_token_seconds: wait }) {
  return [
    Number.isFinite(speed) && `${speed.toFixed(1)} tokens/s`,
    Number.isFinite(tokens) && `${tokens} token${tokens === 1 ? "" : "s"}`,
    Number.isFinite(wait) && `first after ${wait.toFixed(2)} s`,
  ].filter(Boolean).join(" · ");
}
