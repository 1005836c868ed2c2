"""Gemma 4's images: their sizes, their patches, and the calls to the vision encoder."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from engine.arrays import Feed, Floats
from engine.errors import GenerationFailed
from engine.inputs.multimodal import Encoder
from engine.inputs.vision import sample_picture
from engine.layers.encoder_attention import LargestRun
from engine.media.images import Resize

BUDGETS = (70, 140, 280, 560, 1120)
_EXPORTED_BUDGET = 280  # The published graph is known to work on an image padded to this.
_AGREEMENT = 0.05  # Relative distance. Half precision and int8 rounding stay well under it.
_CHEAP_SECONDS = 2.0

log = logging.getLogger(__name__)


def largest_picture(heads: int, pooling: int, budget: int = BUDGETS[-1]) -> LargestRun:
    patches = budget * pooling**2
    return LargestRun(heads, patches, patches)


@dataclass(frozen=True)
class Patches:
    """One section of processor_config.json: the images' or the videos'."""

    budget: int
    side: int
    pooling: int
    resample: Image.Resampling
    scale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def read(cls, section: Mapping[str, Any], budget: int) -> "Patches":
        normalize = section.get("do_normalize", False)
        return cls(
            int(section.get("max_soft_tokens", budget)),
            int(section.get("patch_size", 16)),
            int(section.get("pooling_kernel_size", 3)),
            Image.Resampling(section.get("resample", 3)),
            float(section.get("rescale_factor", 1 / 255)) if section.get("do_rescale", True) else 1.0,
            tuple(np.broadcast_to(section.get("image_mean", 0.0) if normalize else 0.0, 3).tolist()),
            tuple(np.broadcast_to(section.get("image_std", 1.0) if normalize else 1.0, 3).tolist()),
        )

    def resize(self, budget: int) -> Resize:
        """To the largest grid of at most `budget` tokens that keeps the shape. A token is a square of patches."""
        cell = self.side * self.pooling

        def fit(width: int, height: int) -> tuple[int, int]:
            factor = math.sqrt(budget * cell**2 / (width * height))
            columns, rows = math.floor(factor * width / cell), math.floor(factor * height / cell)
            if rows == 0:
                columns, rows = min(width // height, budget), 1
            elif columns == 0:
                columns, rows = 1, min(height // width, budget)
            return columns * cell, rows * cell

        return Resize(fit, self.resample)

    def tokens(self, image: Image.Image) -> int:
        return image.width * image.height // (self.side * self.pooling) ** 2

    def feed(self, image: Image.Image, padded_tokens: int = 0) -> Feed:
        """[1, patches, side * side * 3] pixels and their [1, patches, 2] places as (x, y). Padding is at (-1, -1)."""
        side, columns, rows = self.side, image.width // self.side, image.height // self.side
        real = rows * columns
        count = max(real, padded_tokens * self.pooling**2)
        patches = np.asarray(image).reshape(rows, side, columns, side, 3).swapaxes(1, 2).reshape(real, -1, 3)
        values = (np.arange(256) * self.scale).astype(np.float32)[patches]
        if any(self.mean) or set(self.std) != {1}:
            values = (values - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
        pixels = np.zeros((1, count, side * side * 3), np.float32)
        places = np.full((1, count, 2), -1, np.int64)
        pixels[0, :real] = values.reshape(real, -1)
        places[0, :real, 1], places[0, :real, 0] = np.divmod(np.arange(real), columns)
        return {"pixel_values": pixels, "pixel_position_ids": places}


class Vision:
    """Attention costs the square of the patches, so padding is left out once `warm_up` has shown that to be safe."""

    def __init__(self, encoder: Encoder, budgets: tuple[int, ...] = BUDGETS) -> None:
        self._encoder = encoder
        self.pads = True
        self.budgets = budgets

    def encode(self, patches: Patches, image: Image.Image, budget: int) -> Floats:
        return self._run(patches, image, max(budget, _EXPORTED_BUDGET) if self.pads else 0)

    def _run(self, patches: Patches, image: Image.Image, padded_tokens: int) -> Floats:
        output = self._encoder.run(patches.feed(image, padded_tokens))
        rows = output.reshape(-1, output.shape[-1]).astype(np.float32, copy=False)
        if len(rows) != patches.tokens(image):
            raise GenerationFailed(f"The vision encoder gave {len(rows)} rows for {patches.tokens(image)} tokens.")
        return rows

    def warm_up(self, patches: Patches) -> None:
        """Compares a six-token image with and without padding."""
        cell = patches.side * patches.pooling
        image = sample_picture(3 * cell, 2 * cell)
        try:
            bare = self._run(patches, image, 0)
            started = time.perf_counter()
            answers = [self._run(patches, image, 10)]
        except GenerationFailed:
            self._run(patches, image, _EXPORTED_BUDGET)
            self._probe_larger(patches, image)
            log.info("The vision encoder refuses unpadded images, so each is padded.")
            return
        # Two lengths that agree show that the graph depends on neither. A full-length run takes a CPU many seconds;
        # where it is cheap it adds proof, and grows the memory arena ahead of the first request.
        if (time.perf_counter() - started) * _EXPORTED_BUDGET / 10 < _CHEAP_SECONDS:
            answers.append(self._run(patches, image, _EXPORTED_BUDGET))
        self.pads = not all(np.linalg.norm(bare - rows) <= _AGREEMENT * np.linalg.norm(rows) for rows in answers)
        if self.pads:
            log.info("The vision encoder answers differently without padding, so each image is padded.")

    def _probe_larger(self, patches: Patches, image: Image.Image) -> None:
        """A graph of one fixed length cannot take the budgets above it."""
        try:
            self._run(patches, image, 2 * _EXPORTED_BUDGET)
        except GenerationFailed:
            self.budgets = tuple(budget for budget in self.budgets if budget <= _EXPORTED_BUDGET)
