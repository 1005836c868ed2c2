"""How a family sees and hears."""

from collections.abc import Mapping
from typing import Any, Protocol

from numpy.typing import NDArray

from engine.arrays import Feed
from engine.errors import InvalidRequest
from engine.media.lease import Lease
from engine.request import Media, MediaOptions, Modality
from engine.text.prompt import Expansion


class Encoder(Protocol):
    """A loaded vision or audio graph."""

    def run(self, feed: Feed) -> NDArray[Any]:
        """Its first output. Inputs are cast to the graph's own types. Raises GenerationFailed."""


class MultiModalProcessor(Protocol):
    """Turns media into prompt pieces. It is shared by all requests' threads."""

    placeholders: Mapping[int, Modality]
    """The ids that stand for one media file each in a raw prompt, whether or not the modality is on."""

    def expand(self, media: Media, options: MediaOptions, room: int, lease: Lease) -> Expansion:
        """Fetch and decode one media file. Raises InvalidRequest, as early as it can if it needs over `room` tokens."""

    def warm_up(self) -> None:
        """Run each loaded encoder and each media decoder once."""


class WithFailedEncoders:
    """Gives the real reason for a modality that is missing, which the processor would take to be switched off."""

    def __init__(self, processor: MultiModalProcessor, reasons: Mapping[Modality, str]) -> None:
        self._processor = processor
        self._reasons = reasons
        self.placeholders = processor.placeholders

    def expand(self, media: Media, options: MediaOptions, room: int, lease: Lease) -> Expansion:
        if reason := self._reasons.get(media.kind):
            raise InvalidRequest(f"This server takes no {media.kind}: {reason}.", media.where or None)
        return self._processor.expand(media, options, room, lease)

    def warm_up(self) -> None:
        self._processor.warm_up()
