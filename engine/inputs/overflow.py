"""Which file takes a chat past the context, and how many of its pages fit."""

from collections.abc import Callable, Mapping

from engine.errors import Overflow
from engine.inputs.documents.reader import Contents, Page
from engine.request import Chat, Document, Media


def find_overflow(
    chat: Chat, documents: Mapping[Document, Contents], room: int, cost: Callable[[str | Media], int]
) -> Overflow | None:
    """The messages' own text takes its tokens from `room` first, and then the files do, in order."""
    parts = [part for message in chat.messages for part in message.parts]
    files = [part for part in parts if not isinstance(part, str)]
    if not files:
        return None
    room -= sum(cost(part) for part in parts if isinstance(part, str))
    if room < 0:
        return None
    for file in files:
        contents = documents.get(file, ()) if isinstance(file, Document) else (file,)
        pages: list[Page] = []
        for item in contents:
            if isinstance(item, Page):
                pages.append(item)
            if isinstance(item, str | Media):  # Figures take only the room that is left.
                room -= cost(item)
            if room < 0 and pages:
                return Overflow(file.where, pages[0].total, len(pages) - 1)
            if room < 0:
                return Overflow(file.where)
    return None
