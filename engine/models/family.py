"""What the engine asks of a model family."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from engine.config import Component, Device, Options
from engine.inputs.chat_format import ChatFormat
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.kernels import DOMAIN, Kernels, choose
from engine.layers.decoder import DecoderBuilder
from engine.model_config import TextConfig
from engine.models.adapters import Adapter
from engine.models.files import ModelFiles
from engine.runtime.graph import Graph, Target
from engine.weights.store import Store


class Family(ABC):
    """One model, known by its small files. Making one loads no weights, and refuses what is not implemented."""

    text_components: tuple[Component, ...] = ("embed_tokens", "decoder")
    encoders: tuple[Component, ...] = ()
    has_published_decoder = False
    """Whether `model` can give a decoder, which is then the reference and the fall-back for ours."""
    takes_our_kernels = True
    takes_adapters = False
    adapter: Adapter | None = None
    longest_item = 0
    """The most positions that the decoder must take in one bidirectional row."""
    text: TextConfig

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        """`config` is the content of config.json."""
        self.files, self.options = files, options
        self.architecture, self._eos_token_id = str(config.get("model_type")), config.get("eos_token_id")

    @property
    def generation_config(self) -> dict[str, Any]:
        ends = self.text.eos_token_id if self._eos_token_id is None else self._eos_token_id
        return {"eos_token_id": ends} | self.files.optional_json("generation_config.json")

    @property
    def identity(self) -> str:
        """What the weights depend on, beside the files that `sources` names."""
        return ""

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may bring the tokenizer and the chat template that it was trained with."""
        return self.adapter.tokenizer_folder if self.adapter else self.files.folder

    @cached_property
    def kernels(self) -> Kernels | None:
        return choose(self.options.config.kernels) if self.takes_our_kernels else None

    def precision(self, component: Component, device: Device) -> str:
        asked = (self.options.config.precision.get(component, "auto"), self.options.precision)
        return next((name for name in asked if name != "auto"), None) or self.default_precision(component, device)

    def graph(self, component: Component, target: Target, model: ir.Model | None = None) -> Graph:
        """The component's model, or the one given, with whatever it derives from the weights in the cache folder."""
        model = model or self.model(component, target)
        kernels = target.kernels if DOMAIN in model.opset_imports else None
        label = f"{component}-{target.precision}{'-packed' * bool(kernels)}"
        sources = self.sources(component, target.precision)
        store = Store(self.options.cache_dir, label, sources, self.files.contents, self.identity)
        return replace(store.graph(model), kernels=kernels)

    def pin(self) -> None:
        self.files.pin()
        if self.adapter:
            self.adapter.files.pin()

    def version(self, sources: Sequence[Path]) -> list[str]:
        """What stands for the content of the small files and of these sources, an adapter's included."""
        if not self.adapter:
            return self.files.version(sources)
        adapters = self.adapter.weights.files
        own = [source for source in sources if source not in adapters]
        return self.files.version(own) + self.adapter.files.version(adapters)

    def fingerprint(self, targets: Mapping[Component, Target]) -> str:
        """Call it once the components are loaded. Raises StartupError if a file has changed meanwhile."""
        sources = {file for name, target in targets.items() for file in self.sources(name, target.precision)}
        return self.files.contents.fingerprint(self.version(list(sources)))

    @abstractmethod
    def default_precision(self, component: Component, device: Device) -> str: ...

    @abstractmethod
    def sources(self, component: Component, precision: str) -> list[Path]:
        """The files that a component is made from, downloaded if need be."""

    @abstractmethod
    def model(self, component: Component, target: Target) -> ir.Model:
        """embed_tokens (`input_ids` to the decoder's inputs of the same names), an encoder, or a published decoder."""

    @abstractmethod
    def tuned(self, target: Target) -> DecoderBuilder:
        """With the whole decoder written."""

    @abstractmethod
    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat: ...

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor | None:
        """`encoders` holds those that are switched on."""
        return None
