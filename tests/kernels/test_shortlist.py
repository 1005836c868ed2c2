"""The largest logits of each row, against NumPy's sort."""

import numpy as np
import pytest


@pytest.mark.parametrize(
    ("rows", "vocabulary", "size"), [(0, 200, 128), (1, 5, 5), (3, 1031, 128), (2, 4096, 1), (2, 70001, 128)]
)
def test_it_lists_the_largest_first(run, rows, vocabulary, size):
    logits = np.random.default_rng(0).standard_normal((1, rows, vocabulary), np.float32)
    logits[:, 1:2].sort()
    values, ids = run("Shortlist", logits, size=size)
    np.testing.assert_array_equal(ids, (-logits).argsort(kind="stable")[..., :size])
    np.testing.assert_array_equal(values, np.take_along_axis(logits, ids, -1))


@pytest.mark.parametrize("levels", [[0, 1, 2], [-0.0, 0.0], [-np.inf] * 400 + [-1]])
def test_equal_logits_are_in_order_of_id(run, levels):
    logits = np.random.default_rng(0).choice(levels, size=(1, 7000)).astype(np.float32)
    _, ids = run("Shortlist", logits, size=128)
    np.testing.assert_array_equal(ids, (-logits).argsort(kind="stable")[:, :128])


@pytest.mark.parametrize("place", [0, 500, 999])
def test_a_nan_shows_in_its_own_row(run, place):
    logits = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    logits[0, place] = np.nan
    values, _ = run("Shortlist", logits, size=8)
    assert np.isfinite(values).all(axis=1).tolist() == [False, True]
