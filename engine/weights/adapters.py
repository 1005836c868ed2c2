"""Finds a PEFT adapter's files, and the model that it belongs to, as transformers and PEFT do."""

import json
import logging
import shutil
import tempfile
import weakref
from functools import cached_property
from pathlib import Path

from engine.config import Options
from engine.errors import StartupError
from engine.model_config import Config, Unimplemented
from engine.weights.checkpoint import Checkpoint
from engine.weights.lora import LoraConfig
from engine.weights.manifest import ADAPTER_CONFIG, TEMPLATE_FILES, ModelFiles
from engine.weights.stamps import Contents

log = logging.getLogger(__name__)

_WEIGHTS = "adapter_model.safetensors"
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_NAME_BOTH = "Set Options.model to its unquantized base, and Options.adapter to the adapter."


class _AddedToken(Config):
    content: str
    id: int | None = None


class _AddedTokens(Config):
    """As tokenizer.json and tokenizer_config.json list them."""

    added_tokens: tuple[_AddedToken, ...] = ()
    added_tokens_decoder: dict[int, _AddedToken] = {}  # noqa: RUF012  pydantic copies it.


class Adapter:
    def __init__(self, files: ModelFiles, config: LoraConfig, base: ModelFiles) -> None:
        if not files.has(_WEIGHTS):
            raise StartupError(
                f"{files.name} has no {_WEIGHTS}. A pickle (adapter_model.bin) can run code, so it is never read. "
                "Save the adapter again with a current PEFT, or with safe_serialization=True."
            )
        self.files, self.config, self._base = files, config, base
        self.weights = Checkpoint(files.fetch([_WEIGHTS]))

    @cached_property
    def tokenizer_folder(self) -> Path:
        """The adapter's tokenizer and chat template. If it brings only a part of them, the base gives the rest."""
        own, base = self.files, self._base
        if own.has(_TOKENIZER):
            return own.folder
        if not any(map(own.has, (_TOKENIZER_CONFIG, *TEMPLATE_FILES))):
            return base.folder
        self._refuse_new_tokens()
        config = own.optional_json(_TOKENIZER_CONFIG)
        has_template = "chat_template" in config or any(map(own.has, TEMPLATE_FILES))
        sources = {
            _TOKENIZER: base,
            "special_tokens_map.json": own if config else base,
            **dict.fromkeys(TEMPLATE_FILES, own if has_template else base),
        }
        folder = Path(tempfile.mkdtemp(prefix="adapter-tokenizer-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        for name, files in sources.items():
            if files.has(name):
                shutil.copyfile(files.folder / name, folder / name)
        (folder / _TOKENIZER_CONFIG).write_text(json.dumps(base.optional_json(_TOKENIZER_CONFIG) | config))
        return folder

    def _refuse_new_tokens(self) -> None:
        known = _AddedTokens.read(self._base.read_json(_TOKENIZER), _TOKENIZER).added_tokens
        spellings = {token.id: token.content for token in known}
        listed = _AddedTokens.read(self.files.optional_json(_TOKENIZER_CONFIG), _TOKENIZER_CONFIG).added_tokens_decoder
        for id, token in listed.items():
            if spellings.get(id) != token.content:
                raise StartupError(
                    f"{self.files.name} adds the token {token.content!r}, but has no {_TOKENIZER}. Load its tokenizer "
                    "with AutoTokenizer, and save that beside the adapter."
                )


def model_and_adapter(options: Options) -> tuple[ModelFiles, Adapter | None]:
    contents = Contents(options.cache_dir)
    if options.adapter:
        return _both_named(options, options.adapter, contents)
    files = ModelFiles(options.model, contents, options.hub_token)
    if not files.has(ADAPTER_CONFIG):
        return files, None
    config = _read_config(files)
    if not files.on_hub and _has_whole_model(files):  # transformers makes this exception for folders only.
        log.warning(
            "%s holds a model and an adapter, so the adapter is applied to that model, as in transformers. If it is "
            "merged in already, move %s out of the folder.",
            *(files.name, ADAPTER_CONFIG),
        )
        return files, Adapter(files, config, files)
    base = _base_of(files, config, options)
    return base, Adapter(files, config, base)


def _both_named(options: Options, adapter: str, contents: Contents) -> tuple[ModelFiles, Adapter]:
    """The named adapter takes the place of any that lies beside the model."""
    files = ModelFiles(adapter, contents, options.hub_token, "Options.adapter")
    config = _read_config(files)
    revision = config.revision if options.model.lower() == config.base_model_name_or_path.lower() else ""
    base = ModelFiles(options.model, contents, options.hub_token, revision=revision)
    if base.has(ADAPTER_CONFIG) and not _has_whole_model(base):
        raise StartupError(f"Options.model names an adapter, {options.model}. {_NAME_BOTH}")
    return base, Adapter(files, config, base)


def _base_of(adapter: ModelFiles, config: LoraConfig, options: Options) -> ModelFiles:
    if not (name := config.base_model_name_or_path):
        raise StartupError(f"Options.model names an adapter, {adapter.name}. {_NAME_BOTH}")
    try:
        variable = f"base_model_name_or_path in {ADAPTER_CONFIG}"
        base = ModelFiles(name, adapter.contents, options.hub_token, variable, config.revision)
    except StartupError as error:
        raise StartupError(f"{error} {_NAME_BOTH}") from error
    if base.read_json("config.json").get("quantization_config"):
        raise StartupError(f"{adapter.name} was trained on {name}, which is quantized already. {_NAME_BOTH}")
    return base


def _has_whole_model(files: ModelFiles) -> bool:
    return files.has("config.json") and bool(files.safetensors() or files.has_pickle())


def _read_config(files: ModelFiles) -> LoraConfig:
    try:
        return LoraConfig.read(files.read_json(ADAPTER_CONFIG), ADAPTER_CONFIG)
    except Unimplemented as error:
        raise StartupError(
            f"{error.option}. Merge the adapter with PEFT, and set Options.model to the saved folder."
        ) from error
