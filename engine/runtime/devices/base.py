"""What the engine asks of a device, and what a graph is built for."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import onnx_ir as ir

from engine.config import DeviceType
from engine.errors import DeviceLost, GenerationFailed, OutOfMemory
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


@dataclass(frozen=True)
class Target:
    """What a graph is built for."""

    device: "Device"
    precision: str
    int8: bool = False
    """Round the activations of quantized matmuls to int8. Only the CPU has such kernels."""
    kernels: Kernels | None = None
    """Ours, which need `int8`, in place of ONNX Runtime's."""
    paged_attention: bool = False
    """Use ONNX Runtime's operator of that name."""
    graph_capture: bool = False
    """Replay small steps as captured graphs, which also pick the likeliest tokens. It needs `paged_attention`."""

    @property
    def plain(self) -> "Target":
        """The same device and weights, with no fast path."""
        return Target(self.device, self.precision)

    def fallbacks(self) -> list["Target"]:
        """Itself, then on the stock kernels, and then with no fast path at all."""
        return list(dict.fromkeys([self, replace(self, kernels=None), self.plain]))

    def __str__(self) -> str:
        features = {
            "int8 activations": self.int8,
            f"{self.kernels and self.kernels.variant} kernels": self.kernels,
            "PagedAttention": self.paged_attention,
            "graph capture": self.graph_capture,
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

    @abstractmethod
    def detect(self) -> Detection:
        """Find out whether it works. Call it before the process's first session on the device."""

    @abstractmethod
    def free_bytes(self) -> int: ...

    @abstractmethod
    def allocate(self, shape: Shape, dtype: ir.DataType) -> Buffer:
        """Raises OutOfMemory."""

    def configure(self, options: Any, target: Target, memory_limit: int | None) -> dict[str, object]:
        """Adjust a session's options, and return the provider's."""
        return {}

    def decoder_targets(self, best: Target, bidirectional: bool) -> list[Target]:
        """The ways to run the tuned decoder in one precision, fastest first."""
        return best.fallbacks()

    def report(self) -> dict[str, str]:
        """Lines for a bug report."""
        return {}

    def is_lost(self, message: str) -> bool:
        """Whether the device will run nothing more for this process after such an error."""
        return False

    @contextlib.contextmanager
    def translating_errors(self, name: str) -> Iterator[None]:
        """ONNX Runtime's errors share no root but Exception, and only their text tells a full device from a fault."""
        try:
            yield
        except Exception as error:
            if isinstance(error, MemoryError) or any(words in str(error).lower() for words in _OUT_OF_MEMORY):
                raise out_of_memory(name) from error
            kind = DeviceLost if self.is_lost(str(error)) else GenerationFailed
            raise kind(f"ONNX Runtime failed in {name}: {error}") from error


def out_of_memory(name: str) -> OutOfMemory:
    return OutOfMemory(
        f"Out of memory in {name}. Close other programs, switch a modality off, or in engine_config.json lower "
        "prefill_chunk_size, max_running or cpu_cache_gb, or place components on the CPU."
    )
