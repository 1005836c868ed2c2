"""A model's files, from a folder or one commit on the hub. Only what is asked for is downloaded."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from engine.config import DEFAULT_MODEL
from engine.errors import StartupError
from engine.model_config import Config
from engine.weights.claims import claim, source_of
from engine.weights.ollama_names import SUPPORTED_MODELS, looks_like_ollamas, refuse_ollama_name
from engine.weights.stamps import Contents

if TYPE_CHECKING:
    from engine.weights.hub import HubRepository

ADAPTER_CONFIG = "adapter_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_CONFIGS = ("config.json", ADAPTER_CONFIG, "genai_config.json")
_SMALL_FILES = (
    *_CONFIGS,
    *TEMPLATE_FILES,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "processor_config.json",
    "preprocessor_config.json",
)
_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_REVISIONS = {
    DEFAULT_MODEL: "9f4bef82ea6e296bc69f8a2f5939f73af81b07a6",
    "google/gemma-4-E2B-it-assistant": "2d874ef7d29f9a30599a1e4b3c1cbc9595f005df",
}
_GGUF = (
    "{} is in the GGUF format, which this server does not read. Use the safetensors model that it was made from. "
    + SUPPORTED_MODELS
)
_MAIN = "Options.model"


class NotCached(StartupError):
    """Files that were opened as `offline` need the hub."""


class _Index(Config):
    weight_map: dict[str, str]


class ModelFiles:
    """`folder` holds all of the model's small files, such as its configs and tokenizer, and whatever was fetched."""

    def __init__(
        self,
        name: str,
        contents: Contents,
        token: str | None = None,
        variable: str = _MAIN,
        revision: str = "",
        *,
        only_weights: bool = False,
        offline: bool = False,
    ) -> None:
        """`variable` is the setting that names it, for messages. A folder has no revisions.

        With `only_weights`, config.json is its only small file.
        """
        self.name, self.contents, self.variable = name, contents, variable
        self.folder = Path(name).expanduser()
        self.fetched: set[Path] = set()
        self._hub: HubRepository | None = None
        if self.folder.suffix == ".gguf":
            raise StartupError(_GGUF.format(name))
        claim(contents.cache_dir, source := source_of(name))
        contents.owner = contents.owner or source
        if not self.folder.is_dir():
            configs = ("config.json",) if only_weights else _CONFIGS
            self._hub = self._open_hub(revision or _REVISIONS.get(name, "main"), token, configs, offline)
            self.folder = self._hub.folder
        if only_weights:
            self._small_files = self.fetch(["config.json"])
            return
        self._small_files = self.fetch([file for file in _SMALL_FILES if self.has(file)])
        if not self.has(ADAPTER_CONFIG):
            if not self.has("tokenizer.json") and ("gguf" in name.lower() or any(self.folder.glob("*.gguf"))):
                raise StartupError(_GGUF.format(name))
            self.fetch([ADAPTER_CONFIG if variable == "Options.adapter" else "tokenizer.json"])

    @property
    def on_hub(self) -> bool:
        return self._hub is not None

    def has(self, name: str) -> bool:
        """Whether the model has this file, downloaded or not. Raises StartupError if that cannot be known."""
        if _leads_outside(name):
            raise StartupError(f"{self.name} refers to {name}, which is outside it. Move that file into the model.")
        if self._hub:
            with self._hub_errors():
                return self._hub.has(name)
        path = self.folder / name
        if path.is_symlink() and not path.exists():
            raise StartupError(f"{path} is a link to a file that is missing. Copy the model again, following links.")
        return path.is_file()

    def fetch(self, names: Sequence[str]) -> list[Path]:
        if missing := [name for name in names if not self.has(name)]:
            check = self.variable
            if self.variable == _MAIN:
                check += ", and that the model comes in the chosen precision (Options.precision)"
            raise StartupError(
                f"{self.name} has no {', '.join(missing)}. Check {check}; if it is a folder, copy it again."
            )
        for name in names:
            if self._hub:
                with self._hub_errors():
                    self._hub.download(name)
                self.contents.trust(self.folder / name, self._hub.commit)
            else:
                self.contents.watch(self.folder / name)
        paths = [self.folder / name for name in names]
        self.fetched.update(paths)
        return paths

    def read_json(self, name: str) -> dict[str, Any]:
        (path,) = self.fetch([name])
        # A folder may hold the only copy of a fine-tune.
        fix = f"Delete {path.resolve()} and download it again." if self._hub else "Correct it, or copy it again."
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is truncated or not valid JSON: {error}. {fix}") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} is not a JSON object. {fix}")
        return content

    def optional_json(self, name: str) -> dict[str, Any]:
        return self.read_json(name) if self.has(name) else {}

    def safetensors(self) -> list[str]:
        """The checkpoint's files, if it has one. As in transformers, a whole file comes before an index of shards."""
        if named := self.read_json("config.json").get("transformers_weights"):
            first = str(named)
        elif self.has(_WHOLE):
            first = _WHOLE
        elif self.has(_INDEX):
            first = _INDEX
        else:
            return []
        if first.endswith(".safetensors.index.json"):
            return sorted(set(_Index.read(self.read_json(first), first).weight_map.values()))
        return [first] if first.endswith(".safetensors") else []

    def has_pickle(self) -> bool:
        return any(map(self.has, _PICKLES))

    def version(self, weights: Iterable[Path]) -> list[str]:
        """The hub's commit, or the digests of a folder's small files and of these weights. No path is part of it."""
        if self._hub:
            return [self._hub.commit]
        return self.contents.digests([*self._small_files, *weights])

    def pin(self) -> None:
        """Call it once the files have proved to be enough. Later starts then keep to them, and need no network."""
        if self._hub:
            self._hub.pin()

    def _open_hub(self, revision: str, token: str | None, configs: Sequence[str], offline: bool) -> "HubRepository":
        # These are slow to import, and a folder does not need them.
        from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

        from engine.weights.hub import HubRepository

        refuse_ollama_name(self.name)
        try:
            validate_repo_id(self.name)
        except ValueError as error:
            raise StartupError(
                f"{self.variable} is {self.name!r}, which is neither a folder nor a hub id such as owner/name."
            ) from error
        if _leads_outside(revision):
            raise StartupError(f"{revision!r} is not a branch, a tag or a commit of {self.name}. Check the revision.")
        with self._hub_errors():
            return HubRepository(self.name, revision, token, configs, offline)

    @contextlib.contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from engine.weights.hub_requests import HubError, Offline, is_not_given

        try:
            yield
        except Offline as error:
            raise NotCached(f"For {self.name}, {error}.") from error
        except HubError as error:
            if not self._hub and is_not_given(error):
                if "gguf" in self.name.lower():
                    raise StartupError(_GGUF.format(self.name)) from error
                if "/" not in self.name:
                    unknown = f"There is no folder {self.name}, and the hub gives no model of that name."
                    raise StartupError(f"{unknown} {looks_like_ollamas(self.name)}") from error
            message = f"Cannot download {self.name}: {error}."
            if self.variable == _MAIN:
                message += "\nTo try a small model instead, set Options.model to HuggingFaceTB/SmolVLM-256M-Instruct."
            raise StartupError(message) from error


def hub_refusal(name: str, token: str | None) -> str:
    """Why the hub does not serve a model, or nothing if it does."""
    from engine.weights.hub_requests import refusal

    return refusal(name, _REVISIONS.get(name, "main"), "config.json", token)


def _leads_outside(name: str) -> bool:
    path = PurePath(name)
    return bool(path.anchor) or ".." in path.parts
