"""Gemma 4's text model."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, model_validator

from engine.layers.attention.backend import Attention
from engine.layers.builder import Value
from engine.layers.decoder import DecoderBuilder
from engine.layers.model import Activation
from engine.layers.rotary import RopeConfig
from engine.model_config import LayerType, TextConfig, Unimplemented
from engine.runtime.devices.base import Target
from engine.weights.matrix import Weights, numbers

PREFIX = "model.language_model."


class Gemma4TextConfig(TextConfig):
    hidden_size: int
    hidden_size_per_layer_input: int = Field(gt=0)
    layer_types: tuple[LayerType, ...]
    num_kv_shared_layers: int = 0
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    global_head_dim: int
    sliding_window: int
    rope_parameters: dict[LayerType, RopeConfig]
    rms_norm_eps: float
    final_logit_softcapping: float | None = None
    attention_bias: Literal[False] = False
    attention_k_eq_v: Literal[False] = False
    enable_moe_block: Literal[False] = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _either_spelling(cls, given: dict[str, Any]) -> dict[str, Any]:
        """transformers saves each full layer's head size in `per_layer_config`, in place of `global_head_dim`."""
        if (layers := given.get("per_layer_config")) is None:
            return given
        usual = {"head_dim": given.get("head_dim")}
        stated = {int(index): usual | layer for index, layer in layers.items()}
        kinds = {(kind, *stated.get(n, usual).values()) for n, kind in enumerate(given.get("layer_types", ()))}
        sizes = {kind[0]: kind[1] for kind in kinds if len(kind) == 2}
        if len(sizes) != len(kinds):
            raise Unimplemented("per_layer_config", layers)
        return given | {
            "head_dim": sizes.get("sliding_attention", 2),
            "global_head_dim": sizes.get("full_attention", 2),
        }

    def attention(self, name: LayerType) -> Attention:
        size, window = self.global_head_dim, 0
        if name == "sliding_attention":
            size, window = self.head_dim, self.sliding_window
        rotation = self.rope_parameters[name].frequencies(size, 1e4 if window else 1e6)
        return Attention(name, self.num_attention_heads, self.num_key_value_heads, size, 1.0, rotation, window)


def build(
    config: Gemma4TextConfig, weights: Weights, target: Target, prefix: str = PREFIX, head: str = "lm_head.weight"
) -> DecoderBuilder:
    """`prefix` leads the layers' tensor names, and `head` is the name of the output matrix."""
    kinds = [config.attention(name) for name in config.layer_types]
    b = DecoderBuilder(target, weights, prefix, config.rms_norm_eps, kinds)
    last = len(kinds) - config.num_kv_shared_layers - 1  # Later layers write no cache, and share those before them.
    x = embeddings = b.activations("inputs_embeds", config.hidden_size)
    given = b.activations("per_layer_inputs", len(kinds), config.hidden_size_per_layer_input)
    per_layer = _per_layer_inputs(b, config, range(last), embeddings, given)
    for i, kind in enumerate(kinds):
        layer, attention = f"layers.{i}", f"layers.{i}.self_attn"
        names, norm = [f"{attention}.{which}_proj" for which in "qkv"], f"{layer}.input_layernorm"
        if i == last:
            kv = b.linears(x, *names[1:], norm=norm)
            x, embeddings, given = b.narrow(x, embeddings, given)
            per_layer = _per_layer_inputs(b, config, range(last, len(kinds)), embeddings, given)
            qkv = [b.linear(x, names[0], norm=norm), *kv]
        else:
            qkv = b.linears(x, *names[: 3 if i < last else 1], norm=norm)
        gains = [b.gain(f"{attention}.q_norm")]
        gains += [b.gain(f"{attention}.k_norm"), b.constant([1.0] * kind.head_size)] if i <= last else []
        y = b.linear(b.attend(kind, qkv, gains), f"{attention}.o_proj")
        x = b.norm(y, b.gain(f"{layer}.post_attention_layernorm"), residual=x)
        y = b.gated_mlp(x, f"{layer}.mlp", f"{layer}.pre_feedforward_layernorm", Activation.GELU)
        x = b.norm(y, b.gain(f"{layer}.post_feedforward_layernorm"), residual=x)
        y = b.linear(x, f"{layer}.per_layer_input_gate", activation=Activation.GELU, multiplier=next(per_layer))
        y = b.linear(y, f"{layer}.per_layer_projection")
        scale = numbers(weights.vector(f"{prefix}{layer}.layer_scalar"))
        x = b.norm(y, b.gain(f"{layer}.post_per_layer_input_norm"), residual=x, scale=scale.item())
    b.logits(x, "norm", head, config.final_logit_softcapping, hidden=True)
    return b


def _per_layer_inputs(
    b: DecoderBuilder, config: Gemma4TextConfig, layers: range, embeddings: Value, given: Value
) -> Iterator[Value]:
    """[1, tokens, width] for each of some layers: a looked-up part plus a projected one."""
    if not layers:
        return iter(())
    width = config.hidden_size_per_layer_input
    x = b.linear(
        embeddings, b.matrix("per_layer_model_projection").part(range(layers.start * width, layers.stop * width))
    )
    x, given = b.scaled(x, config.hidden_size**-0.5), b.join(given, layers, width)
    x = b.norm(x, b.gain("per_layer_projection_norm"), given, 2**-0.5, len(layers))
    return b.split(x, len(layers), width)
