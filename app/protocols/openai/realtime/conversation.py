"""A session's items, as the client sees them and as the model reads them."""

import asyncio
import base64
import bisect
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from app.protocols.common.errors import CodedError
from app.protocols.common.memory import held_bytes
from app.protocols.common.wire import required
from app.protocols.openai.realtime.events import AudioFormat, Content, EventQueue, Json, NewItem, new_id
from engine import Document, InvalidRequest, Media, Message, TooLarge, ToolCall, Truncation

MAX_BYTES = 64 << 20
"""Of one conversation: about 17 minutes of speech."""
MAX_ITEMS = 2048
MAX_MEDIA = 256
MAX_AUDIO_SECONDS = 300
RETENTION = 0.7
"""A full conversation is cut to this share of its limit. Each cut loses the prefix cache, so cuts must be rare."""
_SHOWN_FIELDS = {"type", "text", "transcript", "detail", "filename"}


@dataclass(eq=False)
class Item:
    shown: Json
    """In the protocol's form, without its sound, picture or file."""
    message: Message
    transcribed: asyncio.Event | None = None
    """For a spoken turn that is to be written down: set once its transcript, or its failure, has been sent."""

    def __post_init__(self) -> None:
        self.measure()

    def measure(self) -> None:
        """Again after each change. The limits are checked for every new item, and must not walk the old ones."""
        self.nbytes = held_bytes([self.shown, self.message])
        self.media = sum(not isinstance(part, str) for part in self.message.parts)

    @classmethod
    def of(cls, message: Message, type: str, id: str | None = None, **fields: object) -> "Item":
        head = {"id": id or new_id("item"), "object": "realtime.item", "type": type, "status": "completed"}
        return cls(head | fields, message)

    @classmethod
    def read(cls, new: NewItem, format: AudioFormat, where: str) -> "Item":
        if new.type == "function_call":
            call = ToolCall.parse(required(new.name, f"{where}.name"), new.arguments, new.call_id or new_id("call"))
            fields = {"call_id": call.id, "name": call.name, "arguments": new.arguments}
            return cls.of(Message("assistant", tool_calls=(call,)), new.type, new.id, **fields)
        if new.type == "function_call_output":
            call_id, output = required(new.call_id, f"{where}.call_id"), required(new.output, f"{where}.output")
            message = Message("tool", output, tool_call_id=call_id)
            return cls.of(message, new.type, new.id, call_id=call_id, output=output)
        if new.type != "message":
            raise InvalidRequest("An item_reference belongs in a response's input.", f"{where}.type")
        parts, room = [], float(MAX_AUDIO_SECONDS)
        for at, content in enumerate(new.content):
            part, seconds = _part(content, format, f"{where}.content[{at}]", room)
            parts.append(part)
            room -= seconds
        shown = [content.model_dump(include=_SHOWN_FIELDS, exclude_unset=True) for content in new.content]
        message = Message(required(new.role, f"{where}.role"), parts, name=new.name)
        return cls.of(message, new.type, new.id, role=new.role, content=shown)

    @property
    def id(self) -> str:
        return str(self.shown["id"])


def audio_bytes(text: str, where: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequest(f"{where} is not valid base64. Encode the samples' bytes again.", where) from None


def _part(content: Content, format: AudioFormat, where: str, room: float) -> tuple[str | Media | Document, float]:
    """With the seconds of sound that it holds."""
    if content.type == "input_audio" and content.audio:
        data, stream = audio_bytes(content.audio, f"{where}.audio"), format.stream()
        if stream.seconds(data) > room:
            raise TooLarge(f"An item may hold {MAX_AUDIO_SECONDS} s of audio. Send it in parts.", where)
        return Media("audio", stream.decode(data, last=True), where), stream.seconds(data)
    if content.type.endswith("audio") and not content.audio_url:
        return required(content.transcript, f"{where}.transcript"), 0
    part = content.translate(where)
    if not isinstance(part, str) and not str(part.source).startswith("data:"):
        # Every turn would fetch a URL again, and fail once it was gone.
        raise InvalidRequest(f"{where} must be a data URI.", where)
    return part, 0


class RealtimeConversation:
    def __init__(self, events: EventQueue) -> None:
        self.id, self._events = new_id("conv"), events
        self.items: list[Item] = []

    def find(self, id: str | None, where: str, code: str = "item_not_found") -> Item:
        for item in self.items:
            if item.id == required(id, where):
                return item
        raise CodedError(code, f"The conversation has no item {id}.", where)

    @property
    def last_id(self) -> str | None:
        return self.items[-1].id if self.items else None

    def add(self, item: Item, after: str | None = None) -> None:
        """At the end, after the item with that id, or first if it is `root`."""
        if any(other.id == item.id for other in self.items):
            raise InvalidRequest(f"The conversation already has an item {item.id}. Choose another id.", "item.id")
        if _fullness([item]) > 1:
            limits = f"{MAX_BYTES >> 20} MiB of memory and {MAX_MEDIA} media files"
            raise TooLarge(f"The item is larger than a whole conversation may be: {limits}. Send less.", "item")
        if after is None:
            at = len(self.items)
        elif after == "root":
            at = 0
        else:
            at = self.items.index(self.find(after, "previous_item_id")) + 1
        require_calls([item], self.items[:at], "item.call_id")
        self.items.insert(at, item)
        self.announce("added", item)
        if _fullness(self.items) > 1:
            self._make_room(item)

    def _make_room(self, new: Item) -> None:
        history = History(self.items)
        cuts = range(history.truncation.most)
        cut = bisect.bisect(cuts, False, key=lambda cut: _fullness(history.kept(cut)) <= RETENTION)
        system = [item for item in self.items if item.message.role == "system"]
        # The last turn alone can fill it, and so can the system items.
        choices = ({*history.kept(cut), new}, {*system, new})
        kept = next((items for items in choices if _fullness(items) <= 1), {new})
        self.delete([item for item in self.items if item not in kept])

    def announce(self, what: str, item: Item) -> None:
        if item in self.items:
            at = self.items.index(item)
            previous = self.items[at - 1].id if at else None
            self._events.send(f"conversation.item.{what}", previous_item_id=previous, item=item.shown)

    def delete(self, items: Iterable[Item]) -> None:
        for item in items:
            if item in self.items:
                self.items.remove(item)
                self._events.send("conversation.item.deleted", item_id=item.id)


def require_calls(items: Sequence[Item], earlier: Sequence[Item], where: str) -> None:
    calls = {None, *(call.id for item in earlier for call in item.message.tool_calls)}
    for item in items:
        if item.message.tool_call_id not in calls:
            raise InvalidRequest(f"No call before this output has the call_id {item.message.tool_call_id}.", where)
        calls.update(call.id for call in item.message.tool_calls)


def _fullness(items: Collection[Item]) -> float:
    """The largest share of any limit."""
    nbytes, media = sum(item.nbytes for item in items), sum(item.media for item in items)
    return max(nbytes / MAX_BYTES, len(items) / MAX_ITEMS, media / MAX_MEDIA)


class History:
    """Items as the model reads them: a reply's text and calls are separate items, and one message."""

    def __init__(self, items: Sequence[Item]) -> None:
        self._groups: list[list[Item]] = []
        runs = itertools.groupby(_without_orphans(items), lambda item: (item.message.role, item.message.name))
        for (role, _), run in runs:
            self._groups += [list(run)] if role == "assistant" else [[item] for item in run]
        self.messages = [Message.joined([item.message for item in group]) for group in self._groups]
        self.truncation = Truncation(self.messages)

    def kept(self, cut: int) -> list[Item]:
        return _without_orphans([item for at in self.truncation.kept_indices(cut) for item in self._groups[at]])


def _without_orphans(items: Sequence[Item]) -> list[Item]:
    """A function's output goes when its call does."""
    calls = {None, *(call.id for item in items for call in item.message.tool_calls)}
    return [item for item in items if item.message.tool_call_id in calls]
