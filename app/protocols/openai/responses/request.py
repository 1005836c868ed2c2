"""The body of a Responses API request."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import ConfigDict, Field, TypeAdapter
from pydantic_core import from_json

from app.protocols.common.errors import CodedError
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.memory import check_settings
from app.protocols.common.options import ThinkingOptions
from app.protocols.common.tools import ToolOptions
from app.protocols.common.wire import Allowance, Body, Integer, Items, required
from app.protocols.openai.guides import GuideOptions, ResponseFormat
from app.protocols.openai.options import SamplingOptions
from app.protocols.openai.responses.items import InputItem, joined
from app.protocols.openai.responses.store import MAX_CONVERSATION_BYTES, WHY_NOT_FOUND, Blob, ResponseStore
from engine import Chat, Guide, Message, Request, TooLarge

_ITEMS = TypeAdapter(list[InputItem])


@dataclass(frozen=True)
class FullInput:
    """A request's whole conversation."""

    chat: Chat
    history: tuple[Blob, ...] | None
    """Its items for the store, or None if it is not to be stored."""


class TextOptions(Body):
    format: ResponseFormat | None = None


class ResponsesRequest(GuideOptions, MediaFields, ThinkingOptions, ToolOptions, SamplingOptions):
    model_config = ConfigDict(json_schema_extra={"examples": [{"input": "Why is the sky blue?"}]})
    refused = {
        "conversation": "use previous_response_id",
        "prompt": "the server stores no prompts, so use instructions and input",
        "background": "wait for the reply or stream it",
        "context_management": "use truncation",
        "continue_final_message": "use /v1/chat/completions",
        "moderation": "the server has no moderation model",
    }
    skips_web_search = True  # Codex offers one in every request.

    input: str | Items[InputItem]
    instructions: str | None = Field(None, description="For this response only.")
    system: str | None = Field(None, description="Like instructions, and before them.")
    previous_response_id: str | None = Field(None, max_length=256)
    store: bool = Field(True, description="Keep the response and its input in memory, while there is room.")
    max_output_tokens: Integer | None = Field(None, description="Thought included. By default, the whole context.")
    text: TextOptions | None = None
    truncation: Literal["auto", "disabled"] = Field("disabled", description="`auto` leaves the oldest turns out.")
    include: Items[str] = Field([], description="`message.output_text.logprobs` is the one value with an effect.")
    top_logprobs: Integer | None = None
    metadata: dict[str, str] = Field({}, fail_fast=True, description="Returned as it is.")

    @property
    def logprobs(self) -> int | None:
        return self.top_logprobs or (0 if "message.output_text.logprobs" in self.include else None)

    @property
    def summarizes(self) -> bool:
        summary = self.reasoning and (self.reasoning.summary or self.reasoning.generate_summary)
        return bool(summary) and summary != "none"

    def full_input(self, store: ResponseStore) -> FullInput:
        check_settings([value for name, value in self if name != "input"])
        earlier, given, allowance = self.earlier(store), self._given(store), Allowance()
        past = [item for blob in earlier for item in _ITEMS.validate_python(from_json(blob.json), context=allowance)]
        placed = [("previous_response_id", item) for item in past]
        placed += [(f"input[{index}]", item) for index, item in enumerate(given)]
        messages = [Message("system", text) for text in (self.system, self.instructions) if text]
        messages += joined(filter(None, (item.translate(where, self) for where, item in placed)))
        chat = self.with_tools(self.with_thinking(Chat(messages, truncate=self.truncation == "auto")))
        if not self.store:
            return FullInput(chat, None)
        history = (*earlier, Blob(_ITEMS.dump_json(given, exclude_unset=True)))
        if sum(len(blob.json) for blob in history) >= MAX_CONVERSATION_BYTES:
            raise TooLarge(
                f"The conversation is over {MAX_CONVERSATION_BYTES:,} bytes, too much to store. Send store: false.",
                "store",
            )
        return FullInput(chat, history)

    def guides(self) -> Iterator[Guide]:
        yield from super().guides()
        if self.text and self.text.format:
            yield from self.text.format.guides("text.format")

    def translate(self, chat: Chat, id: str) -> Request:
        sampling = self.sampling(self.max_output_tokens, self.logprobs)
        return Request(chat, sampling, self.guide(), self.media(), id=id, cache_salt=self.cache_salt)

    def earlier(self, store: ResponseStore) -> tuple[Blob, ...]:
        if not (id := self.previous_response_id):
            return ()
        if stored := store.get(id):
            return stored.history
        message = f"Previous response with id '{id}' not found. {WHY_NOT_FOUND} Send the earlier items in input."
        raise CodedError("previous_response_not_found", message, "previous_response_id")

    def _given(self, store: ResponseStore) -> list[InputItem]:
        """The input, with each reference replaced by its stored item."""
        if isinstance(self.input, str):
            return _ITEMS.validate_python([{"role": "user", "content": self.input}])
        items, read = list(self.input), 0
        for index, item in enumerate(items):
            if not item.is_reference:
                continue
            # An item's id is its kind, its response's id and its place there.
            id = required(item.id, f"input[{index}].id")
            stored = store.get("resp_" + id.partition("_")[2].partition("_")[0])
            output = stored.history[-1].json if stored else b"[]"
            if (read := read + len(output)) > MAX_CONVERSATION_BYTES:
                raise TooLarge(f"The item references stand for over {MAX_CONVERSATION_BYTES:,} bytes. Send fewer.")
            if (found := next((each for each in from_json(output) if each["id"] == id), None)) is None:
                message = f"Item with id '{id[:256]}' not found. {WHY_NOT_FOUND} Send the item itself."
                raise CodedError(None, message, "input", 404)
            items[index] = InputItem.model_validate(found)
        return items
