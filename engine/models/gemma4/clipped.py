"""What Gemma 4's two encoders share: projections that clamp their inputs and outputs, and the way into the decoder."""

from collections.abc import Mapping

from engine.layers.builder import Value
from engine.layers.model import UNLIMITED, Activation, Limits, ModelBuilder
from engine.runtime.devices.base import Target
from engine.weights.converted import Change, Converted


class EncoderBuilder(ModelBuilder):
    weights: Converted

    def __init__(self, target: Target, weights: Converted, prefix: str, epsilon: float, clips: bool) -> None:
        super().__init__(target, weights, prefix, epsilon)
        self._clips = clips

    def clipped(
        self,
        x: Value,
        *modules: str,
        norm: str | None = None,
        changes: Mapping[str, Change] = {},
        activation: Activation = Activation.NONE,
        multiplier: Value | None = None,
    ) -> list[Value]:
        """Up to three products of one input, or one with the last two options. Equal input limits share a rounding."""
        results: dict[str, Value] = {}
        for before in dict.fromkeys(self._limits(module, "input") for module in modules):
            some = [module for module in modules if self._limits(module, "input") == before]
            matrices = [self.weights.matrix(f"{self.prefix}{m}.linear.weight", changes.get(m)) for m in some]
            limits = [before, *(self._limits(module, "output") for module in some)]
            products = self._products(x, matrices, norm, False, activation, multiplier, limits=limits)
            results |= dict(zip(some, products, strict=True))
        return [results[module] for module in modules]

    def activated(self, x: Value, activation: Activation) -> Value:
        return self._activated(x, activation, 0)

    def embedded(self, x: Value, width: int, embedder: str) -> Value:
        """In the text model's width."""
        x = self.norm(x, self.constant([1.0] * width))
        return self.linear(x, self.weights.matrix(f"{embedder}.embedding_projection.weight"))

    def _limits(self, module: str, side: str) -> Limits:
        if not self._clips:
            return UNLIMITED
        low, high = (self.weights.checkpoint.read(f"{self.prefix}{module}.{side}_{end}") for end in ("min", "max"))
        return float(low.item()), float(high.item())
