"""Runs each decoder once, so that no request waits for a library's first call."""

import io

import av
import numpy as np
import soundfile
from PIL import Image

from engine.media.audio import open_sound
from engine.media.images import Resize
from engine.media.lease import Lease
from engine.media.timeline import Pace
from engine.media.visuals import Still, open_visual


def warm_up_visuals() -> None:
    resize, picture = Resize(lambda width, height: (48, 48)), Image.new("RGB", (32, 32))
    files = [io.BytesIO() for _ in range(4)]
    for file, name in zip(files, ("JPEG", "PNG", "WEBP"), strict=False):
        picture.save(file, name)
    with av.open(files[-1], "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=1, width=32, height=32)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(picture))) + stream.encode(None))
    for file in files:
        with open_visual(file, Pace(None, 1), Lease()) as seen:
            if isinstance(seen, Still):
                seen.render(resize)
            else:
                list(seen.video.frames(resize))


def warm_up_sound(rate: int) -> None:
    for name in ("WAV", "FLAC"):
        file = io.BytesIO()
        soundfile.write(file, np.zeros((4410, 2), np.float32), 44100, format=name)
        with open_sound(file, rate, Lease()) as sound:
            list(sound)
