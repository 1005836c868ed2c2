from collections.abc import Mapping
from typing import Any

from engine.config import Component, Options
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.media.sources import Sources
from engine.models.chat_family import ChatFamily
from engine.models.gemma4.multimodal import Gemma4Config, Gemma4MultiModalProcessor
from engine.models.gemma4.template import choose_format
from engine.models.gemma4.vision import BUDGETS
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Session
from engine.text.chat_format import ChatFormat
from engine.text.tokenizer import Tokenizer
from engine.weights.manifest import ModelFiles


class Gemma4(ChatFamily):
    """What Gemma 4's ONNX export and its safetensors share: the prompt format, and the handling of media."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        super().__init__(files, config, options)
        self._config = Gemma4Config.read(config)
        self.text = self._config.text_config
        parts: dict[Component, object] = {
            "vision_encoder": self._config.vision_config,
            "audio_encoder": self._config.audio_config,
        }
        self.encoders = tuple(component for component, part in parts.items() if part)

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        adapted = [self.adapter.files.folder] if self.adapter else []
        return choose_format(tokenizer, *adapted, self.files.folder)

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor:
        options, vision = self.options, encoders.get("vision_encoder")
        return Gemma4MultiModalProcessor(
            self.files.folder,
            self._config,
            tokenizer,
            Sources.of(options),
            vision,
            encoders.get("audio_encoder"),
            options.config.image_tokens,
            options.cache_dir,
            self.picture_budgets(vision.device if isinstance(vision, Session) else CPU),
        )

    def picture_budgets(self, device: Device) -> tuple[int, ...]:
        """Those that the vision encoder takes on a device."""
        return BUDGETS
