"""An image as Gemma 3 sees it: squeezed into one square."""

from PIL import Image

from engine.inputs.vision import Eye, Layout, Pieces
from engine.media import Resize


class Square(Layout):
    def __init__(self, eye: Eye, begin: int, end: int) -> None:
        self.eye, self.default_budget, self._begin, self._end = eye, eye.tokens, begin, end

    def resize(self, budget: int) -> Resize:
        resample = Image.Resampling(self.eye.processor.get("resample", Image.Resampling.BILINEAR))
        return Resize(lambda width, height: (self.eye.size, self.eye.size), resample)

    def show(self, image: Image.Image) -> Pieces:
        return ["\n\n", self._begin, self.eye.soft(image), self._end, "\n\n"]
