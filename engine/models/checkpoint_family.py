"""What the families that come as safetensors share: fetching, adapters, conversion and the embedding lookup."""

import logging
from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from engine.arrays import Floats
from engine.config import Component
from engine.errors import StartupError
from engine.layers.builder import FLOAT, INT64, Builder, Value
from engine.model_config import ImageProcessorConfig
from engine.models.chat_family import ChatFamily
from engine.runtime.devices.base import Device, Target
from engine.text.chat_format import ChatFormat
from engine.text.template import TemplateFormat
from engine.text.tokenizer import Tokenizer
from engine.weights.checkpoint import Checkpoint
from engine.weights.converted import PRECISIONS, Converted
from engine.weights.lora import HEAD, Adapted
from engine.weights.matrix import row_ranges
from engine.weights.quantize import exactly_on_grid, on_grid

log = logging.getLogger(__name__)

IMAGE_SETTINGS = "the image processor's settings"
_PROCESSOR = "processor_config.json"
_SAMPLED_ROWS = 4


class CheckpointFamily(ChatFamily):
    takes_adapters = True
    embedding_scale = 1.0
    tied: bool
    """Whether the embedding table is also the output matrix."""

    @property
    @abstractmethod
    def prefix(self) -> str:
        """It leads the names of the text model's tensors."""

    @property
    def embedding_name(self) -> str:
        return f"{self.prefix}embed_tokens.weight"

    @property
    def head(self) -> str:
        """The name of the output matrix. As in transformers, one that is stored outweighs a config that ties it."""
        name = self.checkpoint.prefix(HEAD, "", "language_model.") + HEAD
        return self.embedding_name if self.tied and name not in self.checkpoint else name

    @property
    def identity(self) -> str:
        return self.checkpoint.identity

    @cached_property
    def checkpoint(self) -> Checkpoint:
        names = self.files.safetensors()
        if not names and self.files.has_pickle():
            raise StartupError(
                f"{self.files.name} has its weights in a pickle (pytorch_model.bin), which can run code and so is "
                "never read. Save the model again with a current transformers."
            )
        base, adapter = Checkpoint(self.files.fetch(names or ["model.safetensors"])), self.adapter
        return Adapted(base, adapter.weights, adapter.config, self.tied, self.is_unused) if adapter else base

    def is_unused(self, name: str) -> bool:
        """Whether the model never reads such a tensor. `name` starts at `layers`, for one of the text model's."""
        return False

    @cached_property
    def quantization_aware(self) -> bool:
        """Whether all of the decoder's matrices lie on a 4-bit grid, so that 4 bits lose next to nothing."""
        if self.adapter:  # A light one would pass for rounding, and be rounded away.
            return False
        checkpoint, names = self.checkpoint, self._decoder_matrices()

        def read(name: str, rows: range) -> Floats:
            return checkpoint.read(name, rows).astype(np.float32)

        def untouched() -> bool:
            """Every row is read, since training a few tokens changes only a few rows."""
            log.info("Checking whether this is a quantization-aware (QAT) checkpoint. This happens once.")
            pieces = (read(name, rows) for name in names for rows in row_ranges(*checkpoint.shape(name)))
            return all(map(exactly_on_grid, pieces))

        if not all(on_grid(read(name, range(_SAMPLED_ROWS))) for name in names):
            return False
        return self.files.contents.finding("exactly on a 4-bit grid", checkpoint.files, untouched)

    def _decoder_matrices(self) -> list[str]:
        checkpoint, prefix = self.checkpoint, self.prefix
        tables = {name for name, _, _ in self.tables().values()}
        used = [
            name for name in checkpoint if name.startswith(prefix) and not self.is_unused(name.removeprefix(prefix))
        ]
        return [*(name for name in used if name not in tables and len(checkpoint.shape(name)) == 2), self.head]

    @cached_property
    def image_processor(self) -> ImageProcessorConfig:
        """Its settings, which newer checkpoints keep inside processor_config.json."""
        outer = self.files.optional_json(_PROCESSOR)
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
        if device.prefers_half:
            return "fp16"
        return "q4" if component == "decoder" and self.quantization_aware else "quantized"

    def can_be_symmetric(self, precision: str) -> bool:
        return precision == "q8f16" or (precision == "q4f16" and self.quantization_aware)

    def sources(self, component: Component, target: Target) -> list[Path]:
        return list(self.checkpoint.files)

    def weights(self, target: Target) -> Converted:
        return Converted(self.checkpoint, target.precision, target.symmetric)

    def model(self, component: Component, target: Target) -> ir.Model:
        if component == "embed_tokens":
            return self._lookup()
        b, features = self.encoder(component, target)
        b.output("features", b.cast(features, b.dtype, FLOAT), FLOAT)
        return b.model

    def encoder(self, component: Component, target: Target) -> tuple[Builder, Value]:
        """For a family with encoders: one item's rows, [1, tokens, the text model's hidden size]."""
        raise NotImplementedError

    def tables(self) -> Mapping[str, tuple[str, float, tuple[int, ...]]]:
        """For each input of the decoder: its table, its scale, and the shape that a row is cut into."""
        return {"inputs_embeds": (self.embedding_name, self.embedding_scale, (-1,))}

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return TemplateFormat(tokenizer, self.tokenizer_folder)

    def _lookup(self) -> ir.Model:
        """The hub cache's own files are mapped, unless an adapter changes a table. A folder's tables are copied."""
        b, tables = Builder(), self.tables()
        stored = {name: self.checkpoint.in_place(name) for name, _, _ in tables.values()}
        mapped = self.files.on_hub and all(stored.values())
        for output, (name, scale, shape) in tables.items():
            table = (mapped and stored[name]) or Converted(self.checkpoint, "fp32").table(name)
            rows = b.cast(
                b.op("Gather", b.weight(table), b.input("input_ids", INT64, ["batch", "new"])), table.dtype, FLOAT
            )
            b.output(output, b.reshape(b.mul(rows, scale), 0, 0, *shape), FLOAT)
        return b.model
