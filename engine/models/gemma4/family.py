from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx_ir as ir

from engine.config import DEFAULT_MODEL, Component, Device, Options
from engine.errors import StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.layers.decoder import DecoderBuilder
from engine.layers.published import swap_products
from engine.media import Sources
from engine.model_config import Unimplemented
from engine.models.family import Family
from engine.models.files import ModelFiles
from engine.models.gemma4.chat import Gemma4Format
from engine.models.gemma4.decoder import Gemma4TextConfig, build
from engine.models.gemma4.exported import ExportedWeights
from engine.models.gemma4.multimodal import Gemma4Config, Gemma4MultiModalProcessor
from engine.runtime.graph import Target
from engine.weights.export import Export, UnknownLayout


class Gemma4(Family):
    """The onnx-community export: four graphs, each in several precisions."""

    has_published_decoder = True

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        if not (files.folder / "onnx").is_dir() and any(files.folder.glob("*.safetensors*")):
            raise StartupError(f"Gemma 4 is served from its ONNX export, not from safetensors. Use {DEFAULT_MODEL}.")
        self._config, self._text_config = Gemma4Config.read(config), config["text_config"]
        self.text = self._config.text_config
        parts: dict[Component, object] = {
            "vision_encoder": self._config.vision_config,
            "audio_encoder": self._config.audio_config,
        }
        self.encoders = tuple(component for component, part in parts.items() if part)
        self._exports: dict[Path, Export] = {}

    def default_precision(self, component: Component, device: Device) -> str:
        return "q4f16" if device == "gpu" else "q4"

    def sources(self, component: Component, precision: str) -> list[Path]:
        return self._export(component, precision).files

    def model(self, component: Component, target: Target) -> ir.Model:
        model = self._export(component, target.precision).model(target, all_ones_mask=component == "decoder")
        if target.kernels:
            swap_products(model, target.kernels)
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

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return Gemma4Format(tokenizer)

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        options = self.options
        return Gemma4MultiModalProcessor(
            self.files.folder,
            self._config,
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
