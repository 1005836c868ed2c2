from collections.abc import Mapping
from typing import Any

from engine.config import Options
from engine.layers.decoder import TunedGraph
from engine.models.checkpoint_family import CheckpointFamily
from engine.models.files import ModelFiles
from engine.models.llama import decoder
from engine.runtime.graph import Target


class Llama(CheckpointFamily):
    prefix = "model."

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        decoder.attention(self.text)  # Refuse before downloading.

    @property
    def embedding_name(self) -> str:
        return f"{self.prefix}embed_tokens.weight"

    def tuned(self, target: Target) -> TunedGraph:
        head = self.embedding_name if self.config.get("tie_word_embeddings") else "lm_head.weight"
        return self.converted(
            "decoder", target.precision, lambda weights: decoder.build(self.text, weights, target, self.prefix, head)
        )
