from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import onnx_ir as ir

from engine.config import Component, Device, Options
from engine.errors import StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.template import TemplateFormat
from engine.inputs.tokenizer import Tokenizer
from engine.models.family import Family
from engine.models.files import ModelFiles
from engine.runtime.graph import Graph, Target
from engine.weights.export import Export

CONFIG = "genai_config.json"
_OTHER_GRAPHS = ("vision", "speech", "embedding", "encoder")
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_SHORT_ROTATION = {"phi3": 4096, "phimoe": 4096, "phi3small": 8192}
"""Past these lengths the graph changes its rotation, and what is in the caches no longer fits it."""
_FLOATS = {ir.DataType.FLOAT: "fp32", ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}


class Genai(Family):
    """The folder holds one whole graph, in one precision, and genai runs it."""

    text_components = ("decoder",)

    def __init__(self, files: ModelFiles, config: Mapping[str, Any], options: Options) -> None:
        """`config` is genai_config.json."""
        model = config["model"]
        self._decoder, self._search = model["decoder"], config.get("search", {})
        lacking = [key for key in _OTHER_GRAPHS if key in model]
        lacking += ["pipeline"] * ("pipeline" in self._decoder) + ["engine"] * ("engine" in config)
        if lacking:
            raise StartupError(f"{lacking[0]!r} in {CONFIG} is not implemented. Use a plain export of a text model.")
        if options.decoder != "auto":
            raise StartupError(f"{files.name} runs on onnxruntime-genai alone. Unset GEMMA_DECODER.")
        if not options.config.int8_activations:
            raise StartupError("A genai folder's arithmetic is fixed when it is exported. Remove int8_activations.")
        if options.config.embed not in (None, options.config.text):
            raise StartupError("A genai folder's embeddings are part of its decoder. Remove `embed`, and set `text`.")
        context = model["context_length"]
        text = {
            "model_type": model["type"],
            "vocab_size": model["vocab_size"],
            "eos_token_id": model.get("eos_token_id"),
            "max_position_embeddings": min(context, _SHORT_ROTATION.get(model["type"], context)),
        }
        super().__init__(files, text, options)

    @property
    def generation_config(self) -> dict[str, Any]:
        return super().generation_config | {key: self._search[key] for key in _SAMPLING if key in self._search}

    @property
    def for_cuda(self) -> bool:
        """Graphs that were exported for the CPU use types for which CUDA has no attention kernel."""
        providers = self._decoder.get("session_options", {}).get("provider_options", [])
        return any(name.lower() == "cuda" for provider in providers for name in provider)

    @property
    def position_bytes(self) -> int:
        """What one position takes in the caches."""
        layers, heads, size = (self._decoder[key] for key in ("num_hidden_layers", "num_key_value_heads", "head_size"))
        return int(2 * layers * heads * size * self._activations.itemsize)

    def precision(self, component: Component, device: Device) -> str:
        if (asked := super().precision(component, device)) != (own := self.default_precision(component, device)):
            raise StartupError(f"{self.files.name} was exported as {own}, not {asked}. Unset GEMMA_PRECISION.")
        return own

    def default_precision(self, component: Component, device: Device) -> str:
        floats = _FLOATS.get(self._activations, self._activations.name.lower())
        bits = [node.attributes.get_int("bits", 4) for node in self._graph if node.op_type == "MatMulNBits"]
        if not bits:
            return floats
        return ("quantized" if min(bits) == 8 else f"q{min(bits)}") + {"fp32": "", "fp16": "f16"}.get(floats, floats)

    def sources(self, component: Component, precision: str) -> list[Path]:
        name = Path(self._decoder["filename"])
        data = [(name.parent / file).as_posix() for file in self._export.weight_files]
        return self.files.fetch([name.as_posix(), *data])

    def graph(self, component: Component, target: Target) -> Graph:
        """genai reads the folder itself. Making this graph checks that the weight files are whole."""
        return self._export.graph(target)

    def tuned(self, target: Target) -> NoReturn:
        raise StartupError(f"{self.files.name} has no tuned decoder. It runs on onnxruntime-genai.")

    def chat_format(self, tokenizer: Tokenizer) -> ChatFormat:
        return TemplateFormat(tokenizer, self.files.folder)

    @cached_property
    def _path(self) -> Path:
        return self.files.fetch([self._decoder["filename"]])[0]

    @cached_property
    def _export(self) -> Export:
        return Export(self._path)

    @cached_property
    def _graph(self) -> ir.Graph:
        _ = self._export  # It refuses a damaged file in plain words.
        return ir.load(self._path).graph

    @property
    def _activations(self) -> ir.DataType:
        floats = (value.dtype for value in self._graph.inputs if value.dtype and value.dtype.is_floating_point())
        return next(floats, ir.DataType.FLOAT)
