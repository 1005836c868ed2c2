"""The inputs that record.py gives to transformers, and the tests to the engine. A pair of numbers is a picture."""

from pathlib import Path

import numpy as np
from PIL import Image

RECORDED = Path(__file__).parent / "recorded"
PHOTOS = Path(__file__).parent / "photos"
TAIL = 6
"""How many of a prompt's last positions have their logits recorded."""

CHATS = {
    "text": [
        ("user", ["Which river runs through the old town, and how many bridges cross it?"]),
        ("assistant", ["The Arno does."]),
        ("user", ["And the bridges?"]),
    ],
    "images": [("user", [(70, 50), "is the first of the two pictures, and the second is", (33, 90), "Compare."])],
}
SMOLVLM_CHAT = [("user", [(300, 200), (90, 160), "are two pictures, and the third is", (64, 64), "Compare."])]
SIZES = [
    # Width, height, our token budget, and the processor's longest_edge that it amounts to.
    (640, 427, 64, 512),
    (640, 427, 320, 1024),
    (427, 640, 560, 1536),
    (1001, 130, 320, 2048),
    (333, 333, 1120, 2048),
    (500, 251, 319, 512),
]


def picture(width, height):
    """Fine and coarse detail, from integers alone."""
    y, x = np.mgrid[:height, :width]
    channels = [x * 255 // width, (x * y) // 7 + y * 3, (x // 9 + y // 5) % 2 * 200 + x % 50]
    return Image.fromarray((np.stack(channels, axis=-1) % 256).astype(np.uint8))


def sample(pixels):
    """About 2,000 values, spread over all tiles, channels, rows and columns."""
    flat = np.ravel(pixels)
    return flat[:: len(flat) // 2000 | 1]
