"""A decoder that is nothing but attention, at a model's shapes.

In a whole model, honest float16 rounding moves the logits as far as a slightly wrong attention kernel does. With no
weights around the operator, the two lie a factor of ten or more apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import onnx_ir as ir

from engine.layers.attention.backend import Attention
from engine.layers.builder import FLOAT, FLOAT16, INT64, Builder
from engine.layers.decoder import DecoderBuilder
from engine.runner.model_runner import TunedDecoder
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.runtime.session import Executable

LIMITS = {FLOAT: 0.005, FLOAT16: 0.005, ir.DataType.BFLOAT16: 0.04}
"""On `distance`, by the cache's type. docs/architecture.md has the measurements behind them."""
ROWS = 251
"""Distinct queries, keys and values. A prime, so that they do not repeat with the blocks."""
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
    table = b.weight(ir.tensor(np.random.default_rng(0).standard_normal((ROWS, total_width(kinds)), np.float32)))
    b.output("inputs_embeds", b.op("Gather", table, b.input("input_ids", INT64, [1, "tokens"])), FLOAT)
    return Executable("embed_tokens", b.finish(), CPU_FP32)


def decoder(kinds: Sequence[Attention], target: Target, dtype: ir.DataType) -> TunedDecoder:
    """Its logits are attention's results: of a layer that writes each cache, and one that shares it."""
    b = DecoderBuilder(target, NoWeights(dtype), "", 0, kinds)
    x = b.activations("inputs_embeds", total_width(kinds))
    queries, results = [], []
    for kind in kinds:
        q_end, kv_width = kind.heads * kind.head_size, kind.kv_heads * kind.head_size
        q = b.mul(b.slice(x, range(q_end), 2), _SCORE_DEVIATION / kind.scale / kind.head_size**0.5)
        k, v = (b.slice(x, range(start, start + kv_width), 2) for start in (q_end, q_end + kv_width))
        queries.append(q)
        results.append(b.attend(kind, [q, k, v]))
    results = b.narrow(*results)
    results += [b.attend(kind, [q]) for kind, q in zip(kinds, b.narrow(*queries), strict=True)]
    width = 2 * sum(kind.heads * kind.head_size for kind in kinds)
    b.output_logits(b.op("Concat", *results, axis=2), width)
    return TunedDecoder("attention", b.finish(), target, width, b.spec)


def total_width(kinds: Sequence[Attention]) -> int:
    return max((kind.heads + 2 * kind.kv_heads) * kind.head_size for kind in kinds)
