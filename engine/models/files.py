"""A model's files, from a folder or the hub. Only what is asked for is downloaded."""

import contextlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from engine.config import DEFAULT_MODEL
from engine.errors import StartupError

ADAPTER_CONFIG = "adapter_config.json"
INDEX = "model.safetensors.index.json"
_REVISIONS = {DEFAULT_MODEL: "9f4bef82ea6e296bc69f8a2f5939f73af81b07a6"}
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "genai_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "processor_config.json",
    "preprocessor_config.json",
    "chat_template.*",
    INDEX,
    ADAPTER_CONFIG,
]
_GGUF = "{} is in the GGUF format, which is not implemented. Use the safetensors model that it was made from."
_Enough = Callable[[Iterable[bool]], bool]
_MAIN = "Options.model"
_SMALL_MODEL = "\nTo try a small model instead, set Options.model to HuggingFaceTB/SmolVLM-256M-Instruct."


class ModelFiles:
    def __init__(self, model: str, token: str | None = None, variable: str = _MAIN) -> None:
        """`variable` is the setting that names it, for messages."""
        self.name, self._token, self.variable = model, token, variable
        self.folder = Path(model).expanduser()
        if self.folder.suffix == ".gguf":
            raise StartupError(_GGUF.format(model))
        self._on_hub = not self.folder.is_dir()
        self._revision = _REVISIONS.get(model)
        if self._on_hub:
            self.folder = self._download(_SMALL_FILES, ["tokenizer.json", ADAPTER_CONFIG], any)
            self._revision = self.folder.name  # The commit, so that all files come from the same one.
        if not self.has(ADAPTER_CONFIG):
            if not self.has("tokenizer.json") and ("gguf" in model.lower() or any(self.folder.glob("*.gguf"))):
                raise StartupError(_GGUF.format(model))
            self.fetch([ADAPTER_CONFIG if variable == "Options.adapter" else "tokenizer.json"])

    def fetch(self, names: Sequence[str]) -> list[Path]:
        paths = [self.folder / name for name in names]
        if self._on_hub and not all(path.is_file() for path in paths):
            self._download([*names, *_SMALL_FILES], names)  # Another program may have cached only some of them.
        if missing := [name for name, path in zip(names, paths, strict=True) if not path.is_file()]:
            precision = ", and that the model comes in the chosen precision (Options.precision)"
            raise StartupError(
                f"{self.name} has no {', '.join(missing)}. Check {self.variable}{precision * (self.variable == _MAIN)}"
                "; if it is a folder, copy it again."
            )
        return paths

    def offers(self, name: str) -> bool:
        """It fetches the file, if there is one."""
        with contextlib.suppress(StartupError):
            self.fetch([name])
        return self.has(name)

    def has(self, name: str) -> bool:
        """For the small files only."""
        return (self.folder / name).is_file()

    def read_json(self, name: str) -> dict[str, Any]:
        (path,) = self.fetch([name])
        # A folder may hold the only copy of a fine-tune.
        mend = f"Delete {path.resolve()} and download it again." if self._on_hub else "Correct it, or copy it again."
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise StartupError(f"{path} is truncated or not valid JSON: {error}. {mend}") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} is not a JSON object. {mend}")
        return content

    def _download(self, patterns: Sequence[str], needed: Sequence[str], enough: _Enough = all) -> Path:
        from huggingface_hub import snapshot_download  # Slow to import, and a folder does not need it.

        def snapshot(offline: bool) -> Path:
            options: dict[str, Any] = {"revision": self._revision, "token": self._token, "local_files_only": offline}
            return Path(snapshot_download(self.name, allow_patterns=list(patterns), **options))

        with contextlib.suppress(Exception):  # Whatever is wrong, the second attempt reports it.
            if enough(((folder := snapshot(offline=True)) / name).is_file() for name in needed):
                return folder
        try:
            return snapshot(offline=False)
        except Exception as error:  # The hub's errors share no root: they come from it, its HTTP client and the disk.
            raise StartupError(self._explain(error)) from error

    def _explain(self, error: BaseException) -> str:
        from huggingface_hub.errors import GatedRepoError, HFValidationError

        if isinstance(error, HFValidationError):
            return f"{self.variable} is {self.name!r}, which is neither a folder nor a hub id such as owner/name."
        chain = [error]
        while chain[-1].__cause__:
            chain.append(chain[-1].__cause__)
        statuses = [getattr(getattr(link, "response", None), "status_code", None) for link in chain]
        status = next(filter(None, statuses), None)
        if any(isinstance(link, GatedRepoError) for link in chain):
            why = f"it is gated. Accept its terms at https://huggingface.co/{self.name} and set Options.hub_token"
        elif status in (401, 403, 404):
            why = f"the hub refused it (HTTP {status}). Check the name. If it is private, set Options.hub_token"
        elif isinstance(error, OSError) and error.strerror and error.errno and not isinstance(error, ConnectionError):
            return f"Cannot save {self.name}: {error.strerror}. Set HF_HOME to a writable folder with free space."
        else:
            cause = f"HTTP {status}" if status else type(chain[-1]).__name__
            why = (
                f"the hub cannot be reached ({cause}) and the cache lacks files. Go online, or run "
                "`gemma-server download` where you are and copy the hub cache here"
            )
        return f"Cannot download {self.name}: {why}.{_SMALL_MODEL * (self.variable == _MAIN)}"
