"""The model families, by `model_type` in config.json."""

from collections.abc import Mapping
from typing import Any

from engine.config import Component, Options
from engine.errors import StartupError
from engine.models.bert.encoder import BERT_TYPES
from engine.models.bert.family import PoolingFamily
from engine.models.chat_family import ChatFamily
from engine.models.drafter_family import DrafterFamily
from engine.models.gemma3.family import Gemma3, Gemma3Text
from engine.models.gemma4.checkpoint import Gemma4Checkpoint
from engine.models.gemma4.drafter import ASSISTANTS, Gemma4Drafter
from engine.models.gemma4.exported import Gemma4Export
from engine.models.genai.family import CONFIG, Genai
from engine.models.llama.family import Llama
from engine.models.smolvlm.family import SmolVLM
from engine.pooling.files import PoolingFiles
from engine.weights.adapters import model_and_adapter
from engine.weights.manifest import ModelFiles

FAMILIES: Mapping[str, type[ChatFamily]] = {
    "gemma4": Gemma4Checkpoint,
    "gemma4_text": Gemma4Checkpoint,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "idefics3": SmolVLM,
    "llama": Llama,
}
DRAFTERS: Mapping[str, type[DrafterFamily]] = {"gemma4_assistant": Gemma4Drafter}
POOLING_FAMILIES: Mapping[str, type[PoolingFamily]] = dict.fromkeys(BERT_TYPES, PoolingFamily)
"""For embedding and reranking. A type that is not listed runs from its ONNX export."""


def open_family(options: Options) -> ChatFamily:
    files, adapter = model_and_adapter(options)
    config = files.read_json(CONFIG if files.has(CONFIG) else "config.json")
    family = _kind(files, config)(files, config, options)
    if adapter and not family.takes_adapters:
        raise StartupError(
            f"An adapter cannot be merged into {files.name}, which is an ONNX export. Set Options.model to the "
            f"safetensors model that it was trained on: {adapter.config.base_model_name_or_path or 'its base'}."
        )
    if options.decoder == "published" and not family.has_published_decoder:
        raise StartupError(f"{options.model} has no published decoder. Unset Options.decoder.")
    family.adapter = adapter
    return family


def default_drafter(files: ModelFiles) -> str | None:
    """The hub id of a model's own drafter. The hub's names ignore case."""
    known = {model.lower(): drafter for model, drafter in ASSISTANTS.items()}
    return known.get(files.name.lower()) if files.on_hub else None


def drafter_kind(files: ModelFiles) -> type[DrafterFamily]:
    if (kind := str(files.read_json("config.json").get("model_type"))) not in DRAFTERS:
        raise StartupError(
            f"Its architecture is {kind!r}. Set Options.draft_model to a model whose model_type is "
            f"{' or '.join(DRAFTERS)}."
        )
    return DRAFTERS[kind]


def open_pooling_family(component: Component, name: str, options: Options) -> PoolingFamily:
    files = PoolingFiles(name, options, f"Options.{component}_model")
    config = files.read_json("config.json")
    return POOLING_FAMILIES.get(str(config.get("model_type")), PoolingFamily)(component, files, config, options)


def _kind(files: ModelFiles, config: Mapping[str, Any]) -> type[ChatFamily]:
    if files.has(CONFIG):
        return Genai
    if (kind := str(config.get("model_type"))) == "gemma4" and not files.safetensors() and _is_export(files, config):
        return Gemma4Export
    if quantized := config.get("quantization_config"):
        method = isinstance(quantized, dict) and quantized.get("quant_method")
        raise StartupError(
            f"{files.name} has a quantization_config{f' ({method})' if method else ''}, which is not implemented. Use "
            "the unquantized model: the server quantizes it itself."
        )
    if kind.startswith("gemma4_unified"):
        return Gemma4Checkpoint  # It refuses that size by name.
    if kind not in FAMILIES:
        raise StartupError(
            f"{files.name} has the architecture {kind!r}, which is not implemented. "
            f"Set Options.model to a model whose model_type is one of: {', '.join(FAMILIES)}."
        )
    return FAMILIES[kind]


def _is_export(files: ModelFiles, config: Mapping[str, Any]) -> bool:
    if "transformers.js_config" in config:
        return True
    return files.has("onnx/embed_tokens_q4.onnx") if files.on_hub else (files.folder / "onnx").is_dir()
