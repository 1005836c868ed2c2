"""BERT and RoBERTa, as an encoder or with the head of a cross-encoder.

With our kernels, a run's texts lie end to end in one row and nothing is padded. Otherwise the graph has the inputs
of an export: [texts, the longest's length], and a mask.
"""

import math
from typing import Literal

import onnx_ir as ir

from engine.layers.attention.backend import BLOCK_SIZE
from engine.layers.attention.cpu import LARGEST_HEAD
from engine.layers.builder import FLOAT, FLOAT16, INT32, INT64, MICROSOFT, Value
from engine.layers.encoder_attention import LargestRun
from engine.layers.model import Activation, ModelBuilder
from engine.model_config import Config, Unimplemented
from engine.pooling.files import ROBERTA_TYPES
from engine.runtime.devices.base import Device, Target
from engine.weights.checkpoint import Checkpoint
from engine.weights.converted import Converted
from engine.weights.packing import TILE

BERT_TYPES = ("bert", *ROBERTA_TYPES)
WORDS = "embeddings.word_embeddings.weight"
PREFIXES = "", "bert.", "roberta."


class AnyEncoder(Config):
    """The defaults are for an export whose config.json has other names, and are generous."""

    num_attention_heads: int = 16
    max_position_embeddings: int = 8192

    def largest_run(self, device: Device) -> LargestRun:
        length = self.max_position_embeddings
        return LargestRun(self.num_attention_heads, length, max(length, device.pooling_batch))


class Bert(AnyEncoder):
    model_type: str
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    layer_norm_eps: float = 1e-12
    pad_token_id: int = 1
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    def build(self, checkpoint: Checkpoint, target: Target, scores: bool) -> ir.Model:
        """Its output is `last_hidden_state`, or with `scores` each pair's `logits`."""
        if (size := self.hidden_size // self.num_attention_heads) > LARGEST_HEAD:
            raise Unimplemented("hidden_size / num_attention_heads", size)
        b = _BertBuilder(self, Converted.for_encoder(checkpoint, target), checkpoint.prefix(WORDS, *PREFIXES), target)
        x = b.embeddings()
        for number in range(self.num_hidden_layers):
            x = b.layer(x, f"encoder.layer.{number}", first_only=scores and number == self.num_hidden_layers - 1)
        name, y = ("logits", b.head(x)) if scores else ("last_hidden_state", x)
        b.output(name, b.cast(y, b.dtype, FLOAT), FLOAT)
        return b.model


class _BertBuilder(ModelBuilder):
    def __init__(self, config: Bert, weights: Converted, prefix: str, target: Target) -> None:
        super().__init__(target, weights, prefix, config.layer_norm_eps)
        self._config, self._converted = config, weights
        self._roberta = config.model_type in ROBERTA_TYPES

    def embeddings(self) -> Value:
        def rows(table: str, ids: Value) -> Value:
            tensor = self._converted.table(f"{self.prefix}embeddings.{table}_embeddings.weight")
            return self.cast(self.op("Gather", self.weight(tensor), ids), tensor.dtype, self.dtype)

        ids, types, positions = map(self._per_token, ("input_ids", "token_type_ids", "position_ids"))
        if self._roberta:  # It has one token type, and counts positions from after the padding token's.
            types = self.constant(0)
            positions = self.add(positions, self.constant(self._config.pad_token_id + 1))
        x = self.add(self.add(rows("word", ids), rows("token_type", types)), rows("position", positions))
        return self.layer_norm(x, "embeddings.LayerNorm")

    def layer(self, x: Value, layer: str, first_only: bool) -> Value:
        """With `first_only`, all that follows the attention is spent only on each text's first token."""
        qkv = self.linears(x, *(f"{layer}.attention.self.{name}" for name in ("query", "key", "value")), bias=True)
        y = self._attend(qkv)
        x, y = (self._first(x), self._first(y)) if first_only else (x, y)
        x = self._closed(y, f"{layer}.attention.output", x)
        # Our kernels have only GELU's tanh form, whose error is far below that of their rounding.
        exact = self._config.hidden_act == "gelu" and not self.kernels
        activation = Activation.NONE if exact else Activation.GELU
        y = self.linear(x, f"{layer}.intermediate.dense", bias=True, activation=activation)
        return self._closed(self.op("Gelu", y, domain=MICROSOFT) if exact else y, f"{layer}.output", x)

    def head(self, x: Value) -> Value:
        """[texts, labels]"""
        hidden = "classifier.dense" if self._roberta else f"{self.prefix}pooler.dense"
        last = "classifier.out_proj" if self._roberta else "classifier"
        self.prefix = ""  # The head lies outside the encoder.

        def dense(x: Value, module: str) -> Value:
            return self.add(self.linear(x, self._converted.dense(f"{module}.weight")), self.vector(f"{module}.bias"))

        return dense(self.op("Tanh", dense(self.reshape(x, -1, self._config.hidden_size), hidden)), last)

    def _per_token(self, name: str) -> Value:
        return self.input(name, INT64, [1, "tokens"] if self.kernels else ["texts", "length"])

    def _attend(self, qkv: list[Value]) -> Value:
        heads = self._config.num_attention_heads
        size = self._config.hidden_size // heads
        if not self.kernels:
            mask = self.input("attention_mask", INT32, ["texts", "length"])
            return self.encoder_attention(qkv, size, size**-0.5, self._config.largest_run(self.target.device), mask)
        # The operator keeps texts apart by the pages of a cache. Here that is scratch, which all layers share.
        paging = (
            self.input("cache", FLOAT16, ["pages", heads, 2, BLOCK_SIZE * math.ceil(size / TILE) * TILE]),
            self.input("slots", INT32, ["tokens"]),
            self.input("spans", INT32, ["texts", 4]),
            self.input("table", INT32, ["texts", "longest"]),
        )
        return self.kernel("Attention", *qkv, *[None] * 5, *paging, size=size, scale=size**-0.5)[0]

    def _first(self, x: Value) -> Value:
        if self.kernels:
            return self.op("Gather", x, self.input("firsts", INT64, ["texts"]), axis=1)
        return self.slice(x, range(1), 1)

    def _closed(self, x: Value, module: str, residual: Value) -> Value:
        return self.layer_norm(self.linear(x, f"{module}.dense", bias=True, residual=residual), f"{module}.LayerNorm")
