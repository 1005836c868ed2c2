"""One reply of the model, from response.created to response.done."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from app.protocols.common.memory import SMALL_BYTES, off_loop
from app.protocols.common.wire import arguments_text
from app.protocols.openai.realtime.conversation import History, Item, RealtimeConversation
from app.protocols.openai.realtime.events import EventQueue, Json, ResponseOptions, error_fields, new_id
from app.server.logs import TokenCounts
from app.settings import as_variables
from engine import ContextExceeded, Delta, Engine, Finished, Generation, Message, Request, ToolCall


@dataclass(frozen=True)
class SessionState:
    """What a session's parts all use."""

    engine: Engine
    events: EventQueue
    conversation: RealtimeConversation
    token_counts: TokenCounts


class RealtimeResponse:
    """It starts when it is made. `retention` is the share of the context that stays when it is full; None fails."""

    def __init__(
        self,
        state: SessionState,
        options: ResponseOptions,
        items: list[Item],
        retention: float | None,
        on_done: Callable[["RealtimeResponse"], None],
    ) -> None:
        self.id = new_id("resp")
        self.in_conversation = options.conversation == "auto"
        self.begun = asyncio.Event()
        """Set at its first token, or at its end."""
        self._state, self._options, self._retention, self._on_done = state, options, retention, on_done
        self._output: list[Item] = []
        self._follows = state.conversation.items[-1:]
        self._writing: Item | None = None
        self._text, self._tokens = "", 0
        self._generation: Generation | None = None
        self._send = state.events.send
        self._send("response.created", response=self._shown("in_progress"))
        self._task = asyncio.create_task(self._run(items))

    def cancel(self, reason: str) -> None:
        self._task.cancel()
        del self._task  # Its traceback will refer to this, and the cycle would keep the whole conversation.
        self._finish("cancelled", reason=reason)

    async def _run(self, items: list[Item]) -> None:
        try:
            self._generation = await self._admit(items)
            async for event in self._generation:
                self.begun.set()
                if isinstance(event, Finished) or event.tool_calls:
                    await _transcripts(items)
                if isinstance(event, Finished):
                    reason = event.reason
                else:
                    self._relay(event)
        except Exception as error:
            self._finish("failed", error=error_fields(error))
            return
        if reason == "length":
            self._finish("incomplete", reason="max_output_tokens")
        else:
            self._finish("cancelled" if reason == "abort" else "completed")

    async def _request(self, items: list[Item]) -> Request:
        return await off_loop(SMALL_BYTES, lambda: self._options.request(History(items).messages, self.id))

    async def _admit(self, items: list[Item]) -> Generation:
        engine, history = self._state.engine, await off_loop(SMALL_BYTES, History, items)
        request = await off_loop(SMALL_BYTES, self._options.request, history.messages, self.id)
        if self._retention is None or self._options.input is not None or not history.truncation.most:
            return await engine.asubmit(request)
        context = engine.info.context
        room = context - min(request.sampling.max_tokens or context, context // 8)
        with contextlib.suppress(ContextExceeded):
            generation = await engine.asubmit(request)
            if generation.prompt_tokens <= room:
                return generation
            generation.cancel()
        kept = await self._truncated(history, self._retention * room)
        generation = await engine.asubmit(await self._request(kept))  # If even this is refused, nothing is deleted.
        if self.in_conversation:
            self._state.conversation.delete(item for item in items if item not in kept)
        return generation

    async def _truncated(self, history: History, tokens: float) -> list[Item]:
        """After the smallest cut that fits, or else the largest."""
        low, high = 1, history.truncation.most
        while low < high:
            middle = (low + high) // 2
            request = await self._request(history.kept(middle))
            try:
                fits = len(await self._state.engine.atokenize(request, request.media)) <= tokens
            except ContextExceeded:
                fits = False
            if fits:
                high = middle
            else:
                low = middle + 1
        return history.kept(low)

    def _relay(self, delta: Delta) -> None:
        self._tokens += len(delta.tokens)
        if delta.text:
            if self._writing is None:
                self._text = ""
                self._writing = Item.of(Message("assistant"), "message", role="assistant", content=[])
                self._open(self._writing)
                self._send("response.content_part.added", **self._place(), part={"type": "text", "text": ""})
            self._text += delta.text
            self._writing.message = Message("assistant", self._text)
            self._send("response.output_text.delta", **self._place(), delta=delta.text)
        for call in delta.tool_calls:
            self._end_text("completed")
            self._call(call)

    def _call(self, call: ToolCall) -> None:
        message, arguments = Message("assistant", tool_calls=(call,)), arguments_text(call)
        item = Item.of(message, "function_call", call_id=call.id, name=call.name, arguments="")
        self._open(item)
        place = self._place() | {"call_id": call.id}
        del place["content_index"]
        self._send("response.function_call_arguments.delta", **place, delta=arguments)
        self._send("response.function_call_arguments.done", **place, name=call.name, arguments=arguments)
        item.shown["arguments"] = arguments
        self._close(item, "completed")

    def _end_text(self, status: str) -> None:
        if item := self._writing:
            self._send("response.output_text.done", **self._place(), text=self._text)
            self._send("response.content_part.done", **self._place(), part={"type": "text", "text": self._text})
            item.shown["content"] = [{"type": "output_text", "text": self._text}]
            self._writing = None
            self._close(item, status)

    def _place(self) -> Json:
        index = len(self._output) - 1
        return {"response_id": self.id, "item_id": self._output[-1].id, "output_index": index, "content_index": 0}

    def _open(self, item: Item) -> None:
        item.shown["status"] = "in_progress"
        self._send("response.output_item.added", response_id=self.id, output_index=len(self._output), item=item.shown)
        self._output.append(item)
        if self.in_conversation:  # Ahead of what the user has added since it began.
            conversation = self._state.conversation
            conversation.add(item, next((each.id for each in self._follows if each in conversation.items), None))
            self._follows = [item]

    def _close(self, item: Item, status: str) -> None:
        item.shown["status"] = status
        item.measure()
        self._state.conversation.announce("done", item)
        index = len(self._output) - 1
        self._send("response.output_item.done", response_id=self.id, output_index=index, item=item.shown)

    def _finish(self, status: str, **details: object) -> None:
        prompt = cached = 0
        if generation := self._generation:
            generation.cancel()
            prompt, cached = generation.prompt_tokens, generation.cached_tokens
        self._end_text("completed" if status == "completed" else "incomplete")
        self._state.token_counts.add(prompt, cached, self._tokens)
        usage = {
            "input_tokens": prompt,
            "output_tokens": self._tokens,
            "total_tokens": prompt + self._tokens,
            "input_token_details": {"cached_tokens": cached},
            "output_token_details": {"text_tokens": self._tokens, "audio_tokens": 0},
        }
        ending = {"status_details": None if status == "completed" else {"type": status, **details}, "usage": usage}
        notices = generation.notices if generation else ()
        notice = {"notice": as_variables(" ".join(notices))} if notices else {}
        self._send("response.done", response=self._shown(status) | ending | notice)
        self.begun.set()
        self._on_done(self)

    def _shown(self, status: str) -> Json:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "output": [item.shown for item in self._output],
            "conversation_id": self._state.conversation.id if self.in_conversation else None,
            **self._options.model_dump(include={"output_modalities", "max_output_tokens", "metadata"}),
        }


async def _transcripts(items: list[Item]) -> None:
    """Clients add each side to their history as it ends, so a question must be written down before its answer ends."""
    for item in items:
        if item.transcribed:
            await item.transcribed.wait()
