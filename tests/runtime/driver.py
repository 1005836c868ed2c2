"""A stand-in for NVIDIA's driver, whose GPU memory is the host's."""

import numpy as np

from engine.runtime import cuda

TOTAL = 8 * 10**9


class Library:
    """Called as ctypes calls the real one. `contexts` counts those that are pushed."""

    def __init__(self):
        self.blocks, self.contexts = {}, 0

    @property
    def used(self):
        return sum(map(len, self.blocks.values()))

    def cuInit(self, *_):
        return 0

    cuDeviceGet = cuDevicePrimaryCtxRetain = cuInit

    def cuCtxPushCurrent_v2(self, context):
        self.contexts += 1

    def cuCtxPopCurrent_v2(self, context):
        self.contexts -= 1

    def cuMemGetInfo_v2(self, free, total):
        free._obj.value, total._obj.value = TOTAL - self.used, TOTAL

    def cuMemAlloc_v2(self, address, size):
        assert self.contexts and size.value
        if self.used + size.value > TOTAL:
            return cuda.NO_MEMORY
        block = np.full(size.value, 0xFF, np.uint8)  # NaN in every float type.
        address._obj.value = block.ctypes.data
        self.blocks[block.ctypes.data] = block
        return 0

    def cuMemFree_v2(self, address):
        assert self.contexts
        del self.blocks[address.value]


class Driver(cuda.Driver):
    cuda_version = 13000

    def __init__(self, library=None):
        self._library = library or Library()

    def name(self):
        return "Pretend GPU"

    def version(self):
        return self.cuda_version
