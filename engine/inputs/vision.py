"""What every family does with stills and frames, and the multimodal processor of those that only see."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO

import numpy as np
from PIL import Image

from engine.arrays import Floats
from engine.config import Options
from engine.errors import ContextExceeded, InvalidRequest, StartupError
from engine.inputs.multimodal import Encoder
from engine.media.audio import is_mute
from engine.media.faults import blaming
from engine.media.images import Resize
from engine.media.lease import Lease
from engine.media.sources import Sources
from engine.media.timeline import Pace
from engine.media.visuals import Moving, Still, open_visual
from engine.media.warm import warm_up_visuals
from engine.model_config import ImageProcessorConfig
from engine.request import Media, MediaOptions, Modality
from engine.text.prompt import Expansion, MultiModalItem

Pieces = list[str | int | MultiModalItem]
VISION_OFF = "vision is switched off. Set Options.vision to true."
OMIT_SOUNDTRACK = "Set use_audio_in_video to false to leave the soundtrack out"
_FRAMES = 8


def length(pieces: Pieces) -> int:
    """At least this many tokens: text counts as one."""
    return sum(piece.length if isinstance(piece, MultiModalItem) else 1 for piece in pieces)


def charged(pieces: Pieces, lease: Lease) -> Pieces:
    for piece in pieces:
        if isinstance(piece, MultiModalItem):
            piece.charge(lease)
    return pieces


def picture_bytes(image: Image.Image) -> int:
    return image.width * image.height * 4  # Pillow pads RGB to four bytes.


def check_room(tokens: int, room: int, fix: str) -> None:
    if tokens > room:
        raise ContextExceeded(
            f"it needs at least {tokens} tokens, and the model's context has room for {max(room, 0)} more. "
            f"{fix}, or shorten the prompt."
        )


def picture_key(image: Image.Image, *settings: object) -> bytes:
    key = hashlib.sha256(f"image {image.size} {settings}".encode())
    key.update(image.tobytes())
    return key.digest()


def sample_picture(width: int, height: int) -> Image.Image:
    """Blurs of color, for warm-ups. Encoders are also checked on it, so it must not be blank."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)).resize((width, height))


def look(seen: Still, resize: Resize, show: Callable[[Image.Image], Pieces], room: int, lease: Lease) -> Pieces:
    """Each page, one after the other."""
    pieces: Pieces = []
    for page in seen.pages(resize):
        picture = show(page)
        check_room(length(pieces) + length(picture), room, "Lower the image token budget")
        pieces += charged(picture, lease)
    return pieces


def watch(seen: Moving, resize: Resize, show: Callable[[Image.Image], Pieces], room: int, lease: Lease) -> Pieces:
    """Each frame behind its time, as mm:ss."""
    pieces: Pieces = []
    for number, frame in enumerate(seen.video.frames(resize)):
        picture = show(frame.image)
        # Frames are nearly always of one size, so the first shows whether all will fit.
        expected = length(pieces) + length(picture) * (len(seen.video) - number)
        check_room(expected, room, "Lower video_fps, video_max_frames or the image token budget")
        minutes, seconds = divmod(int(frame.seconds + 0.002), 60)
        pieces += [f"{' ' if number else ''}{minutes:02d}:{seconds:02d} ", *charged(picture, lease)]
    return pieces


def wants_soundtrack(seen: Moving, file: IO[bytes], options: MediaOptions, lease: Lease) -> bool:
    """Whether it has one that the model must hear. Nothing is lost with a silent one."""
    if not seen.has_sound_track or options.use_audio_in_video is False:
        return False
    try:
        return not is_mute(file, lease)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error} {OMIT_SOUNDTRACK}.", code="unusable_soundtrack") from error


def unheard(why: str) -> InvalidRequest:
    message = f"the video has sound, but {why}. {OMIT_SOUNDTRACK}, or send the video without it."
    return InvalidRequest(message, code="unusable_soundtrack")


@dataclass(frozen=True)
class VisionEncoder:
    """An encoder that takes one square picture and always gives `tokens` rows."""

    encoder: Encoder
    size: int
    tokens: int
    token: int
    processor: ImageProcessorConfig
    bidirectional: bool = False

    def pixels(self, image: Image.Image) -> Floats:
        """[1, 3, size, size]"""
        settings = self.processor
        values = np.asarray(image) * (settings.rescale_factor if settings.do_rescale else 1.0)
        if settings.do_normalize:
            values = (values - settings.image_mean) / settings.image_std
        return np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)

    def item(self, image: Image.Image) -> MultiModalItem:
        def encode() -> Floats:
            return self.encoder.run({"pixel_values": self.pixels(image)}).reshape(self.tokens, -1)

        return MultiModalItem(
            picture_key(image), self.token, self.tokens, encode, self.bidirectional, picture_bytes(image)
        )


class Layout(ABC):
    """How a family cuts a picture up for its encoder, and what it writes around the parts."""

    vision: VisionEncoder
    default_budget: int

    @abstractmethod
    def resize(self, budget: int) -> Resize:
        """To a size at which `show` takes at most `budget` soft tokens, or the fewest that it can."""

    @abstractmethod
    def show(self, image: Image.Image) -> Pieces: ...


class VisionProcessor:
    """For images, and for video as frames. `layout` is None when vision is switched off."""

    def __init__(self, layout: Layout | None, placeholder: int, options: Options) -> None:
        self.placeholders: Mapping[int, Modality] = {placeholder: "image"}
        self._layout, self._budget = layout, options.config.image_tokens
        self._sources = Sources.of(options)
        if layout and self._budget and self._budget < layout.vision.tokens:
            raise StartupError(f"image_tokens is {self._budget}, but this model takes {layout.vision.tokens} or more.")

    def warm_up(self) -> None:
        if self._layout:
            _ = self._sources.fetcher.tls
            warm_up_visuals()
            vision = self._layout.vision
            vision.item(sample_picture(vision.size, vision.size)).encode()

    def expand(self, media: Media, options: MediaOptions, room: int, lease: Lease) -> Expansion:
        with blaming(media.where):
            if media.kind == "audio":
                raise InvalidRequest("this model takes no audio. Leave it out, or serve Gemma 4.")
            if self._layout is None:
                raise InvalidRequest(VISION_OFF)
            return self._see(self._layout, media, options, room, lease)

    def _see(self, layout: Layout, media: Media, options: MediaOptions, room: int, lease: Lease) -> Expansion:
        least, notices = layout.vision.tokens, list[str]()
        budget = options.image_tokens if media.image_tokens is None else media.image_tokens
        if budget is not None and budget < 1:
            raise InvalidRequest(f"the image token budget is {budget}. Use {least} or more.")
        if budget is not None and budget < least:  # Not refused, since `detail: low` asks for it.
            notices.append(f"The image token budget was raised to {least}, the least that this model takes.")
        with self._sources.open(media, lease) as file, open_visual(file, Pace.of(options, _FRAMES), lease) as seen:
            if isinstance(seen, Still):
                resize = layout.resize(budget or self._budget or layout.default_budget)
                return Expansion(look(seen, resize, layout.show, room, lease), tuple(notices))
            if wants_soundtrack(seen, file, options, lease):
                raise unheard("this model takes no audio")
            return Expansion(watch(seen, layout.resize(budget or least), layout.show, room, lease), tuple(notices))
