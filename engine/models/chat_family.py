"""What the engine asks of a family that generates text."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from engine.config import Component, Options
from engine.errors import StartupError
from engine.inputs.multimodal import Encoder, MultiModalProcessor
from engine.layers.decoder import DecoderBuilder
from engine.layers.published import page_caches
from engine.model_config import TextConfig
from engine.models.family import GPU_ONLY, Candidate, Family, exact
from engine.runner.decoder import Decoder
from engine.runner.model_runner import TunedDecoder
from engine.runner.published import PublishedDecoder
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable
from engine.text.chat_format import ChatFormat
from engine.text.tokenizer import Tokenizer
from engine.weights.manifest import ModelFiles


class ChatFamily(Family):
    """Its `model` gives embed_tokens (`input_ids` to the decoder's inputs of the same names), an encoder, or the
    published decoder."""

    text_components: tuple[Component, ...] = ("embed_tokens", "decoder")
    encoders: tuple[Component, ...] = ()
    has_published_decoder = False
    """If so, it is the reference and the fallback for ours."""
    takes_adapters = False
    longest_item = 0
    """The most positions that the decoder must take in one bidirectional row."""
    text: TextConfig

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        """`config` is the content of config.json."""
        super().__init__(files, options, str(config.get("model_type")))
        self._eos_token_id = config.get("eos_token_id")

    @abstractmethod
    def default_precision(self, component: Component, device: Device) -> str: ...

    @abstractmethod
    def tuned(self, target: Target) -> DecoderBuilder:
        """With the whole decoder written."""

    @abstractmethod
    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat: ...

    def multimodal(self, tokenizer: Tokenizer, encoders: Mapping[Component, Encoder]) -> MultiModalProcessor | None:
        """`encoders` holds those that are switched on."""
        return None

    @property
    def generation_config(self) -> dict[str, Any]:
        ends = self.text.eos_token_id if self._eos_token_id is None else self._eos_token_id
        return {"eos_token_id": ends} | self.files.optional_json("generation_config.json")

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter may bring the tokenizer and the chat template that it was trained with."""
        return self.adapter.tokenizer_folder if self.adapter else self.files.folder

    @property
    def settings(self) -> object:
        return self.longest_item

    @property
    def components(self) -> Sequence[Component]:
        switches = {"vision_encoder": self.options.vision, "audio_encoder": self.options.audio}
        return [*self.text_components, *(encoder for encoder in self.encoders if switches[encoder])]

    def precision(self, component: Component, device: Device) -> str:
        asked = (self.options.config.precision.get(component, "auto"), self.options.precision)
        return next((name for name in asked if name != "auto"), None) or self.default_precision(component, device)

    def can_be_symmetric(self, precision: str) -> bool:
        """Whether the decoder is quantized here for float16, and loses next to nothing without zero points."""
        return False

    def candidates(self, component: Component, device: Device) -> list[Candidate]:
        if component == "embed_tokens":
            precision = self.precision(component, device)
            kernels = None if "16" in precision else self.target(device, precision).kernels  # Ours reads no float16.
            return [Candidate(component, target) for target in Target(device, precision, kernels=kernels).fallbacks()]
        # The CPU's default has float32 activations. Some GPUs lack bf16, and some kernels overflow in fp16.
        precisions = list(dict.fromkeys(self.precision(component, each) for each in (device, CPU)))
        if device == CPU and precisions == [GPU_ONLY]:
            return []
        bests = [self.target(device, precision) for precision in precisions]
        if component != "decoder":
            return [Candidate(component, target) for best in bests for target in best.fallbacks()]
        if self.options.decoder == "published" and device.plain_attention:
            raise StartupError(
                f"The published decoder has fused attention, which gives wrong results on {device.backend}. Unset "
                'Options.decoder, or set `"text": "cpu"` in engine_config.json.'
            )
        if device.prefers_symmetric:
            bests = [replace(best, symmetric=self.can_be_symmetric(best.precision)) for best in bests]
        candidates = [
            Candidate(component, target, "tuned")
            for best in bests
            for target in device.decoder_targets(best, bidirectional=self.longest_item > 0)
        ]
        if self.has_published_decoder and not device.plain_attention:
            candidates.append(Candidate(component, bests[0].plain, "published"))
        return [candidate for candidate in candidates if self.options.decoder in ("auto", candidate.decoder)]

    def reference(self, candidate: Candidate) -> Candidate:
        component, target = candidate.component, candidate.target
        if component == "embed_tokens":
            return Candidate(component, Target(CPU, target.precision))
        if component != "decoder":
            return Candidate(component, exact(target))
        return Candidate(component, exact(target), "published" if self.has_published_decoder else "tuned")

    def build(self, candidate: Candidate) -> Executable:
        return self.decoder(candidate) if candidate.decoder else super().build(candidate)

    def decoder(self, candidate: Candidate) -> Decoder:
        name, target, vocab_size = candidate.component, candidate.target, self.text.vocab_size
        if candidate.decoder == "published":
            model = self.model(name, target)
            caches = page_caches(model)
            return PublishedDecoder(name, self.graph(name, target, model), target, vocab_size, caches)
        written = self.tuned(target)
        return TunedDecoder(name, self.graph(name, target, written.model), target, vocab_size, written.spec)
