"""An image as SmolVLM sees it: a grid of tiles, and then the whole of it shrunk to one more."""

import math

from PIL import Image

from engine.inputs.vision import Layout, Pieces, VisionEncoder
from engine.media.images import Resize
from engine.text.tokenizer import Tokenizer

_DEFAULT_TILES = 5  # The processor's own 17 take a CPU too long. docs/development/models.md has the measurements.
_FENCE = "<fake_token_around_image>"


class Tiles(Layout):
    def __init__(self, vision: VisionEncoder, tokenizer: Tokenizer) -> None:
        self.vision, self._tokenizer = vision, tokenizer
        self.default_budget = _DEFAULT_TILES * vision.tokens
        settings = vision.processor
        self._resample = Image.Resampling.LANCZOS if settings.resample is None else Image.Resampling(settings.resample)
        longest = settings.size["longest_edge"] if settings.do_image_splitting else vision.size
        self._edges = [longest, *reversed(range(vision.size, longest, vision.size))]

    def resize(self, budget: int) -> Resize:
        """As the processor does when given the largest `longest_edge` that keeps within the budget."""

        def fit(width: int, height: int) -> tuple[int, int]:
            sizes = [_scaled(width, height, edge) for edge in self._edges]
            affordable = (size for size in sizes if (math.prod(self._grid(*size)) + 1) * self.vision.tokens <= budget)
            return next(affordable, sizes[-1])

        return Resize(fit, self._resample)

    def show(self, image: Image.Image) -> Pieces:
        (columns, rows), size, tags = self._grid(*image.size), self.vision.size, self._tokenizer.split
        image = image.resize((columns * size, rows * size), self._resample)
        pieces: Pieces = []
        if columns * rows > 1:
            for row in range(rows):
                for column in range(columns):
                    tile = image.crop((column * size, row * size, (column + 1) * size, (row + 1) * size))
                    pieces += [*tags(f"{_FENCE}<row_{row + 1}_col_{column + 1}>"), self.vision.item(tile)]
                pieces.append("\n")
            pieces.append("\n")
        whole = self.vision.item(image.resize((size, size), self._resample))
        return [*pieces, *tags(f"{_FENCE}<global-img>"), whole, *tags(_FENCE)]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Columns and rows."""
        size, along = self.vision.size, math.ceil(max(width, height) / self.vision.size)
        if width >= height:
            return along, max(1, math.ceil(int(along * size / (width / height)) / size))
        return max(1, math.ceil(int(along * size * (width / height)) / size)), along


def _scaled(width: int, height: int, edge: int) -> tuple[int, int]:
    """The longer side becomes `edge`, and the other is rounded to an even number as the processor rounds it."""
    other = int(edge / (width / height) if width >= height else edge * (width / height))
    other = max(1, other + other % 2)
    return (edge, other) if width >= height else (other, edge)
