"""Gemma 4's text model, written over the published export's weights."""

from collections.abc import Mapping
from typing import Any

from engine.graphs.builder import Value
from engine.graphs.decoder import Attention, Cache, DecoderBuilder, TunedGraph
from engine.graphs.export import Export, UnknownLayout
from engine.graphs.graph import Target
from engine.graphs.rotary import frequencies
from engine.graphs.weights import values
from engine.models.family import unimplemented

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
    return _Decoder(text, export, target).build()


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
        b = self.b
        x, per_layer = b.embeddings, self._per_layer_inputs()
        for i in range(self.owners):
            x = self._layer(i, x, per_layer)
        x, per_layer = b.narrow(x, per_layer)
        for i in range(self.owners, self.layers):
            x = self._layer(i, x, per_layer)
        logits = self._linear("/lm_head", self._norm(f"layers.{self.layers}.final_norm_layernorm", x))
        if cap := self.text.get("final_logit_softcapping"):
            logits = b.mul(b.op("Tanh", b.op("Div", logits, b.constant(float(cap)))), cap)
        return b.finish_with(logits, self.text["vocab_size"])

    def _per_layer_inputs(self) -> Value:
        """[B, S, layers, width]: the mean of a looked-up part and a projected one."""
        b, width = self.b, self.text["hidden_size_per_layer_input"]
        projected = b.mul(self._linear("/model/per_layer_projection", b.embeddings), self.text["hidden_size"] ** -0.5)
        projected = self._norm("per_layer_projection_norm", b.reshape(projected, 0, 0, self.layers, width))
        return b.mul(b.add(projected, b.activations("per_layer_inputs", self.layers, width)), 2**-0.5)

    def _layer(self, i: int, x: Value, per_layer: Value) -> Value:
        b, scope, name = self.b, f"/model/layers.{i}", f"layers.{i}"
        y = self._attention(i, self._norm(f"{name}.input_layernorm", x))
        x = b.add(x, self._norm(f"{name}.post_attention_layernorm", y))

        y = self._norm(f"{name}.pre_feedforward_layernorm", x)
        gate, up = b.linear_halves(y, self.export.matrix(f"{scope}/mlp/gate_up_proj"))
        y = self._linear(f"{scope}/mlp/down_proj", b.mul(b.gelu(gate), up))
        x = b.add(x, self._norm(f"{name}.post_feedforward_layernorm", y))

        gate = b.gelu(self._linear(f"{scope}/per_layer/per_layer_input_gate", x))
        y = b.mul(gate, b.op("Gather", per_layer, b.constant(i), axis=2))
        y = self._linear(f"{scope}/per_layer/per_layer_projection", y)
        x = b.add(x, self._norm(f"{name}.post_per_layer_input_norm", y))
        return b.mul(x, values(self.export.vector(f"model.{name}.layer_scalar")).item())

    def _attention(self, i: int, x: Value) -> Value:
        b, kind = self.b, self.kinds[self.text["layer_types"][i]]

        def project(which: str, heads: int) -> Value:
            y = b.reshape(self._linear(f"/model/layers.{i}/attn/{which}_proj", x), 0, 0, heads, kind.head_size)
            if which == "v":
                y = b.rms_norm(y, b.constant([1.0] * kind.head_size), self.text["rms_norm_eps"])
            else:
                y = self._norm(f"layers.{i}.attn.{which}_norm.layernorm", y)
            return b.reshape(y, 0, 0, heads * kind.head_size)

        q = b.rotate(project("q", kind.heads), kind)
        if i < self.owners:
            k, v = b.rotate(project("k", kind.kv_heads), kind), project("v", kind.kv_heads)
            y, self.latest[kind.name] = b.attend(kind, q, k, v)
        else:
            y = b.attend_to(kind, q, self.latest[kind.name])
        return self._linear(f"/model/layers.{i}/attn/o_proj", y)

    def _norm(self, name: str, x: Value) -> Value:
        return self.b.rms_norm(x, self.b.weight(self.export.vector(f"model.{name}.weight")), self.text["rms_norm_eps"])

    def _linear(self, scope: str, x: Value) -> Value:
        return self.b.linear(x, self.export.matrix(scope))
