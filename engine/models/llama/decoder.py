"""The Llama text model."""

from collections.abc import Mapping
from typing import Any

from engine.layers.attention import Attention
from engine.layers.builder import Value
from engine.layers.decoder import DecoderBuilder, TunedGraph
from engine.layers.rotary import frequencies
from engine.models.family import refuse_unimplemented
from engine.runtime.graph import Target
from engine.weights.converted import Converted

_IMPLEMENTED = {
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "hidden_act": ("silu",),
    "rope_interleaved": (False,),
}


def attention(text: Mapping[str, Any]) -> Attention:
    """The one kind of layer. Refuses a config that `build` would get wrong."""
    refuse_unimplemented(text, _IMPLEMENTED)
    heads = text["num_attention_heads"]
    size = text.get("head_dim") or text["hidden_size"] // heads
    # Older configs have rope_theta and rope_scaling where newer ones have rope_parameters.
    rope = {"rope_theta": text.get("rope_theta", 1e4)} | (text.get("rope_parameters") or text.get("rope_scaling") or {})
    return Attention("full", heads, text.get("num_key_value_heads") or heads, size, size**-0.5, frequencies(rope, size))


def build(text: Mapping[str, Any], weights: Converted, target: Target, prefix: str, head: str) -> TunedGraph:
    """`prefix` leads the layers' tensor names, and `head` is the name of the output matrix."""
    b, kind = DecoderBuilder(target, weights.dtype, text["hidden_size"]), attention(text)

    def norm(name: str, x: Value) -> Value:
        return b.rms_norm(x, b.weight(weights.vector(f"{prefix}{name}.weight")), text.get("rms_norm_eps", 1e-6))

    def linear(name: str, x: Value) -> Value:
        return b.linear(x, weights.matrix(f"{prefix}{name}.weight"))

    x, layers = b.embeddings, text["num_hidden_layers"]
    for i in range(layers):
        y = norm(f"layers.{i}.input_layernorm", x)
        q, k, v = (linear(f"layers.{i}.self_attn.{which}_proj", y) for which in "qkv")
        y, _ = b.attend(kind, b.rotate(q, kind), b.rotate(k, kind), v)
        if i == layers - 1:
            x, y = b.narrow(x, y)
        x = b.add(x, linear(f"layers.{i}.self_attn.o_proj", y))
        y = norm(f"layers.{i}.post_attention_layernorm", x)
        y = b.mul(b.silu(linear(f"layers.{i}.mlp.gate_proj", y)), linear(f"layers.{i}.mlp.up_proj", y))
        x = b.add(x, linear(f"layers.{i}.mlp.down_proj", y))
    return b.finish_with(b.linear(norm("norm", x), weights.matrix(head)), text["vocab_size"])
