"""Attention, in every variant, against the plain C reference and NumPy."""

import math

import numpy as np
import pytest

from benchmarks.sections.scaling import trace
from engine import kernels
from tests.kernels.conftest import Native
from tests.support.operators import attention, rms_norm

PAGE = 16


class Chats:
    """Some sequences, in a cache that starts full of NaN and whose blocks lie in no order."""

    def __init__(self, run, lengths, heads, kv_heads, size, window=0):
        random, blocks = np.random.default_rng(0), math.ceil(max(lengths) / PAGE)
        self.run, self.size, self.window = run, size, window
        widths = heads * size, kv_heads * size, kv_heads * size
        self.qkv = [[random.standard_normal((length, width), np.float32) for width in widths] for length in lengths]
        self.table = random.permutation(len(lengths) * blocks).astype(np.int32).reshape(len(lengths), blocks)
        self.cache = np.full((self.table.size, kv_heads, 2, PAGE * math.ceil(size / 16) * 16), np.nan, np.float16)

    def step(self, *parts, visible=0, write=True, ask=True):
        """Each part is (sequence, start, end)."""
        q, k, v = (np.concatenate([self.qkv[s][n][a:b] for s, a, b in parts]) for n in range(3))
        slots = np.array(
            [self.table[s, at // PAGE] * PAGE + at % PAGE for s, a, b in parts for at in range(a, b)], np.int32
        )
        spans = np.array([((b - a) * ask, a, visible, 0) for _, a, b in parts], np.int32)
        table = self.table[[s for s, _, _ in parts]]
        for row, (_, start, _) in zip(table, parts, strict=True):
            row[: max(0, start + 1 - self.window) // PAGE * bool(self.window)] = -1
        k, v, slots = (k, v, slots) if write else (None,) * 3
        operands = q[: len(q) * ask], k, v, *[None] * 5, self.cache, slots, spans, table
        return self.run("Attention", *operands, size=self.size, window=self.window, scale=2 * self.size**-0.5)[0]

    def expected(self, *parts, visible=0):
        results = []
        for sequence, start, end in parts:
            (q, k, v), at = self.qkv[sequence], np.arange(start, end)[:, None]
            keys = np.arange(len(k))
            mask = ((keys <= at) | (keys < visible)) & (at - keys < (self.window or len(k)))
            results.append(attention(q[start:end], k, v, self.size, mask, 2 * self.size**-0.5))
        return np.concatenate(results)


SHAPES = [(8, 1, 32, 0), (8, 1, 32, 100), (9, 3, 20, 0), (2, 2, 7, 5), (2, 1, 512, 300)]


@pytest.mark.parametrize("shape", SHAPES)
def test_prompts_drafts_and_decodes_in_one_step(run, portable, shape):
    parts = (0, 500, 531), (1, 259, 260), (2, 0, 1), (3, 253, 258)
    results = []
    for way in (run, portable):
        chats = Chats(way, [531, 260, 1, 258], *shape)
        assert not len(chats.step(*((s, 0, start) for s, start, _ in parts), ask=False))
        results.append(chats.step(*parts))
        np.testing.assert_array_equal(chats.step(*parts, write=False), results[-1])  # As a layer that shares the cache.
    np.testing.assert_allclose(results[0], chats.expected(*parts), atol=2e-5)
    np.testing.assert_allclose(*results, atol=2e-5)


@pytest.mark.parametrize("shape", SHAPES[:4])
def test_a_query_has_the_same_bits_in_any_chunk(run, shape):
    chats = Chats(run, [600, 20], *shape)
    chats.step((0, 0, 470), ask=False)
    whole = chats.step((0, 470, 600))
    for start, end in [(470, 471), (511, 512), (512, 513), (509, 518), (599, 600), (500, 560)]:
        np.testing.assert_array_equal(chats.step((1, 0, 20), (0, start, end))[20:], whole[start - 470 : end - 470])


def test_the_bits_are_the_same_however_the_work_is_divided(run):
    """For 16 threads, 390 tokens are enough tasks to stay whole. 300 are split by segment, into more than one wave."""
    chats = Chats(run, [1700], 8, 1, 4)
    chats.step((0, 0, 1310), ask=False)
    whole = chats.step((0, 1310, 1700))
    np.testing.assert_array_equal(chats.step((0, 1400, 1700), write=False), whole[90:])
    np.testing.assert_allclose(whole[-20:], chats.expected((0, 1680, 1700)), atol=2e-5)


def test_more_threads_get_more_tasks_and_the_same_bits():
    library, variants = kernels.installed()
    chats, results = Chats(Native(variants[0]), [1700], 8, 1, 4), []
    chats.step((0, 0, 1700), ask=False)
    few, many = (trace(library, lambda: results.append(chats.step((0, 1400, 1700), write=False)), n) for n in (2, 16))
    assert list(map(len, few.sections)) == [50] and len(many.sections[0]) == 256 and len(many.sections) == 4
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("window", [0, 24])
def test_a_pictures_tokens_see_each_other(run, window):
    chats = Chats(run, [300], 4, 2, 16, window)
    chats.step((0, 0, 240), ask=False)
    y = chats.step((0, 240, 276), visible=276)
    np.testing.assert_allclose(y, chats.expected((0, 240, 276), visible=276), atol=2e-5)


def test_heads_are_normed_and_rotated_first(run):
    """Only the last three of five tokens ask, as in the last layer that writes a cache."""
    random, size = np.random.default_rng(0), 18
    (q, k, v), gains = (
        random.standard_normal((3, 5, 2, size), np.float32),
        random.standard_normal((3, size), np.float32),
    )
    angles = random.standard_normal((5, size // 2), np.float32)
    paging = np.zeros((1, 2, 2, 32 * PAGE), np.float16), *map(np.int32, (range(5), [[3, 2, 0, 2]], [[0]]))
    operands = (x.reshape(len(x), -1) for x in (q[2:], k, v))
    (y,) = run(
        "Attention", *operands, np.cos(angles), np.sin(angles), *gains, *paging, size=size, scale=0.3, epsilon=0.5
    )

    def rotated(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * np.exp(1j * angles.astype(float))[:, None]
        return np.concatenate([turned.real, turned.imag], -1)

    q, k, v = (rms_norm(x, gain, 0.5) for x, gain in zip((q, k, v), gains, strict=True))
    expected = attention(rotated(q), rotated(k), v, size, np.tri(5, dtype=bool), 0.3)
    np.testing.assert_allclose(y, expected[2:].reshape(3, -1), atol=2e-5)


def test_extreme_values_stay_finite_and_nan_stays_in_its_sequence(run):
    chats = Chats(run, [300, 300], 2, 1, 16)
    (q, k, v), other = chats.qkv
    q *= 1e4
    k[7], v[7], other[1][3] = 1e9, -1e9, np.nan
    chats.step((0, 0, 290), (1, 0, 290), ask=False)
    y = chats.step((0, 290, 300), (1, 290, 300))
    k[7], v[7] = 65504, -65504
    np.testing.assert_allclose(y[:10], chats.expected((0, 290, 300)), rtol=1e-3)
    assert np.isnan(y[10:]).all()


@pytest.mark.parametrize("block", [-1, 2])
@pytest.mark.parametrize("write", [False, True])
def test_a_block_outside_the_cache_is_refused(run, block, write):
    chats = Chats(run, [20], 1, 1, 16)
    chats.table[0, 1] = block
    with pytest.raises(Exception, match="does not hold"):
        chats.step((0, 0, 20), write=write)
