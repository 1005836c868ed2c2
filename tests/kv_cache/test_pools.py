"""Slots keep their contents through every move, and what no slot holds is zero."""

import ctypes
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.kv_cache.buffers import Layout
from engine.kv_cache.pools import Pools
from engine.layers.decoder import CacheShape
from engine.runtime import cuda
from engine.runtime.memory import Budget, DeviceMemory, HostMemory
from tests.runtime.driver import Driver

LAYOUT = Layout([CacheShape(2, 8, False), CacheShape(1, 16, True)], 4)
with mock.patch.object(cuda, "Driver", Driver):
    MEMORIES = {"host": HostMemory(), "device": DeviceMemory("cpu")}


def arrays(pool, row):
    """[heads, capacity, size] for each cache."""
    for address, shape in pool.buffers.views(row, 1):
        yield np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)[0]


def contents(name, shape):
    return np.arange(np.prod(shape)).reshape(shape) + 10_000 * (name + 1)


actions = st.one_of(
    st.tuples(st.just("grow"), st.integers(0, 7), st.integers(1, 20)),
    st.tuples(st.just("free"), st.integers(0, 7), st.none()),
    st.tuples(st.just("gather"), st.integers(0, 7), st.sets(st.integers(0, 7))),
)


@pytest.mark.parametrize("memory", MEMORIES)
@settings(max_examples=150)
@given(total=st.integers(4_000, 40_000), script=st.lists(actions, min_size=10, max_size=40))
def test_any_order_of_growing_freeing_and_gathering(memory, total, script):
    budget, slots = Budget(total), {}
    pools = Pools(LAYOUT, MEMORIES[memory], budget, smallest=12, context=100, sliding=10, scratch=0)

    def held(slot):
        return [array[:, :count] for array, count in zip(arrays(slot.pool, slot.row), slot.held, strict=True)]

    for action, name, value in script:
        if action == "grow":
            length = min(pools.context, value + (slots[name].length if name in slots else 0))
            alone = not slots
            if slot := pools.place(slots.get(name), length):
                if name in slots:
                    assert all((view == contents(name, view.shape)).all() for view in held(slot))
                slots[name], slot.length, slot.written, slot.first = slot, length, length, max(0, length - 10)
                for view in held(slot):
                    view[:] = contents(name, view.shape)
            assert slot or not alone, "a lone sequence within the context must always fit"
        elif action == "free" and name in slots:
            pools.free(slots.pop(name))
        elif action == "gather" and name in slots:
            group = [slot for n, slot in slots.items() if slot.pool is slots[name].pool and n in {name, *value}]
            pools.gather(group)
            assert max(slot.row for slot in group) - min(slot.row for slot in group) == len(group) - 1

        used = {slot.pool for slot in slots.values()}
        assert sum(pool.buffers.nbytes for pool in used) <= budget.used <= total
        for n, slot in slots.items():
            assert all((view == contents(n, view.shape)).all() for view in held(slot))
        for pool in used:
            assert not any(a.any() for row, slot in enumerate(pool.rows) if not slot for a in arrays(pool, row))
    for slot in slots.values():
        pools.free(slot)
    assert budget.used == 0


def test_a_long_sequence_does_not_enlarge_the_others():
    budget = Budget(10**9)
    pools = Pools(LAYOUT, HostMemory(), budget, smallest=16, context=100_000, sliding=10, scratch=0)
    short, long = pools.place(None, 10), pools.place(None, 4000)
    assert (short.pool.capacity, long.pool.capacity) == ((16, 10), (4096, 10))


def test_device_memory_zeroes_ranges_longer_than_its_block_of_zeros():
    array = np.ones(20_000_000, np.uint8)
    MEMORIES["device"].zero(array.ctypes.data + 1, len(array) - 2)
    assert np.flatnonzero(array).tolist() == [0, len(array) - 1]
