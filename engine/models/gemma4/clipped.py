"""What Gemma 4's two encoders share: projections that clamp their inputs and outputs, and the way into the decoder."""

from collections.abc import Mapping

import numpy as np

from engine.layers.builder import FLOAT16, Value
from engine.layers.model import Activation, ModelBuilder
from engine.runtime.graph import Target
from engine.weights.converted import Change, Converted

_LARGEST_HALF = 65504.0


class EncoderBuilder(ModelBuilder):
    weights: Converted

    def __init__(self, target: Target, weights: Converted, prefix: str, epsilon: float, clips: bool) -> None:
        super().__init__(target, weights, prefix, epsilon)
        self._clips = clips

    def clipped(self, x: Value, *modules: str, changes: Mapping[str, Change] = {}) -> list[Value]:
        """Up to three products of one input. Those with equal input bounds round it only once."""
        results: dict[str, Value] = {}
        for bounds in dict.fromkeys(self._bounds(module, "input") for module in modules):
            some = [module for module in modules if self._bounds(module, "input") == bounds]
            matrices = [self.weights.matrix(f"{self.prefix}{m}.linear.weight", changes.get(m)) for m in some]
            results |= dict(zip(some, self.linears(self._clip(x, bounds), *matrices), strict=True))
        return [self._clip(results[module], self._bounds(module, "output")) for module in modules]

    def activated(self, x: Value, activation: Activation) -> Value:
        return self._activated(x, activation, 0)

    def embedded(self, x: Value, width: int, embedder: str) -> Value:
        """In the text model's width."""
        x = self.norm(x, self.constant([1.0] * width))
        return self.linear(x, self.weights.matrix(f"{embedder}.embedding_projection.weight"))

    def _bounds(self, module: str, side: str) -> tuple[float, ...]:
        if not self._clips:
            return -np.inf, np.inf
        return tuple(
            float(self.weights.checkpoint.read(f"{self.prefix}{module}.{side}_{end}").item()) for end in ("min", "max")
        )

    def _clip(self, x: Value, bounds: tuple[float, ...]) -> Value:
        if np.isinf(bounds).all():
            return x
        most = _LARGEST_HALF if self.dtype == FLOAT16 else np.inf
        return self.op("Clip", x, *(self.constant(min(max(bound, -most), most)) for bound in bounds))
