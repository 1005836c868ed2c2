"""Any GPU, through ONNX Runtime's WebGPU plug-in: over Metal, Direct3D 12 or Vulkan."""

import contextlib
import json
import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from engine import child_process
from engine.errors import DeviceLost, GenerationFailed, OutOfMemory
from engine.runtime.devices.base import Detection, Device, Target, driver_version
from engine.runtime.devices.buffer import Shape
from engine.runtime.graph import Graph
from engine.runtime.session import Session

_TRIAL_SECONDS = 20
_TRIAL = """
<ir_version: 10, opset_import: ["": 21]>
trial (float[n, n] x) => (float[n, n] y) {
    y = MatMul(x, x)
}
"""
_COPY = """
<ir_version: 10, opset_import: ["": 21]>
copy (TYPE[n, width] x, int64[count] sources, int64[count, 1] destinations) => (TYPE[n, width] y) {
    rows = Gather(x, sources)
    y = ScatterND(x, destinations, rows)
}
"""
_LOST = "is lost", "Failed to download data from buffer"
_NEVER_ALLOCATED = "[Invalid Buffer"

_lock = threading.RLock()
"""The plug-in has crashed when two threads used it at once, even through different sessions."""


class Exhausted(OutOfMemory, DeviceLost):
    """The plug-in keeps a buffer that it failed to allocate in its pool, so later runs fail too."""


class WebGpu(Device):
    type = "gpu"
    backend = "webgpu"
    provider = "WebGpuExecutionProvider"
    prefers_half = False
    prefill_chunk = 512
    largest_chunk = 2048
    pooling_batch = 4096
    plain_attention = True
    captures_on_demand = True
    largest_tensor = 2**27  # A shader may bind no more. Past it, ScatterND, Softmax and Where were silently wrong.
    widest_split = 7  # It promises a shader 8 buffers.

    def detect(self) -> Detection:
        return _detect()

    def free_bytes(self) -> None:
        return None

    def allocate(self, shape: Shape, dtype: ir.DataType) -> "OpaqueBuffer":
        """For a matrix. A failed allocation raises nothing until the buffer is used, so it is used at once."""
        buffer = OpaqueBuffer(shape, dtype)
        buffer.copy_rows(0, 0, 1)
        return buffer

    def configure(self, options: Any, target: Target, memory_limit: int | None) -> dict[str, object]:
        """The provider has no limit on its memory."""
        _adapter()
        return {"enableInt64": 1, "enableMatmulFp32Accumulation": 1, "enableGraphCapture": int(target.graph_capture)}

    def decoder_targets(self, best: Target, bidirectional: bool) -> list[Target]:
        return [replace(best, graph_capture=True), best]

    def report(self) -> dict[str, str]:
        found = self.detect()
        return {"WebGPU": found.detail if found.works else f"not usable: {found.detail}"}

    def is_lost(self, message: str) -> bool:
        return any(words in message for words in _LOST)

    @contextlib.contextmanager
    def calling(self, name: str) -> Iterator[None]:
        try:
            with _lock, super().calling(name):
                yield
        except GenerationFailed as error:
            if _NEVER_ALLOCATED not in str(error):
                raise
            raise Exhausted(
                f"The GPU is out of memory in {name}. Close other programs, or in engine_config.json lower gpu_mem_gb "
                "or place components on the CPU."
            ) from error


WEBGPU = WebGpu()


class OpaqueBuffer:
    """A Buffer that has no address, and so no views. It starts as zeros."""

    def __init__(self, shape: Shape, dtype: ir.DataType) -> None:
        self.shape = shape
        self.dtype = dtype
        with WEBGPU.calling("an allocation"):
            memory = _adapter().memory_info(onnxruntime.OrtDeviceMemoryType.DEFAULT)
            self._value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype.value, memory_info=memory)

    def bind_input(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_input(name, self._value)

    def bind_output(self, binding: Any, name: str) -> None:
        binding.bind_ortvalue_output(name, self._value)

    def copy_rows(self, destination: int, source: int, count: int) -> None:
        session, rows = _copier(self.dtype), np.arange(count)
        with WEBGPU.calling(session.name):
            binding = session.binding()
            binding.input("x", self)
            binding.output("y", self)
            binding.feed({"sources": source + rows, "destinations": destination + rows[:, None]})
            session.run_bound(binding)
            del binding  # Its buffers are freed under the lock.

    def discard_rows(self, rows: range) -> None:
        """A buffer is freed only as a whole."""

    def write(self, array: NDArray[Any]) -> None:
        """It does not wait for the GPU."""
        host = onnxruntime.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(array, self.dtype.numpy()))
        with WEBGPU.calling("a copy to the GPU"):
            onnxruntime.copy_tensors([host], [self._value])

    def read(self) -> NDArray[Any]:
        """It waits for the GPU."""
        array = np.empty(self.shape, self.dtype.numpy())
        with WEBGPU.calling("a copy from the GPU"):
            onnxruntime.copy_tensors([self._value], [onnxruntime.OrtValue.ortvalue_from_numpy(array)])
        return array


@cache
def _detect() -> Detection:
    script = Path(__file__).with_name("webgpu_trial.py")
    model = Graph.of(ir.from_onnx_text(_TRIAL)).model
    status, output, _ = child_process.run(script, data=model, seconds=_TRIAL_SECONDS)
    with contextlib.suppress(ValueError, IndexError):  # A whole answer counts, even if the exit crashes.
        works, has_driver, detail, *libraries = json.loads(output.splitlines()[-1])
        return Detection(works, has_driver, detail, driver_version(libraries))
    end = f"took over {_TRIAL_SECONDS} s" if status is None else f"crashed with status {status}"
    return Detection(False, True, f"a test run of WebGPU {end}. Update the GPU's driver")


@cache
def _adapter() -> Any:
    """It loads the plug-in. Whichever of its devices is named, it takes the system's fastest adapter."""
    import onnxruntime_ep_webgpu as plugin  # Some platforms have no wheel.

    onnxruntime.set_default_logger_severity(4)  # Its errors reach us as exceptions.
    onnxruntime.register_execution_provider_library(WEBGPU.backend, plugin.get_library_path())
    return next(each for each in onnxruntime.get_ep_devices() if each.ep_name == WEBGPU.provider)


@cache
def _copier(dtype: ir.DataType) -> Session:
    graph = Graph.of(ir.from_onnx_text(_COPY.replace("TYPE", dtype.name.lower())))
    return Session("the KV cache", graph, Target(WEBGPU, "fp32"))
