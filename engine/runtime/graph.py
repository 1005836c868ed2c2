"""A graph that is ready for a session. Its weights stay in their own files."""

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.cache_files import replace_damaged
from engine.errors import StartupError
from engine.kernels import DOMAIN, Kernels

INT8_ACTIVATIONS = 4
"""MatMulNBits' `accuracy_level` that rounds its input to int8, block by block."""
SPARSELY_READ = "sparsely_read"
"""Marks a table in its value's `meta`. In huge pages, each row that is read would keep megabytes in memory."""


class Extent(NamedTuple):
    """Where a weight lies."""

    file: Path
    start: int
    size: int


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path | None = None
    """The weight files' locations are relative to it."""
    extents: tuple[Extent, ...] = ()
    packed: Mapping[str, tuple[Extent, tuple[int, ...]]] = field(default_factory=dict)
    """The matrices among them that only our operators read, by name, with their shapes."""
    held: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """Weights that no file holds, by name."""
    kernels: Kernels | None = None
    """Set if any node is one of our operators."""
    half_attention: tuple[int, int] | None = None
    """The heads and their size, if it is an encoder with fused attention in float16."""

    @property
    def weight_bytes(self) -> int:
        external = sum(extent.size for extent in self.extents) + sum(x.nbytes for x in self.held.values())
        return external or len(self.model)

    def map_packed(self) -> dict[str, NDArray[np.uint8]]:
        """Views of one mapping. ONNX Runtime would map each matrix apart, which leaves little room for huge pages."""
        files = {file: map_file(file) for file in {extent.file for extent, _ in self.packed.values()}}
        return {
            name: np.frombuffer(files[file], np.uint8, size, start).reshape(shape)
            for name, ((file, start, size), shape) in self.packed.items()
        }

    @classmethod
    def of(cls, model: ir.Model, copies: Mapping[Path, Path] = {}) -> "Graph":
        """Serialize a model whose external tensors may lie in any files. `copies` are read in place of those files.

        ONNX Runtime refuses linked weight files, which is what a hub cache holds. So each link is resolved, and the
        locations are rewritten relative to the real files' common folder.
        """
        real = {path: copies.get(path, path).resolve() for path in check_whole(model)}
        folder = Path(os.path.commonpath([path.parent for path in real.values()])) if real else None
        locations = {path: file.relative_to(folder).as_posix() for path, file in real.items() if folder}

        def extent(tensor: ir.ExternalTensor) -> Extent:
            return Extent(real[Path(tensor.base_dir, tensor.location)], tensor.offset or 0, tensor.nbytes)

        extents = tuple(map(extent, _external_tensors(model)))
        packed = {name: (extent(tensor), tensor.shape.numpy()) for name, tensor in _packed_tensors(model.graph)}

        def moved(tensor: ir.ExternalTensor, name: str) -> ir.ExternalTensor:
            location = locations[Path(tensor.base_dir, tensor.location)]
            return ir.ExternalTensor(
                location, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=name
            )

        for graph in model.graphs():
            for name, value in graph.initializers.items():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = moved(value.const_value, name)
        for node, key, tensor in list(external_attributes(model)):
            node.attributes[key] = ir.AttrTensor(key, moved(tensor, tensor.name or key))
        return cls(ir.to_proto(model).SerializeToString(), folder, extents, packed)


def map_file(path: Path) -> mmap.mmap:
    """Read-only. Linux is asked for huge pages, with which a step reads its weights up to a tenth sooner."""
    with path.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapped.madvise(mmap.MADV_HUGEPAGE)
    return mapped


def check_whole(model: ir.Model) -> list[Path]:
    """Its weight files, once each is seen to be long enough."""
    ends: dict[Path, int] = {}
    for tensor in _external_tensors(model):
        path = Path(tensor.base_dir, tensor.location)
        ends[path] = max(ends.get(path, 0), (tensor.offset or 0) + tensor.nbytes)
    for path, end in ends.items():
        if (size := path.stat().st_size) < end:
            raise StartupError(
                f"{path} is truncated: it has {size:,} bytes and should have {end:,}. {replace_damaged(path)}"
            )
    return list(ends)


def weight_files(model: ir.Model) -> list[str]:
    """The names of a model's weight files, relative to the model's own file."""
    return sorted({os.fspath(tensor.location) for tensor in _external_tensors(model)})


def _packed_tensors(graph: ir.Graph) -> Iterator[tuple[str, ir.ExternalTensor]]:
    for name, value in graph.initializers.items():
        ours = {node.domain for node in value.consumers()} == {DOMAIN} and SPARSELY_READ not in value.meta
        if ours and isinstance(tensor := value.const_value, ir.ExternalTensor) and tensor.dtype == ir.DataType.UINT8:
            yield name, tensor


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value.const_value
    yield from (tensor for _, _, tensor in external_attributes(model))


def external_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, str, ir.ExternalTensor]]:
    for node in model.graph.all_nodes():
        for key, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                yield node, key, attribute.value
