from collections.abc import Mapping
from typing import Any

from engine.config import Options
from engine.layers.decoder import DecoderBuilder
from engine.models.checkpoint_family import CheckpointFamily
from engine.models.llama.decoder import LlamaConfig, build
from engine.runtime.devices.base import Target
from engine.weights.manifest import ModelFiles


class Llama(CheckpointFamily):
    prefix = "model."
    text: LlamaConfig

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        self.text = LlamaConfig.read(config.get("text_config", config))
        self.text.attention()  # Refuse before downloading.
        self.tied = bool(config.get("tie_word_embeddings"))

    def tuned(self, target: Target) -> DecoderBuilder:
        return build(self.text, self.weights(target), target, self.prefix, self.head)
