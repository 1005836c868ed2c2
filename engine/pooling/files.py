"""A pooling model's files, and what they say about length, prompts and pooling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
from pydantic import TypeAdapter, ValidationError, model_validator

from engine.config import Options
from engine.errors import StartupError
from engine.model_config import Config, Unimplemented
from engine.pooling.pooler import Mode, Pooler, Projection
from engine.weights.checkpoint import Checkpoint
from engine.weights.manifest import ADAPTER_CONFIG, ModelFiles
from engine.weights.stamps import Contents

ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert")
_MODULES = "modules.json"
_POOLING = "1_Pooling/config.json"
_UNSTATED = 10**6  # transformers writes 1e30 for a length that it does not know.
# Published with EmbeddingGemma, for exports that leave sentence-transformers' files out.
_GEMMA_PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
_OLDER_MODES: Mapping[str, Mode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class PoolingFiles(ModelFiles):
    def __init__(self, name: str, options: Options, variable: str) -> None:
        super().__init__(name, Contents(options.cache_dir), options.hub_token, variable)
        if self.has(ADAPTER_CONFIG):
            raise StartupError(
                f"{name} holds an adapter, which is not implemented for {variable}. Merge it with PEFT's "
                "merge_and_unload, and save the model in a folder of its own."
            )


class _Lengths(Config):
    model_type: str = ""
    pad_token_id: int = 1
    max_position_embeddings: int = _UNSTATED
    model_max_length: float = _UNSTATED
    max_seq_length: int | None = None
    do_lower_case: bool = False


class _Prompts(Config):
    prompts: dict[str, str | None] = {}  # noqa: RUF012  pydantic copies it.
    default_prompt_name: str | None = None


@dataclass(frozen=True)
class TextSettings:
    max_tokens: int
    lowercase: bool
    prompts: Mapping[str, str]
    default_prompt: str | None

    @classmethod
    def read(cls, files: PoolingFiles) -> Self:
        config = files.read_json("config.json")
        model = _Lengths.read(config.get("text_config", {}) | config)
        tokenizer = _Lengths.read(files.optional_json(name := "tokenizer_config.json"), name)
        own = _Lengths.read(files.optional_json(name := "sentence_bert_config.json"), name)
        named = _Prompts.read(files.optional_json(name := "config_sentence_transformers.json"), name)
        skipped = model.pad_token_id + 1 if model.model_type in (*ROBERTA_TYPES, "mpnet") else 0
        length = int(min(own.max_seq_length or tokenizer.model_max_length, model.max_position_embeddings - skipped))
        if length >= _UNSTATED - skipped:
            raise StartupError(f"{files.name} states no length. Set model_max_length in its tokenizer_config.json.")
        prompts = {key: text or "" for key, text in named.prompts.items()}
        if model.model_type in ("gemma3_text", "embedding_gemma2"):
            prompts = _GEMMA_PROMPTS | prompts
        return cls(length, own.do_lower_case, prompts, named.default_prompt_name)


class _Module(Config):
    type: str
    path: str


class _Pooling(Config):
    pooling_mode: tuple[Mode, ...]
    include_prompt: bool = True

    @model_validator(mode="before")
    @classmethod
    def _spellings(cls, given: dict[str, Any]) -> dict[str, Any]:
        older = [mode for key, mode in _OLDER_MODES.items() if given.get(f"pooling_mode_{key}")]
        modes = given.get("pooling_mode") or older or "mean"
        return given | {"pooling_mode": [modes] if isinstance(modes, str) else modes}


class _DenseConfig(Config):
    activation_function: Literal["torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"]
    use_residual: Literal[False] = False


def read_pooler(files: PoolingFiles) -> Pooler:
    """The steps from the tokens' states to the text's vector, as sentence-transformers lists them."""
    if not files.has(_MODULES):
        return _read_unlisted(files)
    (path,) = files.fetch([_MODULES])
    try:
        modules = TypeAdapter(list[_Module]).validate_json(path.read_text(encoding="utf-8-sig"))
    except (ValidationError, UnicodeError) as error:
        raise StartupError(f"{path} is not a list of modules. Download it again.") from error
    kinds = [module.type.rpartition(".")[2] for module in modules]
    normalize = kinds[-1:] == ["Normalize"]
    last = len(kinds) - normalize
    if kinds[:last] != ["Transformer", "Pooling", *["Dense"] * (last - 2)]:
        raise Unimplemented("modules", kinds, _MODULES)
    pooling = _read_pooling(files, f"{modules[1].path}/config.json")
    layers = tuple(_read_dense(files, module.path) for module in modules[2:last])
    return Pooler(pooling.pooling_mode, pooling.include_prompt, layers, normalize)


def _read_unlisted(files: PoolingFiles) -> Pooler:
    """Without a list of its modules, a model must at least state its pooling. The result is normalized."""
    if files.has("2_Dense/config.json"):
        raise StartupError(f"{files.name} has a dense layer, but no {_MODULES} to list its steps. Copy that file in.")
    if not files.has(_POOLING):
        folder = f"a folder made by `hf download {files.name} --local-dir FOLDER`" if files.on_hub else "its folder"
        raise StartupError(
            f"{files.name} does not say how to pool its tokens: it has neither {_MODULES} nor {_POOLING}. Set "
            f"{files.variable} to the sentence-transformers model that it was made from. Or state the pooling that its "
            f'model card gives: write {{"pooling_mode": "mean"}}, or "cls" or "lasttoken", to {_POOLING} in {folder}.'
        )
    pooling = _read_pooling(files, _POOLING)
    return Pooler(pooling.pooling_mode, pooling.include_prompt)


def _read_pooling(files: PoolingFiles, name: str) -> _Pooling:
    content = files.read_json(name)
    if not any(key.startswith("pooling_mode") for key in content):
        raise StartupError(
            f'{name} of {files.name} names no pooling. Write {{"pooling_mode": "mean"}}, or "cls" or "lasttoken".'
        )
    return _Pooling.read(content, name)


def _read_dense(files: PoolingFiles, folder: str) -> Projection:
    config = _DenseConfig.read(files.read_json(name := f"{folder}/config.json"), name)
    checkpoint = Checkpoint(files.fetch([f"{folder}/model.safetensors"]))
    weight = checkpoint.read("linear.weight").astype(np.float32)
    bias = checkpoint.read("linear.bias") if "linear.bias" in checkpoint else np.zeros(len(weight))
    return Projection(weight, bias.astype(np.float32), config.activation_function.endswith("Tanh"))
