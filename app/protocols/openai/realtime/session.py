"""What each of a client's events does."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from app.manager import ModelManager
from app.protocols.common.errors import CodedError, validated
from app.protocols.common.logprobs import logprobs
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.memory import check_settings, off_loop
from app.protocols.common.options import SamplingFields
from app.protocols.common.wire import required, unsupported
from app.protocols.openai.audio.routes import transcript
from app.protocols.openai.realtime.conversation import (
    MAX_AUDIO_SECONDS,
    RETENTION,
    Item,
    RealtimeConversation,
    audio_bytes,
    require_calls,
)
from app.protocols.openai.realtime.events import (
    ClientEvent,
    EventQueue,
    InputTranscription,
    ResponseOptions,
    SessionOptions,
    error_fields,
    new_id,
)
from app.protocols.openai.realtime.response import RealtimeResponse, SessionState
from app.server.logs import TokenCounts
from engine import (
    Chat,
    Engine,
    InvalidRequest,
    Listener,
    Media,
    Message,
    Request,
    Segment,
    Speech,
    TooLarge,
    Transcription,
    Utterance,
)

MAX_RESPONSES = 4
_LEAST_COMMIT_SECONDS = 0.1
_LONGEST_TURN = {"realtime": 120, "transcription": 20}  # Seconds, after which a shorter pause ends it.
# Shown only once set.
_EXTENSIONS = {*SamplingFields.model_fields, *MediaFields.model_fields, "cache_salt"} - {"temperature"}
_INLINE_SECONDS = 1  # Less sound than this is not worth the hop to a thread.

T = TypeVar("T")


class RealtimeSession:
    """Events are handled one at a time. Responses and `transcribe` run beside them."""

    def __init__(
        self, engine: Engine, models: ModelManager, events: EventQueue, token_counts: TokenCounts, transcribing: bool
    ) -> None:
        self._id, self._engine, self._send = new_id("sess"), engine, events.send
        self._models = models
        self._conversation = RealtimeConversation(events)
        self._state = SessionState(engine, events, self._conversation, token_counts)
        kind = "transcription" if transcribing else "realtime"
        self._options = validated(SessionOptions, {"type": kind, "audio": {"input": {"turn_detection": {}}}})
        self._defaults = self._options.for_response({})
        self._options_size = self._event_size = 0
        self._stream = self._options.audio.input.format.stream()
        self._listener = Listener(None)
        self._detect_turns()
        self._spoken_id: str | None = None  # Of the item that speech_started promised.
        self._response_due = False  # A turn ended during a response that it was not to interrupt.
        self.responses: list[RealtimeResponse] = []
        self._untranscribed: asyncio.Queue[tuple[Item, Transcription, bool]] = asyncio.Queue(8)
        self._show("session.created")

    async def handle(self, event: ClientEvent, size: int) -> None:
        self._event_size = size
        # In an attribute, these would be a reference cycle that kept a closed session's memory.
        handlers: dict[str, Callable[[ClientEvent], Awaitable[None]]] = {
            "session.update": self._update,
            "input_audio_buffer.append": self._append,
            "input_audio_buffer.commit": self._commit,
            "input_audio_buffer.clear": self._clear,
            "conversation.item.create": self._create_item,
            "conversation.item.retrieve": self._retrieve_item,
            "conversation.item.delete": self._delete_item,
            "response.create": self._create_response,
            "response.cancel": self._cancel_response,
        }
        if event.type in ("conversation.item.truncate", "output_audio_buffer.clear"):
            raise unsupported(event.type, "it cuts the model's audio, and this server answers in text")
        if event.type not in handlers:
            raise CodedError("invalid_value", f"The event's type must be one of {', '.join(handlers)}.", "type")
        await handlers[event.type](event)

    def close(self) -> None:
        self._response_due = False
        for response in self.responses.copy():
            response.cancel("client_cancelled")

    async def _off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        return await off_loop(self._options_size + self._event_size, work, *arguments)

    def _show(self, type: str) -> None:
        own = {"id": self._id, "object": "realtime.session", "model": self._engine.info.name}
        fields = {"type", "audio", "include"} if self._options.type == "transcription" else None
        unused = _EXTENSIONS - self._options.model_fields_set
        self._send(type, session=self._options.model_dump(include=fields, exclude=unused) | own)

    async def _update(self, event: ClientEvent) -> None:
        before = self._options
        fields = await self._off_loop(before.changed, required(event.session, "session"))
        size = await self._off_loop(check_settings, fields)
        options = await self._off_loop(validated, SessionOptions, fields, "session")
        self._check_models(options)
        defaults = await self._off_loop(options.for_response, {})
        # A bad value would fail every later response.
        await self._engine.acheck(await self._off_loop(options.request, [Message("user", "Hi")], self._id))
        if options.media() != before.media():
            await self._check_media(self._conversation.items, options)
        if speech := _speech(options):
            speech.check()
        if options.audio.input.format != before.audio.input.format:
            await self._hear(b"", last=True)
            self._stream = options.audio.input.format.stream()
        self._options, self._defaults, self._options_size = options, defaults, size
        if (options.type, options.audio.input.turn_detection) != (before.type, before.audio.input.turn_detection):
            self._detect_turns()
        self._show("session.updated")

    def _check_models(self, options: SessionOptions) -> None:
        """Clients send names of their own, such as `gpt-realtime`. One of ours that is not this session's is meant."""
        transcription = options.audio.input.transcription
        for name in (options.model, transcription.model if transcription else None):
            named = self._models.names.named(name)
            if named and named.name != self._engine.info.name:
                message = f"A session keeps its model. For {named.name}, connect to /v1/realtime?model={named.name}."
                raise InvalidRequest(message, "model")

    def _detect_turns(self) -> None:
        wanted = self._options.audio.input.turn_detection
        self._listener.detect(wanted.detection(_LONGEST_TURN[self._options.type]) if wanted else None)

    async def _append(self, event: ClientEvent) -> None:
        if "audio" not in self._engine.info.modalities:
            raise InvalidRequest(
                "This model takes no audio: it has no audio encoder, or Options.audio is false.", "audio"
            )
        data = audio_bytes(required(event.audio, "audio"), "audio")
        if self._listener.held + self._stream.seconds(data) > MAX_AUDIO_SECONDS:
            raise TooLarge(f"The audio buffer holds at most {MAX_AUDIO_SECONDS} s. Commit or clear it.", "audio")
        await self._hear(data)

    async def _hear(self, data: bytes, last: bool = False) -> None:
        def listen() -> list[float | Utterance]:
            return list(self._listener.hear(self._stream.decode(data, last)))

        turns = self._options.audio.input.turn_detection
        for heard in listen() if self._stream.seconds(data) < _INLINE_SECONDS else await off_loop(len(data), listen):
            assert turns
            if isinstance(heard, Utterance):
                end = round(heard.end * 1000) + turns.silence_duration_ms
                self._send("input_audio_buffer.speech_stopped", audio_end_ms=end, item_id=self._spoken_id)
                await self._add_turn(heard, turns.create_response and self._options.type == "realtime")
                continue
            self._spoken_id = new_id("item")
            self._send("input_audio_buffer.speech_started", audio_start_ms=round(heard * 1000), item_id=self._spoken_id)
            if turns.interrupt_response and (response := self._current()):
                self._response_due = False
                response.cancel("turn_detected")

    async def _commit(self, _: ClientEvent) -> None:
        await self._hear(b"", last=True)
        if self._listener.held < _LEAST_COMMIT_SECONDS:
            message = f"The audio buffer holds {self._listener.held * 1000:.0f} ms. Append at least 100 ms first."
            raise CodedError("input_audio_buffer_commit_empty", message)
        await self._add_turn(self._listener.flush(), respond=False)

    async def _clear(self, _: ClientEvent) -> None:
        self._listener.skip(self._stream.decode(b"", last=True))
        self._spoken_id = None
        self._send("input_audio_buffer.cleared")

    async def _add_turn(self, utterance: Utterance, respond: bool) -> None:
        message = Message("user", [Media("audio", utterance.samples, "the audio buffer")])
        content = [{"type": "input_audio", "transcript": None}]
        item = Item.of(message, "message", self._spoken_id, role="user", content=content)
        self._spoken_id = None
        self._send("input_audio_buffer.committed", item_id=item.id, previous_item_id=self._conversation.last_id)
        self._conversation.add(item)
        self._conversation.announce("done", item)
        if respond and self._current():
            self._response_due = True
        elif respond:
            self._respond(self._defaults)
        if speech := _speech(self._options):
            transcription = Transcription(self._engine, utterance.samples, speech)
            item.transcribed = asyncio.Event()
            await self._untranscribed.put((item, transcription, speech.logprobs))

    async def _create_item(self, event: ClientEvent) -> None:
        item = await self._off_loop(Item.read, required(event.item, "item"), self._options.audio.input.format, "item")
        await self._check_media([item], self._options)
        self._conversation.add(item, event.previous_item_id)
        self._conversation.announce("done", item)

    async def _check_media(self, items: list[Item], options: SessionOptions) -> None:
        """A file that cannot be read would fail every later response."""
        for item in items.copy():
            if item.media:
                chat = Chat([Message("user", [part for part in item.message.parts if not isinstance(part, str)])])
                await self._engine.atokenize(Request(chat, media=options.media(), cache_salt=options.cache_salt))

    async def _retrieve_item(self, event: ClientEvent) -> None:
        item = self._conversation.find(event.item_id, "item_id", "item_retrieve_invalid_item_id")
        self._send("conversation.item.retrieved", item=item.shown)

    async def _delete_item(self, event: ClientEvent) -> None:
        self._conversation.delete([self._conversation.find(event.item_id, "item_id")])

    async def _create_response(self, event: ClientEvent) -> None:
        if self._options.type == "transcription":
            raise InvalidRequest("A transcription session makes no responses. Set session.type to realtime.", "type")
        options = await self._off_loop(self._options.for_response, event.response) if event.response else self._defaults
        self._respond(options, await self._off_loop(self._read_input, options) if options.input is not None else None)

    def _read_input(self, options: ResponseOptions) -> list[Item]:
        items = [
            self._conversation.find(new.id, f"response.input[{at}].id")
            if new.type == "item_reference"
            else Item.read(new, self._options.audio.input.format, f"response.input[{at}]")
            for at, new in enumerate(options.input or ())
        ]
        require_calls(items, (), "response.input")
        return items

    async def _cancel_response(self, event: ClientEvent) -> None:
        named = (response for response in self.responses if response.id == event.response_id)
        if (response := next(named, None) if event.response_id else self._current()) is None:
            # livekit cancels what speech has just canceled, and knows the harmless error by its first two words.
            raise CodedError("response_cancel_not_active", "Cancellation failed: no such response is in progress.")
        response.cancel("client_cancelled")

    def _current(self) -> RealtimeResponse | None:
        return next((response for response in self.responses if response.in_conversation), None)

    def _respond(self, options: ResponseOptions, input: list[Item] | None = None) -> None:
        if options.conversation == "auto" and (current := self._current()):
            message = f"The response {current.id} is in progress. Wait for response.done, or cancel it."
            raise CodedError("conversation_already_has_active_response", message)
        if options.conversation == "none" and sum(not each.in_conversation for each in self.responses) >= MAX_RESPONSES:
            raise InvalidRequest(f"{MAX_RESPONSES} responses outside the conversation are in progress. Wait for one.")
        items = self._conversation.items.copy() if input is None else input
        truncation = self._options.truncation
        retention = {"auto": RETENTION}.get(truncation) if isinstance(truncation, str) else truncation.retention_ratio
        self.responses.append(RealtimeResponse(self._state, options, items, retention, self._done))

    def _done(self, response: RealtimeResponse) -> None:
        self.responses.remove(response)
        if self._response_due and response.in_conversation:
            self._response_due = False
            self._respond(self._defaults)

    async def transcribe(self) -> None:
        """Transcribes the turns, in order, for as long as the session lasts."""
        while True:
            item, transcription, scored = await self._untranscribed.get()
            if response := self._current():  # The user is waiting for its first word.
                await response.begun.wait()
            await self._write_down(item, transcription, scored)
            assert item.transcribed
            item.transcribed.set()

    async def _write_down(self, item: Item, transcription: Transcription, scored: bool) -> None:
        prefix, place = "conversation.item.input_audio_transcription", {"item_id": item.id, "content_index": 0}
        segments = []
        try:
            with transcription:
                async for event in transcription:
                    if isinstance(event, Segment):
                        segments.append(event)
                    elif event.text:
                        scores = [each.model_dump() for each in logprobs(event.tokens)] if scored else None
                        self._send(f"{prefix}.delta", **place, delta=event.text, logprobs=scores)
        except Exception as error:
            self._send(f"{prefix}.failed", **place, error=error_fields(error))
            return
        whole = transcript(segments, scored)
        item.shown["content"][0]["transcript"] = whole.text
        item.measure()
        self._state.token_counts.add(whole.usage.input_tokens, 0, whole.usage.output_tokens)
        self._send(f"{prefix}.completed", **place, transcript=whole.text, **whole.model_dump(exclude={"text"}))


def _speech(options: SessionOptions) -> Speech | None:
    wanted = options.audio.input.transcription
    if wanted is None and options.type == "transcription":
        wanted = InputTranscription()
    return wanted.speech(bool(options.include), options.cache_salt) if wanted else None
