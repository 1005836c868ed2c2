"""One loaded graph on one device."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from engine.errors import GenerationFailed, StartupError
from engine.runtime.devices.base import Target
from engine.runtime.devices.buffer import Buffer
from engine.runtime.devices.cpu import CPU_FP32
from engine.runtime.graph import Graph

_WHEELS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-ep-webgpu", "onnxruntime-genai", "onnxruntime-genai-cuda")
_MOST_COPIED = 16384  # An input of so many numbers takes longer to copy than to bind.
_SHORT_SPIN, _LONG_SPIN = 20, 1000
"""Microseconds for which a session's idle threads wait for its next stock operator, before they sleep."""


@dataclass(frozen=True)
class Port:
    """An input or output of a graph. A dimension that varies is a name or None."""

    dtype: ir.DataType
    shape: tuple[int | str | None, ...]


@dataclass(frozen=True)
class Executable:
    """A component's graph, built for one target. It is plain data, so that another process can open it."""

    name: str
    graph: Graph
    target: Target

    def open(self, threads: int, memory_limit: int | None = None) -> Any:
        """A BaseSession of the kind that its runner takes."""
        return Session(self.name, self.graph, self.target, threads, memory_limit)


class BaseSession:
    """A component in memory, whichever runtime holds it."""

    def __init__(self, name: str, graph: Graph, target: Target) -> None:
        self.name = name
        self.target = target
        self.device = target.device
        self.weight_bytes = graph.weight_bytes
        self.kernels = graph.kernels
        self.seconds = 0.0
        self.runs = 0
        self._native: Any = None

    def close(self) -> None:
        """The memory returns once the runs in progress and the bindings are gone too."""
        self._native = None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self.device.calling(self.name):
            start = time.perf_counter()
            yield
        self.seconds += time.perf_counter() - start
        self.runs += 1


class Session(BaseSession):
    def __init__(
        self, name: str, graph: Graph, target: Target = CPU_FP32, threads: int = 1, memory_limit: int | None = None
    ) -> None:
        super().__init__(name, graph, target)
        with self.device.calling(name):
            self._native = _open(name, graph, target, threads, memory_limit)
        if self.device.provider not in self._native.get_providers():  # It falls back to the CPU without raising.
            raise StartupError(
                f"ONNX Runtime could not start {self.device.provider} for {name}. Run `gemma-server doctor` to see why."
            )
        self.inputs = {port.name: _port(port) for port in self._native.get_inputs()}
        self.outputs = {port.name: _port(port) for port in self._native.get_outputs()}
        self._types = {name: port.dtype.numpy() for name, port in self.inputs.items()}

    def run_all(self, feed: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        """Host arrays in and out. Inputs are cast to the graph's own types."""
        cast = {name: array.astype(self._types.get(name, array.dtype), copy=False) for name, array in feed.items()}
        with self._running():
            return dict(zip(self.outputs, self._native.run(None, cast), strict=True))

    def run(self, feed: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """The first output. Checking it lets a warm-up find an encoder that overflows fp16 on a GPU."""
        output = next(iter(self.run_all(feed).values()))
        if not np.isfinite(output).all():
            raise GenerationFailed(
                f"{self.name} produced NaN or infinity. In engine_config.json, place it on the CPU or give it "
                "another precision."
            )
        return output

    def binding(self) -> "Binding":
        return Binding(self, self._native.io_binding())

    def run_bound(self, binding: "Binding", graph_id: int = -1) -> None:
        """The first run with a `graph_id` captures a graph, and later ones replay it."""
        options = None
        if self.target.graph_capture:
            options = onnxruntime.RunOptions()
            options.add_run_config_entry("gpu_graph_id", str(graph_id))
        with self._running():
            self._native.run_with_iobinding(binding.native, options)

    def release_graph(self, graph_id: int) -> None:
        with self.device.calling(self.name):
            self._native.release_captured_graph(graph_id)


class Binding:
    """Where a run reads and writes. Whoever binds a buffer keeps it alive."""

    def __init__(self, session: Session, native: Any) -> None:
        self._session = session
        self.native = native
        self._arrays: dict[str, NDArray[Any]] = {}

    def feed(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """Host arrays, cast to the graph's types. ONNX Runtime copies those that the device needs."""
        session = self._session
        on_host = session.device.type == "cpu"
        with session.device.calling(session.name):
            for name, given in arrays.items():
                bound, small = self._arrays.get(name), given.size < _MOST_COPIED
                if on_host and small and bound is not None and bound.shape == given.shape:
                    bound[...] = given  # A tenth of the cost of binding it. A GPU takes its copy at binding.
                    continue
                dtype = session.inputs[name].dtype
                array = self._arrays[name] = given.astype(dtype.numpy(), order="C", copy=small)
                self.native.bind_input(name, "cpu", 0, dtype.value, array.shape, array.ctypes.data)

    def receive(self, name: str, array: NDArray[Any]) -> None:
        """Have an output written into a host array of its type and shape."""
        dtype = self._session.outputs[name].dtype
        self.native.bind_output(name, "cpu", 0, dtype.value, array.shape, array.ctypes.data)

    def input(self, name: str, buffer: Buffer) -> None:
        buffer.bind_input(self.native, name)

    def output(self, name: str, buffer: Buffer) -> None:
        buffer.bind_output(self.native, name)


def wheels() -> dict[str, str]:
    """The installed versions of ONNX Runtime's packages."""
    found = {}
    for name in _WHEELS:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def session_options(graph: Graph, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Its errors reach us as exceptions, and its warnings are for graph authors.
    options.enable_mem_pattern = False  # It keeps a plan for each set of input shapes, and ours rarely repeat.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.prepack.enable_parallel", "1")
    if graph.kernels:
        graph.kernels.use_threads(threads)
        options.register_custom_ops_library(str(graph.kernels.library))
    if graph.held:
        typed = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type
        values = [typed(array, ir.DataType.from_numpy(array.dtype).value) for array in graph.held.values()]
        options.add_external_initializers(list(graph.held), values)
    if graph.folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(graph.folder))
    return options


def _open(name: str, graph: Graph, target: Target, threads: int, memory_limit: int | None) -> Any:
    options = session_options(graph, threads)
    hands_over = graph.kernels or name == "embed_tokens"  # Other threads want the cores next.
    options.add_session_config_entry(
        "session.intra_op.spin_duration_us", str(_SHORT_SPIN if hands_over else _LONG_SPIN)
    )
    providers = [(target.device.provider, target.device.configure(options, target, memory_limit))]
    packed = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in graph.map_packed().items()}
    for name, value in packed.items():
        options.add_initializer(name, value)
    native = onnxruntime.InferenceSession(graph.model, options, providers, enable_fallback=False)
    native.packed = packed  # ONNX Runtime only borrows them.
    return native


def _port(port: Any) -> Port:
    return Port(ir.DataType[port.type.removeprefix("tensor(").removesuffix(")").upper()], tuple(port.shape))
