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


GEMMA4_PROMPTS = {
    # Raw, since Google's template is not ours to keep. The text is longer than the sliding window.
    "text": "<bos><|turn>user\nWhat is 3 plus 4? Count to 50. What is this? Say it again.<turn|>\n<|turn>model\n",
    "image": "<bos><|turn>user\n<|image|> and <|image|>What is this?<turn|>\n<|turn>model\n",
    "audio": "<bos><|turn>user\nHear<|audio|><|audio|><turn|>\n<|turn>model\n",
    "video": "<bos><|turn>user\n<|video|>What is this?<turn|>\n<|turn>model\n",
}
GEMMA4_PICTURES = (70, 50), (33, 90)
ADAPTERS = {
    # Each one's base, and the cases that are recorded.
    "lora": ("gemma4-e2b", ("text", "image", "audio")),
    "dora": ("gemma4-e2b", ("text", "image")),
    "text-only": ("gemma4-text", ("text",)),
    "gemma3": ("gemma3", ("images",)),
    "tables": ("llama-tied", ("text",)),
    "tokens": ("llama-tied", ("text",)),
}


def sounds():
    """Several chunks of attention, and less than one."""
    random = np.random.default_rng(0)
    sweeps = [np.sin(np.arange(count) ** 2 / 3e4) * 0.3 + random.normal(0, 0.05, count) for count in (17777, 3000)]
    return [sweep.astype(np.float32) for sweep in sweeps]


def frames():
    """Of a size that needs no resizing, which transformers does otherwise for videos than for pictures."""
    return [np.roll(np.asarray(picture(480, 336)), shift, axis=1) for shift in (0, 99)]
