"""Gemma 4's decoder with random weights. Its answers are noise, but its shapes, and so its time, are E2B's."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from engine.layers.builder import FLOAT, INT64, Builder
from engine.layers.chain import chain_kernels
from engine.models.gemma4.decoder import PREFIX, Gemma4TextConfig, build
from engine.runner.model_runner import TunedDecoder
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.runtime.session import Executable
from engine.weights.converted import PRECISIONS
from engine.weights.matrix import Matrix, Operands, Quantized, Tensor
from engine.weights.quantize import BLOCK
from engine.weights.stamps import Contents
from engine.weights.store import Store

TOKENS = 256
"""The ids that its embedder knows."""
_E2B = {
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
    "hidden_size": 1536,
    "hidden_size_per_layer_input": 256,
    "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
    "num_kv_shared_layers": 20,
    "num_attention_heads": 8,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "global_head_dim": 512,
    "sliding_window": 512,
    "rope_parameters": {
        "sliding_attention": {},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
    "rms_norm_eps": 1e-6,
    "final_logit_softcapping": 30,
}
_SMALL = {
    "vocab_size": 16384,
    "hidden_size": 256,
    "hidden_size_per_layer_input": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
_SPREAD = 0.29  # Of a random code, as a share of its range.


@dataclass(frozen=True)
class DummyWeights:
    """The small one keeps E2B's heads and window, which decide a GPU's kernels."""

    dtype: ir.DataType
    small: bool = False
    symmetric: bool = False
    bits: int = 4

    @classmethod
    def of(cls, target: Target, small: bool = False) -> "DummyWeights":
        dtype, bits = PRECISIONS[target.precision]
        assert bits
        return cls(dtype, small, target.symmetric, bits)

    @property
    def config(self) -> Gemma4TextConfig:
        return Gemma4TextConfig.read(_E2B | (_SMALL if self.small else {}))

    def embedder(self) -> Executable:
        b, config, random = Builder(), self.config, np.random.default_rng(0)
        per_layer = len(config.layer_types), config.hidden_size_per_layer_input
        for name, shape in (("inputs_embeds", (config.hidden_size,)), ("per_layer_inputs", per_layer)):
            table = b.weight(ir.tensor(random.standard_normal((TOKENS, *shape), np.float32)))
            b.output(name, b.op("Gather", table, b.input("input_ids", INT64, [1, "tokens"])), FLOAT)
        return Executable("embed_tokens", b.finish(), CPU_FP32)

    def decoder(self, target: Target, folder: Path) -> TunedDecoder:
        """Its weights are written to `folder`."""
        written = build(self.config, self, target)
        chain_kernels(written.model.graph)
        kinds = {"small": self.small, "symmetric": self.symmetric, "packed": target.kernels}
        label = "-".join(["dummy", target.precision, *(name for name, used in kinds.items() if used)])
        graph = replace(Store(folder, label, [], Contents(folder)).graph(written.model), kernels=target.kernels)
        return TunedDecoder("decoder", graph, target, self.config.vocab_size, written.spec)

    def vector(self, name: str) -> Tensor:
        config, (head, _) = self.config, self._layer(name)
        kinds = {
            "layer_scalar": (1, 0.75),
            "q_norm.weight": (head, 0.25),  # Attention has no scale of its own.
            "k_norm.weight": (head, 0.25),
            "projection_norm.weight": (config.hidden_size_per_layer_input, 1),
        }
        size, value = next((kinds[end] for end in kinds if name.endswith(end)), (config.hidden_size, 1))
        return ir.tensor(np.full(size, value, np.float32))

    def matrix(self, name: str) -> Matrix:
        config, (head, mlp) = self.config, self._layer(name)
        hidden, per_layer, heads = config.hidden_size, config.hidden_size_per_layer_input, config.num_attention_heads
        inputs, outputs = {
            "q_proj": (hidden, heads * head),
            "k_proj": (hidden, head),
            "v_proj": (hidden, head),
            "o_proj": (heads * head, hidden),
            "gate_proj": (hidden, mlp),
            "up_proj": (hidden, mlp),
            "down_proj": (mlp, hidden),
            "per_layer_input_gate": (hidden, per_layer),
            "per_layer_projection": (per_layer, hidden),
            "per_layer_model_projection": (hidden, len(config.layer_types) * per_layer),
            "lm_head": (hidden, config.vocab_size),
        }[name.split(".")[-2]]
        # At full size, equal shapes share their bytes on the disk. The GPU still holds a copy for each.
        key, blocks = name if self.small else f"{inputs}x{outputs}", inputs // BLOCK

        def read(some: range) -> Operands:
            """A row is the same in whichever range it is read."""
            random, words = np.random.PCG64(zlib.crc32(key.encode())), inputs * self.bits // 64
            codes = random.advance(some.start * words).random_raw((len(some), words)).view(np.uint8)
            zeros = np.full((len(some), (blocks * self.bits + 7) // 8), 0x87, np.uint8)
            scales = np.full((len(some), blocks), inputs**-0.5 / (_SPREAD * 2**self.bits), np.float16)
            return codes, scales, None if self.symmetric else zeros

        return Quantized(key, inputs, outputs, self.bits, BLOCK, self.dtype, read, symmetric=self.symmetric)

    def _layer(self, name: str) -> tuple[int, int]:
        """The head size and the MLP's width in the layer that `name` belongs to."""
        config, (first, *rest) = self.config, name.removeprefix(PREFIX).split(".")
        index = int(rest[0]) if first == "layers" else 0
        shares = index >= len(config.layer_types) - config.num_kv_shared_layers
        return config.attention(config.layer_types[index]).head_size, config.hidden_size * (8 if shares else 4)
