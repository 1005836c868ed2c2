"""The frame of a drafter: a small model that has only queries, and attends over the decoder's KV cache.

A run takes one token of each stream, as [1, streams, width], and gives candidates for the next one.
"""

from dataclasses import dataclass

from engine.layers.attention.backend import Attention, AttentionBackend, Layer
from engine.layers.builder import FLOAT, FLOAT16, INT32, Value
from engine.layers.model import ModelBuilder
from engine.runtime.devices.base import Target
from engine.weights.matrix import Tensor, Weights


@dataclass(frozen=True)
class DrafterSpec:
    """What a runner must know to feed the graph."""

    backend: AttentionBackend
    kinds: tuple[Attention, ...]
    """The graph has one layer's cache for each, named after it."""
    hidden_size: int
    """The decoder's."""
    candidates: int


class DrafterBuilder(ModelBuilder):
    def __init__(
        self, target: Target, weights: Weights, epsilon: float, backend: AttentionBackend, hidden_size: int
    ) -> None:
        """`backend` is the one that wrote the cache."""
        super().__init__(target, weights, "", epsilon)
        self._backend = backend
        self._hidden_size = hidden_size
        self._kinds: dict[str, Attention] = {}
        self._candidates = 0

    @property
    def spec(self) -> DrafterSpec:
        return DrafterSpec(self._backend, tuple(self._kinds.values()), self._hidden_size, self._candidates)

    def activations(self, name: str) -> Value:
        return self.cast(self.input(name, FLOAT, [1, "tokens", self._hidden_size]), FLOAT, self.dtype)

    def attend(self, kind: Attention, q: Value, gain: Value) -> Value:
        self._kinds[kind.name] = kind
        tensors = self._backend.tensors(kind, kind.name)
        cache = [self.input(t.name, t.dtype, [f"{t.name}.size", *t.shape[1:]]) for t in tensors]
        return self._backend.attend(self, Layer(kind, "all", [q], [gain]), cache)

    def output_state(self, state: Value) -> None:
        """It stands in for the decoder's hidden state in the next run."""
        self.output("state", self.cast(state, self.dtype, FLOAT), FLOAT)

    def clustered_head(self, x: Value, scores: Value, kept: int, ids: Tensor, table: Tensor) -> None:
        """Logits for the tokens of the `kept` clusters with the best scores.

        `ids` is int32 [clusters, size]. `table` is float16 [clusters, width, size], so a cluster is one run of memory.
        """
        clusters, width, size = table.shape.numpy()
        self._candidates = kept * size
        _, best = self.node("TopK", self.reshape(scores, -1, clusters), self.constant([kept]), outputs=2)
        blocks = self.cast(self.op("Gather", self.weight(table), best), FLOAT16, self.dtype)
        # For a matmul that broadcasts, CUDA copies pointers from the host, which a capture does not allow.
        x = self.op("Tile", self.reshape(x, -1, 1, 1, width), self.constant([1, kept, 1, 1]))
        logits = self.op("MatMul", x, blocks)
        self.output("logits", self.cast(self.reshape(logits, 0, -1), self.dtype, FLOAT), FLOAT)
        self.output("ids", self.reshape(self.op("Gather", self.weight(ids), best), 0, -1), INT32)
