import math
from collections.abc import Mapping
from typing import Any

from engine.config import Component, Device, Options
from engine.errors import StartupError
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.inputs.vision import VisionEncoder, VisionProcessor
from engine.layers.builder import Builder, Value
from engine.layers.decoder import TunedGraph
from engine.models.checkpoint_family import CheckpointFamily
from engine.models.family import refuse_unimplemented
from engine.models.files import ModelFiles
from engine.models.gemma3 import decoder
from engine.models.gemma3.square import Square
from engine.models.siglip import Siglip
from engine.runtime.graph import Target
from engine.weights.converted import Converted
from engine.weights.matrix import Dense

# The names in the hub's files come first, and then those of newer versions of transformers.
_TEXT = "language_model.model.", "model.", "model.language_model."
_HEAD = "language_model.", ""
_TOWER = "vision_tower.vision_model.", "model.vision_tower.vision_model.", "vision_tower.", "model.vision_tower."
_PROJECTOR = "multi_modal_projector.", "model.multi_modal_projector."


class Gemma3Text(CheckpointFamily):
    """The sizes that have no vision encoder: 270M and 1B."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        self.text = {**decoder.DEFAULTS, **self.text}
        self.embedding_scale = math.sqrt(self.text["hidden_size"])
        decoder.layers(self.text)  # Refuse before downloading.

    @property
    def prefix(self) -> str:
        return self.checkpoint.prefix("embed_tokens.weight", *_TEXT)

    @property
    def embedding_name(self) -> str:
        return f"{self.prefix}embed_tokens.weight"

    def default_precision(self, component: Component, device: Device) -> str:
        return "bf16" if device == "gpu" else super().default_precision(component, device)

    def precision(self, component: Component, device: Device) -> str:
        precision = super().precision(component, device)
        if component == "decoder" and precision in ("fp16", "q4f16"):
            raise StartupError(f"Gemma 3's activations overflow in {precision}. Choose bf16, quantized, q4 or fp32.")
        return precision

    def tuned(self, target: Target) -> TunedGraph:
        head = self.checkpoint.prefix("lm_head.weight", *_HEAD) + "lm_head.weight"
        if self.config.get("tie_word_embeddings", True):
            head = self.embedding_name
        return self.converted(
            "decoder",
            target.precision,
            lambda weights: decoder.build(self.text, weights, target, self.prefix, head, self.block),
        )


class Gemma3(Gemma3Text):
    encoders = ("vision_encoder",)

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        vision = config["vision_config"]
        refuse_unimplemented(vision, Siglip.IMPLEMENTED | {"model_type": ("siglip_vision_model",)})
        self._siglip = siglip = Siglip.read(vision)
        self._tokens: int = config.get("mm_tokens_per_image", 256)
        even = [edge**2 for edge in range(1, siglip.side + 1) if siglip.side % edge == 0]
        refuse_unimplemented({"mm_tokens_per_image": self._tokens}, {"mm_tokens_per_image": even})
        if options.vision:
            self.block = self._tokens
            size = {"height": siglip.image_size, "width": siglip.image_size}
            implemented = {"do_resize": (True,), "do_pan_and_scan": (False,), "size": (size,)}
            refuse_unimplemented(self.image_processor, implemented, "the image processor's settings")

    def image_features(self, b: Builder, weights: Converted) -> Value:
        """The projector averages each square of patches, norms it and projects it."""
        siglip, prefix = self._siglip, self.checkpoint.prefix("mm_input_projection_weight", *_PROJECTOR)
        x = siglip.build(b, weights, self.checkpoint.prefix("post_layernorm.weight", *_TOWER))
        x = siglip.squares(b, x, siglip.side // math.isqrt(self._tokens))
        x = b.op("ReduceMean", x, b.constant([2]), keepdims=0)
        x = b.rms_norm(x, b.weight(weights.vector(f"{prefix}mm_soft_emb_norm.weight", plus=1)), siglip.layer_norm_eps)
        return b.linear(x, Dense(weights.vector(f"{prefix}mm_input_projection_weight")))  # Stored as [inputs, outputs].

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        begin, square = tokenizer.id("<start_of_image>"), None
        if encoder := encoders.get("vision_encoder"):
            token = tokenizer.id("<image_soft_token>")
            vision = VisionEncoder(
                encoder, self._siglip.image_size, self._tokens, token, self.image_processor, bidirectional=True
            )
            square = Square(vision, begin, tokenizer.id("<end_of_image>"))
        return VisionProcessor(square, begin, self.options)
