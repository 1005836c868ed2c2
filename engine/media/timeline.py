"""Which moments of a video to show. Times are seconds from its first frame."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass

from engine.errors import InvalidRequest
from engine.media import limits
from engine.request import MediaOptions

CLOCK_LEAP = 60
"""Seconds. In a broadcast format, a longer leap of the clock is the start of another recording."""
_EARLY = 0.002  # Containers round times to milliseconds.


@dataclass(frozen=True)
class Schedule:
    targets: list[float]
    reach: float
    """How far from its target a keyframe may stand in for it. It is decoded alone, where other frames need a run."""

    def pick(self, target: float, times: Sequence[float], keys: Sequence[float] = ()) -> int:
        """An index into `times`. `keys` are the keyframes' times. Both are sorted."""
        near = keys[bisect.bisect_left(keys, target - self.reach) : bisect.bisect_left(keys, target + self.reach)]
        if near:
            return bisect.bisect_left(times, min(near, key=lambda key: abs(key - target)))
        # The next frame if it comes soon, so that 29.97 fps gives 1.001 s and not 0.968. Else the one on screen.
        after = bisect.bisect_left(times, target - _EARLY)
        return after if after < len(times) and times[after] < target + 0.5 else max(0, after - 1)


@dataclass(frozen=True)
class Pace:
    fps: float | None
    """None is one a second, and two frames for a video shorter than that."""
    most: int | None
    """None is every frame that `fps` asks for."""

    @classmethod
    def of(cls, options: MediaOptions, most: int) -> "Pace":
        """`most` is the model's own frame limit, which holds unless a rate or a number is asked for."""
        fps, frames = options.video_fps, options.video_frames
        if fps is not None and not 0 < fps <= limits.VIDEO_FPS:
            raise InvalidRequest(f"video_fps must be above 0 and at most {limits.VIDEO_FPS}.", "video_fps")
        if frames is not None and not 1 <= frames <= limits.VIDEO_FRAMES:
            raise InvalidRequest(f"video_max_frames must be from 1 to {limits.VIDEO_FRAMES}.", "video_max_frames")
        return cls(fps, most if fps is None and frames is None else frames)

    def schedule(self, seconds: float) -> Schedule:
        fps = self.fps or (1 if seconds > 1 + _EARLY else 2 / max(seconds, _EARLY))
        ticks = max(1, math.ceil((seconds - _EARLY) * fps))
        count = min(ticks, self.most or ticks)
        if self.most is None and count > limits.VIDEO_FRAMES:
            raise InvalidRequest(
                f"at a video_fps of {fps:g} it has {count:,} frames; the limit is {limits.VIDEO_FRAMES}. "
                "Lower video_fps, or set video_max_frames to spread that many over it."
            )
        if count == 1:
            return Schedule([0.0], 0)
        stride = (ticks - 1) / (count - 1)
        # Frames under four seconds apart keep their places: moving them would leave uneven gaps.
        return Schedule([round(n * stride) / fps for n in range(count)], stride / fps / 2 if stride / fps >= 4 else 0)
