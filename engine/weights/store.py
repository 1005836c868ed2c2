"""Keeps a graph's derived tensors in one file of the cache folder, which sessions then map.

The file's name stands for its sources and contents, it appears whole or not at all, and it ends in its own checksum. So
an entry that is stale, half-written or damaged is simply made again.
"""

import contextlib
import errno
import hashlib
import io
import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
import xxhash
from filelock import FileLock
from tqdm import tqdm

from engine.runtime.graph import Graph
from engine.stamps import stamp
from engine.weights.matrix import Derived, numbers

log = logging.getLogger(__name__)

_FORMAT = 3
_ALIGNMENT = 64
_CHECKSUM = xxhash.xxh3_64().digest_size


@dataclass(frozen=True)
class Store:
    cache_dir: Path
    label: str
    """Tells this entry from the others of the same sources."""
    sources: Sequence[Path]
    identity: str = ""
    """What else the tensors depend on."""
    homes: Sequence[Path] = ()
    """Where that lies. An entry replaces the older ones of the same sources and homes."""

    def graph(self, model: ir.Model) -> Graph:
        values = [value for graph in model.graphs() for value in graph.initializers.values()]
        if not any(isinstance(value.const_value, Derived) for value in values):
            return Graph.of(model)
        # What little is left in other files is copied: ONNX Runtime reads from one folder, and so from one drive.
        for value in values:
            if isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.dtype.bitwidth < 8:
                raw = np.fromfile(
                    Path(tensor.base_dir, tensor.location), np.uint8, tensor.nbytes, offset=tensor.offset or 0
                )
                value.const_value = ir.PackedTensor(raw, tensor.dtype, shape=tensor.shape)  # NumPy has no such type.
        tensors = {
            value: _copy(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor
            for value in values
            if isinstance(tensor := value.const_value, Derived | ir.ExternalTensor)
        }
        offsets, layout, size = dict[str, int](), dict[int, Derived](), 0
        for tensor in tensors.values():
            if tensor.key not in offsets and tensor.nbytes:
                offsets[tensor.key], layout[size] = size, tensor
                size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        homes = hashlib.sha256(
            json.dumps([str(file.absolute()) for file in (*self.sources, *self.homes)]).encode()
        ).hexdigest()
        stem = f"{self.label}-{homes[:16]}"
        path = self.cache_dir / "weights" / f"{stem}.{stamp(self.sources, _FORMAT, self.identity, offsets)[:16]}.data"
        for value, tensor in tensors.items():
            place = path.name, offsets.get(tensor.key, 0), tensor.nbytes
            value.const_value = ir.ExternalTensor(
                *place, tensor.dtype, shape=tensor.shape, name="", base_dir=path.parent
            )
        try:
            if not _is_whole(path, size):  # Asked before the lock, which a read-only disk would refuse.
                self._save(path, stem, layout, size)
            return Graph.of(model)
        except OSError as error:
            log.warning(
                "Cannot save the weights of %s in %s: %s. So they are converted at every start, and take %s MB of "
                "private memory. Set Options.cache_dir to a writable folder with that much free space.",
                *(self.label, path.parent, error.strerror, f"{size / 1e6:,.0f}"),
            )
        self._write(memory := io.BytesIO(), layout, size)
        data = np.frombuffer(memory.getbuffer(), np.uint8)
        held = {
            str(value.name): data[offsets.get(tensor.key, 0) :][: tensor.nbytes]
            .view(tensor.dtype.numpy())
            .reshape(tensor.shape.numpy())
            for value, tensor in tensors.items()
        }
        return Graph(ir.to_proto(model).SerializeToString(), held=held)

    def _save(self, path: Path, stem: str, layout: Mapping[int, Derived], size: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock, partial = path.with_name(f"{stem}.lock"), path.with_suffix(".partial")
        with FileLock(lock):
            if _is_whole(path, size):  # Another process wrote it meanwhile.
                return
            for old in set(path.parent.glob(f"{stem}.*")) - {lock}:
                with contextlib.suppress(OSError):  # Windows keeps a file that a running server has mapped.
                    old.unlink()
            if shutil.disk_usage(path.parent).free < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            try:
                with partial.open("wb") as file:
                    self._write(file, layout, size)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)

    def _write(self, file: BinaryIO, layout: Mapping[int, Derived], size: int) -> None:
        checksum = xxhash.xxh3_64()
        with tqdm(desc=f"Converting {self.label}", total=size, unit="B", unit_scale=True, mininterval=1) as progress:
            for tensor in layout.values():
                padding = np.zeros(-tensor.nbytes % _ALIGNMENT, np.uint8)
                for piece in (piece for pieces in (tensor.pieces(), [padding]) for piece in pieces):
                    data = piece.reshape(-1).view(np.uint8).data
                    checksum.update(data)
                    progress.update(file.write(data))
        file.write(checksum.digest())


def _copy(tensor: ir.ExternalTensor) -> Derived:
    key = f"{tensor.location}@{tensor.offset}+{tensor.nbytes}"
    return Derived(key, tensor.shape.numpy(), tensor.dtype, lambda: [numbers(tensor)])


def _is_whole(path: Path, size: int) -> bool:
    """It also brings the file into the system's cache, as the first step would have to."""
    with contextlib.suppress(OSError, ValueError):
        data = np.memmap(path, np.uint8, "r")
        return len(data) == size + _CHECKSUM and xxhash.xxh3_64_digest(data[:size].data) == data[size:].tobytes()
    return False
