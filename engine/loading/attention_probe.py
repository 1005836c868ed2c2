"""A decoder that is nothing but attention, at a model's shapes.

In a whole model, honest float16 rounding moves the logits as far as a slightly wrong attention kernel does. With no
weights around the operator, the two lie a factor of ten or more apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.arrays import Feed, Floats
from engine.layers.attention.backend import Attention
from engine.layers.builder import FLOAT, FLOAT16, INT64, Builder
from engine.layers.decoder import DecoderBuilder
from engine.layers.encoder_attention import LargestRun
from engine.layers.model import ModelBuilder
from engine.runner.model_runner import TunedDecoder
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.runtime.session import Executable

LIMITS = {FLOAT: 0.0005, FLOAT16: 0.005, ir.DataType.BFLOAT16: 0.04}
"""On `distance`, by the cache's type. docs/development/architecture.md has the measurements behind them."""
ROWS = 251
"""Distinct queries, keys and values. A prime, so that they do not repeat with the blocks."""
_EPSILON = 1e-6
_SCORE_DEVIATION = 3
"""A few keys then get most of the weight, so one that is missed or misplaced shows."""


@dataclass(frozen=True)
class NoWeights:
    dtype: ir.DataType

    def vector(self, name: str) -> NoReturn:
        raise KeyError(name)

    matrix = vector


def embedder(kinds: Sequence[Attention]) -> Executable:
    b = Builder()
    table = b.weight(ir.tensor(_table(kinds)))
    b.output("inputs_embeds", b.op("Gather", table, b.input("input_ids", INT64, [1, "tokens"])), FLOAT)
    return Executable("embed_tokens", b.finish(), CPU_FP32)


def decoder(kinds: Sequence[Attention], target: Target, dtype: ir.DataType) -> TunedDecoder:
    """Its logits are attention's results: of a layer that writes each cache, and one that shares it."""
    b = DecoderBuilder(target, NoWeights(dtype), "", _EPSILON, kinds)
    x = b.activations("inputs_embeds", total_width(kinds))
    queries, gains, results = [], [], []
    for kind in kinds:
        q_end, kv_width = kind.heads * kind.head_size, kind.kv_heads * kind.head_size
        k, v = (b.slice(x, range(start, start + kv_width), 2) for start in (q_end, q_end + kv_width))
        q_gain, k_gain = (b.constant(gain.tolist()) for gain in _gains(kind))
        queries.append(b.slice(x, range(q_end), 2))
        gains.append(q_gain)
        results.append(b.attend(kind, [queries[-1], k, v], [q_gain, k_gain, None]))
    results = b.narrow(*results)
    results += [b.attend(kind, [q], [gain]) for kind, q, gain in zip(kinds, b.narrow(*queries), gains, strict=True)]
    width = 2 * sum(kind.heads * kind.head_size for kind in kinds)
    b.output_logits(b.op("Concat", *results, axis=2), width)
    return TunedDecoder("attention", b.finish(), target, width, b.spec)


def expected(kinds: Sequence[Attention], ids: Sequence[int], positions: Sequence[int], seen: Sequence[int]) -> Floats:
    """The decoder's logits by NumPy, at some positions of a sequence. Each sees at most the first so many keys."""
    x, at = _table(kinds)[list(ids)].astype(np.float64), np.array(positions)
    keys, results = np.arange(len(ids)), []
    for kind in kinds:
        heads = x[:, : (kind.heads + 2 * kind.kv_heads) * kind.head_size].reshape(len(x), -1, kind.head_size)
        q, k, v = np.split(heads.swapaxes(0, 1), [kind.heads, kind.heads + kind.kv_heads])
        q_gain, k_gain = _gains(kind)
        q, k = _rotated(_normed(q[:, at]) * q_gain, at, kind), _rotated(_normed(k) * k_gain, keys, kind)
        visible = (keys < np.array(seen)[:, None]) & (at[:, None] - keys < (kind.window or len(ids)))
        q = q.reshape(kind.kv_heads, -1, *q.shape[1:])
        y = _attention(q, k[:, None], v[:, None], kind.scale, np.where(visible, 0, -np.inf))
        results.append(y.reshape(kind.heads, len(at), -1).swapaxes(0, 1).reshape(len(at), -1))
    return np.concatenate(2 * results, axis=1).astype(np.float32)


def encoder_case(target: Target, heads: int, size: int) -> tuple[Executable, Feed, Floats]:
    """An encoder's attention alone in float16, its input, and NumPy's result: [tokens, heads * size]."""
    b, scale = ModelBuilder(target, NoWeights(FLOAT16), "", 0), _SCORE_DEVIATION / size**0.5
    numbers = np.random.default_rng(0).standard_normal((3, 1, ROWS, heads * size)).astype(np.float16)
    qkv = [b.input(name, FLOAT16, numbers.shape[1:]) for name in "qkv"]
    y = b.encoder_attention(qkv, size, scale, LargestRun(heads, ROWS, ROWS))
    b.output("y", b.cast(b.reshape(y, ROWS, -1), FLOAT16, FLOAT), FLOAT)
    q, k, v = numbers.reshape(3, ROWS, heads, size).swapaxes(1, 2).astype(np.float64)
    result = _attention(q, k, v, scale, 0).swapaxes(0, 1).reshape(ROWS, -1).astype(np.float32)
    return Executable("attention", b.finish(), target), dict(zip("qkv", numbers, strict=True)), result


def total_width(kinds: Sequence[Attention]) -> int:
    return max((kind.heads + 2 * kind.kv_heads) * kind.head_size for kind in kinds)


def _table(kinds: Sequence[Attention]) -> Floats:
    return np.random.default_rng(0).standard_normal((ROWS, total_width(kinds)), np.float32)


def _gains(kind: Attention) -> tuple[NDArray[Any], NDArray[Any]]:
    """For the norms of q and k. They vary along a head, and their product does not."""
    varied = 2.0 ** (np.arange(kind.head_size) % 2)
    return _SCORE_DEVIATION / kind.scale / kind.head_size**0.5 * varied, 1 / varied


def _normed(x: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + _EPSILON))


def _rotated(x: NDArray[Any], positions: NDArray[Any], kind: Attention) -> NDArray[Any]:
    turned = positions[:, None].astype(np.float32) * kind.frequencies
    first, second = np.split(x, 2, axis=-1)
    cos, sin = np.cos(turned), np.sin(turned)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _attention(q: NDArray[Any], k: NDArray[Any], v: NDArray[Any], scale: float, mask: Any) -> NDArray[Any]:
    scores = scale * q @ k.swapaxes(-1, -2) + mask
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True) @ v)
