"""A safetensors checkpoint, in one file or in shards, read without torch."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches numpy the name "bfloat16", by which safetensors asks for it.
import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from engine.cache_files import replace_damaged
from engine.errors import StartupError

_FLOATS = {"F32": ir.DataType.FLOAT, "F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16}


class Checkpoint:
    identity = ""
    """What its tensors depend on, beside `files`."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.files = tuple(files)
        self._homes: dict[str, tuple[Path, Any]] = {}
        for file in files:
            try:
                opened: Any = safe_open(file, "numpy")  # It stays open: parsing its header takes milliseconds.
            except SafetensorError as error:
                raise StartupError(f"{file} is truncated or damaged ({error}). {replace_damaged(file)}") from error
            self._homes |= dict.fromkeys(opened.keys(), (file, opened))

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def prefix(self, name: str, *prefixes: str) -> str:
        """The first of the prefixes under which `name` is stored."""
        return next((prefix for prefix in prefixes if prefix + name in self), prefixes[0])

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._home(name)[1].get_slice(name).get_shape())

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        """The tensor, or some of its rows, in the type that it is stored in."""
        _, opened = self._home(name)
        self._dtype(name)
        result: NDArray[Any] = (
            opened.get_tensor(name) if rows is None else opened.get_slice(name)[rows.start : rows.stop]
        )
        return result

    def integers(self, name: str) -> NDArray[np.int64]:
        return np.asarray(self._home(name)[1].get_tensor(name), np.int64)

    def in_place(self, name: str) -> ir.ExternalTensor | None:
        """The tensor where it lies, for ONNX Runtime to map. None if no file holds it as it is."""
        path, _ = self._home(name)
        with path.open("rb") as file:
            start, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]["data_offsets"]
            place = path.name, file.tell() + start, end - start
        return ir.ExternalTensor(
            *place, self._dtype(name), shape=ir.Shape(self.shape(name)), name=name, base_dir=path.parent
        )

    def _dtype(self, name: str) -> ir.DataType:
        if (kind := self._home(name)[1].get_slice(name).get_dtype()) not in _FLOATS:
            raise StartupError(f"{name} is stored as {kind}, which is not implemented. Use the unquantized model.")
        return _FLOATS[kind]

    def _home(self, name: str) -> tuple[Path, Any]:
        if name not in self._homes:
            raise StartupError(
                f"The checkpoint in {self.files[0].parent} has no tensor {name}. Check that its config.json was saved "
                "with these weights."
            )
        return self._homes[name]
