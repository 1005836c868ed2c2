"""Where a pooling model's graph comes from: our BERT over its weights, or its ONNX export."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.config import Component, Options
from engine.errors import StartupError
from engine.layers.builder import FLOAT, Builder
from engine.layers.published import swap_matmuls
from engine.layers.split_attention import split_attention
from engine.models.bert.encoder import BERT_TYPES, PREFIXES, WORDS, AnyEncoder, Bert
from engine.models.family import Candidate, Family, exact
from engine.pooling.files import PoolingFiles, read_pooler
from engine.pooling.pooler import Pooler
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.weights.checkpoint import Checkpoint
from engine.weights.converted import Converted
from engine.weights.export import Export, UnknownLayout
from engine.weights.matrix import Quantized, Tensor, numbers
from engine.weights.packing import packed

EXAMPLES = {"embedding": "sentence-transformers/all-MiniLM-L6-v2", "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2"}
_OUTPUTS = {
    "embedding": ("sentence_embedding", "last_hidden_state", "token_embeddings"),
    "rerank": ("logits",),
}


class _ExportedWeights(Checkpoint):
    """A float32 export's weights, read as the checkpoint that it was made from."""

    def __init__(self, model: ir.Model) -> None:
        self._tensors: dict[str, tuple[Tensor, bool]] = {}
        for name, value in model.graph.initializers.items():
            if (tensor := value.const_value) is not None and tensor.dtype == FLOAT:
                self._tensors[name] = tensor, False
        self.matmuls = [node for node in model.graph if self._is_matmul(node)]
        for node in self.matmuls:
            # An export transposes a matmul's weight and drops its name, but the bias that follows keeps its own.
            weight = _name(node.inputs[1])
            self._tensors[weight] = self._tensors[weight][0], True
            added = (_name(value) for after in node.successors() if after.op_type == "Add" for value in after.inputs)
            for bias in (name for name in added if name.endswith(".bias")):
                self._tensors[f"{bias.removesuffix('bias')}weight"] = self._tensors[weight]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise UnknownLayout(f"the export has no tensor {name}")
        tensor, transposed = self._tensors[name]
        return tuple(tensor.shape.numpy())[:: -1 if transposed else 1]

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        tensor, transposed = self._tensors[name]
        whole = numbers(tensor).T if transposed else numbers(tensor)
        return np.ascontiguousarray(whole if rows is None else whole[rows.start : rows.stop])

    def _is_matmul(self, node: ir.Node) -> bool:
        return node.op_type == "MatMul" and (name := _name(node.inputs[1])) in self and len(self.shape(name)) == 2


class PoolingFamily(Family):
    """BERT and RoBERTa in any form, and the ONNX export of any other encoder."""

    files: PoolingFiles

    def __init__(self, component: Component, files: PoolingFiles, config: Mapping[str, Any], options: Options) -> None:
        self._config = config
        super().__init__(files, options, str(self._config.get("model_type")))
        self.component = component
        self._safetensors = files.safetensors() if self.architecture in BERT_TYPES else []
        self._in_safetensors = bool(self._safetensors)
        self._exports: dict[str, Export] = {}
        if component == "embedding" and "ForSequenceClassification" in str(self._config.get("architectures")):
            raise self._wrong_kind()

    @property
    def components(self) -> Sequence[Component]:
        return [self.component]

    def candidates(self, component: Component, device: Device) -> list[Candidate]:
        return [Candidate(component, target) for target in self._targets(device)]

    def reference(self, candidate: Candidate) -> Candidate:
        """The full weights, unless the user has chosen ones that are known to be coarser."""
        target = candidate.target
        if target == exact(target):
            return candidate
        faithful = self.converts(target) and not target.precision.startswith("q4")
        return Candidate(self.component, CPU_FP32 if faithful else exact(target))

    def _targets(self, device: Device) -> list[Target]:
        """The chat model's precision counts only if it is fp32: fewer bits there must not spoil an index."""
        precision = self.options.config.precision.get(self.component, "auto")
        if precision in ("bf16", "q2f16"):
            raise StartupError(f"precision.{self.component} is {precision}. Use quantized, fp32 or fp16.")
        if precision != "auto":
            return self.target(device, precision).fallbacks()
        full = Target(device, "fp32")
        if self.options.precision == "fp32":
            return [full]
        if (quantized := self.target(device, "quantized")).kernels:  # The stock 8-bit ones are no faster than float32.
            return [quantized, full]
        if device.prefers_half and self.is_bert:  # Other exports may overflow fp16.
            return [Target(device, "fp16"), full]
        return [full]

    @cached_property
    def is_bert(self) -> bool:
        """Whether we write its graph. An export that pools by itself may hold layers that no file tells us of."""
        if self._in_safetensors or self.architecture not in BERT_TYPES or not self._export_name("fp32"):
            return self._in_safetensors
        model = self._export("fp32").model(CPU_FP32)
        weights = _ExportedWeights(model)
        named = (WORDS, "encoder.layer.0.output.dense.weight")
        return not _pools(model) and all(weights.prefix(name, *PREFIXES) + name in weights for name in named)

    def converts(self, target: Target) -> bool:
        """Whether the target's weights are made here from the full ones, and not published as they are."""
        ours = target.precision == "quantized" and target.kernels and self._export_name("fp32")
        return self._in_safetensors or (target.precision != "fp32" and (self.is_bert or bool(ours)))

    def sources(self, component: Component, target: Target) -> list[Path]:
        if self._in_safetensors:
            return self.files.fetch(self._safetensors)
        return self._export_for(target).files

    def pooler(self, target: Target) -> Pooler:
        """It does nothing if the graph already gives one row for a whole text."""
        exported = not self._in_safetensors and _pools(self._export_for(target).model(target))
        return Pooler() if exported or self.component == "rerank" else read_pooler(self.files)

    def model(self, component: Component, target: Target) -> ir.Model:
        scores, converts = self.component == "rerank", self.converts(target)
        if self._in_safetensors:
            checkpoint = Checkpoint(self.sources(component, target))
            if scores and not any(f"classifier.{name}" in checkpoint for name in ("weight", "out_proj.weight")):
                raise self._wrong_kind()
            return Bert.read(self._config).build(checkpoint, target, scores)
        model = self._export_for(target).model(target)
        outputs = {output.name: output for output in model.graph.outputs}
        if not (wanted := [outputs[name] for name in _OUTPUTS[self.component] if name in outputs]):
            raise self._wrong_kind()
        if converts and self.is_bert:
            return Bert.read(self._config).build(_ExportedWeights(model), target, scores)
        model.graph.outputs.clear()
        model.graph.outputs.append(wanted[0])
        if target.device.plain_attention:
            split_attention(model, AnyEncoder.read(self._config).largest_run(target.device), target.device)
        if target.kernels:
            if converts:
                _quantize_matmuls(model, target)
            swap_matmuls(model, target.kernels)  # It also sorts the nodes, and drops the weights that are left over.
        return model

    def _export_name(self, precision: str) -> str | None:
        stem = "model" if precision == "fp32" else f"model_{precision}"
        return next(filter(self.files.has, (f"onnx/{stem}.onnx", f"{stem}.onnx")), None)

    def _export_for(self, target: Target) -> Export:
        return self._export("fp32" if self.converts(target) else target.precision)

    def _export(self, precision: str) -> Export:
        if precision not in self._exports:
            if not (name := self._export_name(precision)):
                raise StartupError(
                    f"{self.files.name} has no ONNX export in {precision}, nor is it a model of the types "
                    f"{', '.join(BERT_TYPES)} in safetensors. Choose an export of it, or set "
                    f"precision.{self.component} in engine_config.json to one that it has."
                )
            export = self._exports[precision] = Export(self.files.fetch([name])[0])
            self.files.fetch([str(PurePosixPath(name).with_name(file)) for file in export.weight_files])
        return self._exports[precision]

    def _wrong_kind(self) -> StartupError:
        return StartupError(
            f"{self.files.name} is not made for {self.files.variable}. Choose a model like {EXAMPLES[self.component]}."
        )


def _quantize_matmuls(model: ir.Model, target: Target) -> None:
    """Give our kernels each float32 matmul with a stored weight, quantized."""
    b, weights = Builder(FLOAT, target.kernels, model), _ExportedWeights(model)
    for node in weights.matmuls:
        matrix, (old,) = Converted.for_encoder(weights, target).matrix(_name(node.inputs[1])), node.outputs
        tiles = packed(matrix)
        assert tiles and isinstance(matrix, Quantized)
        shape = {"bits": matrix.bits, "widths": [matrix.outputs], "symmetric": int(matrix.symmetric)}
        (y,) = b.kernel("Linear", node.inputs[0], None, None, None, b.weight(tiles), outputs=1, **shape)
        y.type, y.shape = old.type, old.shape
        old.replace_all_uses_with(y, replace_graph_outputs=True)
        model.graph.remove(node, safe=True)
        y.name = old.name


def _pools(model: ir.Model) -> bool:
    return any(output.name == "sentence_embedding" for output in model.graph.outputs)


def _name(value: ir.Value | None) -> str:
    return (value and value.name) or ""
