"""What the families that come as safetensors share: fetching, conversion and the embedding lookup."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from engine.config import Component, Device
from engine.errors import StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.template import TemplateFormat
from engine.inputs.tokenizer import Tokenizer
from engine.layers.builder import FLOAT, INT64, Builder, Value
from engine.model_config import ImageProcessorConfig
from engine.models.family import Family
from engine.runtime.graph import Target
from engine.weights.checkpoint import Checkpoint
from engine.weights.converted import PRECISIONS, Converted

IMAGE_SETTINGS = "the image processor's settings"
_INDEX = "model.safetensors.index.json"
_PROCESSOR = "processor_config.json"


class CheckpointFamily(Family):
    embedding_scale = 1.0

    @property
    @abstractmethod
    def embedding_name(self) -> str: ...

    @cached_property
    def checkpoint(self) -> Checkpoint:
        sharded = self.files.has(_INDEX)
        names = set(self.files.read_json(_INDEX)["weight_map"].values()) if sharded else {"model.safetensors"}
        return Checkpoint(self.files.fetch(sorted(names)))

    @cached_property
    def image_processor(self) -> ImageProcessorConfig:
        """Its settings, which newer checkpoints keep inside processor_config.json."""
        outer = self.files.read_json(_PROCESSOR) if self.files.has(_PROCESSOR) else {}
        settings = outer.get("image_processor") or self.files.read_json("preprocessor_config.json")
        return ImageProcessorConfig.read(settings, IMAGE_SETTINGS)

    def precision(self, component: Component, device: Device) -> str:
        if component != "embed_tokens":
            if (precision := super().precision(component, device)) not in PRECISIONS:
                raise StartupError(f"This model cannot run as {precision}. Choose from {', '.join(PRECISIONS)}.")
            return precision
        # A lookup reads few rows, so the table stays as it is stored.
        if self.options.config.precision.get(component, "auto") != "auto":
            raise StartupError("This model's embed_tokens keeps its stored precision. Remove it from `precision`.")
        return (
            self.checkpoint.read(self.embedding_name, range(1)).dtype.name.replace("float", "fp").replace("bfp", "bf")
        )

    def default_precision(self, component: Component, device: Device) -> str:
        return "fp16" if device == "gpu" else "quantized"

    def sources(self, component: Component, precision: str) -> list[Path]:
        return list(self.checkpoint.files)

    def model(self, component: Component, target: Target) -> ir.Model:
        if component == "embed_tokens":
            b, table = Builder(), Converted(self.checkpoint, "fp32").table(self.embedding_name)
            rows = b.op("Gather", b.weight(table), b.input("input_ids", INT64, ["batch", "new"]))
            b.output("inputs_embeds", b.mul(b.cast(rows, table.dtype, FLOAT), self.embedding_scale), FLOAT)
        else:
            b, features = self.image_features(Converted(self.checkpoint, target.precision), target)
            b.output("image_features", b.cast(features, b.dtype, FLOAT), FLOAT)
        return b.model

    def image_features(self, weights: Converted, target: Target) -> tuple[Builder, Value]:
        """For a family with a vision encoder: one picture's rows, [1, tokens, the text model's hidden size]."""
        raise NotImplementedError

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return TemplateFormat(tokenizer, self.files.folder)
