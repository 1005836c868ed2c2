"""The frame of every tuned decoder: its inputs, its attention over the paged KV cache, and its logits.

A step's tokens lie end to end, as [1, tokens, width]. Only attention knows which sequence each belongs to.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from engine.kv_cache.config import CacheTensor
from engine.layers.attention.backend import Attention, AttentionBackend, Layer, Queries
from engine.layers.attention.cpu import LARGEST_HEAD, CpuAttention
from engine.layers.attention.paged import PagedAttention, flash_block_size
from engine.layers.attention.standard import StandardAttention
from engine.layers.attention.webgpu import WEBGPU_BLOCK_SIZE, WebGpuAttention
from engine.layers.builder import FLOAT, FLOAT16, INT64, Value
from engine.layers.model import Activation, ModelBuilder
from engine.layers.shortlist import write_shortlist, write_summary
from engine.runtime.devices.base import Target
from engine.weights.matrix import Weights


@dataclass(frozen=True)
class DecoderSpec:
    """What a runner must know to feed the graph."""

    backend: AttentionBackend
    caches: tuple[CacheTensor, ...]
    attention: tuple[tuple[Attention, Queries], ...]
    always_wants: bool
    """Whether some token's logits must be computed in every step. Not all stock operators take an empty tensor."""
    hidden_size: int = 0
    """The width of the output `hidden`, or 0 if the graph has none."""

    @property
    def kinds(self) -> list[Attention]:
        return list({kind.name: kind for kind, _ in self.attention}.values())


class DecoderBuilder(ModelBuilder):
    def __init__(
        self,
        target: Target,
        weights: Weights,
        prefix: str,
        epsilon: float,
        kinds: Sequence[Attention],
        gain_offset: float = 0,
        backend: AttentionBackend | None = None,
    ) -> None:
        super().__init__(target, weights, prefix, epsilon, gain_offset)
        self._backend = backend or _backend(target, self.dtype, kinds)
        self._caches: list[CacheTensor] = []
        self._latest: dict[str, list[Value]] = {}
        self._attention: dict[tuple[str, Queries], Attention] = {}
        self._queries: Queries = "all"
        self._hidden_size = 0

    @property
    def spec(self) -> DecoderSpec:
        attention = tuple((kind, queries) for (_, queries), kind in self._attention.items())
        always_wants = not isinstance(self._backend, CpuAttention)
        return DecoderSpec(self._backend, tuple(self._caches), attention, always_wants, self._hidden_size)

    def activations(self, name: str, *shape: int) -> Value:
        """An input that embed_tokens makes, always in float32: [1, tokens, *shape]."""
        return self.cast(self.input(name, FLOAT, [1, "tokens", *shape]), FLOAT, self.dtype)

    def attend(self, kind: Attention, qkv: Sequence[Value], gains: Sequence[Value | None] = (None,) * 3) -> Value:
        """Norm each head that has a gain, rotate q and k, and attend.

        Given k and v, the layer has a cache of its own. Given only q, it reads the latest one of its kind.
        """
        if len(qkv) > 1:
            tensors = self._backend.tensors(kind, f"cache.{len(self._caches)}")
            self._caches += tensors
            self._latest[kind.name] = [self.input(t.name, t.dtype, [f"{t.name}.size", *t.shape[1:]]) for t in tensors]
        self._attention[kind.name, self._queries] = kind
        return self._backend.attend(self, Layer(kind, self._queries, qkv, gains), self._latest[kind.name])

    def narrow(self, *xs: Value) -> list[Value]:
        """Go on with only the tokens whose logits are wanted. Call it once the last keys and values are computed."""
        self._queries = "wanted"
        rows = self.input("rows.wanted", INT64, ["wanted"])
        if self.kernels:
            return [self.kernel("Select", x, rows, scale=1.0)[0] for x in xs]
        return [self.op("Gather", x, rows, axis=1) for x in xs]

    def logits(self, x: Value, norm: str, head: str, cap: float | None = None, *, hidden: bool = False) -> None:
        """`head` is the whole name of its weight. With `hidden`, what it reads is an output too, for a drafter."""
        activation = Activation.SOFTCAP if cap else Activation.NONE
        matrix = self.weights.matrix(head)
        normed = self._output_hidden(x, norm) if hidden else None
        if normed is None or self.kernels:  # Our matmul norms its input as it rounds it.
            x = self.linear(x, matrix, norm=norm, activation=activation, cap=cap or 0)
        else:
            x = self.linear(normed, matrix, activation=activation, cap=cap or 0)
        self.output_logits(x, matrix.outputs, normed)

    def output_logits(self, x: Value, vocab_size: int, hidden: Value | None = None) -> None:
        logits = self.cast(x, self.dtype, FLOAT)
        self.output("logits", logits, FLOAT)
        if self.target.graph_capture and self.target.device.captures_on_demand:
            state = hidden and self.reshape(self.cast(hidden, self.dtype, FLOAT), -1, self._hidden_size)
            write_summary(self, logits, vocab_size, state)
        elif self.target.graph_capture or self.kernels:
            write_shortlist(self, logits, vocab_size)

    def _output_hidden(self, x: Value, norm: str) -> Value:
        gain = self.gain(norm)
        assert gain.const_value
        self._hidden_size = gain.const_value.size
        self.output("hidden", normed := self.norm(x, gain), self.dtype)
        return normed


def _backend(target: Target, dtype: ir.DataType, kinds: Sequence[Attention]) -> AttentionBackend:
    if target.kernels and all(kind.head_size <= LARGEST_HEAD for kind in kinds):
        return CpuAttention(FLOAT16)
    if target.paged_attention:  # It has no float32 kernel.
        return PagedAttention(FLOAT16 if dtype == FLOAT else dtype, flash_block_size(kinds))
    if target.device.plain_attention:
        return WebGpuAttention(dtype, WEBGPU_BLOCK_SIZE)
    exact = target.precision == "fp32" or (target.device.type == "cpu" and not target.int8)
    return StandardAttention(FLOAT16 if dtype == FLOAT and not exact else dtype)
