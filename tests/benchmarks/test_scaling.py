"""The projection to more threads."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from benchmarks.sections.scaling import Trace, trace
from engine import kernels
from engine.layers.builder import FLOAT, Builder
from engine.runtime.session import Session


def test_each_task_goes_to_the_first_free_thread():
    recorded = Trace(serial=2, sections=[[4, 1, 1, 1, 1], [3, 3]])
    assert [recorded.seconds(threads) for threads in (1, 2, 16)] == [16, 9, 9]
    assert recorded.serial_share(2) == pytest.approx(1 / 9)


def test_a_trace_has_every_task_and_changes_no_result():
    b = Builder(kernels=kernels.choose("portable"))
    gain = b.weight(ir.tensor(np.ones(16384, np.float32)))
    b.output("y", b.kernel("Norm", b.input("x", FLOAT, [5, 16384]), gain, size=16384, scale=1.0)[0], FLOAT)
    session, results = Session("norm", replace(b.finish(), kernels=b.kernels)), []

    def step():
        results.append(session.run({"x": np.full((5, 16384), 3, np.float32)}))

    recorded = trace(b.kernels.library, step, 16)
    step()
    assert list(map(len, recorded.sections)) == [5]
    np.testing.assert_allclose(results, 1, rtol=1e-6)
