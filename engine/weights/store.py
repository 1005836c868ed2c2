"""Keeps a graph's weights in the cache folder, where sessions then map them.

Derived tensors share one file. Its name stands for its sources and contents, it appears whole or not at all, and it
ends in its own checksum. So an entry that is stale, half-written or damaged is simply made again.

A session never maps a file of the user's own, since writing to that file would change the loaded model or crash it.
"""

import contextlib
import errno
import io
import json
import logging
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx_ir as ir
import xxhash
from filelock import FileLock
from tqdm import tqdm

from engine.cache_files import OWNER_ONLY, any_private, write_whole
from engine.runtime.graph import Graph, check_whole, external_attributes, map_file
from engine.weights.matrix import Derived, numbers
from engine.weights.stamps import Contents, key_of, stamp

log = logging.getLogger(__name__)

_FORMAT = 3
_ALIGNMENT = 64
_HUGE_PAGE = 2 << 20
"""Linux caches a new file in pages as large as its aligned writes."""
_CHECKSUM = xxhash.xxh3_64().digest_size


@dataclass(frozen=True)
class Store:
    cache_dir: Path
    label: str
    """Tells this entry from the others of the same sources."""
    sources: Sequence[Path]
    contents: Contents
    identity: str = ""
    """What else the tensors depend on."""
    scratch: Path | None = None
    """For a graph that is needed only briefly: what the cache folder lacks is put here."""

    def graph(self, model: ir.Model) -> Graph:
        values = [value for graph in model.graphs() for value in graph.initializers.values()]
        if not any(isinstance(value.const_value, Derived) for value in values):
            if all(map(self.contents.trusts, check_whole(model))):  # An adapter may be a source, and not be mapped.
                return Graph.of(model)
            with contextlib.suppress(OSError):  # Without room for copies, the weights end up in memory, below.
                return Graph.of(model, self.stable_files())
        for node, key, stored in list(external_attributes(model)):
            node.attributes[key] = ir.AttrTensor(key, ir.tensor(numbers(stored), name=stored.name))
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
        self._hide_if_private()
        path = self._entry(self.label, "data", self.identity, offsets)
        if self.scratch and not _is_whole(path, size):
            return replace(self, cache_dir=self.scratch, scratch=None).graph(model)
        self._note_use(path)
        for value, tensor in tensors.items():
            place = path.name, offsets.get(tensor.key, 0), tensor.nbytes
            value.const_value = ir.ExternalTensor(
                *place, tensor.dtype, shape=tensor.shape, name="", base_dir=path.parent
            )
        try:
            if not _is_whole(path, size):  # Asked before the lock, which a read-only disk would refuse.
                self._save(path, layout, size)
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

    def stable_files(self) -> dict[Path, Path]:
        """For each source, a file with its content that nobody writes to: the hub cache's own, or a copy.

        The copies lie as the sources do, in a folder of their own. Raises OSError if they cannot be saved.
        """
        if all(map(self.contents.trusts, self.sources)):
            return {source: source for source in self.sources}
        self._hide_if_private()
        folder, common = self._entry("copy", "files"), os.path.commonpath([file.parent for file in self.sources])
        copies = {source: folder / source.relative_to(common) for source in self.sources}

        def lacking() -> list[Path]:
            return [source for source, copy in copies.items() if not self.contents.is_copy(copy, source)]

        if self.scratch and lacking():
            return replace(self, cache_dir=self.scratch, scratch=None).stable_files()
        self._note_use(folder)
        if lacking():
            with self._replacing_older(folder):
                for source in lacking():  # Another process may have made them meanwhile.
                    log.info(
                        "Copying %s to the cache folder, "
                        "so that changes to the original cannot affect the running model.",
                        source,
                    )
                    with source.open("rb") as original, self._writing(copies[source], source.stat().st_size) as copy:
                        shutil.copyfileobj(original, copy)
        return copies

    @cached_property
    def _home(self) -> str:
        """An entry replaces the older ones with the same label and home."""
        return key_of(*(str(file.absolute()) for file in self.sources))[:16]

    def _entry(self, label: str, suffix: str, *settings: object) -> Path:
        version = stamp(self.sources, _FORMAT, self.contents.digests(self.sources), *settings)
        return self.cache_dir / "weights" / f"{label}-{self._home}.{version[:16]}.{suffix}"

    def _note_use(self, entry: Path) -> None:
        if self.contents.owner and not self.scratch:
            note = owner_note(self.cache_dir, entry.name.partition(".")[0])
            with contextlib.suppress(OSError), write_whole(note, private=True) as file:
                file.write(json.dumps(self.contents.owner).encode())

    def _hide_if_private(self) -> None:
        """The sources may have been open to all when their entries were made."""
        if not any_private(self.sources):
            return
        for entry in self.cache_dir.glob(f"weights/*-{self._home}.*"):
            for file in filter(Path.is_file, [entry, *entry.rglob("*")]):
                with contextlib.suppress(OSError):
                    if file.stat().st_mode & 0o077:
                        file.chmod(OWNER_ONLY)

    @contextlib.contextmanager
    def _replacing_older(self, entry: Path) -> Iterator[None]:
        """Holds the entry's lock."""
        entry.parent.mkdir(parents=True, exist_ok=True)
        stem = entry.name.partition(".")[0]
        lock = entry.with_name(f"{stem}.lock")
        with FileLock(lock):
            for old in {*entry.parent.glob(f"{stem}.*"), *entry.rglob("*.partial")} - {lock, entry}:
                with contextlib.suppress(OSError):  # Windows keeps a file that a running server has mapped.
                    if old.is_dir():
                        shutil.rmtree(old)
                    else:
                        old.unlink()
            yield

    @contextlib.contextmanager
    def _writing(self, path: Path, size: int) -> Iterator[BinaryIO]:
        path.unlink(missing_ok=True)
        if shutil.disk_usage(self.cache_dir / "weights").free < size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        with write_whole(path, any_private(self.sources)) as file:
            yield file
            self.contents.check_unchanged()  # Or other weights would be kept under the name of these.

    def _save(self, path: Path, layout: Mapping[int, Derived], size: int) -> None:
        with self._replacing_older(path):
            if not _is_whole(path, size):  # Another process may have written it meanwhile.
                with self._writing(path, size) as file:
                    self._write(file, layout, size)

    def _write(self, file: BinaryIO, layout: Mapping[int, Derived], size: int) -> None:
        checksum, pending = xxhash.xxh3_64(), bytearray()
        with tqdm(desc=f"Converting {self.label}", total=size, unit="B", unit_scale=True, mininterval=1) as progress:
            for tensor in layout.values():
                padding = np.zeros(-tensor.nbytes % _ALIGNMENT, np.uint8)
                for piece in (piece for pieces in (tensor.pieces(), [padding]) for piece in pieces):
                    data = piece.reshape(-1).view(np.uint8).data
                    checksum.update(data)
                    pending += data
                    if whole := len(pending) // _HUGE_PAGE * _HUGE_PAGE:
                        file.write(memoryview(pending)[:whole])
                        del pending[:whole]
                    progress.update(len(data))
        file.write(pending + checksum.digest())


def owner_note(cache_dir: Path, stem: str) -> Path:
    """It names the model that an entry belongs to, and is written again at each load."""
    return cache_dir / "owners" / f"{stem}.json"


def _copy(tensor: ir.ExternalTensor) -> Derived:
    key = f"{tensor.location}@{tensor.offset}+{tensor.nbytes}"
    return Derived(key, tensor.shape.numpy(), tensor.dtype, lambda: [numbers(tensor)])


def _is_whole(path: Path, size: int) -> bool:
    """It also brings the file into the system's cache, as the first step would have to."""
    with contextlib.suppress(OSError, ValueError):
        data = memoryview(map_file(path))
        return len(data) == size + _CHECKSUM and xxhash.xxh3_64_digest(data[:size]) == data[size:]
    return False
