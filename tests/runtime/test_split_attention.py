"""An export's attention, rewritten to take a few queries at a time. It runs on the CPU, against NumPy."""

import numpy as np
import pytest

from engine.layers import encoder_attention
from engine.layers.builder import FLOAT, MICROSOFT, Builder
from engine.layers.encoder_attention import LargestRun
from engine.layers.split_attention import split_attention
from engine.runtime.devices.cuda import CUDA
from engine.runtime.devices.webgpu import WEBGPU
from engine.runtime.session import Session
from engine.weights.export import UnknownLayout
from tests.support.operators import attention

HEADS, SIZE = 2, 4
LARGEST = LargestRun(HEADS, 20, 20)


def fused(b, q, k, v, bias):
    return b.op("MultiHeadAttention", q, k, v, None, None, bias, domain=MICROSOFT, num_heads=HEADS)


def plain(b, q, k, v, bias):
    """As PyTorch exports scaled_dot_product_attention."""
    q, k, v = (b.op("Transpose", b.reshape(x, 0, 0, HEADS, SIZE), perm=[0, 2, 1, 3]) for x in (q, k, v))
    weights = b.op("Softmax", b.add(bias, b.mul(b.op("MatMul", q, b.transposed(k)), SIZE**-0.5)), axis=-1)
    weights = b.op("Where", b.op("IsNaN", weights), b.constant(0.0), weights)
    return b.reshape(b.op("Transpose", b.op("MatMul", weights, v), perm=[0, 2, 1, 3]), 0, 0, -1)


def causal(b, q, k, v, bias):
    return b.op("MultiHeadAttention", q, k, v, None, None, bias, domain=MICROSOFT, num_heads=HEADS, unidirectional=1)


def exported(spelling):
    b = Builder()
    qkv = [b.input(name, FLOAT, [1, "length", HEADS * SIZE]) for name in "qkv"]
    b.output("y", spelling(b, *qkv, b.input("bias", FLOAT, [1, 1, "rows", "length"])), FLOAT)
    return b


@pytest.mark.parametrize("spelling", [fused, plain])
@pytest.mark.parametrize(("length", "mask_rows"), [(20, 20), (20, 1), (7, 7), (1, 1)])
def test_the_parts_give_the_whole(monkeypatch, spelling, length, mask_rows):
    monkeypatch.setattr(encoder_attention, "MOST_SCORE_BYTES", 4 * HEADS * 20 * 7)
    b, random = exported(spelling), np.random.default_rng(0)
    split_attention(b.model, LARGEST, WEBGPU)
    kinds = [node.op_type for node in b.model.graph]
    assert kinds.count("Softmax") == 4 and "MultiHeadAttention" not in kinds

    q, k, v = random.standard_normal((3, length, HEADS * SIZE)).astype(np.float16).astype(np.float32)
    visible = (random.random((mask_rows, length)) < 0.7) | (np.arange(length) == 0)
    feed = {"q": q[None], "k": k[None], "v": v[None], "bias": np.where(visible, 0, -1e9)[None, None]}
    expected = attention(q, k, v, SIZE, visible, SIZE**-0.5)
    np.testing.assert_allclose(Session("encoder", b.finish()).run(feed)[0], expected, atol=1e-5)


def test_cuda_keeps_its_fused_operator_unless_there_is_a_bias():
    for spelling, kept in ((fused, False), (lambda b, q, k, v, bias: fused(b, q, k, v, None), True)):
        b = exported(spelling)
        split_attention(b.model, LARGEST, CUDA)
        assert any(node.op_type == "MultiHeadAttention" for node in b.model.graph) == kept


def test_another_form_stays_on_cuda_and_is_refused_on_webgpu():
    b = exported(causal)
    split_attention(b.model, LARGEST, CUDA)
    assert [node.op_type for node in b.model.graph] == ["MultiHeadAttention"]
    with pytest.raises(UnknownLayout, match="cannot be rewritten"):
        split_attention(b.model, LARGEST, WEBGPU)


def test_an_export_whose_mask_would_be_too_large_is_refused_on_webgpu():
    split_attention(exported(plain).model, LargestRun(HEADS, 8192, 8192), CUDA)
    with pytest.raises(UnknownLayout, match="a mask over its 8192 tokens"):
        split_attention(exported(plain).model, LargestRun(HEADS, 8192, 8192), WEBGPU)


def test_no_part_of_gemmas_largest_picture_has_over_128_mib_of_scores():
    patches = 1120 * 9
    parts = [range(patches)[part.start : part.stop] for part in LargestRun(12, patches, patches).parts()]
    assert [query for part in parts for query in part] == list(range(patches))
    assert 4 * 12 * (max(map(len, parts)) + 1) * patches <= 2**27
    with pytest.raises(UnknownLayout, match="too large"):
        LargestRun(16, 32768, 32768).parts()
