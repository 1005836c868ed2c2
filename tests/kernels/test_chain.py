"""Runs of our operators become one node, and give what they give one by one."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from engine import GenerationFailed, kernels
from engine.layers.builder import FLOAT, Builder
from engine.runtime.session import Session
from tests.support.operators import rms_norm

X = np.random.default_rng(0).standard_normal((3, 20), np.float32)
GAIN = np.linspace(1, 2, 20, dtype=np.float32)


@pytest.fixture
def b():
    return Builder(kernels=kernels.choose("portable"))


def norm(b, x, residual=None):
    return b.kernel("Norm", x, b.weight(ir.tensor(GAIN)), residual, size=20, scale=1.0)[0]


def session(b):
    return Session("chain", replace(b.finish(), kernels=b.kernels))


def test_values_pass_within_a_chain_out_of_it_and_into_the_next(b):
    x = b.input("x", FLOAT, ["rows", 20])
    first = norm(b, x)
    second = norm(b, norm(b, first), first)
    b.output("second", second, FLOAT)
    b.output("last", norm(b, b.op("Neg", second), first), FLOAT)
    opened = session(b)
    assert [node.op_type for node in b.model.graph] == ["Chain", "Neg", "Chain"]

    for given in (X, X[:1]):
        found, first = opened.run_all({"x": given}), rms_norm(given, GAIN, 0)
        second = rms_norm(rms_norm(first, GAIN, 0), GAIN, 0) + first
        np.testing.assert_allclose(found["second"], second, atol=1e-5)
        np.testing.assert_allclose(found["last"], rms_norm(-second, GAIN, 0) + first, atol=1e-5)


def test_a_step_that_fails_leaves_the_chain_usable(b):
    x, residual = (b.input(name, FLOAT, [name, 20]) for name in ("x", "residual"))
    b.output("y", norm(b, norm(b, x), residual), FLOAT)
    opened = session(b)
    with pytest.raises(GenerationFailed, match="does not hold"):
        opened.run({"x": X, "residual": X[:1]})
    expected = rms_norm(rms_norm(X, GAIN, 0), GAIN, 0) + X
    np.testing.assert_allclose(opened.run({"x": X, "residual": X}), expected, atol=1e-5)


def test_an_input_of_another_type_is_refused(b):
    b.output("y", norm(b, b.input("x", ir.DataType.FLOAT16, [3, 20])), FLOAT)
    with pytest.raises(GenerationFailed, match="wrong type"):
        session(b).run({"x": X})
