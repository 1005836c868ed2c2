from collections.abc import Mapping
from typing import Any

from engine.config import Component, Options
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.inputs.vision import VisionEncoder, VisionProcessor
from engine.layers.builder import Builder, Value
from engine.models.family import refuse_unimplemented
from engine.models.files import ModelFiles
from engine.models.llama.family import Llama
from engine.models.siglip import Siglip
from engine.models.smolvlm.tiles import Tiles
from engine.weights.converted import Converted

_VISION_DEFAULTS = {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class SmolVLM(Llama):
    prefix = "model.text_model."
    encoders = ("vision_encoder",)

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        refuse_unimplemented(self.text, {"model_type": ("llama",)})
        refuse_unimplemented(config["vision_config"], Siglip.IMPLEMENTED)
        self._siglip = Siglip.read(_VISION_DEFAULTS | config["vision_config"])
        self._shuffle: int = config.get("scale_factor", 2)
        if options.vision:
            implemented = {"do_resize": (True,), "max_image_size": ({"longest_edge": self._siglip.image_size},)}
            refuse_unimplemented(self.image_processor, implemented, "the image processor's settings")

    def image_features(self, b: Builder, weights: Converted) -> Value:
        """The connector joins each square of patches into one row, and projects that."""
        squares = self._siglip.squares(b, self._siglip.build(b, weights, "model.vision_model."), self._shuffle)
        return b.linear(b.reshape(squares, 0, 0, -1), weights.matrix("model.connector.modality_projection.proj.weight"))

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        token, tiles = tokenizer.id("<image>"), None
        if encoder := encoders.get("vision_encoder"):
            tokens = (self._siglip.side // self._shuffle) ** 2
            tiles = Tiles(
                VisionEncoder(encoder, self._siglip.image_size, tokens, token, self.image_processor), tokenizer
            )
        return VisionProcessor(tiles, token, self.options)
