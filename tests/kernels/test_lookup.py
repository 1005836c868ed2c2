"""Lookup against ONNX Runtime's GatherBlockQuantized, alone and in a published graph."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from engine import kernels
from engine.layers.builder import FLOAT, INT64, MICROSOFT, Builder
from engine.layers.published import swap_lookups
from engine.runtime.session import Session

ROWS = 50
IDS = np.array([[0, ROWS - 1, 7, 7], [3, 2, 1, 30]] * 20)  # Enough for several threads.


def table(bits, blocks=3, block=32, dtype=np.float32):
    """Codes, scales and zero points."""
    random = np.random.default_rng(0)
    codes = random.integers(256, size=(ROWS, blocks * block * bits // 8), dtype=np.uint8)
    zeros = random.integers(256, size=(ROWS, -(-blocks * bits // 8)), dtype=np.uint8)
    return codes, random.normal(size=(ROWS, blocks)).astype(dtype), zeros


def published(operands, bits, scale, size=0, block=32):
    b = Builder(ir.DataType.from_numpy(operands[1].dtype))
    codes, *rest = (b.weight(ir.tensor(x)) for x in operands)
    ids = b.input("ids", INT64, ["batch", "tokens"])
    y = b.op("GatherBlockQuantized", codes, ids, *rest, domain=MICROSOFT, bits=bits, block_size=block)
    y = b.mul(y, scale) if scale != 1 else y
    y = b.reshape(y, 0, 0, -1, size) if size else y
    b.output("y", b.cast(y, b.dtype, FLOAT), FLOAT)
    return b


def result(b, ours=None):
    return Session("lookup", replace(b.finish(), kernels=ours)).run({"ids": IDS})


@pytest.mark.parametrize(("bits", "operands", "size"), [(4, 3, 0), (4, 2, 48), (8, 3, 32), (8, 2, 0)])
def test_it_gives_the_bits_of_the_stock_operators(run, bits, operands, size):
    given = table(bits)[:operands]
    (ours,) = run("Lookup", IDS, *given, bits=bits, scale=39.19, size=size)
    np.testing.assert_array_equal(ours, result(published(given, bits, 39.19, size)), strict=True)


@pytest.mark.parametrize("id", [-1, ROWS])
def test_an_id_outside_the_table_is_refused(run, id):
    with pytest.raises(Exception, match="does not hold: ids"):
        run("Lookup", np.array([[0, id]]), *table(4), bits=4, scale=1.0)


@pytest.mark.parametrize(
    ("operands", "settings", "nodes"),
    [
        (table(4), {"scale": 16.0, "size": 48}, ["Lookup"]),
        (table(4), {"scale": 1}, ["Lookup"]),
        (table(4, block=64), {"scale": 1, "block": 64}, ["GatherBlockQuantized"]),
        (table(4, dtype=np.float16), {"scale": 1}, ["GatherBlockQuantized", "Cast"]),
    ],
)
def test_a_published_graph_keeps_its_results(operands, settings, nodes):
    b, ours = published(operands, 4, **settings), kernels.choose("portable")
    swap_lookups(b.model, ours)
    assert [node.op_type for node in b.model.graph] == nodes
    np.testing.assert_array_equal(result(b, ours), result(published(operands, 4, **settings)), strict=True)
