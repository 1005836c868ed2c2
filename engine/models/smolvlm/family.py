from collections.abc import Mapping
from typing import Any

from engine.config import Component, Options
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.vision import VisionEncoder, VisionProcessor
from engine.layers.builder import Builder, Value
from engine.layers.model import ModelBuilder
from engine.model_config import Config, Unimplemented
from engine.models.checkpoint_family import IMAGE_SETTINGS
from engine.models.llama.family import Llama
from engine.models.siglip import Siglip
from engine.models.smolvlm.tiles import Tiles
from engine.runtime.devices.base import Target
from engine.text.tokenizer import Tokenizer
from engine.weights.converted import Converted
from engine.weights.manifest import ModelFiles


class _VisionConfig(Siglip):
    hidden_size: int = 1152
    num_attention_heads: int = 16
    patch_size: int = 32


class _SmolVLMConfig(Config):
    vision_config: _VisionConfig
    scale_factor: int = 2


class SmolVLM(Llama):
    prefix = "model.text_model."
    encoders = ("vision_encoder",)

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        read = _SmolVLMConfig.read(config)
        self._siglip, self._shuffle = read.vision_config, read.scale_factor
        if options.vision and (size := self.image_processor.max_image_size) not in (
            {},
            {"longest_edge": self._siglip.image_size},
        ):
            raise Unimplemented("max_image_size", size, IMAGE_SETTINGS)

    def encoder(self, component: Component, target: Target) -> tuple[Builder, Value]:
        """The connector joins each square of patches into one row, and projects that."""
        weights = Converted.for_encoder(self.checkpoint, target)
        b = ModelBuilder(target, weights, "", self._siglip.layer_norm_eps)
        squares = self._siglip.squares(b, self._siglip.build(b, weights, "model.vision_model."), self._shuffle)
        return b, b.linear(b.reshape(squares, 0, 0, -1), "model.connector.modality_projection.proj")

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        token, tiles = tokenizer.id("<image>"), None
        if encoder := encoders.get("vision_encoder"):
            tokens = (self._siglip.side // self._shuffle) ** 2
            tiles = Tiles(
                VisionEncoder(encoder, self._siglip.image_size, tokens, token, self.image_processor), tokenizer
            )
        return VisionProcessor(tiles, token, self.options)
