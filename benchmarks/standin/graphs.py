"""The two text graphs of the published export, with its inputs, outputs, weight names and faults.

Only sliding layers with a cache of their own use GroupQueryAttention. The others are plain operators that mask by
position alone, so a padded batch is as wrong here as it is there.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.standin.shape import Layer, layers
from benchmarks.standin.weights import Matrix, RandomWeights
from benchmarks.standin.writer import Writer

_TOKENS = ("batch_size", "sequence_length")
_MASKED = float(np.finfo(np.float16).min)


def write_embedding(out: Writer, config: Mapping[str, Any], weights: RandomWeights) -> None:
    text = config["text_config"]
    vocabulary, hidden = text["vocab_size"], text["hidden_size"]
    depth, width = text["num_hidden_layers"], text["hidden_size_per_layer_input"]
    ids = out.input("input_ids", np.int64, _TOKENS)

    rows = out.look_up(ids, weights.matrix("embed_tokens.weight", vocabulary, hidden))
    out.cast(out.scale(rows, hidden**0.5), np.float32, [out.output("inputs_embeds", np.float32, (*_TOKENS, hidden))])

    is_media = [out.node("Equal", ids, out.literal(config[key])) for key in ("image_token_id", "audio_token_id")]
    text_ids = out.node("Where", out.node("Or", *is_media), out.literal(0), ids)
    rows = out.look_up(text_ids, weights.matrix("embed_tokens_per_layer.weight", vocabulary, depth * width))
    rows = out.reshape(out.scale(rows, width**0.5), 0, 0, depth, width)
    out.cast(rows, np.float32, [out.output("per_layer_inputs", np.float32, (*_TOKENS, depth, width))])
    out.save()


def write_decoder(out: Writer, config: Mapping[str, Any], weights: RandomWeights) -> None:
    text, real = config["text_config"], out.format.real
    hidden, depth, width = text["hidden_size"], text["num_hidden_layers"], text["hidden_size_per_layer_input"]
    x = out.cast(out.input("inputs_embeds", np.float32, (*_TOKENS, hidden)), real)
    mask = out.input("attention_mask", np.int64, ("batch_size", "total_sequence_length"))
    positions = out.input("position_ids", np.int64, _TOKENS)
    keep = out.input("num_logits_to_keep", np.int64, ())
    looked_up = out.cast(out.input("per_layer_inputs", np.float32, (*_TOKENS, depth, width)), real)
    logits = out.output("logits", real, ("batch_size", "num_logits_to_keep", text["vocab_size"]))
    blocks = _Blocks(out, text, weights, _Attention(out, text, mask, positions))

    mixed = out.project(
        "/model/per_layer_projection", x, weights.matrix("per_layer_model_projection.weight", depth * width, hidden)
    )
    mixed = out.reshape(out.scale(mixed, hidden**-0.5), 0, 0, depth, width)
    mixed = blocks.norm(mixed, "per_layer_projection_norm", width)
    per_layer = out.scale(out.node("Add", mixed, looked_up), 0.5**0.5)
    for layer in layers(text):
        x = blocks.layer(layer, x, out.node("Gather", per_layer, out.literal(layer.index), axis=2))
    x = blocks.norm(x, "norm", hidden, published=f"layers.{depth}.final_norm_layernorm")

    first = out.reshape(out.node("Neg", keep), 1)  # -0 starts at the front, so 0 keeps every position.
    x = out.node("Slice", x, first, out.literal([np.iinfo(np.int64).max]), out.literal([1]))
    x = out.project("/lm_head", x, weights.matrix("embed_tokens.weight", text["vocab_size"], hidden))
    cap = out.literal(float(text["final_logit_softcapping"]))
    out.node("Mul", out.node("Tanh", out.node("Div", x, cap)), cap, outputs=[logits])
    out.save()


class _Attention:
    """Rotation, masks and caches. Queries, keys and values come as [batch, sequence, heads * head size]."""

    def __init__(self, out: Writer, text: Mapping[str, Any], mask: str, positions: str) -> None:
        self._out, self._text, self._positions = out, text, positions
        self._tables: dict[str, list[str]] = {}
        self._operands: dict[int, tuple[str, str]] = {}
        zero, one = out.literal(0), out.literal(1)

        total = out.node("Gather", out.node("Shape", mask), one)
        last_slots = out.node("Sub", out.node("ReduceSum", mask, out.literal([1]), keepdims=0), one)
        self._lengths = out.cast(last_slots, np.int32), out.cast(total, np.int32)

        # [batch, 1, sequence, total]: how far each slot lies behind each query.
        queries = out.node("Unsqueeze", positions, out.literal([1, 3]))
        behind = out.node("Sub", queries, out.node("Range", zero, total, one))
        causal = out.node("GreaterOrEqual", behind, zero)
        recent = out.node("Less", behind, out.literal(text["sliding_window"]))
        self._visible = {"full_attention": causal, "sliding_attention": out.node("And", causal, recent)}

        padding = out.node("Unsqueeze", out.node("Equal", mask, zero), out.literal([1, 2]))
        self._bias = out.node(
            "Expand", out.scale(out.cast(padding, out.format.real), _MASKED), out.node("Shape", behind)
        )

    def rotate(self, layer: Layer, x: str) -> str:
        if layer.kind not in self._tables:
            rope, pairs = self._text["rope_parameters"][layer.kind], layer.head_size // 2
            speeds = np.float32(rope["rope_theta"]) ** -(np.arange(pairs, dtype=np.float32) / pairs)
            turning = np.arange(pairs) < int(pairs * rope.get("partial_rotary_factor", 1.0))
            angles = np.arange(self._text["max_position_embeddings"], dtype=np.float32)[:, None] * (speeds * turning)
            reach = "local" if layer.sliding else "global"
            self._tables[layer.kind] = [
                self._out.weight(f"cos_cache_{reach}", np.cos(angles)),
                self._out.weight(f"sin_cache_{reach}", np.sin(angles)),
            ]
        return self._out.node("RotaryEmbedding", x, self._positions, *self._tables[layer.kind], interleaved=0)

    def write_and_attend(self, layer: Layer, query: str, key: str, value: str) -> str:
        out, kv_heads = self._out, self._text["num_key_value_heads"]
        past, present = [], []
        for half in ("key", "value"):
            before = ("batch_size", kv_heads, "past_sequence_length", layer.head_size)
            after = ("batch_size", kv_heads, "total_sequence_length", layer.head_size)
            past.append(out.input(f"past_key_values.{layer.index}.{half}", out.format.real, before))
            present.append(out.output(f"present.{layer.index}.{half}", out.format.real, after))
        if not layer.sliding:
            for old, new, joined in zip(past, (key, value), present, strict=True):
                out.node("Concat", old, self._by_head(layer, new), axis=2, outputs=[joined])
            return self.attend(layer, query)
        name = f"/model/layers.{layer.index}/attn/GroupQueryAttention"
        return out.node(
            "GroupQueryAttention",
            *(query, key, value, *past, *self._lengths, "", "", self._positions, self._bias),
            name=name,
            outputs=[f"{name}/output_0", *present],
            num_heads=self._text["num_attention_heads"],
            kv_num_heads=kv_heads,
            local_window_size=self._text["sliding_window"],
            scale=1.0,
        )

    def attend(self, layer: Layer, query: str) -> str:
        out = self._out
        keys, values = self._cache(layer.cache)
        scores = out.node("MatMul", self._by_head(layer, query), keys)
        shares = out.node(
            "Softmax", out.node("Where", self._visible[layer.kind], scores, out.literal(_MASKED)), axis=-1
        )
        return out.reshape(out.node("Transpose", out.node("MatMul", shares, values), perm=[0, 2, 1, 3]), 0, 0, -1)

    def _cache(self, index: int) -> tuple[str, str]:
        """Keys [batch, heads, head size, total] and values [batch, heads, total, head size]; one KV head broadcasts."""
        if index not in self._operands:
            out, heads, kv_heads = self._out, self._text["num_attention_heads"], self._text["num_key_value_heads"]
            keys, values = f"present.{index}.key", f"present.{index}.value"
            if kv_heads > 1:
                groups = out.literal(np.repeat(np.arange(kv_heads), heads // kv_heads).tolist())
                keys, values = out.node("Gather", keys, groups, axis=1), out.node("Gather", values, groups, axis=1)
            self._operands[index] = out.node("Transpose", keys, perm=[0, 1, 3, 2]), values
        return self._operands[index]

    def _by_head(self, layer: Layer, x: str) -> str:
        return self._out.node("Transpose", self._out.reshape(x, 0, 0, -1, layer.head_size), perm=[0, 2, 1, 3])


class _Blocks:
    """The parts that hold weights. Each is drawn under its transformers name and stored under its published one."""

    def __init__(self, out: Writer, text: Mapping[str, Any], weights: RandomWeights, attention: _Attention) -> None:
        self._out, self._text, self._weights, self._attention = out, text, weights, attention
        self._hidden: int = text["hidden_size"]

    def layer(self, layer: Layer, x: str, own_input: str) -> str:
        out, name = self._out, f"layers.{layer.index}"

        def add(x: str, branch: str, norm: str) -> str:
            return out.node("Add", x, self.norm(branch, f"{name}.{norm}", self._hidden))

        attended = self._self_attention(layer, self.norm(x, f"{name}.input_layernorm", self._hidden))
        x = add(x, attended, "post_attention_layernorm")
        fed = self._mlp(layer, self.norm(x, f"{name}.pre_feedforward_layernorm", self._hidden))
        x = add(x, fed, "post_feedforward_layernorm")
        x = add(x, self._per_layer(layer, x, own_input), "post_per_layer_input_norm")
        scalar = self._weights.vector(f"{name}.layer_scalar", 1)
        return out.node("Mul", x, out.weight(f"model.{name}.layer_scalar", scalar))

    def norm(self, x: str, name: str, size: int, published: str = "", *, gain: bool = True) -> str:
        values = self._weights.vector(f"{name}.weight", size) if gain else np.ones(size, np.float32)
        stored = self._out.weight(f"model.{published or name}.weight", values)
        epsilon = self._text["rms_norm_eps"]
        return self._out.node("SimplifiedLayerNormalization", x, stored, axis=-1, epsilon=epsilon, stash_type=1)

    def _self_attention(self, layer: Layer, x: str) -> str:
        out, size, attention = self._out, layer.head_size, self._attention
        name, published = f"layers.{layer.index}.self_attn", f"layers.{layer.index}.attn"
        scope, heads = f"/model/layers.{layer.index}/attn", self._text["num_attention_heads"]

        def normed(part: str, count: int) -> str:
            matrix = self._weights.matrix(f"{name}.{part}_proj.weight", count * size, self._hidden)
            rows = out.reshape(out.project(f"{scope}/{part}_proj", x, matrix), 0, -1, size)
            rows = self.norm(rows, f"{name}.{part}_norm", size, f"{published}.{part}_norm.layernorm", gain=part != "v")
            return out.reshape(rows, 0, -1, count * size)

        query = attention.rotate(layer, normed("q", heads))
        if layer.has_cache:
            kv_heads = self._text["num_key_value_heads"]
            key, value = attention.rotate(layer, normed("k", kv_heads)), normed("v", kv_heads)
            mixed = attention.write_and_attend(layer, query, key, value)
        else:
            mixed = attention.attend(layer, query)
        matrix = self._weights.matrix(f"{name}.o_proj.weight", self._hidden, heads * size)
        return out.project(f"{scope}/o_proj", mixed, matrix)

    def _mlp(self, layer: Layer, x: str) -> str:
        out, name, scope = self._out, f"layers.{layer.index}.mlp", f"/model/layers.{layer.index}/mlp"
        parts = [self._weights.matrix(f"{name}.{p}_proj.weight", layer.mlp_size, self._hidden) for p in ("gate", "up")]
        both = out.project(f"{scope}/gate_up_proj", x, Matrix.stack(parts))
        gate, up = f"{scope}/gate", f"{scope}/up"
        out.node("Split", both, axis=-1, num_outputs=2, outputs=[gate, up])
        down = self._weights.matrix(f"{name}.down_proj.weight", self._hidden, layer.mlp_size)
        return out.project(f"{scope}/down_proj", self._gate(gate, up), down)

    def _per_layer(self, layer: Layer, x: str, own_input: str) -> str:
        def project(part: str, x: str, rows: int, columns: int) -> str:
            matrix = self._weights.matrix(f"layers.{layer.index}.{part}.weight", rows, columns)
            return self._out.project(f"/model/layers.{layer.index}/per_layer/{part}", x, matrix)

        width = self._text["hidden_size_per_layer_input"]
        gate = project("per_layer_input_gate", x, width, self._hidden)
        return project("per_layer_projection", self._gate(gate, own_input), self._hidden, width)

    def _gate(self, gate: str, x: str) -> str:
        return self._out.node("Mul", self._out.node("Gelu", gate, approximate="tanh"), x)
