"""What one run measures: the model, the peers and the sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine import Options, Precision
from engine.models.chat_family import ChatFamily
from engine.models.registry import open_family
from tests.support.paths import POCKET, SMOLLM

POCKET_MODEL = str(POCKET / "model")


class Skipped(Exception):
    """A section cannot run here. The message says what it needs."""


class BenchmarkError(Exception):
    """A measurement went wrong, so it has no figure."""


@dataclass(frozen=True)
class Sizes:
    """Lengths are in tokens. The defaults are those that the targets are set for."""

    rounds: int = 5
    slow_rounds: int = 3
    """For measurements that take tens of seconds each."""
    short_prompt: int = 64
    prompt: int = 512
    reply: int = 48
    long_context: int = 8192
    chat: int = 2000
    intruder: int = 4000
    """The prompt that is admitted beside a running stream."""
    task_reply: int = 192
    mixed_requests: int = 32
    soak_requests: int = 30_000
    passages: int = 1000


QUICK = Sizes(
    rounds=2,
    slow_rounds=1,
    prompt=256,
    reply=16,
    long_context=1024,
    chat=600,
    intruder=600,
    task_reply=64,
    mixed_requests=6,
    soak_requests=500,
    passages=100,
)


@dataclass(frozen=True)
class Plan:
    model: str
    threads: int
    cache_dir: Path
    sizes: Sizes = field(default_factory=Sizes)
    precision: Precision = "auto"
    config: Mapping[str, Any] = field(default_factory=dict)
    """The engine_config.json of every server that the run starts."""
    url: str | None = None
    """A server that is already running, in place of one started on `model`."""
    python: Path | None = None
    """Servers run the checkout that is installed for this Python. None means this checkout."""
    baseline_python: Path | None = None
    small_model: str = SMOLLM
    media_model: str | None = None
    gguf: Path | None = None
    llama_python: Path | None = None
    llama_server: Path | None = None
    gguf_folder: Path | None = None
    search_python: Path | None = None
    genai_folder: Path | None = None
    bandwidth: float | None = None
    """The decoder's memory, in GB/s. None measures the host's."""

    def family(self) -> ChatFamily:
        """What the model's small files say about it. No weights are loaded."""
        if self.url and "/" not in self.model:  # A server tells a folder's name, but not where it lies.
            raise Skipped("It reads the model's files. Give their folder with --model.")
        return open_family(Options(model=self.model))
