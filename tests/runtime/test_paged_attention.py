"""What we feed CUDA's PagedAttention, run by a NumPy version of that operator's documented contract."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from engine.layers.attention.backend import Attention, Layer, Placement
from engine.layers.attention.paged import PagedAttention
from engine.layers.builder import FLOAT, FLOAT16
from engine.layers.model import ModelBuilder
from engine.runtime.devices.base import Target
from engine.runtime.devices.cuda import CUDA
from tests.runtime.host_gpu import OPERATORS
from tests.support.operators import attention


@pytest.mark.parametrize("window", [0, 6])
@pytest.mark.parametrize("queries", ["all", "wanted"])
def test_a_layer_that_writes_and_one_that_shares_its_cache(window, queries):
    kind, backend = Attention("kind", 4, 2, 8, 0.4, np.zeros(4), window), PagedAttention(FLOAT16, 4)
    b = ModelBuilder(Target(CUDA, "q4"), type("Weights", (), {"dtype": FLOAT}), "", 0)
    ports = [b.input(name, FLOAT, [1, name, width]) for name, width in (("q", 32), ("k", 16), ("v", 16))]
    cache = [b.input(tensor.name, FLOAT16, [16, *tensor.shape[1:]]) for tensor in backend.tensors(kind, "cache")]
    for name, operands in (("own", ports), ("shared", ports[:1])):
        b.output(name, backend.attend(b, Layer(kind, queries, operands, [None] * 3), cache), FLOAT)
    graph = ReferenceEvaluator(onnx.load_from_string(b.finish().model), new_ops=OPERATORS)

    random = np.random.default_rng(0)
    qkv = [random.standard_normal((2, 30, width)).astype(np.float16).astype(np.float32) for width in (32, 16, 16)]
    tables, held = random.permutation(16).reshape(2, 8).tolist(), np.full((2, 16, 4, 2, 8), np.nan, np.float16)
    for parts in ([(0, 0, 17, 0), (1, 0, 3, 1)], [(1, 3, 4, 1), (0, 17, 27, 2)]):  # Sequence, start, end and wanted.
        asked = [(n, start if queries == "all" else end - wanted, end) for n, start, end, wanted in parts]
        feed = {"q": np.concatenate([qkv[0][n, start:end] for n, start, end in asked])[None]}
        feed |= {
            name: np.concatenate([x[n, a:z] for n, a, z, _ in parts])[None]
            for name, x in zip("kv", qkv[1:], strict=True)
        }
        places = [Placement({window: tables[n]}, start, end, wanted) for n, start, end, wanted in parts]
        feed |= backend.feed([(kind, queries)], places)
        feed |= {"cache.keys": held[0], "cache.values": held[1]}
        feed |= {"cos.kind": np.ones((1, 4), np.float32), "sin.kind": np.zeros((1, 4), np.float32)}
        feed |= dict.fromkeys(["rows.all", "rows.wanted"], np.zeros(1, np.int64))
        own, shared, *held = graph.run(["own", "shared", "cache.keys.written", "cache.values.written"], feed)
        expected = []
        for n, start, end in (part for part in asked if part[1] < part[2]):
            behind = np.arange(start, end)[:, None] - np.arange(30)
            expected.append(
                attention(qkv[0][n, start:end], qkv[1][n], qkv[2][n], 8, (behind >= 0) & (behind < (window or 30)), 0.4)
            )
        np.testing.assert_allclose(own[0], np.concatenate(expected), atol=2e-3)
        np.testing.assert_array_equal(shared, own)
