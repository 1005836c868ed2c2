"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from engine.config import Component, Device, Options
from engine.errors import StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.layers.decoder import TunedGraph
from engine.models.files import ModelFiles
from engine.runtime.graph import Graph, Target


class Family(ABC):
    """One model, known by its small files. Making one loads no weights, and refuses what is not implemented."""

    text_components: tuple[Component, ...] = ("embed_tokens", "decoder")
    encoders: tuple[Component, ...] = ()
    has_published_decoder = False
    """Whether `graph` can give a decoder, which is then the reference and the fall-back for ours."""
    block = 0
    """The most positions that the tuned decoder must take in one bidirectional row."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        self.files, self.config, self.options = files, config, options
        self.text: Mapping[str, Any] = config.get("text_config", config)
        """The text model's part of config.json."""

    @property
    def generation_config(self) -> dict[str, Any]:
        name = "generation_config.json"
        ends = {
            key: part[key] for part in (self.text, self.config) for key in ["eos_token_id"] if part.get(key) is not None
        }
        return ends | (self.files.read_json(name) if self.files.has(name) else {})

    def precision(self, component: Component, device: Device) -> str:
        asked = (self.options.config.precision.get(component, "auto"), self.options.precision)
        return next((name for name in asked if name != "auto"), None) or self.default_precision(component, device)

    @abstractmethod
    def default_precision(self, component: Component, device: Device) -> str: ...

    @abstractmethod
    def sources(self, component: Component, precision: str) -> list[Path]:
        """The files that a component is made from, downloaded if need be."""

    @abstractmethod
    def graph(self, component: Component, target: Target) -> Graph:
        """embed_tokens (`input_ids` to the decoder's inputs of the same names) or an encoder."""

    @abstractmethod
    def tuned(self, target: Target) -> TunedGraph: ...

    @abstractmethod
    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat: ...

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor | None:
        """`encoders` holds those that are switched on."""
        return None


Implemented = Mapping[str, Collection[object]]


def unimplemented(config: Mapping[str, Any], implemented: Implemented, where: str = "config.json") -> str | None:
    """Names the first option that is set to a value outside those implemented."""
    for key, values in implemented.items():
        if config.get(key) is not None and config[key] not in values:
            return f"{key} = {config[key]!r} in {where} is not implemented"
    return None


def refuse_unimplemented(config: Mapping[str, Any], implemented: Implemented, where: str = "config.json") -> None:
    if option := unimplemented(config, implemented, where):
        raise StartupError(f"{option}. Choose another model.")
