"""Gemma 3's text model."""

from collections.abc import Mapping
from typing import Any

from engine.errors import StartupError
from engine.layers.attention import Attention
from engine.layers.builder import Value
from engine.layers.decoder import DecoderBuilder, TunedGraph
from engine.layers.rotary import frequencies
from engine.models.family import refuse_unimplemented
from engine.runtime.graph import Target
from engine.weights.converted import Converted

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
"""transformers' own. The hub's config.json leaves out what equals them."""

_FULL, _SLIDING = "full_attention", "sliding_attention"
_IMPLEMENTED = {
    "model_type": ("gemma3_text",),
    "attention_bias": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (False,),
}


def layers(text: Mapping[str, Any]) -> list[Attention]:
    """Each layer's kind. Refuses a config that `build` would get wrong."""
    refuse_unimplemented(text, _IMPLEMENTED)
    heads, kv_heads, size = text["num_attention_heads"], text["num_key_value_heads"], text["head_dim"]
    # Older configs have rope_theta, rope_scaling and rope_local_base_freq where newer ones have rope_parameters.
    older = {
        _FULL: {"rope_theta": text["rope_theta"]} | (text.get("rope_scaling") or {}),
        _SLIDING: {"rope_theta": text["rope_local_base_freq"]},
    }
    newer = text.get("rope_parameters") or {}
    names = text.get("layer_types") or [
        _SLIDING if (i + 1) % text["sliding_window_pattern"] else _FULL for i in range(text["num_hidden_layers"])
    ]
    if unknown := sorted({*names, *newer} - set(older)):
        raise StartupError(
            f"{unknown[0]!r} in config.json's layer_types or rope_parameters is not implemented. Choose another model."
        )

    def kind(name: str) -> Attention:
        rotation = frequencies(older[name] | (newer.get(name) or {}), size)
        window = text["sliding_window"] if name == _SLIDING else None
        return Attention(name, heads, kv_heads, size, text["query_pre_attn_scalar"] ** -0.5, rotation, window)

    return [kind(name) for name in names]


def build(
    text: Mapping[str, Any], weights: Converted, target: Target, prefix: str, head: str, block: int
) -> TunedGraph:
    """`prefix` leads the layers' tensor names, `head` names the output matrix, and an image is `block` tokens long."""
    b, kinds = DecoderBuilder(target, weights.dtype, text["hidden_size"], block), layers(text)

    def norm(name: str, x: Value) -> Value:
        return b.rms_norm(x, b.weight(weights.vector(f"{prefix}{name}.weight", plus=1)), text["rms_norm_eps"])

    def linear(name: str, x: Value) -> Value:
        return b.linear(x, weights.matrix(f"{prefix}{name}.weight"))

    def rotated(name: str, x: Value, kind: Attention, heads: int) -> Value:
        y = norm(f"{name}_norm", b.reshape(linear(f"{name}_proj", x), 0, 0, heads, kind.head_size))
        return b.rotate(b.reshape(y, 0, 0, heads * kind.head_size), kind)

    x = b.embeddings
    for i, kind in enumerate(kinds):
        attention, mlp = f"layers.{i}.self_attn", f"layers.{i}.mlp"
        y = norm(f"layers.{i}.input_layernorm", x)
        q, k = rotated(f"{attention}.q", y, kind, kind.heads), rotated(f"{attention}.k", y, kind, kind.kv_heads)
        y, _ = b.attend(kind, q, k, linear(f"{attention}.v_proj", y))
        if i == len(kinds) - 1:
            x, y = b.narrow(x, y)
        x = b.add(x, norm(f"layers.{i}.post_attention_layernorm", linear(f"{attention}.o_proj", y)))
        y = norm(f"layers.{i}.pre_feedforward_layernorm", x)
        y = b.mul(b.gelu(linear(f"{mlp}.gate_proj", y)), linear(f"{mlp}.up_proj", y))
        x = b.add(x, norm(f"layers.{i}.post_feedforward_layernorm", linear(f"{mlp}.down_proj", y)))
    return b.finish_with(b.linear(norm("norm", x), weights.matrix(head)), text["vocab_size"])
