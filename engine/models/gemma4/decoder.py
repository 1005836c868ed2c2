"""Gemma 4's text model, written over the published export's weights."""

from collections.abc import Mapping
from typing import Any

from engine.layers.attention import Attention
from engine.layers.builder import Value
from engine.layers.decoder import Cache, DecoderBuilder, TunedGraph
from engine.layers.rotary import frequencies
from engine.models.family import unimplemented
from engine.runtime.graph import Target
from engine.weights.export import Export, UnknownLayout
from engine.weights.matrix import values

_IMPLEMENTED = {
    "attention_bias": (False,),
    "attention_k_eq_v": (False,),
    "enable_moe_block": (False,),
    "hidden_activation": ("gelu_pytorch_tanh",),
    "use_bidirectional_attention": (False,),
}


def build(text: Mapping[str, Any], export: Export, target: Target) -> TunedGraph:
    """`text` is config.json's text_config."""
    if option := unimplemented(text, _IMPLEMENTED):
        raise UnknownLayout(option)
    try:
        return _Decoder(text, export, target).build()
    except (KeyError, TypeError, ValueError) as error:
        raise UnknownLayout(f"a weight or a key of config.json is not as expected ({error!r})") from error


class _Decoder:
    def __init__(self, text: Mapping[str, Any], export: Export, target: Target) -> None:
        self.text, self.export = text, export
        self.b = DecoderBuilder(target, export.matrix("/lm_head").dtype, text["hidden_size"])
        self.layers: int = text["num_hidden_layers"]
        self.owners: int = self.layers - text.get("num_kv_shared_layers", 0)
        self.kinds = {name: self._kind(name) for name in set(text["layer_types"])}
        # The later layers write no cache. Each reads that of the last earlier layer of its kind.
        self.latest: dict[str, Cache] = {}

    def _kind(self, name: str) -> Attention:
        text, sliding = self.text, name == "sliding_attention"
        size = text["head_dim" if sliding else "global_head_dim"]
        rotation = frequencies(text["rope_parameters"][name], size)
        window = text["sliding_window"] if sliding else None
        return Attention(name, text["num_attention_heads"], text["num_key_value_heads"], size, 1.0, rotation, window)

    def build(self) -> TunedGraph:
        b, last = self.b, self.owners - 1
        x, embeddings = b.embeddings, b.embeddings
        given = b.activations("per_layer_inputs", self.layers, self.text["hidden_size_per_layer_input"])
        early = self._per_layer_inputs(range(last), embeddings, given)
        for i in range(last):
            x = self._rest_of_layer(i, x, self._attention(i, x), early[i])
        # Once the last cache is written, only the positions whose logits are wanted need go on.
        x, attended, embeddings, given = b.narrow(x, self._attention(last, x), embeddings, given)
        late = self._per_layer_inputs(range(last, self.layers), embeddings, given)
        for i in range(last, self.layers):
            x = self._rest_of_layer(i, x, attended if i == last else self._attention(i, x), late[i])
        logits = self._linear("/lm_head", self._norm(f"layers.{self.layers}.final_norm_layernorm", x))
        if cap := self.text.get("final_logit_softcapping"):
            logits = b.mul(b.op("Tanh", b.op("Div", logits, b.constant(float(cap)))), cap)
        return b.finish_with(logits, self.text["vocab_size"])

    def _per_layer_inputs(self, layers: range, embeddings: Value, given: Value) -> dict[int, Value]:
        """[B, S, width] for each of some layers: a looked-up part plus a projected one."""
        if not layers:
            return {}
        b, width = self.b, self.text["hidden_size_per_layer_input"]
        outputs = range(layers.start * width, layers.stop * width)
        x = b.linear_part(embeddings, self.export.matrix("/model/per_layer_projection"), outputs)
        x = self._norm(
            "per_layer_projection_norm", b.reshape(b.mul(x, self.text["hidden_size"] ** -0.5), 0, 0, -1, width)
        )
        x = b.add(x, b.op("Gather", given, b.constant(list(layers)), axis=2))
        x = b.reshape(b.mul(x, 2**-0.5), 0, 0, -1)
        return dict(zip(layers, b.node("Split", x, outputs=len(layers), axis=2, num_outputs=len(layers)), strict=True))

    def _rest_of_layer(self, i: int, x: Value, attended: Value, per_layer: Value) -> Value:
        b, scope, name = self.b, f"/model/layers.{i}", f"layers.{i}"
        x = b.add(x, self._norm(f"{name}.post_attention_layernorm", self._linear(f"{scope}/attn/o_proj", attended)))

        y = self._norm(f"{name}.pre_feedforward_layernorm", x)
        gate, up = b.linear_halves(y, self.export.matrix(f"{scope}/mlp/gate_up_proj"))
        y = self._linear(f"{scope}/mlp/down_proj", b.mul(b.gelu(gate), up))
        x = b.add(x, self._norm(f"{name}.post_feedforward_layernorm", y))

        gate = b.gelu(self._linear(f"{scope}/per_layer/per_layer_input_gate", x))
        y = self._linear(f"{scope}/per_layer/per_layer_projection", b.mul(gate, per_layer))
        x = b.add(x, self._norm(f"{name}.post_per_layer_input_norm", y))
        return b.mul(x, values(self.export.vector(f"model.{name}.layer_scalar")).item())

    def _attention(self, i: int, x: Value) -> Value:
        b, kind = self.b, self.kinds[self.text["layer_types"][i]]
        x = self._norm(f"layers.{i}.input_layernorm", x)

        def project(which: str, heads: int) -> Value:
            y = b.reshape(self._linear(f"/model/layers.{i}/attn/{which}_proj", x), 0, 0, heads, kind.head_size)
            if which == "v":
                y = b.rms_norm(y, b.constant([1.0] * kind.head_size), self.text["rms_norm_eps"])
            else:
                y = self._norm(f"layers.{i}.attn.{which}_norm.layernorm", y)
            return b.reshape(y, 0, 0, heads * kind.head_size)

        q = b.rotate(project("q", kind.heads), kind)
        if i >= self.owners:
            return b.attend_to(kind, q, self.latest[kind.name])
        k, v = b.rotate(project("k", kind.kv_heads), kind), project("v", kind.kv_heads)
        attended, self.latest[kind.name] = b.attend(kind, q, k, v)
        return attended

    def _norm(self, name: str, x: Value) -> Value:
        b, gain = self.b, self.export.vector(f"model.{name}.weight")
        # A half-precision export may keep its norms in float32.
        return b.rms_norm(x, b.cast(b.weight(gain), gain.dtype, b.dtype), self.text["rms_norm_eps"])

    def _linear(self, scope: str, x: Value) -> Value:
        return self.b.linear(x, self.export.matrix(scope))
