"""A transformer's norms, matmuls and MLPs over named weights: on our kernels if the target has them, or else stock.

Activations are [1, tokens, width]. With our kernels they are float32, whatever the weights' precision.
"""

from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.layers.builder import FLOAT, FLOAT16, INT32, MICROSOFT, Builder, Value
from engine.layers.encoder_attention import LargestRun, plain_attention
from engine.runtime.devices.base import Target
from engine.runtime.graph import INT8_ACTIVATIONS
from engine.weights.matrix import Dense, Derived, Matrix, Quantized, Weights, numbers
from engine.weights.packing import packed
from engine.weights.quantize import BLOCK

HALF_ATTENTION = "half_attention"
"""Where a model's `meta` has the field of that name for its Graph."""
_LARGEST_INLINE = 65536
_LARGEST_HALF = 65504.0
_RESIDUAL, _POST_GAIN = 3, 11  # Inputs of Linear and Mlp, as numbered in linear.c.
Bounds = tuple[float, float]
UNBOUNDED = -np.inf, np.inf


class Activation(IntEnum):
    """Numbered as in kernels.h."""

    NONE = 0
    GELU = 1
    """The tanh approximation."""
    SILU = 2
    SOFTCAP = 3


class ModelBuilder(Builder):
    def __init__(self, target: Target, weights: Weights, prefix: str, epsilon: float, gain_offset: float = 0) -> None:
        """Modules are named without `prefix`. Every RMS norm adds `gain_offset` to its stored gain."""
        super().__init__(FLOAT if target.kernels else weights.dtype, target.kernels)
        self.target, self.weights, self.prefix = target, weights, prefix
        self.epsilon, self._gain_offset = float(epsilon), gain_offset
        self._dense: dict[tuple[Value, int], Value] = {}
        self._sums: dict[Value, tuple[Value, float]] = {}

    def vector(self, name: str, change: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray) -> Value:
        """Any small tensor, in the activations' type."""
        source = self.weights.vector(self.prefix + name)
        return self.made(self.prefix + name, source.shape.numpy(), lambda: change(numbers(source).astype(np.float32)))

    def made(self, key: str, shape: Sequence[int], make: Callable[[], NDArray[Any]]) -> Value:
        made = Derived(key, shape, self.dtype, lambda: [make()])
        return self.weight(made if made.size > _LARGEST_INLINE else ir.tensor(made.numpy()))

    def gain(self, norm: str) -> Value:
        return self.vector(f"{norm}.weight", lambda stored: stored + self._gain_offset)

    def matrix(self, module: str) -> Matrix:
        return self.weights.matrix(f"{self.prefix}{module}.weight")

    def norm(self, x: Value, gain: Value, residual: Value | None = None, scale: float = 1, heads: int = 1) -> Value:
        """The RMS norm of each head. If there is a residual, it is added and the sum is scaled."""
        assert gain.const_value
        size = gain.const_value.size
        if self.kernels and residual is not None and heads == 1 and (matmul := _plain_linear(x)):
            return self._with_post_norm(matmul, gain, residual, scale)
        if self.kernels:
            return self.kernel("Norm", x, gain, residual, size=size, epsilon=self.epsilon, scale=float(scale))[0]
        if heads == 1 and x in self._sums:
            x = self._add_and_norm(*self._sums.pop(x), gain)
        else:
            x = self.reshape(x, 0, 0, heads, size) if heads > 1 else x
            # One fused node that sums in float32: Gemma's activations overflow fp16 when squared.
            x = self.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=self.epsilon, stash_type=1)
            x = self.reshape(x, 0, 0, heads * size) if heads > 1 else x
        return self._added(x, residual, scale)

    def layer_norm(self, x: Value, module: str) -> Value:
        gain, bias = self.vector(f"{module}.weight"), self.vector(f"{module}.bias")
        return self.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=self.epsilon)

    def scaled(self, x: Value, factor: float) -> Value:
        return self.kernel("Select", x, scale=float(factor))[0] if self.kernels else self.mul(x, factor)

    def join(self, x: Value, pieces: range, width: int) -> Value:
        """Some pieces of [1, tokens, count, width], as [1, tokens, len(pieces) * width]."""
        if self.kernels:
            return self.kernel("Select", x, offset=pieces.start * width, size=len(pieces) * width, scale=1.0)[0]
        return self.reshape(self.slice(x, pieces, axis=2), 0, 0, len(pieces) * width)

    def split(self, x: Value, count: int, width: int) -> Iterator[Value]:
        """[1, tokens, count * width] into pieces. Our kernels cut each only when it is taken, to reuse its memory."""
        if self.kernels:
            return (self.join(x, range(n, n + 1), width) for n in range(count))
        most, pieces = self.target.device.widest_split or count, []
        for first in range(0, count, most):
            some = min(most, count - first)
            part = x if some == count else self.slice(x, range(first * width, (first + some) * width), 2)
            pieces += self.node("Split", part, outputs=some, axis=2, num_outputs=some)
        return iter(pieces)

    def scores(self, q: Value, k: Value, scale: float) -> Value:
        """scale * q @ k.T, for float32 operands of four dimensions."""
        if not self.target.device.plain_attention:
            return self.op("FusedMatMul", q, k, domain=MICROSOFT, transB=1, alpha=float(scale))
        return self.op("MatMul", q if scale == 1 else self.mul(q, self.constant(scale, FLOAT)), self.transposed(k))

    def encoder_attention(
        self, qkv: list[Value], size: int, scale: float, largest: LargestRun, mask: Value | None = None
    ) -> Value:
        """Over [inputs, length, heads * size]. `mask` is int32 [inputs, length], and 0 hides a key."""
        if not self.target.device.plain_attention:
            if self.dtype == FLOAT16:
                self.model.meta[HALF_ATTENTION] = largest.heads, size
            settings = {"num_heads": largest.heads, "scale": float(scale)}
            return self.op("MultiHeadAttention", *qkv, *([None, mask] if mask else []), domain=MICROSOFT, **settings)
        factor = None if scale == 1 else self.constant(scale)
        if mask is None:
            return plain_attention(self, qkv, factor, largest)
        hidden = self.op("Sub", self.cast(self.reshape(mask, 0, 1, 1, -1), INT32, self.dtype), self.constant(1.0))
        bias = self.mul(hidden, _LARGEST_HALF / 2)
        return plain_attention(self, qkv, factor, largest, lambda _: bias)

    def linear(
        self,
        x: Value,
        module: str | Matrix,
        *,
        norm: str | None = None,
        bias: bool = False,
        activation: Activation = Activation.NONE,
        multiplier: Value | None = None,
        residual: Value | None = None,
        cap: float = 0,
    ) -> Value:
        """activation(norm(x) @ weight + bias) * multiplier + residual"""
        return self._matmuls(x, [module], norm, bias, activation, multiplier, residual, cap)[0]

    def linears(self, x: Value, *modules: str | Matrix, norm: str | None = None, bias: bool = False) -> list[Value]:
        """Up to three matmuls of one input."""
        return self._matmuls(x, modules, norm, bias)

    def gated_mlp(
        self, x: Value, module: str, norm: str, activation: Activation, residual: Value | None = None
    ) -> Value:
        matrices = [self.matrix(f"{module}.{which}_proj") for which in ("gate", "up", "down")]
        return self._mlp(x, matrices, norm, activation, residual)

    def _mlp(
        self,
        x: Value,
        matrices: Sequence[Matrix],
        norm: str,
        activation: Activation,
        residual: Value | None = None,
        bounds: Sequence[Bounds] = (UNBOUNDED,) * 5,
    ) -> Value:
        """`bounds` clamp the normed input, the three matmuls' results, and the last one's input."""
        if self._takes(matrices) and matrices[0].outputs % BLOCK == 0:
            inputs = x, self.gain(norm), None, residual
            return self._kernel_matmuls("Mlp", inputs, matrices, [None] * 3, bounds, activation)[0]
        gate, up = self._matmuls(x, matrices[:2], norm, False, activation, bounds=bounds[:3])
        last = bounds[4], bounds[3]
        return self._matmuls(self.mul(gate, up), matrices[2:], None, False, residual=residual, bounds=last)[0]

    def _matmuls(
        self,
        x: Value,
        modules: Sequence[str | Matrix],
        norm: str | None,
        bias: bool,
        activation: Activation = Activation.NONE,
        multiplier: Value | None = None,
        residual: Value | None = None,
        cap: float = 0,
        bounds: Sequence[Bounds] = (),
    ) -> list[Value]:
        """`bounds` clamp the normed input, and then each matmul before its activation."""
        matrices = [self.matrix(module) if isinstance(module, str) else module for module in modules]
        biases = [self.vector(f"{module}.bias") if bias else None for module in modules]
        gain = self.gain(norm) if norm else None
        if self._takes(matrices):
            inputs = x, gain, multiplier, residual
            return self._kernel_matmuls("Linear", inputs, matrices, biases, bounds, activation, cap)
        before, *after = bounds or [UNBOUNDED] * (1 + len(matrices))
        x = self._clamped(x if gain is None else self.norm(x, gain), before)
        first, *rest = (
            self._clamped(y if added is None else self.add(y, added), each)
            for y, added, each in zip((self._stock_matmul(x, m) for m in matrices), biases, after, strict=True)
        )
        first = self.activated(first, activation, cap)
        first = first if multiplier is None else self.mul(first, multiplier)
        return [self._added(first, residual), *rest]

    def _takes(self, matrices: Sequence[Matrix]) -> bool:
        """Whether one of our operators can multiply by them all."""
        bits = {matrix.bits for matrix in matrices if isinstance(matrix, Quantized)}
        return bool(self.kernels) and len(bits) == 1 and all(map(packed, matrices))

    def _kernel_matmuls(
        self,
        kind: str,
        inputs: Sequence[Value | None],
        matrices: Sequence[Matrix],
        biases: Sequence[Value | None],
        bounds: Sequence[Bounds],
        activation: Activation,
        cap: float = 0,
    ) -> list[Value]:
        quantized = [matrix for matrix in matrices if isinstance(matrix, Quantized)]
        tiles = map(self.weight, filter(None, map(packed, quantized)))
        operands = [operand for pair in zip(tiles, biases, strict=True) for operand in pair]
        if any(each != UNBOUNDED for each in bounds):
            operands += [*[None] * (6 - len(operands)), self.weight(ir.tensor(np.array(bounds, np.float32)))]
        shape = {"bits": quantized[0].bits, "widths": [matrix.outputs for matrix in quantized]}
        shape["symmetric"] = int(all(matrix.symmetric for matrix in quantized))
        steps = {"epsilon": self.epsilon, "activation": int(activation), "cap": float(cap)}
        return self.kernel(kind, *inputs, *operands, outputs=1 if kind == "Mlp" else len(matrices), **shape, **steps)

    def _with_post_norm(self, matmul: ir.Node, gain: Value, residual: Value, scale: float) -> Value:
        """Replaces a node by one that also norms and adds. A graph that still uses the old result will not load."""
        inputs = [*matmul.inputs, *[None] * _POST_GAIN][:_POST_GAIN]
        inputs[_RESIDUAL] = residual
        attributes = {name: each.value for name, each in matmul.attributes.items()}
        attributes["scale"] = float(scale)
        self.model.graph.remove(matmul, safe=True)
        return self.kernel(matmul.op_type, *inputs, gain, **attributes)[0]

    def _clamped(self, x: Value, bounds: Bounds) -> Value:
        if bounds == UNBOUNDED:
            return x
        most = _LARGEST_HALF if self.dtype == FLOAT16 else np.inf
        return self.op("Clip", x, *(self.constant(min(max(bound, -most), most)) for bound in bounds))

    def _added(self, x: Value, residual: Value | None, scale: float = 1) -> Value:
        total = x if residual is None else self.add(x, residual)
        x = total if scale == 1 else self.mul(total, scale)
        if residual is not None and scale > 0 and self.target.device.type == "gpu":
            self._sums[x] = total, scale
        return x

    def _add_and_norm(self, total: Value, scale: float, gain: Value) -> Value:
        """The norm of `total * scale`, in the launch that adds. Scaling a norm's input only changes its epsilon."""
        add = total.producer()
        assert add
        settings = {"epsilon": self.epsilon / scale**2}
        fused = ir.node(
            "SkipSimplifiedLayerNormalization", [*add.inputs, gain], settings, domain=MICROSOFT, num_outputs=4
        )
        add.prepend(fused)
        normed, mean, deviation, summed = fused.outputs
        mean.name = deviation.name = ""
        add.op_type = "Identity"  # The caller still holds its output.
        add.resize_inputs(1)
        add.replace_input_with(0, summed)
        return normed

    def _stock_matmul(self, x: Value, matrix: Matrix) -> Value:
        if isinstance(matrix, Dense):
            if (key := (x, id(matrix.tensor))) not in self._dense:  # Parts of one matrix share its matmul.
                self._dense[key] = self.op("MatMul", self.cast(x, self.dtype, matrix.dtype), self.weight(matrix.tensor))
            y = self.slice(self._dense[key], matrix.columns, -1) if matrix.columns else self._dense[key]
        else:
            shape = {"K": matrix.inputs, "N": matrix.outputs, "bits": matrix.bits, "block_size": matrix.block}
            operands = self.cast(x, self.dtype, matrix.dtype), *map(self.weight, matrix.operands())
            y = self.op(
                "MatMulNBits", *operands, domain=MICROSOFT, accuracy_level=INT8_ACTIVATIONS * self.target.int8, **shape
            )
        return self.cast(y, matrix.dtype, self.dtype)

    def activated(self, x: Value, activation: Activation, cap: float = 0) -> Value:
        match activation:
            case Activation.GELU:
                return self.op("FastGelu", x, domain=MICROSOFT)
            case Activation.SILU:
                return self.op("QuickGelu", x, domain=MICROSOFT, alpha=1.0)
            case Activation.SOFTCAP:
                return self.mul(self.op("Tanh", self.op("Div", x, self.constant(float(cap)))), cap)
        return x


def _plain_linear(x: Value) -> ir.Node | None:
    """The Linear or Mlp that gives x and nothing else, if it adds no residual and x is still unused."""
    node = x.producer()
    if node is None or node.op_type not in ("Linear", "Mlp") or x.uses() or x.is_graph_output():
        return None
    return node if node.outputs[1:] == (x,) and node.inputs[_RESIDUAL] is None else None
