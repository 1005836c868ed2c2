from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir

from engine.config import Component, Options
from engine.errors import StartupError
from engine.model_config import Config, TextConfig
from engine.models.chat_family import ChatFamily
from engine.models.family import Candidate
from engine.runner.decoder import Decoder
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.runtime.graph import Graph
from engine.text.chat_format import ChatFormat
from engine.text.template import TemplateFormat
from engine.text.tokenizer import Tokenizer
from engine.weights.export import Export, UnknownLayout
from engine.weights.manifest import ModelFiles
from engine.weights.store import Store

CONFIG = "genai_config.json"
_OTHER_GRAPHS = ("vision", "speech", "embedding", "encoder")
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_SHORT_ROTATION = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
"""Past these lengths the graph changes its rotation, and what is in the caches no longer fits it."""
_FLOATS = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


class _SessionConfig(Config):
    provider_options: tuple[dict[str, Any], ...] = ()


class _DecoderConfig(Config):
    filename: str
    num_hidden_layers: int
    num_key_value_heads: int
    head_size: int
    session_options: _SessionConfig = _SessionConfig()


class _ModelConfig(Config):
    type: str
    context_length: int
    vocab_size: int
    eos_token_id: int | list[int] | None = None
    decoder: _DecoderConfig


class _GenaiConfig(Config):
    model: _ModelConfig


class Genai(ChatFamily):
    """The folder holds one whole graph, in one precision, and genai runs it."""

    text_components = ("decoder",)

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        """`config` is genai_config.json."""
        read, model = _GenaiConfig.read(config, CONFIG).model, config["model"]
        lacking = [key for key in _OTHER_GRAPHS if key in model]
        lacking += [key for key, part in (("pipeline", model["decoder"]), ("engine", config)) if key in part]
        if lacking:
            raise StartupError(f"{lacking[0]!r} in {CONFIG} is not implemented. Use a plain export of a text model.")
        if options.decoder != "auto":
            raise StartupError(f"{files.name} runs on onnxruntime-genai alone. Unset Options.decoder.")
        if not options.config.int8_activations:
            raise StartupError("A genai folder's arithmetic is fixed when it is exported. Remove int8_activations.")
        if options.config.embed not in (None, options.config.text):
            raise StartupError("A genai folder's embeddings are part of its decoder. Remove `embed`, and set `text`.")
        super().__init__(files, {"model_type": read.type}, options)
        context = min(read.context_length, _SHORT_ROTATION.get(read.type, read.context_length))
        self.text = TextConfig(
            vocab_size=read.vocab_size, max_position_embeddings=context, eos_token_id=read.eos_token_id
        )
        self._decoder, self._search = read.decoder, config.get("search", {})

    @property
    def generation_config(self) -> dict[str, Any]:
        return super().generation_config | {key: self._search[key] for key in _SAMPLING if key in self._search}

    def candidates(self, component: Component, device: Device) -> list[Candidate]:
        return [Candidate(component, Target(device, self.precision(component, device)), "genai")]

    def reference(self, candidate: Candidate) -> Candidate:
        return candidate

    def decoder(self, candidate: Candidate) -> Decoder:
        from engine.runner.genai import GenaiDecoder  # A second runtime, which no other model needs.

        target, shape = candidate.target, self._decoder
        backend = target.device.backend
        # Graphs that were exported for the CPU use types for which a GPU has no attention kernel.
        exported_for = {name.lower() for provider in shape.session_options.provider_options for name in provider}
        if backend not in {"cpu", *exported_for}:
            raise UnknownLayout(f"it was not exported for this GPU. Export it with `-e {backend}` to run it there.")
        graph = Graph.of(self.model("decoder", target))  # No session runs it. It measures the weight files.
        numbers = 2 * shape.num_hidden_layers * shape.num_key_value_heads * shape.head_size
        return GenaiDecoder(
            "decoder",
            graph,
            target,
            self.text.vocab_size,
            folder=self._stable_folder(target),
            position_bytes=int(numbers * self._activations.itemsize),
            bucket=self.options.config.cache_bucket,
        )

    def precision(self, component: Component, device: Device) -> str:
        if (asked := super().precision(component, device)) != (own := self.default_precision(component, device)):
            raise StartupError(f"{self.files.name} was exported as {own}, not {asked}. Unset Options.precision.")
        return own

    def default_precision(self, component: Component, device: Device) -> str:
        floats = _FLOATS.get(self._activations, self._activations.name.lower())
        bits = [node.attributes.get_int("bits", 4) for node in self._graph if node.op_type == "MatMulNBits"]
        if not bits:
            return floats
        return ("quantized" if min(bits) == 8 else f"q{min(bits)}") + {"fp32": "", "fp16": "f16"}.get(floats, floats)

    def sources(self, component: Component, target: Target) -> list[Path]:
        name = Path(self._decoder.filename)
        data = [(name.parent / file).as_posix() for file in self._export.weight_files]
        return self.files.fetch([name.as_posix(), *data])

    def _stable_folder(self, target: Target) -> Path:
        """The folder for genai to read. It maps the weights there, so nobody may write to them."""
        files = [*self.files.fetch([CONFIG]), *self.sources("decoder", target)]
        try:
            return Store(self.options.cache_dir, "genai", files, self.files.contents).stable_files()[files[0]].parent
        except OSError as error:
            raise StartupError(
                f"Cannot copy {self.files.name} to {self.options.cache_dir}: {error.strerror}. It is served from a "
                "copy, so that writing to its folder cannot harm it. Set Options.cache_dir to a writable folder with "
                "room for the model."
            ) from error

    def model(self, component: Component, target: Target) -> ir.Model:
        return self._export.model(target)

    def tuned(self, target: Target) -> NoReturn:
        raise StartupError(f"{self.files.name} has no tuned decoder. It runs on onnxruntime-genai.")

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return TemplateFormat(tokenizer, self.files.folder)

    @cached_property
    def _export(self) -> Export:
        return Export(self.files.fetch([self._decoder.filename])[0])

    @cached_property
    def _graph(self) -> ir.Graph:
        return self._export.model(CPU_FP32).graph

    @property
    def _activations(self) -> ir.DataType:
        floats = (value.dtype for value in self._graph.inputs if value.dtype and value.dtype.is_floating_point())
        return next(floats, ir.DataType.FLOAT)
