"""Sources to files, and files to pixels and samples. Nothing here knows a model.

with sources.open(media, lease) as file, open_visual(file, Pace.of(options, 32), lease) as seen:
    if isinstance(seen, Still):
        image = seen.render(Resize(fit))
    else:
        frames = list(seen.video.frames(Resize(fit)))
"""

from engine.media.audio import Samples, Sound, check_samples, is_mute, open_sound, split
from engine.media.faults import blaming
from engine.media.images import Resize
from engine.media.lease import Lease
from engine.media.sources import Sources, check_file
from engine.media.timeline import Pace
from engine.media.video import Frame, NoPicture
from engine.media.visuals import Moving, Still, open_visual
from engine.media.warm import warm_up_sound, warm_up_visuals

__all__ = [
    "Frame",
    "Lease",
    "Moving",
    "NoPicture",
    "Pace",
    "Resize",
    "Samples",
    "Sound",
    "Sources",
    "Still",
    "blaming",
    "check_file",
    "check_samples",
    "is_mute",
    "open_sound",
    "open_visual",
    "split",
    "warm_up_sound",
    "warm_up_visuals",
]
