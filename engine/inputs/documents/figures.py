"""Pictures that add to a document's text. They take what room is left, and are left out where there is none."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from engine.request import Media

LEFT_OUT = "[A picture was left out here.]\n"
"""So that the model can say what it was not shown."""
NO_ROOM = "they do not fit in the context"
_NAMED = 30


@dataclass(eq=False)
class Figure:
    document: str
    """The caller's name for the part that holds it."""
    name: str
    """Such as `page 3`."""
    media: Media | None
    why_left_out: str = NO_ROOM


def notices(figures: Iterable[Figure], shown: Collection[Figure]) -> list[str]:
    """One for each document and cause."""
    names: dict[tuple[str, str], list[str]] = {}
    for figure in figures:
        if figure not in shown:
            names.setdefault((figure.document, figure.why_left_out), []).append(figure.name)
    return [f"{document}: pictures were left out ({_listed(some)}): {why}." for (document, why), some in names.items()]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
