"""A checkpoint's tensors in the layout and precision that a graph needs, kept in the cache folder.

An entry is a data file and an index. The index is written last and records the data file's size and time, so an
interrupted, stale or damaged entry is simply converted again.
"""

import contextlib
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

import numpy as np
import onnx_ir as ir
from filelock import FileLock
from numpy.typing import NDArray
from tqdm import tqdm

from engine.errors import StartupError
from engine.stamps import stamp
from engine.weights.checkpoint import Checkpoint
from engine.weights.matrix import Dense, Matrix, Quantized, Tensor
from engine.weights.quantize import BLOCK, quantize

T = TypeVar("T")

PRECISIONS: dict[str, tuple[ir.DataType, int | None]] = {
    "fp32": (ir.DataType.FLOAT, None),
    "fp16": (ir.DataType.FLOAT16, None),
    "bf16": (ir.DataType.BFLOAT16, None),
    "quantized": (ir.DataType.FLOAT, 8),
    "q4": (ir.DataType.FLOAT, 4),
    "q4f16": (ir.DataType.FLOAT16, 4),
}
"""The type of the activations, and the bits of a quantized weight."""

_FORMAT = 1
_PIECE = 4_000_000  # Numbers converted at a time.
_ALIGNMENT = 64


class _NotStored(Exception):
    pass


class Converted:
    """Hands out tensors by their checkpoint names. Given a file to write, it converts each on first use."""

    def __init__(self, checkpoint: Checkpoint, precision: str, path: Path, index: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        self.dtype, self._bits = PRECISIONS[precision]
        self._path, self.index = path, index
        self._file: BinaryIO | None = None

    def vector(self, name: str, plus: float = 0.0) -> Tensor:
        """Any small tensor, in the activations' type."""
        shape = self.checkpoint.shape(name)
        return self._tensor(f"{name}+{plus}", shape, self.dtype, lambda: [self._floats(name) + plus])

    def table(self, name: str) -> Tensor:
        """A lookup table, in the checkpoint's own type."""
        dtype = ir.DataType.from_numpy(self.checkpoint.read(name, slice(0, 1)).dtype)
        pieces = (self.checkpoint.read(name, rows) for rows in self._row_slices(name))
        return self._tensor(f"{name}:table", self.checkpoint.shape(name), dtype, lambda: pieces)

    def dense(self, name: str) -> Dense:
        """A weight that is never quantized. All its dimensions but the first count as inputs."""
        outputs, *rest = self.checkpoint.shape(name)
        inputs = math.prod(rest)

        def transposed() -> Iterator[NDArray[Any]]:
            whole, step = self.checkpoint.read(name).reshape(outputs, inputs), max(1, _PIECE // outputs)
            return (whole[:, start : start + step].T for start in range(0, inputs, step))

        return Dense(self._tensor(f"{name}:dense", (inputs, outputs), self.dtype, transposed))

    def matrix(self, name: str) -> Matrix:
        """The weight of a linear layer, stored as [outputs, inputs]."""
        if (bits := self._bits) is None:
            return self.dense(name)
        outputs, inputs = self.checkpoint.shape(name)
        blocks, byte = math.ceil(inputs / BLOCK), ir.DataType.UINT8
        scales: list[NDArray[Any]] = []
        zeros: list[NDArray[Any]] = []

        def codes() -> Iterator[NDArray[Any]]:
            for rows in self._row_slices(name):
                piece = quantize(self._floats(name, rows), bits)
                scales.append(piece[1])
                zeros.append(piece[2])
                yield piece[0]

        return Quantized(
            self._tensor(f"{name}:codes", (outputs, blocks, BLOCK * bits // 8), byte, codes),
            self._tensor(f"{name}:scales", (outputs, blocks), self.dtype, lambda: scales),
            self._tensor(f"{name}:zeros", (outputs, math.ceil(blocks * bits / 8)), byte, lambda: zeros),
            inputs,
            outputs,
            bits,
            BLOCK,
        )

    @contextlib.contextmanager
    def writing(self, label: str) -> Iterator[None]:
        # Unlinking first leaves the old bytes to any process that has them mapped.
        self._path.unlink(missing_ok=True)
        with self._path.open("wb") as file, tqdm.wrapattr(file, "write", desc=label, mininterval=1) as watched:
            self._file = cast(BinaryIO, watched)
            yield

    def _floats(self, name: str, rows: slice | None = None) -> NDArray[np.float32]:
        return self.checkpoint.read(name, rows).astype(np.float32)

    def _row_slices(self, name: str) -> Iterator[slice]:
        rows, columns = self.checkpoint.shape(name)
        step = max(1, _PIECE // columns)
        return (slice(start, min(start + step, rows)) for start in range(0, rows, step))

    def _tensor(
        self, key: str, shape: tuple[int, ...], dtype: ir.DataType, pieces: Callable[[], Iterable[NDArray[Any]]]
    ) -> Tensor:
        if key not in self.index:
            if self._file is None:
                raise _NotStored
            self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
            self.index[key] = self._file.tell()
            for piece in pieces():
                self._file.write(piece.astype(dtype.numpy()).tobytes())
            self._file.flush()
        length = math.prod(shape) * int(dtype.itemsize)
        return ir.ExternalTensor(
            self._path.name, self.index[key], length, dtype, shape=ir.Shape(shape), name=key, base_dir=self._path.parent
        )


def with_converted(
    checkpoint: Checkpoint, part: str, precision: str, cache: Path, build: Callable[[Converted], T]
) -> T:
    """Call `build` with one part of a checkpoint, converting whatever it asks for unless the cache has it all."""
    homes = json.dumps([str(file.absolute()) for file in checkpoint.files])
    stem = cache / "weights" / f"{part}-{precision}-{hashlib.sha256(homes.encode()).hexdigest()[:16]}"
    data, index = stem.with_suffix(".data"), stem.with_suffix(".json")

    def state() -> str:
        return stamp([*checkpoint.files, data], _FORMAT)

    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(stem.with_suffix(".lock")):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError, _NotStored):
                saved = json.loads(index.read_bytes())
                if saved["state"] == state() and saved["digest"] == stamp([], saved["tensors"]):
                    return build(Converted(checkpoint, precision, data, saved["tensors"]))
            index.unlink(missing_ok=True)
            weights = Converted(checkpoint, precision, data, {})
            with weights.writing(f"Converting {part}"):
                result = build(weights)
            digest = stamp([], weights.index)
            index.write_text(json.dumps({"state": state(), "digest": digest, "tensors": weights.index}))
            return result
    except OSError as error:
        raise StartupError(
            f"Cannot write converted weights to {stem.parent}: {error.strerror}. "
            "Set GEMMA_CACHE_DIR to a writable folder with free space."
        ) from error
