"""Gemma 4 as transformers saves it: Google's checkpoints of E2B and E4B, and their fine-tunes."""

import math
import re
from collections.abc import Mapping
from typing import Any

from engine.config import Component, Options
from engine.errors import StartupError
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.layers.builder import Builder, Value
from engine.layers.decoder import DecoderBuilder
from engine.models.checkpoint_family import CheckpointFamily
from engine.models.gemma4.audio_tower import AudioSession, AudioTower
from engine.models.gemma4.decoder import PREFIX, Gemma4TextConfig, build
from engine.models.gemma4.family import Gemma4
from engine.models.gemma4.vision_tower import VisionSession, VisionTower
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU
from engine.text.tokenizer import Tokenizer
from engine.weights.converted import Converted
from engine.weights.manifest import ModelFiles


class Gemma4Checkpoint(Gemma4, CheckpointFamily):
    text: Gemma4TextConfig

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        text = config.get("text_config", config)
        if size := _larger_size(config, text):
            raise StartupError(f"{files.name} is Gemma 4 {size}, which is not implemented. Choose E2B or E4B.")
        super().__init__(files, {"text_config": text, **config}, options)
        self.text, self.tied = Gemma4TextConfig.read(text), config.get("tie_word_embeddings", True)
        self.embedding_scale = math.sqrt(self.text.hidden_size)
        vision, audio = options.vision and self._config.vision_config, options.audio and self._config.audio_config
        self._vision, self._audio = VisionTower.read(vision or {}), AudioTower.read(audio or {})

    @property
    def prefix(self) -> str:
        return self.checkpoint.prefix("embed_tokens.weight", PREFIX, "model.")

    def is_unused(self, name: str) -> bool:
        found = re.match(r"layers\.(\d+)\.self_attn\.[kv]_", name)
        layers = len(self.text.layer_types)
        return bool(found and layers - self.text.num_kv_shared_layers <= int(found[1]) < layers)

    def default_precision(self, component: Component, device: Device) -> str:
        on_cpu = super().default_precision(component, CPU)
        return {"q4": "q4f16", "quantized": "q8f16"}[on_cpu] if device.prefers_half else on_cpu

    def tables(self) -> Mapping[str, tuple[str, float, tuple[int, ...]]]:
        width = self.text.hidden_size_per_layer_input
        per_layer = f"{self.prefix}embed_tokens_per_layer.weight", math.sqrt(width), (-1, width)
        return {**super().tables(), "per_layer_inputs": per_layer}

    def tuned(self, target: Target) -> DecoderBuilder:
        return build(self.text, self.weights(target), target, self.prefix, self.head)

    def encoder(self, component: Component, target: Target) -> tuple[Builder, Value]:
        if component == "vision_encoder":
            return self._vision.build(Converted.for_encoder(self.checkpoint, target), target)
        return self._audio.build(self.weights(target), target)

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        fed: dict[Component, Encoder] = {
            name: VisionSession(self._vision, each) if name == "vision_encoder" else AudioSession(self._audio, each)
            for name, each in encoders.items()
        }
        return super().multimodal(tokenizer, fed)


def _larger_size(config: Mapping[str, Any], text: Mapping[str, Any]) -> str | None:
    if str(config.get("model_type")).startswith("gemma4_unified"):
        return "12B"
    return "26B-A4B" if text.get("enable_moe_block") else "31B" if text.get("attention_k_eq_v") else None
