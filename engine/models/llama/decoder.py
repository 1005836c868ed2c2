"""The Llama text model."""

from typing import Literal

from engine.layers.attention.backend import Attention
from engine.layers.decoder import DecoderBuilder
from engine.layers.model import Activation
from engine.layers.rotary import RopeConfig
from engine.model_config import TextConfig
from engine.runtime.devices.base import Target
from engine.weights.matrix import Weights


class LlamaConfig(TextConfig):
    model_type: Literal["llama"] = "llama"
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    # Older configs have rope_theta and rope_scaling where newer ones have rope_parameters.
    rope_theta: float = 1e4
    rope_scaling: RopeConfig = RopeConfig()
    rope_parameters: RopeConfig | None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    hidden_act: Literal["silu"] = "silu"
    rope_interleaved: Literal[False] = False

    def attention(self) -> Attention:
        heads = self.num_attention_heads
        size = self.head_dim or self.hidden_size // heads
        rotation = (self.rope_parameters or self.rope_scaling).frequencies(size, self.rope_theta)
        return Attention("full", heads, self.num_key_value_heads or heads, size, size**-0.5, rotation)


def build(config: LlamaConfig, weights: Weights, target: Target, prefix: str, head: str) -> DecoderBuilder:
    """`prefix` leads the layers' tensor names, and `head` is the name of the output matrix."""
    kind = config.attention()
    b = DecoderBuilder(target, weights, prefix, config.rms_norm_eps, [kind])
    x = b.activations("inputs_embeds", config.hidden_size)
    for i in range(config.num_hidden_layers):
        layer = f"layers.{i}"
        q, k, v = b.linears(x, *(f"{layer}.self_attn.{which}_proj" for which in "qkv"), norm=f"{layer}.input_layernorm")
        if i == config.num_hidden_layers - 1:
            x, q = b.narrow(x, q)
        x = b.linear(b.attend(kind, (q, k, v)), f"{layer}.self_attn.o_proj", residual=x)
        x = b.gated_mlp(x, f"{layer}.mlp", f"{layer}.post_attention_layernorm", Activation.SILU, residual=x)
    b.logits(x, "norm", head)
    return b
