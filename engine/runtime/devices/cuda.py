"""NVIDIA's GPUs."""

import contextlib
import ctypes
import io
import re
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
import psutil

from engine.errors import DeviceLost, EngineError
from engine.runtime.devices.base import Detection, Device, Target, driver_version, out_of_memory
from engine.runtime.devices.buffer import RawBuffer, Shape, size_in_bytes
from engine.runtime.devices.cuda_driver import NO_DEVICE, NO_MEMORY, WINDOWS, Driver
from engine.runtime.graph import Graph
from engine.runtime.session import Session, wheels

_ATTENTION_KERNELS = 1 | 2 | 16 | 512
"""Flash, memory-efficient, plain and decode. From Hopper on cuDNN's would come first, and no test can reach it."""
_FAST_ROWS = {"q4": 16, "q4f16": 16, "quantized": 5, "q8f16": 5}
_FATAL = re.compile(r"illegal (memory access|instruction)|launch failure|misaligned address|device-side assert|ECC err")
_DRIVER_FILE = re.compile(r"libcuda\.so|nvcuda", re.IGNORECASE)
_NO_CODE = "no kernel image is available"
"""The wheels are built for some GPUs only, and the Windows one not for Hopper."""
_TRIAL = """
<ir_version: 10, opset_import: ["": 21]>
trial (float[8, 8] x) => (float[8, 8] y) {
    square = MatMul(x, x)
    y = Relu(square)
}
"""


class Cuda(Device):
    type = "gpu"
    backend = "cuda"
    provider = "CUDAExecutionProvider"
    memory = "cuda"
    prefers_half = True
    prefers_symmetric = True
    prefill_chunk = 1024
    pooling_batch = 4096

    def detect(self) -> Detection:
        """ONNX Runtime lists its provider on any machine, so the driver and the libraries are asked directly."""
        try:
            driver = Driver()
        except OSError:
            return Detection(False, False, "no NVIDIA driver was found")
        try:
            name, version = driver.name(), driver.version()
        except OSError as error:
            if error.errno == NO_DEVICE:
                return Detection(False, False, "the NVIDIA driver sees no GPU")
            problem = f"the NVIDIA driver does not start ({error.strerror}). Check it with `nvidia-smi`"
            return Detection(False, True, problem)
        if found := _problem(version):
            return Detection(False, True, found)
        detail = f"{name}, driver for CUDA {version // 1000}.{version % 1000 // 10}"
        mapped = [] if psutil.MACOS else psutil.Process().memory_maps()
        libraries = [each.path for each in mapped if _DRIVER_FILE.search(each.path)]
        return Detection(True, True, detail, driver_version(libraries))

    def free_bytes(self) -> int:
        return Driver().free_bytes()

    def allocate(self, shape: Shape, dtype: ir.DataType) -> RawBuffer:
        """From the driver. ONNX Runtime's arena doubles and gives nothing back, so it would outgrow the budget."""
        allocation = _Allocation(size_in_bytes(shape, dtype))
        return RawBuffer(self.memory, allocation.address, shape, dtype, allocation.copy, allocation)

    def load_libraries(self) -> None:
        missing_libraries()

    def configure(self, options: Any, target: Target, memory_limit: int | None) -> dict[str, object]:
        onnxruntime.set_default_logger_severity(3)  # Or each ScatterND warns of repeated indices, which ours lack.
        # The arena doubles as it grows, so the weights stay out of it. It must double: it never joins or frees its
        # pieces, so growing by exact sizes would take a new piece for each longer context and each larger batch.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        if target.fused:
            options.add_session_config_entry("ep.cuda.fpa_intb_gemm", "1")  # Ignored for weights with zero points.
            # Two launches a layer, which only clamp the lengths and block tables that the scheduler made.
            options.add_session_config_entry("session.paged_attention.skip_input_sanitizer", "1")
        settings: dict[str, object] = {
            "sdpa_kernel": _ATTENTION_KERNELS,
            "use_tf32": 0,  # It keeps only float16's 10 bits, and the check holds float32 to more.
            "enable_cuda_graph": int(target.graph_capture),
        }
        if memory_limit:
            settings["gpu_mem_limit"] = memory_limit
        return settings

    def decoder_targets(self, best: Target, bidirectional: bool) -> list[Target]:
        """PagedAttention takes neither a float32 cache nor pictures whose tokens see each other."""
        if best.precision == "fp32" or bidirectional:
            return [best]
        paged = replace(best, paged_attention=True)
        captured = replace(paged, graph_capture=True)
        return [replace(captured, fused=True), captured, paged, best]

    def fast_rows(self, target: Target) -> int | None:
        """Past them, MatMulNBits unpacks each whole matrix first. The fused matmuls have no such edge."""
        return None if target.fused and target.symmetric else _FAST_ROWS.get(target.precision)

    def report(self) -> dict[str, str]:
        found = self.detect()
        report = {"CUDA": found.detail if found.works else f"not usable: {found.detail}"}
        if found.has_driver:
            missing = missing_libraries()
            report["CUDA libraries"] = f"missing {', '.join(missing)}" if missing else "all load"
        if found.works:
            report["GPU memory"] = f"{self.free_bytes() / 1e9:.1f} GB free"
        return report

    def is_lost(self, message: str) -> bool:
        return bool(_FATAL.search(message))


CUDA = Cuda()


class _Allocation:
    def __init__(self, size: int) -> None:
        self._driver = Driver()
        with _driver_errors():
            self.address = self._driver.allocate(max(size, 1))
        weakref.finalize(self, _free, self._driver, self.address).atexit = False

    def copy(self, destination: int, source: int, size: int) -> None:
        with _driver_errors():
            self._driver.copy(destination, source, size)


def _free(driver: Driver, address: int) -> None:
    with contextlib.suppress(OSError):  # The device is lost, and its memory with it.
        driver.free(address)


@contextlib.contextmanager
def _driver_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == NO_MEMORY:
            raise out_of_memory("the KV cache") from error
        raise DeviceLost(f"The NVIDIA driver failed: {error.strerror}.") from error


def missing_libraries() -> list[str]:
    """Load CUDA's libraries, from their wheels if those are installed, and name those that will not load."""
    with contextlib.redirect_stdout(io.StringIO()):  # It prints its complaints.
        onnxruntime.preload_dlls()
    missing = []
    for name in required_libraries(WINDOWS):
        try:
            ctypes.CDLL(name, winmode=0)
        except OSError:
            missing.append(name)
    return missing


def required_libraries(windows: bool) -> list[str]:
    """Those that ONNX Runtime's provider imports, and cuDNN, which it loads for the encoders' convolutions."""
    major = _needed_major()
    versions = {"cudart": major, "cublas": major, "cublasLt": major, "cudnn": 9}
    if windows:
        return [f"{stem}64_{version}.dll" for stem, version in versions.items()]
    return [f"lib{stem}.so.{version}" for stem, version in (versions | {"curand": 10}).items()]


def _needed_major() -> int:
    return int((getattr(onnxruntime, "cuda_version", None) or "13").split(".")[0])


def _problem(driver_version: int) -> str | None:
    if CUDA.provider not in onnxruntime.get_available_providers():
        if "onnxruntime-gpu" not in wheels():
            return "this ONNX Runtime has no CUDA; onnxruntime-gpu needs x86-64 Linux or Windows"
        return (
            "the onnxruntime package has overwritten onnxruntime-gpu. "
            "Run `uv sync --reinstall-package onnxruntime-gpu`, "
            "or `pip uninstall -y onnxruntime && pip install --force-reinstall onnxruntime-gpu`"
        )
    if driver_version // 1000 < (major := _needed_major()):
        return (
            f"the NVIDIA driver runs CUDA {driver_version // 1000}, and ONNX Runtime needs CUDA {major}. Update the "
            f"driver until `nvidia-smi` shows CUDA Version {major} or more"
        )
    if missing := missing_libraries():
        return (
            f"{', '.join(missing)} cannot be loaded. Run `uv sync --group cuda`, or `pip install 'gemma-server[cuda]'`"
        )
    try:
        session = Session("a trial run", Graph.of(ir.from_onnx_text(_TRIAL)), Target(CUDA, "fp32"))
        session.run({"x": np.ones((8, 8), np.float32)})
    except EngineError as error:
        if _NO_CODE in str(error):
            return 'ONNX Runtime has no CUDA code for this GPU. Set `"gpu_backend": "webgpu"` in engine_config.json'
        return f"{str(error).rstrip('.')}. Check the GPU with `nvidia-smi`"
    return None
