"""What the loader asks of a draft model's family."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from engine.config import Component, Options
from engine.errors import StartupError
from engine.layers.attention.backend import AttentionBackend
from engine.layers.attention.standard import StandardAttention
from engine.layers.drafter import DrafterBuilder
from engine.models.family import Candidate, Family
from engine.runner.decoder import Decoder
from engine.runner.draft_runner import BuiltDrafter
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.weights.checkpoint import Checkpoint
from engine.weights.manifest import ModelFiles

_PRECISIONS = "q4", "quantized", "fp32"
"""All have float32 activations. A drafter is small, so float16 would gain little, and Gemma can overflow it."""


class DrafterFamily(Family):
    """A drafter reads its decoder's KV cache in place, so it runs on that device and with that attention."""

    def __init__(self, files: ModelFiles, options: Options, decoder: Decoder) -> None:
        """Raises StartupError if it does not fit the decoder."""
        placed = options.config.model_copy(update={"text": decoder.target.device.type})
        super().__init__(files, replace(options, config=placed), files.read_json("config.json")["model_type"])
        spec = decoder.attention_spec()
        assert spec
        self.decoder = decoder
        self.decoder_spec = spec
        self.checkpoint = Checkpoint(drafter_weights(files))

    @abstractmethod
    def write(self, target: Target, backend: AttentionBackend) -> DrafterBuilder:
        """With the whole drafter written."""

    @property
    def components(self) -> Sequence[Component]:
        return ["drafter"]

    @property
    def settings(self) -> object:
        return repr(self.decoder_spec)

    def candidates(self, component: Component, device: Device) -> list[Candidate]:
        beside = replace(self.decoder.target, fused=False, symmetric=False)
        if device != beside.device:
            return []
        if device.captures_on_demand:  # Only the decoder's runner does that.
            beside = replace(beside, graph_capture=False)
        precision: str = self.options.config.precision.get(component, "auto")
        if precision == "auto":
            precision = "quantized" if beside.int8 else "fp32"
        if precision not in _PRECISIONS:
            raise StartupError(f"A draft model cannot run as {precision}. Choose from {', '.join(_PRECISIONS)}.")
        exact = replace(beside, precision="fp32", int8=False)
        best = exact if precision == "fp32" else replace(beside, precision=precision)
        targets = best, replace(best, graph_capture=False), replace(exact, graph_capture=False)
        return [Candidate(component, target) for target in dict.fromkeys(targets)]

    def reference(self, candidate: Candidate) -> Candidate:
        return Candidate(candidate.component, CPU_FP32)

    def sources(self, component: Component, target: Target) -> list[Path]:
        return list(self.checkpoint.files)

    def model(self, component: Component, target: Target) -> ir.Model:
        return self._written(target).model

    def build(self, candidate: Candidate) -> BuiltDrafter:
        name, target = candidate.component, candidate.target
        written = self._written(target)
        return BuiltDrafter(name, self.graph(name, target, written.model), target, written.spec)

    def _written(self, target: Target) -> DrafterBuilder:
        backend = self.decoder_spec.backend
        return self.write(target, StandardAttention(backend.dtype) if target == CPU_FP32 else backend)


def drafter_weights(files: ModelFiles) -> list[Path]:
    """Downloaded if need be."""
    return files.fetch(files.safetensors() or ["model.safetensors"])
