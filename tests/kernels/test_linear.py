"""Linear, Mlp and Norm, in every variant, against the plain C reference and NumPy."""

import math

import numpy as np
import onnx_ir as ir
import pytest

from engine.weights.matrix import Quantized
from engine.weights.packing import packed
from tests.support.operators import rms_norm

GELU, SILU, SOFTCAP = 1, 2, 3


def matrix(inputs, outputs, bits, block=32, symmetric=False, codes=None, zeros=None, scales=None, seed=0):
    """Its tiles, and its weights in float64, by MatMulNBits' definition."""
    random, blocks = np.random.default_rng(seed), math.ceil(inputs / block)

    def drawn(value, *shape):
        return random.integers(0, 2**bits, shape, np.uint8) if value is None else np.full(shape, value, np.uint8)

    def stored(x):
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, x.shape[-1] % 2 * (bits == 4))])
        return x if bits == 8 else x[..., ::2] | x[..., 1::2] << 4

    codes, zeros = drawn(codes, outputs, blocks, block), drawn(2 ** (bits - 1) if symmetric else zeros, outputs, blocks)
    if scales is None:
        scales = (random.normal(size=zeros.shape) / 2**bits / inputs**0.5).astype(np.float16)
    operands = [stored(codes), scales.astype(np.float32), stored(zeros)][: 3 - symmetric]
    tiles = packed(Quantized.of("w", list(map(ir.tensor, operands)), inputs, outputs, bits, block)).numpy()
    weights = (codes - zeros[..., None].astype(float)) * scales[..., None]
    return tiles, weights.reshape(outputs, -1)[:, :inputs].T


def rounded(x):
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 32))).reshape(len(x), math.ceil(x.shape[1] / 32), 32)
    peaks = np.abs(blocks).max(axis=2, keepdims=True)
    codes = np.rint(blocks.astype(float) * (np.float32(127) / np.where(peaks, peaks, 1)))
    return (codes * peaks / 127).reshape(len(x), blocks.shape[1] * 32)[:, : x.shape[1]]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def mlp_weights(inputs, hidden, outputs, bits):
    """With no biases between them."""
    gate, up = (matrix(inputs, hidden, bits, seed=seed)[0] for seed in (0, 2))
    return [gate, None, up, None, matrix(hidden, outputs, bits, seed=3)[0]]


def matmul(run, x, tiles, weights, bits):
    return run("Linear", x, None, None, None, tiles, bits=bits, widths=[weights.shape[1]])[0]


@pytest.mark.parametrize("bits", [4, 8])
def test_odd_sizes_and_zero_rows(run, portable, bits):
    for rows, inputs, outputs, block, symmetric in [
        (0, 32, 16, 32, False),
        (1, 1, 1, 32, False),
        (2, 33, 17, 32, True),
        (3, 96, 15, 64, False),
        (15, 200, 50, 128, True),
        (71, 1537, 90, 32, False),
    ]:
        x, (tiles, weights) = normal(rows, inputs), matrix(inputs, outputs, bits, block, symmetric)
        y = matmul(run, x, tiles, weights, bits)
        np.testing.assert_allclose(y, rounded(x) @ weights, atol=3e-6)
        np.testing.assert_allclose(y, matmul(portable, x, tiles, weights, bits), atol=3e-6)
        np.testing.assert_allclose(y, x @ weights, atol=0.02)


def test_seven_bit_sums_fit_whatever_the_inputs(run, portable):
    codes = np.random.default_rng(2).integers(0, 128, (40, 3, 32), np.uint8)
    codes[:16], codes[16] = 127, [127, 0] * 16
    tiles, weights = matrix(90, 40, 8, codes=codes, zeros=64)
    worst = [np.resize(each, 90) for each in ([1], [-1], [1, -1], [0, 0, 1, 1], [1, 0.125])]
    x = (np.vstack([*worst, normal(6, 90)]) * 64).round().astype(np.float32) / 64  # Any order of sums is exact.
    y = matmul(run, x, tiles, weights, 7)
    np.testing.assert_allclose(y, matmul(portable, x, tiles, weights, 7), atol=3e-6)
    np.testing.assert_allclose(y, x @ weights, rtol=0.04, atol=0.02)  # Sixteen like inputs get only 16 levels each.
    np.testing.assert_array_equal(y[:2], matmul(run, x[:2], tiles, weights, 7))


@pytest.mark.parametrize("bits", [4, 8])
def test_the_largest_sums_do_not_overflow(run, bits):
    x = np.array([[1], [-1], [1e30], [-1e-30], [0]], np.float32).repeat(64, axis=1)
    for code, zero in [(2**bits - 1, 0), (0, 2**bits - 1)]:
        tiles, weights = matrix(64, 16, bits, codes=code, zeros=zero, scales=np.ones((16, 2)))
        np.testing.assert_allclose(matmul(run, x, tiles, weights, bits), x @ weights, rtol=1e-6)


def test_scales_outside_float16s_range_keep_its_precision(run):
    scales = (np.logspace(-30, 20, 17)[:, None] * [1.2345, 1.777e-7]).astype(np.float32)
    tiles, weights = matrix(64, 17, 4, scales=scales)
    x = np.eye(64, dtype=np.float32)
    np.testing.assert_allclose(matmul(run, x, tiles, weights, 4), weights, rtol=2**-11)


@pytest.mark.parametrize("bits", [4, 8])
def test_nan_and_infinity_fill_their_own_rows_and_no_other(run, bits):
    x, (tiles, weights) = normal(6, 70), matrix(70, 20, bits)
    clean = matmul(run, x, tiles, weights, bits)
    x[1, 69], x[2, 0], x[4, 40], x[5] = np.nan, np.inf, -np.inf, 1e-44
    y = matmul(run, x, tiles, weights, bits)
    assert not np.isfinite(y[[1, 2, 4]]).any() and not y[5].any()
    np.testing.assert_array_equal(y[[0, 3]], clean[[0, 3]])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_has_the_same_bits_in_any_batch(run, bits):
    x, weights = normal(147, 100), [normal(100), None, None, *mlp_weights(100, 64, 21, bits)]
    fused = {"bits": bits, "widths": [64, 64, 21], "activation": GELU, "epsilon": 1e-6}
    (whole,) = run("Mlp", x, *weights, **fused)
    for rows in (slice(146, 147), slice(30, 77), slice(1, 16), *(slice(n, 2 * n) for n in range(1, 11))):
        np.testing.assert_array_equal(run("Mlp", x[rows], *weights, **fused)[0], whole[rows])


@pytest.mark.parametrize(("rows", "hidden", "bits"), [(0, 32, 4), (1, 992, 4), (70, 352, 8)])
def test_an_mlp_has_the_bits_of_its_three_matmuls(run, rows, hidden, bits):
    x, gain, residual, post_gain = normal(rows, 40), normal(40), normal(rows, 21), normal(21)
    gate, _, up, _, down = weights = mlp_weights(40, hidden, 21, bits)
    limits = np.array([[-1, 2], [-0.2, np.inf], [-0.1, 0.3], [-0.004, 0.003], [0.002, 0.02]], np.float32)
    common = {"bits": bits, "epsilon": 1e-6, "scale": 0.5}

    def linear(x, gain, multiplier, residual, tiles, limits, post_gain, **attributes):
        inputs = x, gain, multiplier, residual, tiles, *[None] * 5, limits, post_gain
        return run("Linear", *inputs, **common, **attributes)[0]

    y = linear(x, gain, None, None, gate, limits[[0, 1]], None, widths=[hidden], activation=SILU)
    y = linear(x, gain, y, None, up, limits[[0, 2]], None, widths=[hidden])
    y = linear(y, None, None, residual, down, limits[[4, 3]], post_gain, widths=[21])
    inputs = x, gain, None, residual, *weights, None, limits, post_gain
    np.testing.assert_array_equal(run("Mlp", *inputs, widths=[hidden, hidden, 21], activation=SILU, **common)[0], y)


def test_weights_that_are_declared_symmetric_give_the_same_bits(run):
    x, (tiles, weights) = normal(47, 100), matrix(100, 40, 8, symmetric=True)
    (y,) = run("Linear", x, None, None, None, tiles, bits=8, widths=[40], symmetric=1)
    np.testing.assert_allclose(y, rounded(x) @ weights, atol=3e-6)
    np.testing.assert_array_equal(y, matmul(run, x, tiles, weights, 8))


def test_three_matmuls_share_a_norm_and_add_their_biases(run):
    x, gain, widths = 5 * normal(35, 1100), normal(1100), [70, 17, 33]
    parts = [(*matrix(1100, width, 4, seed=width), normal(width)) for width in widths]
    operands = [operand for tiles, _, bias in parts for operand in (tiles, bias)]
    for y, (_, weights, bias) in zip(
        run("Linear", x, gain, None, None, *operands, bits=4, widths=widths, epsilon=3.0), parts, strict=True
    ):
        np.testing.assert_allclose(y, rms_norm(x, gain, 3) @ weights + bias, atol=0.02)


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (GELU, lambda y: y / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (y + 0.044715 * y**3)))),
        (SILU, lambda y: y / 2 * (1 + np.tanh(y / 2))),
        (SOFTCAP, lambda y: 30 * np.tanh(y / 30)),
    ],
)
def test_activations_and_multipliers(run, activation, function):
    x = normal(9, 64) * np.logspace(-2, 6, 9, dtype=np.float32)[:, None]
    (gate, a), multiplier = matrix(64, 21, 8), normal(9, 21)
    activated = function(matmul(run, x, gate, a, 8).astype(float))
    common = {"bits": 8, "activation": activation, "cap": 30.0}
    (y,) = run("Linear", x, None, multiplier, None, gate, widths=[21], **common)
    np.testing.assert_allclose(y / multiplier, activated, rtol=1e-6, atol=1e-5)


def test_bounds_clamp_the_normed_input_and_each_matmul(run):
    x, gain, (gate, a), (up, b) = 9 * normal(7, 40), normal(40), matrix(40, 37, 8), matrix(40, 37, 8, seed=2)
    limits = np.array([[0.125, 1], [-0.2, np.inf], [-0.1, 0.3]], np.float32)  # Padding must stay 0, not become 0.125.
    fused = {"bits": 8, "widths": [37, 37], "activation": SILU}
    y, z = run("Linear", x, gain, None, None, gate, None, up, None, None, None, limits, **fused)
    inputs = rounded(rms_norm(x, gain, 0).clip(*limits[0]))
    first, second = (inputs @ a).clip(*limits[1]), (inputs @ b).clip(*limits[2])
    np.testing.assert_allclose(y, first / (1 + np.exp(-first)), atol=3e-6)
    np.testing.assert_allclose(z, second, atol=3e-6)


def test_a_residual_is_added(run):
    x, residual, (tiles, weights) = normal(35, 40), normal(35, 21), matrix(40, 21, 4)
    (y,) = run("Linear", x, None, None, residual, tiles, bits=4, widths=[21])
    np.testing.assert_array_equal(y, matmul(run, x, tiles, weights, 4) + residual)


@pytest.mark.parametrize("rows", [0, 1, 800])
def test_a_post_norm_has_the_bits_of_a_norm_by_itself(run, rows):
    x, residual, gain, (tiles, weights) = normal(rows, 40), normal(rows, 21), normal(21), matrix(40, 21, 4)
    settings = {"epsilon": 0.5, "scale": 0.25}
    (y,) = run("Linear", x, None, None, residual, tiles, *[None] * 6, gain, bits=4, widths=[21], **settings)
    (apart,) = run("Norm", matmul(run, x, tiles, weights, 4), gain, residual, size=21, **settings)
    np.testing.assert_array_equal(y, apart)


def test_weights_of_another_shape_are_refused(run):
    with pytest.raises(Exception, match=r"does not hold.*weights"):
        matmul(run, normal(1, 96), *matrix(64, 16, 4), 4)


@pytest.mark.parametrize("rows", [0, 1, 300])
def test_norm(run, rows):
    x, residual, gain = normal(rows, 3 * 38), normal(rows, 3 * 38, seed=2), normal(38)
    normed = rms_norm(x.reshape(rows, 3, 38), gain, 0.5)
    (y,) = run("Norm", x, gain, residual, size=38, epsilon=0.5, scale=0.25)
    np.testing.assert_allclose(y, (normed.reshape(x.shape) + residual) / 4, atol=1e-6)
