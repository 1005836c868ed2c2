"""The SigLIP vision transformer, without its pooling head."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from engine.layers.builder import FLOAT, MICROSOFT, Builder, Value
from engine.weights.converted import Converted


@dataclass(frozen=True)
class Siglip:
    """config.json's vision_config, with SigLIP's defaults."""

    IMPLEMENTED: ClassVar = {"hidden_act": ("gelu_pytorch_tanh",), "num_channels": (3,)}

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "Siglip":
        return cls(**{field.name: config[field.name] for field in fields(cls) if field.name in config})

    @property
    def side(self) -> int:
        """Patches along an edge."""
        return self.image_size // self.patch_size

    def build(self, b: Builder, weights: Converted, prefix: str) -> Value:
        """From the input `pixel_values`, [1, 3, image size, image size], to [1, patches, hidden size], row by row."""

        def vector(name: str) -> Value:
            return b.weight(weights.vector(prefix + name))

        def norm(name: str, x: Value) -> Value:
            gain, bias = vector(f"{name}.weight"), vector(f"{name}.bias")
            return b.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=float(self.layer_norm_eps))

        def linear(name: str, x: Value) -> Value:
            return b.add(b.linear(x, weights.matrix(f"{prefix}{name}.weight")), vector(f"{name}.bias"))

        # The patch convolution is written as a product, which needs no cuDNN.
        x = b.linear(self._patches(b), weights.dense(f"{prefix}embeddings.patch_embedding.weight"))
        x = b.add(b.add(x, vector("embeddings.patch_embedding.bias")), vector("embeddings.position_embedding.weight"))
        for layer in (f"encoder.layers.{i}" for i in range(self.num_hidden_layers)):
            y = norm(f"{layer}.layer_norm1", x)
            q, k, v = (linear(f"{layer}.self_attn.{which}_proj", y) for which in "qkv")
            y = b.op("MultiHeadAttention", q, k, v, domain=MICROSOFT, num_heads=self.num_attention_heads)
            x = b.add(x, linear(f"{layer}.self_attn.out_proj", y))
            y = b.gelu(linear(f"{layer}.mlp.fc1", norm(f"{layer}.layer_norm2", x)))
            x = b.add(x, linear(f"{layer}.mlp.fc2", y))
        return norm("post_layernorm", x)

    def squares(self, b: Builder, x: Value, edge: int) -> Value:
        """Group `build`'s patches into squares of `edge` by `edge`: [1, squares, edge * edge, hidden size]."""
        count = self.side // edge
        x = b.op("Transpose", b.reshape(x, count, edge, count, edge * self.hidden_size), perm=[0, 2, 1, 3])
        return b.reshape(x, 1, count**2, edge**2, self.hidden_size)

    def _patches(self, b: Builder) -> Value:
        """[1, patches, 3 * patch size * patch size]"""
        side, patch = self.side, self.patch_size
        x = b.input("pixel_values", FLOAT, [1, 3, self.image_size, self.image_size])
        if self.image_size % patch:
            x = b.op("Slice", x, b.constant([0, 0]), b.constant([side * patch] * 2), b.constant([2, 3]))
        x = b.op("Transpose", b.reshape(x, 3, side, patch, side, patch), perm=[1, 3, 0, 2, 4])
        return b.cast(b.reshape(x, 1, side**2, -1), FLOAT, b.dtype)
