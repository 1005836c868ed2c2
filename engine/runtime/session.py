"""One loaded graph on one device."""

import contextlib
import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from engine.config import Device
from engine.errors import GenerationFailed, OutOfMemory, StartupError
from engine.runtime.graph import Graph

CUDA_PROVIDER = "CUDAExecutionProvider"
_ATTENTION_KERNELS = 1 | 2 | 16 | 512
"""Flash, memory-efficient, plain and decode. From Hopper on cuDNN's would come first, and no test can reach it."""
_OUT_OF_MEMORY = (
    "out of memory",
    "failed to allocate",
    "bad_alloc",
    "bad allocation",
    "alloc_failed",
    "available memory of",
)
# After one of these, every CUDA call in the process fails.
_FATAL = re.compile(r"illegal (memory access|instruction)|launch failure|misaligned address|device-side assert|ECC err")


class DeviceLost(GenerationFailed):
    """The GPU will run nothing more for this process."""


@dataclass(frozen=True)
class Backend:
    """ONNX Runtime's names for a device."""

    provider: str
    memory: str


BACKENDS: Mapping[Device, Backend] = {
    "cpu": Backend("CPUExecutionProvider", "cpu"),
    "gpu": Backend(CUDA_PROVIDER, "cuda"),
}


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. A dimension that varies is a name or None."""

    dtype: ir.DataType
    shape: tuple[int | str | None, ...]


def share_threads(threads: int) -> None:
    """Give all sessions one pool, so that no session's idle threads spin on the cores that another needs.

    ONNX Runtime allows it once in a process, and only before the first session. Otherwise each keeps its own pool.
    """
    with contextlib.suppress(Exception):
        onnxruntime.set_global_thread_pool_sizes(threads, 1)


def out_of_memory(name: str) -> OutOfMemory:
    return OutOfMemory(
        f"Out of memory in {name}. Close other programs, switch a modality off, or in engine_config.json lower "
        "prefill_chunk_size, max_running or cpu_cache_gb, or place components on the CPU."
    )


@contextlib.contextmanager
def translated(name: str) -> Iterator[None]:
    """ONNX Runtime's errors share no root but Exception, and only their text tells a full device from a fault."""
    try:
        yield
    except Exception as error:
        if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY):
            raise out_of_memory(name) from error
        kind = DeviceLost if _FATAL.search(str(error)) else GenerationFailed
        raise kind(f"ONNX Runtime failed in {name}: {error}") from error


class Session:
    def __init__(self, name: str, graph: Graph, device: Device, threads: int = 1, gpu_limit: int | None = None) -> None:
        self.name, self.device, self.backend = name, device, BACKENDS[device]
        self.weight_bytes, self.captures = graph.weight_bytes, graph.captures
        self.seconds, self.runs = 0.0, 0
        settings: dict[str, object] = {}
        if self.backend.provider == CUDA_PROVIDER:
            settings = {"sdpa_kernel": _ATTENTION_KERNELS, "enable_cuda_graph": int(graph.captures)}
            settings |= {"gpu_mem_limit": gpu_limit} if gpu_limit else {}
        with translated(name):
            self._session = _open(graph, (self.backend.provider, settings), threads)
        if self.backend.provider not in self._session.get_providers():  # It falls back to the CPU without raising.
            raise StartupError(f"ONNX Runtime could not start CUDA for {name}. Run `gemma-server doctor` to see why.")
        self.inputs = {port.name: _port(port) for port in self._session.get_inputs()}
        self.outputs = {port.name: _port(port) for port in self._session.get_outputs()}
        self._types = {name: port.dtype.numpy() for name, port in self.inputs.items()}

    def run_all(self, feed: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Host arrays in and out. Inputs are cast to the graph's own types."""
        cast = {name: array.astype(self._types.get(name, array.dtype), copy=False) for name, array in feed.items()}
        with self._running():
            return dict(zip(self.outputs, self._session.run(None, cast), strict=True))

    def run(self, feed: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """The first output. Checking it lets a warm-up find an encoder that overflows fp16 on a GPU."""
        output = next(iter(self.run_all(feed).values()))
        if not np.isfinite(output).all():
            raise GenerationFailed(
                f"{self.name} gave numbers that are not finite. In engine_config.json, place it on the CPU or give it "
                "another precision."
            )
        return output

    def binding(self) -> "Binding":
        return Binding(self, self._session.io_binding())

    def run_bound(self, binding: "Binding", cuda_graph: int = -1) -> None:
        """The first run with the id of a CUDA graph captures it, and later ones replay it."""
        options = None
        if self.captures:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(cuda_graph))
        with self._running():
            self._session.run_with_iobinding(binding.raw, options)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        start = time.perf_counter()
        with translated(self.name):
            yield
        self.seconds += time.perf_counter() - start
        self.runs += 1


class Binding:
    """Where a run reads and writes. Whoever binds an address keeps its memory alive."""

    def __init__(self, session: Session, raw: Any) -> None:
        self._name, self._memory, self.raw = session.name, session.backend.memory, raw
        self._inputs, self._outputs = session.inputs, session.outputs
        self._arrays: dict[str, NDArray[Any]] = {}

    def feed(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Host arrays, cast to the graph's types. ONNX Runtime copies those that the device needs."""
        with translated(self._name):
            for name, given in arrays.items():
                bound = self._arrays.get(name)
                if bound is not None and bound.shape == given.shape and self._memory == "cpu":
                    bound[...] = given  # A tenth of the cost of binding it. A device takes its copy at binding.
                    continue
                dtype = self._inputs[name].dtype
                array = self._arrays[name] = given.astype(dtype.numpy(), order="C")
                self.raw.bind_input(name, "cpu", 0, dtype.value, array.shape, array.ctypes.data)

    def receive(self, name: str, array: NDArray[Any]) -> None:
        """Have an output written into a host array of its type and shape."""
        self.raw.bind_output(name, "cpu", 0, self._outputs[name].dtype.value, array.shape, array.ctypes.data)

    def input_at(self, name: str, address: int, shape: tuple[int, ...]) -> None:
        self.raw.bind_input(name, self._memory, 0, self._inputs[name].dtype.value, shape, address)

    def output_at(self, name: str, address: int, shape: tuple[int, ...]) -> None:
        self.raw.bind_output(name, self._memory, 0, self._outputs[name].dtype.value, shape, address)


def session_options(graph: Graph, provider: str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors reach us as exceptions, and its warnings are for graph authors.
    options.enable_mem_pattern = False  # It keeps a plan for each set of input shapes, and ours rarely repeat.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    if provider == CUDA_PROVIDER:
        onnxruntime.set_default_logger_severity(3)  # Or each ScatterND warns of repeated indices, which ours lack.
        # The arena doubles as it grows, so the weights stay out of it. It must double: it never joins or frees its
        # pieces, so growing by exact sizes would take a new piece for each longer context and each larger batch.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if graph.kernels:
        options.register_custom_ops_library(str(graph.kernels.library))
    if graph.held:
        typed = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        values = [typed(array, ir.DataType.from_numpy(array.dtype).value) for array in graph.held.values()]
        options.add_external_initializers(list(graph.held), values)
    if graph.folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.folder))
    return options


def _open(graph: Graph, provider: tuple[str, dict[str, object]], threads: int) -> Any:
    options = session_options(graph, provider[0], threads)
    try:
        return onnxruntime.InferenceSession(graph.model, options, [provider], enable_fallback=False)
    except Exception as error:
        # There is no way to ask whether `share_threads` took effect, but this refusal comes before any work.
        if "use_per_session_threads" not in str(error):
            raise
    options.use_per_session_threads, options.intra_op_num_threads = False, 0
    return onnxruntime.InferenceSession(graph.model, options, [provider], enable_fallback=False)


def _port(port: Any) -> Port:
    return Port(ir.DataType[port.type.removeprefix("tensor(").removesuffix(")").upper()], tuple(port.shape))
