"""A safetensors checkpoint, in one file or in shards, read without torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy the name "bfloat16", by which safetensors asks for it.
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.errors import StartupError

_FLOATS = {"F32", "F16", "BF16"}


class Checkpoint:
    def __init__(self, files: Sequence[Path]) -> None:
        self.files = tuple(files)
        self._homes: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "numpy") as opened:
                    self._homes |= dict.fromkeys(opened.keys(), file)
            except SafetensorError as error:
                raise StartupError(
                    f"{file} is truncated or damaged ({error}). Delete {file.resolve()} and download it again."
                ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def prefix(self, name: str, *prefixes: str) -> str:
        """The first of the prefixes under which `name` is stored."""
        return next((prefix for prefix in prefixes if prefix + name in self), prefixes[0])

    def shape(self, name: str) -> tuple[int, ...]:
        with safe_open(self._home(name), "numpy") as opened:
            return tuple(opened.get_slice(name).get_shape())

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        """The tensor, or some of its rows, in the type that it is stored in."""
        with safe_open(self._home(name), "numpy") as opened:
            if (kind := opened.get_slice(name).get_dtype()) not in _FLOATS:
                raise StartupError(f"{name} is stored as {kind}, which is not implemented. Use the unquantized model.")
            result: NDArray[Any] = (
                opened.get_tensor(name) if rows is None else opened.get_slice(name)[rows.start : rows.stop]
            )
            return result

    def _home(self, name: str) -> Path:
        if name not in self._homes:
            raise StartupError(f"The checkpoint in {self.files[0].parent} has no tensor {name}. Download it again.")
        return self._homes[name]
