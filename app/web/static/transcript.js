// The conversation on the screen.

import { preview, release } from "./attachments.js";
import { byId, copyButton, element, iconButton } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = new Map([
  ["length", "Cut off at the token limit."],
  ["stopped", "Stopped."],
  ["abort", "The server stopped this reply."],
  [undefined, "This reply was interrupted."],
]);

export class Transcript {
  #list = byId("messages");
  #scroller = byId("scroller");
  /** Each message's element and the function that updates it. */
  #views = new Map();
  #following = true;
  #actions;

  /** `actions` has `edit(message)` and `regenerate()`. */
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

  /** Show `messages`, which only ever change at their end. `live` is the one being written, if any. */
  show(messages, live = null) {
    for (const [message, { article }] of this.#views) {
      if (messages.includes(message)) continue;
      release(article);
      article.remove();
      this.#views.delete(message);
    }
    for (const message of messages) {
      if (!this.#views.has(message)) {
        this.#views.set(message, message.role === "user" ? this.#question(message) : this.#reply(message));
        this.#list.append(this.#views.get(message).article);
      }
      const changeable = !live && (message.role === "user" || message === messages.at(-1));
      this.#views.get(message).update({ live: message === live, changeable });
    }
  }

  #question(message) {
    const edit = iconButton("pen", "Edit", () => this.#actions.edit(message));
    const previews = (message.attachments ?? []).map((attachment) => element("li", {}, preview(attachment)));
    const article = element(
      "article",
      { className: "message user", ariaLabel: "You" },
      element("ul", { className: "attachments" }, previews),
      message.text && element("div", { className: "bubble", dir: "auto" }, message.text),
      element("footer", {}, edit),
    );
    return { article, update: ({ changeable }) => (edit.hidden = !changeable) };
  }

  #reply(message) {
    const [summary, thought] = [element("summary"), element("div", { className: "markdown" })];
    const fold = element("details", { className: "thought" }, summary, thought);
    const answer = element("div", { className: "answer markdown" });
    const [remark, failure] = ["remark", "failure"].map((className) => element("p", { className }));
    const copy = copyButton("Copy the reply", () => message.text);
    const again = iconButton("again", "Regenerate", () => this.#actions.regenerate());
    const stats = element("span", { className: "stats" });
    const parts = [fold, answer, remark, failure, element("footer", {}, copy, again, stats)];
    const article = element("article", { className: "message assistant", ariaLabel: "Model" }, parts);

    let drawn = {};
    const update = ({ live, changeable }) => {
      if (drawn.text !== message.text) renderMarkdown(answer, message.text);
      if (drawn.reasoning !== message.reasoning) renderMarkdown(thought, message.reasoning ?? "");
      drawn = { ...message };
      article.ariaBusy = String(live);
      fold.hidden = !message.reasoning;
      copy.hidden = live || !message.text;
      again.hidden = !changeable;
      say(summary, live && !message.text ? "Thinking…" : "Thought");
      say(remark, [message.notice, !live && ENDINGS.get(message.ending)].filter(Boolean).join(" "));
      say(failure, message.error ?? "");
      say(stats, describe(message.stats ?? {}));
    };
    return { article, update };
  }
}

function say(target, text) {
  target.hidden = !text;
  if (target.textContent !== text) target.textContent = text;
}

function describe({ tokens, tokens_per_second: speed, first_token_seconds: wait }) {
  return [
    Number.isFinite(speed) && `${speed.toFixed(1)} tokens/s`,
    Number.isFinite(tokens) && `${tokens} token${tokens === 1 ? "" : "s"}`,
    Number.isFinite(wait) && `first after ${wait.toFixed(2)} s`,
  ].filter(Boolean).join(" · ");
}
