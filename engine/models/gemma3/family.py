import math
from collections.abc import Mapping
from typing import Any, Literal

from engine.config import Component, Options
from engine.errors import StartupError
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.vision import VisionEncoder, VisionProcessor
from engine.layers.builder import Builder, Value
from engine.layers.decoder import DecoderBuilder
from engine.layers.model import ModelBuilder
from engine.model_config import Config, Unimplemented
from engine.models.checkpoint_family import IMAGE_SETTINGS, CheckpointFamily
from engine.models.gemma3.decoder import Gemma3TextConfig, build
from engine.models.gemma3.square import Square
from engine.models.siglip import Siglip
from engine.runtime.devices.base import Device, Target
from engine.text.tokenizer import Tokenizer
from engine.weights.converted import Converted
from engine.weights.manifest import ModelFiles

# The names in the hub's files come first, and then those of newer versions of transformers.
_TEXT = "language_model.model.", "model.", "model.language_model."
_TOWER = "vision_tower.vision_model.", "model.vision_tower.vision_model.", "vision_tower.", "model.vision_tower."
_PROJECTOR = "multi_modal_projector.", "model.multi_modal_projector."


class Gemma3Text(CheckpointFamily):
    """The sizes that have no vision encoder: 270M and 1B."""

    text: Gemma3TextConfig

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        self.text = Gemma3TextConfig.read(config.get("text_config", config))
        self.text.layers()  # Refuse before downloading.
        self.embedding_scale = math.sqrt(self.text.hidden_size)
        self.tied = config.get("tie_word_embeddings", True)

    @property
    def prefix(self) -> str:
        return self.checkpoint.prefix("embed_tokens.weight", *_TEXT)

    def default_precision(self, component: Component, device: Device) -> str:
        return "bf16" if device.prefers_half else super().default_precision(component, device)

    def precision(self, component: Component, device: Device) -> str:
        precision = super().precision(component, device)
        if component == "decoder" and precision in ("fp16", "q8f16", "q4f16"):
            raise StartupError(f"Gemma 3's activations overflow in {precision}. Choose bf16, quantized, q4 or fp32.")
        return precision

    def tuned(self, target: Target) -> DecoderBuilder:
        return build(self.text, self.weights(target), target, self.prefix, self.head)


class _VisionConfig(Siglip):
    model_type: Literal["siglip_vision_model"] = "siglip_vision_model"


class _Gemma3Config(Config):
    vision_config: _VisionConfig
    mm_tokens_per_image: int = 256


class Gemma3(Gemma3Text):
    encoders = ("vision_encoder",)

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        read = _Gemma3Config.read(config)
        self._siglip, self._tokens = siglip, tokens = read.vision_config, read.mm_tokens_per_image
        if tokens not in [edge**2 for edge in range(1, siglip.side + 1) if siglip.side % edge == 0]:
            raise Unimplemented("mm_tokens_per_image", tokens)
        if options.vision:
            self.longest_item, size = tokens, self.image_processor.size
            if size and size != {"height": siglip.image_size, "width": siglip.image_size}:
                raise Unimplemented("size", size, IMAGE_SETTINGS)

    def encoder(self, component: Component, target: Target) -> tuple[Builder, Value]:
        """The projector averages each square of patches, norms it and projects it."""
        weights = Converted.for_encoder(self.checkpoint, target)
        siglip, prefix = self._siglip, self.checkpoint.prefix("mm_input_projection_weight", *_PROJECTOR)
        b = ModelBuilder(target, weights, "", siglip.layer_norm_eps, gain_offset=1)
        x = siglip.build(b, weights, self.checkpoint.prefix("post_layernorm.weight", *_TOWER))
        edge = siglip.side // math.isqrt(self._tokens)
        x = b.op("MatMul", b.constant([1 / edge**2] * edge**2), siglip.squares(b, x, edge))  # The mean of each.
        x = b.norm(x, b.gain(f"{prefix}mm_soft_emb_norm"))
        return b, b.op("MatMul", x, b.vector(f"{prefix}mm_input_projection_weight"))  # Stored as [inputs, outputs].

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        begin, square = tokenizer.id("<start_of_image>"), None
        if encoder := encoders.get("vision_encoder"):
            token = tokenizer.id("<image_soft_token>")
            vision = VisionEncoder(
                encoder, self._siglip.image_size, self._tokens, token, self.image_processor, bidirectional=True
            )
            square = Square(vision, begin, tokenizer.id("<end_of_image>"))
        return VisionProcessor(square, begin, self.options)
