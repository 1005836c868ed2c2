"""Opens whatever arrives as an image or a video as what it really is."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from PIL import Image

from engine.errors import InvalidRequest
from engine.media import limits
from engine.media.containers import open_container
from engine.media.coverage import Coverage
from engine.media.cut_files import check_whole
from engine.media.faults import decoding
from engine.media.images import Resize, open_image, render, render_unterminated
from engine.media.lease import Lease
from engine.media.timeline import Pace
from engine.media.video import Frame, Video

_EXPECTED = (
    "an image or a video in a known format. Send JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF, HEIC, MP4, MOV, WebM or MKV"
)
_ANIMATION_PIXELS = limits.DECODED_PIXELS // 50  # Every frame is decoded, twice, and slowly.
_PAGED = ("TIFF", "HEIF")
_SUBFILE_TYPE, _PREVIEW_OR_MASK = 254, 0b101  # A TIFF's tag, and its bits for what is no page.


@dataclass(frozen=True)
class Still:
    image: Image.Image
    file: IO[bytes]
    lease: Lease

    def pages(self, resize: Resize) -> Iterator[Image.Image]:
        """A TIFF or a HEIF may have several. A JPEG's further pictures are gain maps and previews."""
        if self.image.format not in _PAGED:
            yield self.render(resize)
            return
        for index in itertools.count():
            with decoding():
                try:
                    self.image.seek(index)
                except EOFError:
                    return
            if index == limits.PARTS:
                raise InvalidRequest(f"it has over {limits.PARTS} pages, which is the limit. Send it in parts.")
            if index and getattr(self.image, "tag_v2", {}).get(_SUBFILE_TYPE, 0) & _PREVIEW_OR_MASK:
                continue
            limits.check_size(*self.image.size, limits.IMAGE_PIXELS)
            yield self.render(resize)

    def render(self, resize: Resize) -> Image.Image:
        try:
            return render(self.image, resize)
        except InvalidRequest:
            if self.image.format != "JPEG":
                raise
        return render_unterminated(self.file, resize, self.lease)


class _Animation:
    """Animated WebP, PNG and AVIF. FFmpeg cannot decode the first, and Pillow has the others open already."""

    def __init__(self, image: Image.Image, count: int, pace: Pace, lease: Lease) -> None:
        if count * max(image.width * image.height, 100_000) > _ANIMATION_PIXELS:
            raise InvalidRequest(f"the animation's {count:,} frames are too many to decode. Send it as a video.")
        self._image, self._lease = image, lease
        self._first = int(image.info.get("default_image", 0))  # A PNG's picture for viewers that cannot animate.
        *self._times, self.seconds = itertools.accumulate(
            map(self._milliseconds, range(self._first, count)), initial=0.0
        )
        self._times, self.seconds = [time / 1000 for time in self._times], self.seconds / 1000
        limits.check_duration(self.seconds)
        schedule = pace.schedule(self.seconds)
        self._chosen = sorted({schedule.pick(target, self._times) for target in schedule.targets})

    def __len__(self) -> int:
        return len(self._chosen)

    def _milliseconds(self, index: int) -> float:
        with decoding():
            self._lease.check()
            self._image.seek(index)
            self._image.load()
            return float(self._image.info.get("duration") or 100)  # As browsers show a frame that states none.

    def frames(self, resize: Resize) -> Iterator[Frame]:
        with decoding():
            self._image.seek(0)
            for index in self._chosen:
                while self._image.tell() < self._first + index:
                    self._lease.check()
                    self._image.load()
                    self._image.seek(self._image.tell() + 1)
                yield Frame(self._times[index], render(self._image, resize))


@dataclass(frozen=True)
class Moving:
    video: Video | _Animation
    """Its length is the number of frames chosen, and it has `seconds` and `frames(resize)`."""
    has_sound_track: bool = False


@contextlib.contextmanager
def open_visual(file: IO[bytes], pace: Pace, lease: Lease) -> Iterator[Still | Moving]:
    """No pixels are decoded until they are asked for, except an animation's. A large file first waits its turn."""
    with contextlib.ExitStack() as turn:  # It ends last, so that no pixels are held during the wait for the next place.
        if (image := open_image(file, lease)) is not None:
            with decoding():
                several = getattr(image, "is_animated", False)
                count = getattr(image, "n_frames", 1) if image.format in ("WEBP", "PNG", "AVIF") else 1
            if not (several and image.format == "GIF"):
                if _is_large(image.size) or (several and image.format in _PAGED):  # A later page may be large.
                    turn.enter_context(lease.turn("large video" if count > 1 else "large image"))
                    turn.callback(image.close)
                yield Moving(_Animation(image, count, pace, lease)) if count > 1 else Still(image, file, lease)
                return
        size = check_whole(file)
        with open_container(file, size, _EXPECTED) as scout, open_container(file, size, _EXPECTED) as reader:
            video = Video(scout, reader, Coverage(file, size, scout, lease), pace, lease)
            if _is_large(video.size):
                turn.enter_context(lease.turn("large video"))
            yield Moving(video, bool(scout.streams.audio))


def _is_large(size: tuple[int, int]) -> bool:
    """A small file can decode to gigabytes, so large ones take turns. Stills never wait for a long video."""
    return size[0] * size[1] > limits.SIDE_BY_SIDE_PIXELS
