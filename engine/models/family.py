"""What the loader asks of every model family, whether it chats, embeds or reranks."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from engine.config import Component, Options
from engine.kernels import DOMAIN, Kernels, choose
from engine.layers.chain import chain_kernels
from engine.layers.model import HALF_ATTENTION
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU
from engine.runtime.graph import Graph
from engine.runtime.session import Executable
from engine.status import DecoderKind
from engine.weights.adapters import Adapter
from engine.weights.manifest import ModelFiles
from engine.weights.store import Store

GPU_ONLY = "bf16"
FOR_GPU_ONLY = "quantized"
"""Stands in where there are no bf16 kernels. Its activations have the same range, in a quarter of fp32's memory."""


@dataclass(frozen=True)
class Candidate:
    """One way to run a component."""

    component: Component
    target: Target
    decoder: DecoderKind | None = None

    def __str__(self) -> str:
        if self.decoder:
            return f"{self.decoder} decoder {self.target}"
        if self.component in ("embedding", "rerank"):
            return f"{self.component} model {self.target}"
        return f"{self.component} {self.target}"


def exact(target: Target) -> Target:
    """The same weights on the CPU's stock kernels, with no int8: what a check compares with."""
    precision = FOR_GPU_ONLY if target.precision == GPU_ONLY else target.precision
    return Target(CPU, precision, symmetric=target.symmetric)


class Family(ABC):
    """One model, known by its small files. Making one loads no weights, and refuses what is not implemented."""

    adapter: Adapter | None = None
    scratch: Path | None = None
    """While it is set, graphs are only for a check, and their weights are not kept."""

    def __init__(self, files: ModelFiles, options: Options, architecture: str) -> None:
        self.files = files
        self.options = options
        self.architecture = architecture

    @property
    @abstractmethod
    def components(self) -> Sequence[Component]:
        """Those that are switched on."""

    @abstractmethod
    def candidates(self, component: Component, device: Device) -> list[Candidate]:
        """The ways to run a component on a device, best first."""

    @abstractmethod
    def reference(self, candidate: Candidate) -> Candidate:
        """What the first-start check compares it with. That is the candidate itself, if nothing is more exact."""

    @abstractmethod
    def sources(self, component: Component, target: Target) -> list[Path]:
        """The files that a component is made from, downloaded if need be."""

    @abstractmethod
    def model(self, component: Component, target: Target) -> ir.Model:
        """Raises UnknownLayout if only another candidate can run these files."""

    @property
    def identity(self) -> str:
        """What the weights depend on, beside the files that `sources` names."""
        return ""

    @property
    def settings(self) -> object:
        """What a verdict depends on, beside the files and the candidate. JSON must be able to hold it."""
        return None

    @cached_property
    def kernels(self) -> Kernels | None:
        return choose(self.options.config.kernels)

    def target(self, device: Device, precision: str) -> Target:
        """With the fastest arithmetic that the settings allow."""
        if device == CPU and precision.startswith("q") and self.options.config.int8_activations:
            return Target(device, precision, int8=True, kernels=self.kernels)
        return Target(device, precision)

    def build(self, candidate: Candidate) -> Executable:
        component, target = candidate.component, candidate.target
        return Executable(component, self.graph(component, target), target)

    def graph(self, component: Component, target: Target, model: ir.Model | None = None) -> Graph:
        """The component's model, or the one given, with whatever it derives from the weights in the cache folder."""
        model = model or self.model(component, target)
        kernels = target.kernels if DOMAIN in model.opset_imports else None
        chain_kernels(model.graph)
        label = f"{component}-{target.precision}{'-packed' if kernels else ''}"
        if target.symmetric:
            label += "-symmetric"
        sources = self.sources(component, target)
        store = Store(self.options.cache_dir, label, sources, self.files.contents, self.identity, self.scratch)
        return replace(store.graph(model), kernels=kernels, half_attention=model.meta.get(HALF_ATTENTION))

    def pin(self) -> None:
        self.files.pin()
        if self.adapter:
            self.adapter.files.pin()

    def version(self, sources: Sequence[Path]) -> list[str]:
        """What stands for the content of the small files and of these sources, an adapter's included."""
        if not self.adapter:
            return self.files.version(sources)
        adapters = self.adapter.weights.files
        own = [source for source in sources if source not in adapters]
        return self.files.version(own) + self.adapter.files.version(adapters)

    def fingerprint(self, targets: Mapping[Component, Target]) -> str:
        """Call it once the components are loaded. Raises StartupError if a file has changed meanwhile."""
        sources = {file for name, target in targets.items() for file in self.sources(name, target)}
        return self.files.contents.fingerprint(self.version(list(sources)))
