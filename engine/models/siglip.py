"""The SigLIP vision transformer, without its pooling head."""

from typing import Literal

from engine.layers.attention.cpu import LARGEST_HEAD
from engine.layers.builder import FLOAT, Value
from engine.layers.encoder_attention import LargestRun
from engine.layers.model import Activation, ModelBuilder
from engine.model_config import Config
from engine.weights.converted import Converted


class Siglip(Config):
    """config.json's vision_config, with SigLIP's defaults."""

    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    image_size: int = 224
    patch_size: int = 16
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    num_channels: Literal[3] = 3

    @property
    def side(self) -> int:
        """Patches along an edge."""
        return self.image_size // self.patch_size

    def build(self, b: ModelBuilder, weights: Converted, prefix: str) -> Value:
        """From the input `pixel_values`, [1, 3, image size, image size], to [1, patches, hidden size], row by row."""
        # The patch convolution is written as a matmul, so a GPU needs no convolution library.
        x = b.linear(self._patches(b), weights.dense(f"{prefix}embeddings.patch_embedding.weight"))
        for added in ("patch_embedding.bias", "position_embedding.weight"):
            x = b.add(x, b.vector(f"{prefix}embeddings.{added}"))
        for layer in (f"{prefix}encoder.layers.{i}" for i in range(self.num_hidden_layers)):
            y = b.layer_norm(x, f"{layer}.layer_norm1")
            qkv = b.linears(y, *(f"{layer}.self_attn.{which}_proj" for which in "qkv"), bias=True)
            x = b.linear(self._attend(b, qkv), f"{layer}.self_attn.out_proj", bias=True, residual=x)
            y = b.layer_norm(x, f"{layer}.layer_norm2")
            y = b.linear(y, f"{layer}.mlp.fc1", bias=True, activation=Activation.GELU)
            x = b.linear(y, f"{layer}.mlp.fc2", bias=True, residual=x)
        return b.layer_norm(x, f"{prefix}post_layernorm")

    def squares(self, b: ModelBuilder, x: Value, edge: int) -> Value:
        """Group `build`'s patches into squares of `edge` by `edge`: [1, squares, edge * edge, hidden size]."""
        count = self.side // edge
        x = b.op("Transpose", b.reshape(x, count, edge, count, edge * self.hidden_size), perm=[0, 2, 1, 3])
        return b.reshape(x, 1, count**2, edge**2, self.hidden_size)

    def _attend(self, b: ModelBuilder, qkv: list[Value]) -> Value:
        size = self.hidden_size // self.num_attention_heads
        if b.kernels and size <= LARGEST_HEAD:
            return b.kernel("EncoderAttention", *qkv, size=size, scale=size**-0.5)[0]
        return b.encoder_attention(
            qkv, size, size**-0.5, LargestRun(self.num_attention_heads, self.side**2, self.side**2)
        )

    def _patches(self, b: ModelBuilder) -> Value:
        """[1, patches, 3 * patch size * patch size]"""
        side, patch = self.side, self.patch_size
        x = b.input("pixel_values", FLOAT, [1, 3, self.image_size, self.image_size])
        if self.image_size % patch:
            x = b.op("Slice", x, b.constant([0, 0]), b.constant([side * patch] * 2), b.constant([2, 3]))
        x = b.op("Transpose", b.reshape(x, 3, side, patch, side, patch), perm=[1, 3, 0, 2, 4])
        return b.cast(b.reshape(x, 1, side**2, -1), FLOAT, b.dtype)
