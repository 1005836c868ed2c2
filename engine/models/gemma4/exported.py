"""Gemma 4's ONNX export."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from engine.config import Component, Options
from engine.errors import StartupError
from engine.layers.decoder import DecoderBuilder
from engine.layers.encoder_attention import LargestRun
from engine.layers.published import swap_lookups, swap_matmuls
from engine.layers.split_attention import split_attention
from engine.lru import LRUCache
from engine.model_config import Unimplemented
from engine.models.gemma4.decoder import PREFIX, Gemma4TextConfig, build
from engine.models.gemma4.family import Gemma4
from engine.models.gemma4.vision import BUDGETS, largest_picture
from engine.runtime.devices.base import Device, Target
from engine.weights.export import Export, UnknownLayout
from engine.weights.manifest import ModelFiles
from engine.weights.matrix import Matrix, Tensor

_SOURCES = LRUCache[list[str]](256)
"""The files of so many graphs. Parsing one to learn them would take most of the time that waking a model does."""


class Gemma4Export(Gemma4):
    """Four graphs, each in several precisions."""

    has_published_decoder = True

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        self._text_config, self._exports = config["text_config"], dict[Path, Export]()

    def default_precision(self, component: Component, device: Device) -> str:
        return "q4f16" if device.prefers_half else "q4"

    def sources(self, component: Component, target: Target) -> list[Path]:
        path = self._graph_file(component, target.precision)
        key = path, *self.files.contents.digests([path])
        if (names := _SOURCES.get(key)) is None:
            files = self._export(component, target.precision).files
            _SOURCES.put(key, names := [file.relative_to(self.files.folder).as_posix() for file in files], 1)
        return self.files.fetch(names)

    def model(self, component: Component, target: Target) -> ir.Model:
        model = self._export(component, target.precision).model(target, all_ones_mask=component == "decoder")
        if component == "vision_encoder" and target.device.type == "gpu":
            split_attention(model, self._largest_run(self.picture_budgets(target.device)[-1]), target.device)
        if target.kernels:
            try:
                swap = swap_lookups if component == "embed_tokens" else swap_matmuls
                swap(model, target.kernels)
            except (KeyError, TypeError, ValueError) as error:
                raise UnknownLayout(f"its graph is not as expected ({error!r})") from error
        return model

    def tuned(self, target: Target) -> DecoderBuilder:
        """What it cannot build, the published decoder may still run."""
        export = self._export("decoder", target.precision)
        try:
            config = Gemma4TextConfig.read(self._text_config)
            return build(config, ExportedWeights(export, len(config.layer_types)), target)
        except Unimplemented as error:
            raise UnknownLayout(error.option) from error
        except UnknownLayout:
            raise
        except (StartupError, KeyError, TypeError, ValueError) as error:
            raise UnknownLayout(f"a weight or a key of config.json is not as expected ({error!r})") from error

    def picture_budgets(self, device: Device) -> tuple[int, ...]:
        return tuple(budget for budget in BUDGETS if self._largest_run(budget).mask_fits(device))

    def _largest_run(self, budget: int) -> LargestRun:
        vision = self._config.vision_config or {}
        return largest_picture(vision.get("num_attention_heads", 12), vision.get("pooling_kernel_size", 3), budget)

    def _graph_file(self, component: Component, precision: str) -> Path:
        stem = "decoder_model_merged" if component == "decoder" else component
        (path,) = self.files.fetch([f"onnx/{stem}{'' if precision == 'fp32' else '_' + precision}.onnx"])
        return path

    def _export(self, component: Component, precision: str) -> Export:
        path = self._graph_file(component, precision)
        if path not in self._exports:
            self._exports[path] = Export(path)
            self.files.fetch([f"onnx/{name}" for name in self._exports[path].weight_files])
        return self._exports[path]


class ExportedWeights:
    """The decoder's, under the names that they have in Google's checkpoint."""

    def __init__(self, export: Export, layers: int) -> None:
        self._export, self._layers = export, layers

    @property
    def dtype(self) -> ir.DataType:
        return self.matrix("lm_head.weight").dtype

    def vector(self, name: str) -> Tensor:
        match name.removeprefix(PREFIX).split("."):
            case ["layers", i, "self_attn", norm, "weight"]:
                scopes = f"/model/layers.{i}/attn/{norm}/", f"/model/layers.{i}/attn/shared/{norm}/"
                return self._export.gain(f"model.layers.{i}.attn.{norm}.layernorm.weight", scopes)
            case ["layers", i, norm, "weight"]:
                return self._export.gain(f"model.layers.{i}.{norm}.weight", (f"/model/layers.{i}/{norm}/",))
            case ["norm", "weight"]:
                return self._export.vector(f"model.layers.{self._layers}.final_norm_layernorm.weight")
        return self._export.vector(f"model.{name.removeprefix(PREFIX)}")

    def matrix(self, name: str) -> Matrix:
        match name.removeprefix(PREFIX).split(".")[:-1]:
            case ["layers", i, "mlp", "gate_proj" | "up_proj" as which]:
                both = self._export.matrix(f"/model/layers.{i}/mlp/gate_up_proj")
                half = both.outputs // 2
                return both.part(range(half) if which == "gate_proj" else range(half, 2 * half))
            case ["layers", i, module, which]:
                return self._export.matrix(f"/model/layers.{i}/{module.removeprefix('self_')}/{which}")
            case ["layers", i, which]:
                return self._export.matrix(f"/model/layers.{i}/per_layer/{which}")
            case ["per_layer_model_projection"]:
                return self._export.matrix("/model/per_layer_projection")
        return self._export.matrix(f"/{name.removesuffix('.weight')}")
