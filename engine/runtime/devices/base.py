"""What the engine asks of a device, and what a graph is built for."""

import contextlib
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import onnx_ir as ir

from engine.config import DeviceType
from engine.errors import DeviceLost, EngineError, GenerationFailed, OutOfMemory
from engine.kernels import Kernels
from engine.runtime.devices.buffer import Buffer, Shape

_OUT_OF_MEMORY = (
    "out of memory",
    "failed to allocate",
    "bad_alloc",
    "bad allocation",
    "alloc_failed",
    "available memory of",
)


@dataclass(frozen=True)
class Detection:
    works: bool
    has_driver: bool
    detail: str
    """The device's name, or what is wrong and how to fix it."""
    driver: str = ""
    """Changes when the driver is updated."""


@dataclass(frozen=True)
class Target:
    """What a graph is built for."""

    device: "Device"
    precision: str
    int8: bool = False
    """Round the activations of quantized matmuls to int8. Only the CPU has such kernels."""
    kernels: Kernels | None = None
    """Ours, in place of ONNX Runtime's. Their matmuls need `int8`."""
    paged_attention: bool = False
    """Use ONNX Runtime's operator of that name."""
    graph_capture: bool = False
    """Replay small steps as captured graphs, which also pick the likeliest tokens. CUDA's need `paged_attention`."""
    fused: bool = False
    """Use CUDA's newer kernels: matmuls over `symmetric` weights, and fewer launches around attention."""
    symmetric: bool = False
    """Quantize with no zero points."""

    @property
    def plain(self) -> "Target":
        """The same device and weights, with no fast path."""
        return Target(self.device, self.precision, symmetric=self.symmetric)

    def fallbacks(self) -> list["Target"]:
        """Itself, then on the stock kernels, and then with no fast path at all."""
        return list(dict.fromkeys([self, replace(self, kernels=None), self.plain]))

    def __str__(self) -> str:
        features = {
            "no zero points": self.symmetric,
            "int8 activations": self.int8,
            f"{self.kernels and self.kernels.variant} kernels": self.kernels,
            "PagedAttention": self.paged_attention,
            "graph capture": self.graph_capture,
            "fused kernels": self.fused,
        }
        details = [self.precision, *(name for name, used in features.items() if used)]
        return f"on the {self.device.type.upper()} ({', '.join(details)})"


@dataclass(frozen=True)
class Device(ABC):
    """It holds no settings, so it is equal to its copy in a child process."""

    type: ClassVar[DeviceType]
    """What engine_config.json and /health call it."""
    backend: ClassVar[str]
    provider: ClassVar[str]
    """ONNX Runtime's execution provider."""
    prefers_half: ClassVar[bool]
    """Whether activations are 16-bit floats by default."""
    prefill_chunk: ClassVar[int]
    """The default number of tokens in a step."""
    pooling_batch: ClassVar[int]
    """Enough of an embedding model's tokens to keep the device busy."""
    prefers_symmetric: ClassVar[bool] = False
    """Whether it has faster float16 matmuls for weights with no zero points."""
    plain_attention: ClassVar[bool] = False
    """Whether its fused attention operators are not to be trusted. It then has no FusedMatMul either."""
    captures_on_demand: ClassVar[bool] = False
    """Whether a graph is captured when its shapes come up, and not at start-up."""
    largest_tensor: ClassVar[int | None] = None
    """Bytes, if some of its operators go wrong on larger ones."""
    widest_split: ClassVar[int | None] = None
    """The most outputs that one Split may have."""
    largest_chunk: ClassVar[int | None] = None
    """The most tokens in a step, which keeps its activations within `largest_tensor`."""

    @abstractmethod
    def detect(self) -> Detection:
        """Find out whether it works. Call it before the process's first session on the device."""

    @abstractmethod
    def free_bytes(self) -> int | None:
        """None if it cannot tell."""

    @abstractmethod
    def allocate(self, shape: Shape, dtype: ir.DataType) -> Buffer:
        """Raises OutOfMemory."""

    def load_libraries(self) -> None:
        """What a process must do before its first session, in place of `detect`."""
        return

    def configure(self, options: Any, target: Target, memory_limit: int | None) -> dict[str, object]:
        """Adjust a session's options, and return the provider's."""
        return {}

    def decoder_targets(self, best: Target, bidirectional: bool) -> list[Target]:
        """The ways to run the tuned decoder in one precision, fastest first."""
        return best.fallbacks()

    def fast_rows(self, target: Target) -> int | None:
        """The most tokens in a step, if its matmuls are far slower with one more."""
        return None

    def report(self) -> dict[str, str]:
        """Lines for a bug report."""
        return {}

    def is_lost(self, message: str) -> bool:
        """Whether the device will run nothing more for this process after such an error."""
        return False

    @contextlib.contextmanager
    def calling(self, name: str) -> Iterator[None]:
        """Around every call to ONNX Runtime. Its errors share no root, and only their text tells what went wrong."""
        try:
            yield
        except EngineError:
            raise
        except Exception as error:
            if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY):
                raise out_of_memory(name) from error
            kind = DeviceLost if self.is_lost(str(error)) else GenerationFailed
            raise kind(f"ONNX Runtime failed in {name}: {error}") from error


def driver_version(libraries: Iterable[str]) -> str:
    """From the driver's files, since no back end tells its exact version. On macOS it comes with the system."""
    files = [(str(path), path.stat()) for path in map(Path, sorted(set(libraries))) if path.is_file()]
    return repr((platform.mac_ver()[0], [(name, state.st_size, state.st_mtime_ns) for name, state in files]))


def out_of_memory(name: str) -> OutOfMemory:
    return OutOfMemory(
        f"Out of memory in {name}. Close other programs, switch vision or audio off, or in engine_config.json lower "
        "prefill_chunk_size, max_running or cpu_cache_gb, or place components on the CPU."
    )
