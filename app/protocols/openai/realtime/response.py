"""One reply of the model, from response.created to response.done."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from app.protocols.common.wire import arguments_text
from app.protocols.openai.realtime.conversation import Item, RealtimeConversation, after_cut, cuts, messages
from app.protocols.openai.realtime.events import EventQueue, Json, ResponseOptions, error_fields, new_id
from app.server.logs import TokenCounts
from engine import Chat, ContextExceeded, Delta, Engine, Finished, Generation, Message, Request, Sampling, ToolCall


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
        self.id, self.in_conversation = new_id("resp"), options.conversation == "auto"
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
        self._finish("cancelled", reason=reason)

    async def _run(self, items: list[Item]) -> None:
        try:
            self._generation = await self._admit(items)
            async for event in self._generation:
                self.begun.set()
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

    def _chat(self, items: list[Item]) -> Chat:
        system = [Message("system", self._options.instructions)] if self._options.instructions else []
        return replace(self._options.chat(), messages=[*system, *messages(items)])

    async def _admit(self, items: list[Item]) -> Generation:
        engine, most = self._state.engine, self._options.max_output_tokens
        limit = None if most == "inf" else most
        sampling = Sampling(max_tokens=limit, max_tokens_must_fit=False, temperature=self._options.temperature)
        context = engine.info.context
        room = context - min(limit or context, context // 8)

        async def submit(items: list[Item]) -> Generation:
            return await engine.asubmit(Request(self._chat(items), sampling, id=self.id))

        if self._retention is None or self._options.input is not None or not cuts(items):
            return await submit(items)
        try:
            generation = await submit(items)
            if generation.prompt_tokens <= room:
                return generation
            generation.cancel()
        except ContextExceeded:
            pass
        kept = await self._newest(items, self._retention * room)
        generation = await submit(kept)  # Nothing is deleted for a turn that cannot fit even alone.
        if self.in_conversation:
            self._state.conversation.delete(item for item in items if item not in kept)
        return generation

    async def _newest(self, items: list[Item], tokens: float) -> list[Item]:
        """The most turns that fit, and at least the last."""
        places = cuts(items)
        while len(places) > 1:
            middle = (len(places) - 1) // 2
            try:
                needed: float = len(await self._state.engine.atokenize(self._chat(after_cut(items, places[middle]))))
            except ContextExceeded:
                needed = math.inf
            places = places[: middle + 1] if needed <= tokens else places[middle + 1 :]
        return after_cut(items, places[0])

    def _relay(self, delta: Delta) -> None:
        self._tokens += len(delta.tokens)
        if delta.text:
            if self._writing is None:
                self._text, self._writing = "", Item.of(Message("assistant"), "message", role="assistant", content=[])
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
        self._open(item := Item.of(message, "function_call", call_id=call.id, name=call.name, arguments=""))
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
            item.shown["content"], self._writing = [{"type": "output_text", "text": self._text}], None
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
        self._send("response.done", response=self._shown(status) | ending)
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
