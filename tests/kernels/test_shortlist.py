"""The largest logits of each row, against NumPy's sort."""

import numpy as np
import pytest


@pytest.mark.parametrize(("rows", "vocabulary", "size"), [(0, 200, 128), (1, 5, 5), (3, 1031, 128), (2, 4096, 1)])
def test_it_lists_the_largest_in_order_of_id(run, rows, vocabulary, size):
    logits = np.random.default_rng(0).standard_normal((1, rows, vocabulary), np.float32)
    logits[:, 1:2].sort()
    values, ids = run("Shortlist", logits, size=size)
    np.testing.assert_array_equal(ids, np.sort(logits.argsort()[..., -size:]))
    np.testing.assert_array_equal(values, np.take_along_axis(logits, ids, -1))


def test_ties_are_listed_once_each(run):
    logits = np.random.default_rng(0).integers(3, size=(1, 700)).astype(np.float32)
    values, ids = run("Shortlist", logits, size=128)
    assert len(set(ids[0])) == 128 and (values == 2).all() and (logits[0, ids[0]] == 2).all()


@pytest.mark.parametrize("place", [0, 500, 999])
def test_a_nan_shows_in_its_own_row(run, place):
    logits = np.random.default_rng(0).standard_normal((2, 1000), np.float32)
    logits[0, place] = np.nan
    values, _ = run("Shortlist", logits, size=8)
    assert np.isfinite(values).all(axis=1).tolist() == [False, True]
