"""An encoder's attention in 16-bit integers, in every variant, against NumPy's float64."""

import numpy as np
import pytest

from tests.support.operators import rms_norm

INT8_ERROR = 0.005
"""What rounding the result to int8 loses, as the next matmul does. The operator must lose a fraction of that."""


def exact(q, k, v, scale):
    """Each is [tokens, heads, size]."""
    scores = np.einsum("qhd,khd->hqk", q.astype(float), k) * scale
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


def attend(run, q, k, v, *more, **settings):
    operands = (x.reshape(1, len(x), -1) for x in (q, k, v))
    return run("EncoderAttention", *operands, *more, size=q.shape[-1], **settings)[0].reshape(q.shape)


def error(y, expected):
    return np.linalg.norm(y - expected) / np.linalg.norm(expected)


def normal(tokens, size):
    return np.random.default_rng(0).standard_normal((3, tokens, 2, size), np.float32)


@pytest.mark.parametrize(("tokens", "size"), [(1, 8), (49, 7), (70, 72), (257, 64), (531, 16), (20, 512)])
def test_every_token_sees_every_other(run, portable, tokens, size):
    q, k, v = normal(tokens, size)
    y = attend(run, q, k, v, scale=2 * size**-0.5)
    assert error(y, exact(q, k, v, 2 * size**-0.5)) < INT8_ERROR / 3
    assert error(y, attend(portable, q, k, v, scale=2 * size**-0.5)) < 2e-5


def test_heads_are_normed_and_rotated_first(run):
    qkv, random = normal(40, 18), np.random.default_rng(1)
    gains, angles = random.standard_normal((3, 18), np.float32), random.standard_normal((40, 9), np.float32)
    y = attend(run, *qkv, np.cos(angles), np.sin(angles), *gains, scale=0.3, epsilon=0.5)

    def rotated(x):
        turned = (x[..., :9] + 1j * x[..., 9:]) * np.exp(1j * angles.astype(float))[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    q, k, v = (rms_norm(x, gain, 0.5) for x, gain in zip(qkv, gains, strict=True))
    assert error(y, exact(rotated(q), rotated(k), v, 0.3)) < INT8_ERROR / 3


@pytest.mark.parametrize("sign", [1, -1, 0])
def test_the_largest_sums_fit(run, sign):
    """Every query is parallel to every key, so that all weights and all values are at their peaks."""
    q = np.full((256, 2, 64), 3, np.float32)
    q[:, 1, 1:] = 0
    np.testing.assert_allclose(attend(run, q, sign * q, sign * q, scale=1.0), sign * q, rtol=1e-6)


def test_large_channels_and_large_keys_do_not_drown_the_others(run):
    q, k, v = normal(300, 64)
    v[..., 5] *= 1e4
    q[..., 0] = 8
    k[7, :, 0] = -1e4
    y, expected = attend(run, q, k, v, scale=0.125), exact(q, k, v, 0.125)
    assert error(y[..., 6:], expected[..., 6:]) < INT8_ERROR / 3


@pytest.mark.parametrize("which", range(3))
def test_a_nan_is_not_rounded_away(run, which):
    qkv = normal(20, 16)
    qkv[which, 3, 0, 2] = np.nan
    y = attend(run, *qkv, scale=0.25)
    assert np.isnan(y[3, 0, 2]) and np.isfinite(y[:, 1]).all()
