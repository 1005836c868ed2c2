"""Gemma 4's vision encoder, as a graph over one picture's real patches."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.inputs.multimodal import Encoder
from engine.layers.attention.cpu import LARGEST_HEAD
from engine.layers.builder import FLOAT, INT64, MICROSOFT, Value
from engine.model_config import Config, Unimplemented
from engine.models.gemma4.clipped import EncoderBuilder
from engine.models.gemma4.vision import largest_picture
from engine.runtime.devices.base import Target
from engine.weights.converted import Converted

_PREFIX = "model.vision_tower."


class _Rotation(Config):
    rope_type: Literal["default", "axial"] = "axial"
    rope_theta: float = 100


class VisionTower(Config):
    """config.json's vision_config, with transformers' defaults."""

    hidden_size: int = 768
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    num_key_value_heads: int = 12
    head_dim: int = 64
    patch_size: int = 16
    pooling_kernel_size: int = 3
    position_embedding_size: int = 10240
    rms_norm_eps: float = 1e-6
    rope_parameters: _Rotation = _Rotation()
    use_clipped_linears: bool = False
    standardize: Literal[False] = False
    attention_bias: Literal[False] = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"

    def model_post_init(self, context: object) -> None:
        if self.num_key_value_heads != self.num_attention_heads:
            raise Unimplemented("vision_config.num_key_value_heads", self.num_key_value_heads)

    def build(self, weights: Converted, target: Target) -> tuple[EncoderBuilder, Value]:
        b = EncoderBuilder(target, weights, _PREFIX, self.rms_norm_eps, self.use_clipped_linears)
        width = self.hidden_size
        x = b.cast(b.input("patches", FLOAT, [1, "patches", 3 * self.patch_size**2]), FLOAT, b.dtype)
        x = b.linear(x, weights.dense(f"{_PREFIX}patch_embedder.input_proj.weight"))
        for axis in (0, 1):
            x = b.add(x, b.op("Gather", self._positions(b, axis), b.input(f"places.{axis}", INT64, [1, "patches"])))
        for layer in (f"encoder.layers.{i}" for i in range(self.num_hidden_layers)):
            y = self._attend(b, x, f"{layer}.input_layernorm", f"{layer}.self_attn")
            x = b.norm(y, b.gain(f"{layer}.post_attention_layernorm"), residual=x)
            y = b.clipped_mlp(x, f"{layer}.mlp", f"{layer}.pre_feedforward_layernorm")
            x = b.norm(y, b.gain(f"{layer}.post_feedforward_layernorm"), residual=x)
        pooled = self.pooling_kernel_size**2
        x = b.op("MatMul", b.constant([1 / pooled] * pooled), b.reshape(x, 1, -1, pooled, width))
        # The model multiplies by sqrt(width) here, which overflows fp16. Before a norm, that only changes its epsilon.
        b.epsilon /= width
        return b, b.embedded(x, width, "model.embed_vision")

    def _positions(self, b: EncoderBuilder, axis: int) -> Value:
        name = f"{_PREFIX}patch_embedder.position_embedding_table"
        shape = self.position_embedding_size, self.hidden_size
        return b.made(f"{name}[{axis}]", shape, lambda: b.weights.checkpoint.read(name, range(axis, axis + 1)))

    def _attend(self, b: EncoderBuilder, x: Value, norm: str, module: str) -> Value:
        size, heads = self.head_dim, self.num_attention_heads

        def reordered(weight: NDArray[Any]) -> NDArray[Any]:
            """A head turns in two halves, by x and by y. With its middle quarters swapped, it turns as one."""
            return weight.reshape(-1, 2, 2, size // 4, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)

        names = [f"{module}.{which}_proj" for which in "qkv"]
        qkv = b.clipped(x, *names, norm=norm, changes=dict.fromkeys(names[:2], reordered))
        gains = [*(b.vector(f"{module}.{which}_norm.weight", reordered) for which in "qk"), b.constant([1.0] * size)]
        angles = [b.input(name, b.dtype, ["patches", size // 2]) for name in ("cos", "sin")]
        if b.kernels and size <= LARGEST_HEAD:
            (y,) = b.kernel("EncoderAttention", *qkv, *angles, *gains, size=size, scale=1.0, epsilon=b.epsilon)
        else:
            *qk, v = (b.norm(part, gain, heads=heads) for part, gain in zip(qkv, gains, strict=True))
            rows = b.weight(ir.tensor(np.zeros(1, np.int64)))  # One position means that they count on from it.
            q, k = (b.op("RotaryEmbedding", part, rows, *angles, domain=MICROSOFT, interleaved=0) for part in qk)
            y = b.encoder_attention([q, k, v], size, 1, largest_picture(heads, self.pooling_kernel_size))
        return b.clipped(y, f"{module}.o_proj")[0]


@dataclass(frozen=True)
class VisionSession:
    """Takes the inputs of the published encoder."""

    tower: VisionTower
    session: Encoder

    def run(self, feed: Feed) -> NDArray[Any]:
        tower, places = self.tower, feed["pixel_position_ids"][0]
        real = np.flatnonzero(places[:, 0] >= 0)
        # Attention minds no order, so the patches of each token are put side by side.
        order = real[np.lexsort(places[real].T // tower.pooling_kernel_size)]
        half = tower.head_dim // 2
        frequencies = (tower.rope_parameters.rope_theta ** -(np.arange(0, half, 2) / half)).astype(np.float32)
        turned = (places[order, :, None].astype(np.float32) * frequencies).reshape(len(order), -1)
        given = {"patches": 2 * feed["pixel_values"][:, order] - 1, "cos": np.cos(turned), "sin": np.sin(turned)}
        return self.session.run(given | {f"places.{axis}": places[None, order, axis] for axis in (0, 1)})
