import ctypes

import numpy as np
import onnx_ir as ir

from engine.runtime import host
from engine.runtime.devices.base import Detection, Device, Target
from engine.runtime.devices.buffer import RawBuffer, Shape, size_in_bytes

_ALIGNMENT = 64


class Cpu(Device):
    type = "cpu"
    backend = "cpu"
    provider = "CPUExecutionProvider"
    prefers_half = False
    prefill_chunk = 256
    pooling_batch = 512

    def detect(self) -> Detection:
        return Detection(works=True, has_driver=True, detail=f"{host.cores()} usable cores")

    def free_bytes(self) -> int:
        return host.host_memory().available

    def allocate(self, shape: Shape, dtype: ir.DataType) -> RawBuffer:
        """The system provides a page only once it is written."""
        with self.calling("the KV cache"):
            array = np.empty(size_in_bytes(shape, dtype) + _ALIGNMENT, np.uint8)
        address = array.ctypes.data + -array.ctypes.data % _ALIGNMENT
        return RawBuffer("cpu", address, shape, dtype, ctypes.memmove, array)

    def report(self) -> dict[str, str]:
        return {
            "CPU": self.detect().detail,
            "Memory": f"{host.memory() / 1e9:.1f} GB, {self.free_bytes() / 1e9:.1f} GB available",
        }


CPU = Cpu()
CPU_FP32 = Target(CPU, "fp32")
