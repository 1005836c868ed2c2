"""Gemma 3's text model."""

from typing import Literal

from engine.layers.attention.backend import Attention
from engine.layers.decoder import DecoderBuilder
from engine.layers.model import Activation
from engine.layers.rotary import RopeConfig
from engine.model_config import LayerType, TextConfig
from engine.runtime.devices.base import Target
from engine.weights.matrix import Weights


class Gemma3TextConfig(TextConfig):
    """The defaults are transformers' own. The hub's config.json leaves out what equals them."""

    model_type: Literal["gemma3_text"] = "gemma3_text"
    vocab_size: int = 262208
    max_position_embeddings: int = 131072
    hidden_size: int = 2304
    num_hidden_layers: int = 26
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    head_dim: int = 256
    rms_norm_eps: float = 1e-6
    query_pre_attn_scalar: float = 256
    sliding_window: int = 4096
    # Newer configs have the first two where older ones have the next four.
    layer_types: tuple[LayerType, ...] = ()
    rope_parameters: dict[LayerType, RopeConfig | None] | None = None
    sliding_window_pattern: int = 6
    rope_theta: float = 1e6
    rope_scaling: RopeConfig = RopeConfig()
    rope_local_base_freq: float = 1e4
    attention_bias: Literal[False] = False
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] = False

    def layers(self) -> list[Attention]:
        def kind(name: LayerType, older: RopeConfig, theta: float, window: int) -> Attention:
            rotation = ((self.rope_parameters or {}).get(name) or older).frequencies(self.head_dim, theta)
            shape = self.num_attention_heads, self.num_key_value_heads, self.head_dim
            return Attention(name, *shape, self.query_pre_attn_scalar**-0.5, rotation, window)

        full = kind("full_attention", self.rope_scaling, self.rope_theta, 0)
        sliding = kind("sliding_attention", RopeConfig(), self.rope_local_base_freq, self.sliding_window)
        if self.layer_types:
            return [full if name == full.name else sliding for name in self.layer_types]
        return [sliding if (i + 1) % self.sliding_window_pattern else full for i in range(self.num_hidden_layers)]


def build(config: Gemma3TextConfig, weights: Weights, target: Target, prefix: str, head: str) -> DecoderBuilder:
    """`prefix` leads the layers' tensor names, and `head` is the name of the output matrix."""
    kinds = config.layers()
    b = DecoderBuilder(target, weights, prefix, config.rms_norm_eps, kinds, gain_offset=1)
    x = b.activations("inputs_embeds", config.hidden_size)
    for i, kind in enumerate(kinds):
        layer, attention = f"layers.{i}", f"layers.{i}.self_attn"
        q, k, v = b.linears(x, *(f"{attention}.{which}_proj" for which in "qkv"), norm=f"{layer}.input_layernorm")
        if i == len(kinds) - 1:
            x, q = b.narrow(x, q)
        y = b.attend(kind, (q, k, v), (b.gain(f"{attention}.q_norm"), b.gain(f"{attention}.k_norm"), None))
        y = b.linear(y, f"{attention}.o_proj")
        x = b.norm(y, b.gain(f"{layer}.post_attention_layernorm"), residual=x)
        y = b.gated_mlp(x, f"{layer}.mlp", f"{layer}.pre_feedforward_layernorm", Activation.GELU)
        x = b.norm(y, b.gain(f"{layer}.post_feedforward_layernorm"), residual=x)
    b.logits(x, "norm", head)
    return b
