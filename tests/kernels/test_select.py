"""Some tokens and columns of a tensor, against NumPy's indexing."""

import numpy as np
import pytest

X = np.random.default_rng(0).standard_normal((1, 300, 3, 50), np.float32)


def test_columns_are_scaled(run):
    (y,) = run("Select", X, offset=50, size=100, scale=0.3)
    np.testing.assert_array_equal(y, X[:, :, 1:].reshape(1, 300, 100) * np.float32(0.3))


@pytest.mark.parametrize("rows", [[], [299, 0, 0]])
def test_rows_are_taken_in_their_order(run, rows):
    (y,) = run("Select", X, np.array(rows, np.int64), scale=1.0)
    np.testing.assert_array_equal(y, X.reshape(1, 300, 150)[:, rows])


@pytest.mark.parametrize(("row", "offset"), [(300, 0), (-1, 0), (0, 141), (0, -1)])
def test_what_lies_outside_is_refused(run, row, offset):
    with pytest.raises(Exception, match="does not hold"):
        run("Select", X, np.array([row]), offset=offset, size=10, scale=1.0)
