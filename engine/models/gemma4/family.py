from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.config import DEFAULT_MODEL, Component, Device, Options
from engine.errors import StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.layers.decoder import TunedGraph
from engine.media import Sources
from engine.models.family import Family
from engine.models.files import ModelFiles
from engine.models.gemma4 import decoder
from engine.models.gemma4.chat import Gemma4Format
from engine.models.gemma4.multimodal import Gemma4MultiModalProcessor
from engine.runtime.graph import Graph, Target
from engine.weights.export import Export


class Gemma4(Family):
    """The onnx-community export: four graphs, each in several precisions."""

    has_published_decoder = True

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        if not (files.folder / "onnx").is_dir() and any(files.folder.glob("*.safetensors*")):
            raise StartupError(f"Gemma 4 is served from its ONNX export, not from safetensors. Use {DEFAULT_MODEL}.")
        parts: dict[Component, str] = {"vision_encoder": "vision_config", "audio_encoder": "audio_config"}
        self.encoders = tuple(component for component, key in parts.items() if config.get(key))
        self._exports: dict[Path, Export] = {}

    def default_precision(self, component: Component, device: Device) -> str:
        return "q4f16" if device == "gpu" else "q4"

    def sources(self, component: Component, precision: str) -> list[Path]:
        return self._export(component, precision).files

    def graph(self, component: Component, target: Target) -> Graph:
        return self._export(component, target.precision).graph(target, all_ones_mask=component == "decoder")

    def tuned(self, target: Target) -> TunedGraph:
        return decoder.build(self.text, self._export("decoder", target.precision), target)

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return Gemma4Format(tokenizer)

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        options = self.options
        return Gemma4MultiModalProcessor(
            self.files.folder,
            dict(self.config),
            tokenizer,
            Sources(options.media_dir, options.allow_private_urls),
            encoders.get("vision_encoder"),
            encoders.get("audio_encoder"),
            options.config.image_tokens,
        )

    def _export(self, component: Component, precision: str) -> Export:
        stem = "decoder_model_merged" if component == "decoder" else component
        (path,) = self.files.fetch([f"onnx/{stem}{'' if precision == 'fp32' else '_' + precision}.onnx"])
        if path not in self._exports:
            self._exports[path] = Export(path)
            self.files.fetch([f"onnx/{name}" for name in self._exports[path].weight_files])
        return self._exports[path]
