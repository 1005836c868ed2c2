"""What Gemma 4's two encoders share: projections that clamp their inputs and outputs, and the way into the decoder."""

from collections.abc import Mapping

from engine.layers.builder import Value
from engine.layers.model import UNBOUNDED, Activation, Bounds, ModelBuilder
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
        """Up to three matmuls of one input, or one with the last two options. Equal input bounds share a rounding."""
        results: dict[str, Value] = {}
        for before in dict.fromkeys(self._bounds(module, "input") for module in modules):
            some = [module for module in modules if self._bounds(module, "input") == before]
            matrices = [self.weights.matrix(f"{self.prefix}{m}.linear.weight", changes.get(m)) for m in some]
            bounds = [before, *(self._bounds(module, "output") for module in some)]
            matmuls = self._matmuls(x, matrices, norm, False, activation, multiplier, bounds=bounds)
            results |= dict(zip(some, matmuls, strict=True))
        return [results[module] for module in modules]

    def clipped_mlp(self, x: Value, module: str, norm: str) -> Value:
        gate, up, down = modules = [f"{module}.{which}_proj" for which in ("gate", "up", "down")]
        if (before := self._bounds(gate, "input")) == self._bounds(up, "input"):
            matrices = [self.matrix(f"{each}.linear") for each in modules]
            bounds = before, *(self._bounds(each, "output") for each in modules), self._bounds(down, "input")
            return self._mlp(x, matrices, norm, Activation.GELU, bounds=bounds)
        (y,) = self.clipped(x, gate, norm=norm, activation=Activation.GELU)
        (y,) = self.clipped(x, up, norm=norm, multiplier=y)
        return self.clipped(y, down)[0]

    def embedded(self, x: Value, width: int, embedder: str) -> Value:
        """In the text model's width."""
        x = self.norm(x, self.constant([1.0] * width))
        return self.linear(x, self.weights.matrix(f"{embedder}.embedding_projection.weight"))

    def _bounds(self, module: str, side: str) -> Bounds:
        if not self._clips:
            return UNBOUNDED
        low, high = (self.weights.checkpoint.read(f"{self.prefix}{module}.{side}_{end}") for end in ("min", "max"))
        return float(low.item()), float(high.item())
