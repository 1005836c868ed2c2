"""A graph that is ready for a session. Its weights stay in their own files."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from engine.config import Device
from engine.errors import StartupError


@dataclass(frozen=True)
class Target:
    """What a graph is built for."""

    device: Device
    precision: str
    int8: bool = False
    """Round the activations of quantized matrix products to int8. Only the CPU has such kernels."""


@dataclass(frozen=True)
class Graph:
    model: bytes
    folder: Path | None = None
    """The weight files' locations are relative to it."""
    files: tuple[Path, ...] = ()

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files) or len(self.model)

    @classmethod
    def of(cls, model: ir.Model) -> "Graph":
        """Serialize a model whose external tensors may lie in any files.

        ONNX Runtime refuses linked weight files, which is what a hub cache holds. So each link is resolved, and the
        locations are rewritten relative to the real files' common folder.
        """
        ends: dict[Path, int] = {}
        for tensor in _external_tensors(model):
            path = Path(tensor.base_dir, tensor.location)
            ends[path] = max(ends.get(path, 0), (tensor.offset or 0) + tensor.nbytes)
        for path, end in ends.items():
            if (size := path.stat().st_size) < end:
                raise StartupError(
                    f"{path} is truncated: it has {size:,} bytes and should have {end:,}. "
                    f"Delete {path.resolve()} and download it again."
                )
        real = {path: path.resolve() for path in ends}
        folder = Path(os.path.commonpath([path.parent for path in real.values()])) if real else None
        locations = {path: file.relative_to(folder).as_posix() for path, file in real.items() if folder}

        def moved(tensor: ir.ExternalTensor, name: str) -> ir.ExternalTensor:
            location = locations[Path(tensor.base_dir, tensor.location)]
            return ir.ExternalTensor(
                location, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=name
            )

        for graph in model.graphs():
            for name, value in graph.initializers.items():
                if isinstance(value.const_value, ir.ExternalTensor):
                    value.const_value = moved(value.const_value, name)
        for node, key, tensor in list(_external_attributes(model)):
            node.attributes[key] = ir.AttrTensor(key, moved(tensor, tensor.name or key))
        return cls(ir.to_proto(model).SerializeToString(), folder, tuple(real.values()))


def weight_files(model: ir.Model) -> list[str]:
    """The names of a model's weight files, relative to the model's own file."""
    return sorted({os.fspath(tensor.location) for tensor in _external_tensors(model)})


def _external_tensors(model: ir.Model) -> Iterator[ir.ExternalTensor]:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(value.const_value, ir.ExternalTensor):
                yield value.const_value
    yield from (tensor for _, _, tensor in _external_attributes(model))


def _external_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, str, ir.ExternalTensor]]:
    for node in model.graph.all_nodes():
        for key, attribute in node.attributes.items():
            if isinstance(attribute.value, ir.ExternalTensor):
                yield node, key, attribute.value
