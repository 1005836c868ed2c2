"""What engine.media makes of a file's bytes."""

import io

import numpy as np

from engine.media.audio import open_sound
from engine.media.images import Resize
from engine.media.lease import Lease
from engine.media.timeline import Pace
from engine.media.video import Frame
from engine.media.visuals import Still, open_visual

SAME_SIZE = Resize(lambda width, height: (width, height))


def pixels(data, resize=SAME_SIZE):
    with open_visual(io.BytesIO(data), Pace(None, 32), Lease()) as seen:
        assert isinstance(seen, Still)
        return np.asarray(seen.render(resize))


def frames(data, fps=None, most=32, lease=None):
    with open_visual(io.BytesIO(data), Pace(fps, most), lease or Lease()) as seen:
        if isinstance(seen, Still):
            return [Frame(0, seen.render(SAME_SIZE))]
        taken = list(seen.video.frames(SAME_SIZE))
        assert len(taken) == len(seen.video)
        return taken


def samples(data):
    with open_sound(io.BytesIO(data), 16000, Lease()) as sound:
        return np.concatenate(list(sound))
