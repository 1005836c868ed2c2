"""An image as Gemma 3 sees it: squeezed into one square."""

from PIL import Image

from engine.inputs.vision import Layout, Pieces, VisionEncoder
from engine.media.images import Resize


class Square(Layout):
    def __init__(self, vision: VisionEncoder, begin: int, end: int) -> None:
        self.vision, self.default_budget, self._begin, self._end = vision, vision.tokens, begin, end

    def resize(self, budget: int) -> Resize:
        given = self.vision.processor.resample
        resample = Image.Resampling.BILINEAR if given is None else Image.Resampling(given)
        return Resize(lambda width, height: (self.vision.size, self.vision.size), resample)

    def show(self, image: Image.Image) -> Pieces:
        return ["\n\n", self._begin, self.vision.item(image), self._end, "\n\n"]
