"""What an engine says about itself."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from engine.config import Component, DeviceType, Options
from engine.request import Modality, Sampling

DecoderKind = Literal["tuned", "published", "genai"]


def served_name(options: Options) -> str:
    """The chat model's name for clients."""
    return options.served_name or public_name(options.model)


def public_name(model: str) -> str:
    """A hub id as it is, or a folder's own name: clients need not know where on the disk it lies."""
    if not (folder := Path(model).expanduser()).is_dir():
        return model
    folder = Path(os.path.normpath(folder.absolute()))
    return cached_hub_id(folder) or folder.name or model


def cached_hub_id(folder: Path) -> str | None:
    """For a snapshot in the hub's cache."""
    cached = re.search(r"/models--([^/]+)/snapshots/[^/]+$", folder.as_posix())
    return cached[1].replace("--", "/") if cached else None


@dataclass(frozen=True)
class Placement:
    device: DeviceType
    """Where it really runs."""
    precision: str
    bytes: int
    """The size of its weight files."""
    backend: str
    """The device's back end, such as `cuda`."""


class Footprint(NamedTuple):
    """What a loaded chat model keeps from others."""

    bytes: int
    """Its weights in the host's memory. The lookup tables are left out, since a token reads only one row of them."""
    on_gpu: bool

    @classmethod
    def of(cls, components: Mapping[Component, Placement]) -> "Footprint":
        on_host = [each.bytes for name, each in components.items() if each.device == "cpu" and name != "embed_tokens"]
        return cls(sum(on_host), any(each.device == "gpu" for each in components.values()))


@dataclass(frozen=True)
class PoolingInfo:
    """An embedding or reranking model."""

    name: str
    architecture: str
    context: int
    """The most tokens in one text, or in a query and a document together."""
    dimensions: int
    fingerprint: str
    """As in ModelInfo."""


@dataclass(frozen=True)
class ModelTraits:
    """What a chat model's small files tell."""

    name: str
    """The one that clients see."""
    architecture: str
    """`model_type` in its config.json."""
    context: int
    """The most tokens that one request can hold, prompt and reply together."""
    modalities: frozenset[Modality]
    """Those that the model has and that are switched on."""
    tools: bool
    thinking: bool
    """Whether it can think."""
    defaults: Sampling


@dataclass(frozen=True)
class ModelInfo(ModelTraits):
    decoder: DecoderKind
    components: Mapping[Component, Placement]
    fingerprint: str
    """16 hex digits that stand for the model and its adapter: a hub's commit, or the content of a folder's files."""
    notes: tuple[str, ...] = ()
    """What the first-start check found, one line for each candidate that it tried."""
    kernels: str = "stock"
    """The CPU kernels of the decoder or, if that is on a GPU, of the first encoder that is not."""
    pooling: Mapping[Component, PoolingInfo] = field(default_factory=dict)
    """`embedding` and `rerank`, if they are loaded. `components` says where."""
    failed: Mapping[Component, str] = field(default_factory=dict)
    """Encoders, and the drafter, that are switched on but could not be loaded, each with the reason."""
    draft_model: str | None = None
    """The name of the drafter, if one is loaded."""


@dataclass(frozen=True)
class Stats:
    healthy: bool
    running: int
    waiting: int
    cache_bytes: int
    """All attention caches, the prefix cache included."""
    cache_budget_bytes: int
    prefix_cache_bytes: int
    encoder_cache_bytes: int
    steps: int
    preemptions: int
    drafted_tokens: int
    accepted_draft_tokens: int
    component_seconds: Mapping[Component, float]
    """Time spent inside ONNX Runtime since the start."""
    component_runs: Mapping[Component, int]
    drafter_guesses: int = 0
    """The drafter's tokens that were compared with the reply, whether or not a step held them."""
    drafter_hits: int = 0


@dataclass(frozen=True)
class Report:
    """How one admitted request went. Times are seconds since it was submitted."""

    id: str
    outcome: Literal["stop", "length", "tool_calls", "abort", "error"]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    prepared: float
    """Its media were decoded and its prompt tokenized."""
    first_token: float | None
    ended: float
