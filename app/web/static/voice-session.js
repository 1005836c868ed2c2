// A chat's turns, spoken over /v1/realtime. The server finds where each begins and ends, answers it and writes it down.

import { megabytes } from "./attachments.js";
import { titleOf } from "./chat.js";
import { notify } from "./dom.js";
import { inWriting, newId } from "./format.js";
import { jsonBlob, jsonSize } from "./json.js";
import { LiveMicrophone } from "./microphone.js";
import { Reply } from "./reply.js";
import { answered, inOrder } from "./request.js";

const MAX_EVENT_BYTES = 15 << 20;
const ENDINGS = { completed: "stop", incomplete: "length", cancelled: "stopped", failed: "error" };
const TRANSCRIPTION = "conversation.item.input_audio_transcription";

export class VoiceSession {
  chat;
  /** "connecting", "listening", "hearing", "answering" or "ended". */
  state = "connecting";
  #server;
  #speaker;
  #changed;
  #microphone = new LiveMicrophone();
  #socket = null;
  /** Sound from before the server knew the chat. */
  #early = [];
  /** How the event that is being waited on ends. */
  #awaited = null;
  #told = null;
  #notices = new Set();
  /** The id of the message that the next turn follows. */
  #last;
  #speechStart = 0;
  /** The question that has no answer yet: its message's `id`, and the server's `items` that make it up. */
  #question = null;
  #reply = null;
  /** By the server's id of each turn that it has yet to write down: the ids of its `message` and its `file`. */
  #unwritten = new Map();
  #withdrawn = new Set();

  /** `changed` follows each change of state. */
  constructor(server, chat, speaker, changed) {
    [this.#server, this.chat, this.#speaker, this.#changed] = [server, chat, speaker, changed];
    this.#last = chat.thread.at(-1)?.id ?? null;
  }

  async start() {
    const history = answered(this.chat.thread).map(inWriting);
    const steps = [
      () => this.#server.connect(),
      () => this.#listen(),
      () => this.#connect(),
      () => this.#ask({ type: "session.update", session: this.#settings() }),
      ...history.map((message) => () => this.#recount(message)),
    ];
    try {
      for (const step of steps) if (!this.#ended) await step();
    } catch (error) {
      this.#fail(error.message);
    }
    if (this.#ended) return this.#microphone.close();
    this.#enter("listening");
    for (const audio of this.#early.splice(0)) this.#hear(audio);
  }

  /** Pass on any change of the chat's settings. */
  configure() {
    if (this.#ended || this.state === "connecting" || JSON.stringify(this.chat.record.settings) === this.#told) return;
    this.#send({ type: "session.update", session: this.#settings() });
  }

  /** Stop listening and speaking. What was being said is kept, and a reply or a transcript still arrives. */
  end() {
    if (this.#ended) return;
    const cutShort = this.state === "hearing";
    this.#microphone.close();
    this.#speaker.hush();
    this.#enter("ended");
    if (cutShort) this.#addSpeech(this.#microphone.clip(this.#speechStart));
    this.#closeIfDone();
  }

  get #ended() {
    return this.state === "ended";
  }

  #enter(state) {
    if (this.#ended) return;
    this.state = state;
    this.#changed();
  }

  #fail(reason) {
    if (!this.#ended) notify("hands-free", `Hands-free mode has ended. ${reason}`);
    this.end();
  }

  #closeIfDone() {
    if (this.#ended && !this.#reply && !this.#unwritten.size) this.#socket?.close();
  }

  async #listen() {
    try {
      await this.#microphone.open((audio) => this.#hear(audio), () => this.#fail("The microphone was disconnected."));
    } catch (error) {
      throw new Error(`The microphone cannot be used: ${error.message}`);
    }
  }

  #hear(audio) {
    if (this.state === "connecting") this.#early.push(audio);
    else if (!this.#ended) this.#send({ type: "input_audio_buffer.append", audio });
  }

  #connect() {
    this.#socket = this.#server.realtime();
    let reason = "The server opened no session. It may have too many, or a proxy may not pass WebSockets.";
    this.#socket.onopen = () => (reason = "The connection was lost.");
    this.#socket.onmessage = ({ data }) => {
      this.#handle(JSON.parse(data));
      this.#closeIfDone();
    };
    this.#socket.onclose = () => {
      this.#fail(reason);
      this.#awaited?.reject(new Error(reason));
      this.#endReply({ ending: "error", error: reason });
    };
    return new Promise((resolve, reject) => (this.#awaited = { resolve, reject }));
  }

  #send(event) {
    if (this.#socket.readyState === WebSocket.OPEN) this.#socket.send(JSON.stringify(event));
  }

  /** Send an event, which may hold files, and wait until the server has taken it. */
  async #ask(event) {
    const [size, limit] = [jsonSize(event), Math.min(MAX_EVENT_BYTES, this.#server.config.max_body_bytes)];
    if (size > limit) throw new Error(`Hands-free mode takes ${megabytes(limit * 0.75)} in a message.`);
    const text = await (await jsonBlob(event)).text();
    if (this.#ended) return;
    this.#socket.send(text);
    await new Promise((resolve, reject) => (this.#awaited = { resolve, reject }));
  }

  #settings() {
    const [{ settings }, { can_think, thinks }] = [this.chat.record, this.#server.config];
    this.#told = JSON.stringify(settings);
    return {
      type: "realtime",
      instructions: settings.system?.trim() ? settings.system : "",
      temperature: settings.temperature ?? null,
      max_output_tokens: settings.max_tokens ?? "inf",
      reasoning: can_think ? { effort: (settings.thinking ?? thinks) ? "medium" : "none" } : null,
      // Above the default, since the speaker is near, and a noise taken for speech would cut a reply short.
      audio: { input: { transcription: {}, turn_detection: { type: "server_vad", threshold: 0.8 } } },
    };
  }

  /** Give the server an earlier message, with those of its files that it takes. */
  async #recount({ role, text, attachments = [] }) {
    const files = new Set(attachments.filter((file) => !file.refused));
    const leaveOut = (file, reason) => files.delete(file) && this.#notices.add(`${file.name} was left out. ${reason}`);
    for (const file of files) if (!file.blob) leaveOut(file, "The browser no longer has it.");
    for (;;) {
      const parts = inOrder(text, [...files]);
      try {
        return await this.#ask({ type: "conversation.item.create", item: { type: "message", role, content: parts.map((part) => contentOf(part, role)) } });
      } catch (error) {
        if (this.#ended || !files.size) throw error;
        const named = parts[/^item\.content\[(\d+)\]/.exec(error.param)?.[1]];
        const reason = error.message.replace(/^item\.\S+ (.)/, (_, first) => first.toUpperCase());
        leaveOut(files.has(named) ? named : [...files].sort((a, b) => b.blob.size - a.blob.size)[0], reason);
      }
    }
  }

  #handle(event) {
    switch (event.type) {
      case "session.created":
      case "session.updated":
      case "conversation.item.done":
        return this.#awaited?.resolve();
      case "error":
        if (this.state === "connecting") return this.#awaited.reject(Object.assign(new Error(), event.error));
        // A reply may end while it is being stopped, and a turn may go with a full context before it is withdrawn.
        if (["response_cancel_not_active", "item_not_found"].includes(event.error.code)) return;
        return this.#fail(event.error.message);
      case "input_audio_buffer.speech_started":
        return this.#ended || this.#speechStarted(event);
      case "input_audio_buffer.speech_stopped":
        return this.#ended || this.#speechStopped(event);
      case "conversation.item.deleted":
        return this.#withdrawn.delete(event.item_id) || this.#notices.add("The chat is too long for the server, so its oldest messages were left out.");
      case "response.output_text.delta":
        this.#reply?.add({ text: event.delta, notice: !this.#reply.begun && [...this.#notices].join(" ") });
        return this.#ended || this.#speaker.add(event.delta);
      case "response.done":
        return this.#reply && this.#answered(event.response);
      case `${TRANSCRIPTION}.completed`:
      case `${TRANSCRIPTION}.failed`:
        return this.#written(event);
    }
  }

  /** The server cancels its reply. If that had no word yet, what is said now goes on with the same question. */
  #speechStarted({ audio_start_ms }) {
    this.#speechStart = audio_start_ms;
    this.#speaker.hush();
    this.#endReply({ ending: "stopped" });
    this.#enter("hearing");
  }

  #speechStopped({ audio_end_ms, item_id }) {
    const { message, file } = this.#addSpeech(this.#microphone.clip(this.#speechStart, audio_end_ms));
    this.#question.items.push(item_id);
    this.#unwritten.set(item_id, { message: message.id, file: file.id });
    this.#reply = new Reply(this.chat, message, () => this.#stopReply());
    this.#speaker.begin();
    this.#enter("answering");
  }

  #addSpeech(blob) {
    const file = { id: newId(), kind: "audio", name: "Speech", blob };
    let message = this.chat.path(this.#question?.id).at(-1);
    if (message) this.chat.change({ message: (message = { ...message, attachments: [...message.attachments, file] }) });
    else message = this.chat.addQuestion({ text: "", attachments: [file] }, this.#last);
    this.#question ??= { id: message.id, items: [] };
    this.#last = message.id;
    return { message, file };
  }

  #written({ item_id, transcript }) {
    const turn = this.#unwritten.get(item_id);
    if (!this.#unwritten.delete(item_id) || !transcript?.trim()) return; // Then the sound stands for it.
    const before = this.chat.path(turn.message).at(-1);
    const message = { ...before, attachments: before.attachments.map((file) => (file.id === turn.file ? { ...file, transcript } : file)) };
    this.chat.change({ message, ...(before === this.chat.record.messages[0] && { title: titleOf(message) }) });
  }

  #stopReply() {
    if (this.#ended) {
      this.#endReply({ ending: "stopped" });
      this.#closeIfDone();
    } else this.#speaker.hush();
    this.#send({ type: "response.cancel" });
  }

  #answered({ status, status_details, usage }) {
    const [reply, ending, error] = [this.#reply, ENDINGS[status], status_details?.error?.message];
    if (!reply.message.text) {
      // As in a typed chat, a question without an answer is not shown to the model again.
      for (const item_id of this.#question.items) {
        this.#withdrawn.add(item_id);
        this.#send({ type: "conversation.item.delete", item_id });
      }
      this.#question = null;
      if (error) notify("reply", `No reply came in the chat “${this.chat.title}”: ${error}`);
      else if (status !== "cancelled") reply.add({ ending });
    }
    if (!this.#ended) this.#speaker.finish();
    this.#endReply({ ending, ...(error && { error }), stats: { tokens: usage.output_tokens } });
    this.#enter("listening");
  }

  #endReply(fields) {
    const reply = this.#reply;
    this.#reply = null;
    if (reply?.begun) [this.#last, this.#question] = [reply.message.id, null];
    reply?.end(fields);
  }
}

function contentOf(part, role) {
  if (typeof part === "string") return { type: role === "user" ? "input_text" : "output_text", text: part };
  const { kind, name, blob } = part;
  if (kind === "document") return { type: "input_file", filename: name, file_data: blob };
  return { type: `input_${kind}`, [`${kind}_url`]: blob };
}
