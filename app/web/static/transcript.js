// The conversation on the screen.

import { preview, release } from "./attachments.js";
import { byId, copyButton, element, iconButton } from "./dom.js";
import { inWriting } from "./format.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = new Map([
  ["length", "Cut off at the token limit."],
  ["stopped", "Stopped."],
  ["abort", "The server stopped this reply."],
  [undefined, "This reply is unfinished."],
]);

export class Transcript {
  #list = byId("messages");
  #scroller = byId("scroller");
  /** Each message's element and the function that updates it. Ids are unique only within a chat. */
  #views = new Map();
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

  /** Show a chat's thread. Two threads differ only from some message on, so new elements go at the end. */
  show(chat) {
    const { thread, live, record } = chat;
    const keys = thread.map(({ id }) => `${chat.id} ${id}`);
    const wanted = new Set(keys);
    for (const [key, { article }] of this.#views) {
      if (wanted.has(key)) continue;
      release(article);
      article.remove();
      this.#views.delete(key);
    }
    const children = Map.groupBy(record.messages, ({ parent }) => parent);
    thread.forEach((message, at) => {
      if (!this.#views.has(keys[at])) {
        this.#views.set(keys[at], message.role === "user" ? this.#question(message) : this.#reply(message));
        this.#list.append(this.#views.get(keys[at]).article);
      }
      this.#views.get(keys[at]).update(message, {
        live: message === live?.message,
        editable: !live && !record.edit,
        last: !live && at === thread.length - 1,
        answered: thread[at + 1]?.role === "assistant",
        versions: live ? [] : children.get(message.parent).map(({ id }) => id),
      });
    });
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
    const [files, remark, stepper] = [element("ul", { className: "attachments" }), element("span", { className: "remark" }), this.#stepper(message.id)];
    const bubble = element("div", { className: "bubble", dir: "auto" });
    const article = element("article", { className: "message user", ariaLabel: "You" }, files, element("footer", {}, remark, again, edit, stepper.box));
    const update = (latest, { editable, last, answered, versions }) => {
      message = latest;
      files.append(...(message.attachments ?? []).slice(files.children.length).map((attachment) => preview(attachment)));
      say(bubble, inWriting(message).text);
      if (!bubble.hidden && !bubble.parentNode) files.after(bubble);
      [edit.hidden, again.hidden] = [!editable, !last];
      say(remark, answered ? "" : last ? "Not answered." : "Not answered, so it is left out.");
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
    const update = (latest, { live, last, versions }) => {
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
