"""The published export's decoder weights, under the names that they have in Google's checkpoint."""

import re

import onnx_ir as ir

from engine.models.gemma4.decoder import PREFIX
from engine.weights.export import Export
from engine.weights.matrix import Matrix, Tensor


class ExportedWeights:
    def __init__(self, export: Export, layers: int) -> None:
        self._export, self._layers = export, layers

    @property
    def dtype(self) -> ir.DataType:
        return self.matrix("lm_head.weight").dtype

    def vector(self, name: str) -> Tensor:
        name = re.sub(r"self_attn\.(._norm)", r"attn.\1.layernorm", name.removeprefix(PREFIX))
        final = f"layers.{self._layers}.final_norm_layernorm.weight"
        return self._export.vector(f"model.{final if name == 'norm.weight' else name}")

    def matrix(self, name: str) -> Matrix:
        match name.removeprefix(PREFIX).split(".")[:-1]:
            case ["layers", i, "mlp", "gate_proj" | "up_proj" as which]:
                both = self._export.matrix(f"/model/layers.{i}/mlp/gate_up_proj")
                half = both.outputs // 2
                return both.part(range(half) if which == "gate_proj" else range(half, 2 * half))
            case ["layers", i, module, which]:
                return self._export.matrix(f"/model/layers.{i}/{module.removeprefix('self_')}/{which}")
            case ["layers", i, which]:
                return self._export.matrix(f"/model/layers.{i}/per_layer/{which}")
            case ["per_layer_model_projection"]:
                return self._export.matrix("/model/per_layer_projection")
        return self._export.matrix(f"/{name.removesuffix('.weight')}")
