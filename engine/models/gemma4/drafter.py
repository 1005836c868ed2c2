"""Gemma 4's draft model, which Google calls its assistant."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from engine.config import DEFAULT_MODEL, Options
from engine.errors import StartupError
from engine.layers.attention.backend import Attention, AttentionBackend
from engine.layers.builder import FLOAT16, INT32
from engine.layers.drafter import DrafterBuilder
from engine.layers.model import Activation
from engine.model_config import Config, LayerType
from engine.models.drafter_family import DrafterFamily
from engine.runner.decoder import Decoder
from engine.runtime.devices.base import Target
from engine.weights.converted import Converted
from engine.weights.manifest import ModelFiles
from engine.weights.matrix import Derived, row_ranges

ASSISTANTS = {
    DEFAULT_MODEL: "google/gemma-4-E2B-it-assistant",
    "google/gemma-4-E2B-it": "google/gemma-4-E2B-it-assistant",
    "google/gemma-4-E4B-it": "google/gemma-4-E4B-it-assistant",
    "google/gemma-4-E2B-it-qat-q4_0-unquantized": "google/gemma-4-E2B-it-qat-q4_0-unquantized-assistant",
    "google/gemma-4-E4B-it-qat-q4_0-unquantized": "google/gemma-4-E4B-it-qat-q4_0-unquantized-assistant",
}
"""Each model's own."""
_ORDERING = "masked_embedding.token_ordering"
_CENTROIDS = "masked_embedding.centroids"


class _Text(Config):
    layer_types: tuple[LayerType, ...]
    num_key_value_heads: int
    rms_norm_eps: float = 1e-6
    attention_bias: Literal[False] = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"


class _Config(Config):
    """Sizes come from the tensors. The window and the rotation are the decoder's, whose keys it reads."""

    text_config: _Text
    use_ordered_embeddings: Literal[True]
    centroid_intermediate_top_k: int = 32


class Gemma4Drafter(DrafterFamily):
    def __init__(self, files: ModelFiles, options: Options, decoder: Decoder) -> None:
        super().__init__(files, options, decoder)
        self._config = _Config.read(files.read_json("config.json"))
        self._head = "lm_head.weight" if "lm_head.weight" in self.checkpoint else "model.embed_tokens.weight"
        vocab_size, _ = self.checkpoint.shape(self._head)
        hidden_size, _ = self.checkpoint.shape("post_projection.weight")
        _require_equal("hidden size", hidden_size, self.decoder_spec.hidden_size)
        if vocab_size > decoder.vocab_size:  # A fine-tune may have added tokens.
            _require_equal("vocabulary", vocab_size, decoder.vocab_size)
        self._kinds = [self._attention(*layer) for layer in enumerate(self._config.text_config.layer_types)]
        clusters, _ = self.checkpoint.shape(f"{_CENTROIDS}.weight")
        self._ids = self.checkpoint.integers(_ORDERING).reshape(clusters, -1)
        if self._ids.min() < 0 or self._ids.max() >= vocab_size:
            raise StartupError(f"Its {_ORDERING} has ids outside the vocabulary. Download it again.")

    def write(self, target: Target, backend: AttentionBackend) -> DrafterBuilder:
        weights, epsilon = Converted(self.checkpoint, target.precision), self._config.text_config.rms_norm_eps
        b = DrafterBuilder(target, weights, epsilon, backend, self.decoder_spec.hidden_size)
        x = b.linear(b.op("Concat", b.activations("inputs_embeds"), b.activations("hidden"), axis=2), "pre_projection")
        for i, kind in enumerate(self._kinds):
            layer, attention = f"model.layers.{i}", f"model.layers.{i}.self_attn"
            q = b.linear(x, f"{attention}.q_proj", norm=f"{layer}.input_layernorm")
            y = b.linear(b.attend(kind, q, b.gain(f"{attention}.q_norm")), f"{attention}.o_proj")
            x = b.norm(y, b.gain(f"{layer}.post_attention_layernorm"), residual=x)
            y = b.gated_mlp(x, f"{layer}.mlp", f"{layer}.pre_feedforward_layernorm", Activation.GELU)
            scale = self.checkpoint.read(f"{layer}.layer_scalar").astype(np.float32).item()
            x = b.norm(y, b.gain(f"{layer}.post_feedforward_layernorm"), residual=x, scale=scale)
        x = b.norm(x, b.gain("model.norm"))
        state, scores = b.linears(x, "post_projection", _CENTROIDS)
        b.output_state(state)
        ids = Derived(_ORDERING, self._ids.shape, INT32, lambda: [self._ids])
        b.clustered_head(x, scores, self._config.centroid_intermediate_top_k, ids, self._table())
        return b

    def _attention(self, layer: int, name: LayerType) -> Attention:
        kinds = {kind.name: kind for kind in self.decoder_spec.kinds}
        if name not in kinds:
            raise StartupError(
                f"It reads a cache of {name}, and the model has none. Use the draft model that was made for it."
            )
        (head_size,) = self.checkpoint.shape(f"model.layers.{layer}.self_attn.q_norm.weight")
        width, _ = self.checkpoint.shape(f"model.layers.{layer}.self_attn.q_proj.weight")
        _require_equal("head size", head_size, kinds[name].head_size)
        _require_equal("number of KV heads", self._config.text_config.num_key_value_heads, kinds[name].kv_heads)
        return replace(kinds[name], heads=width // head_size)

    def _table(self) -> Derived:
        """The checkpoint has the head's rows in the order of their ids. This has them by cluster."""
        (clusters, size), (_, width) = self._ids.shape, self.checkpoint.shape(self._head)

        def pieces() -> Iterator[NDArray[Any]]:
            rows = self.checkpoint.read(self._head)
            for some in row_ranges(clusters, size * width):
                yield rows[self._ids[some.start : some.stop]].astype(np.float32).swapaxes(1, 2)

        return Derived(f"{self._head}:clusters", (clusters, width, size), FLOAT16, pieces)


def _require_equal(what: str, expected: int, found: int) -> None:
    if expected != found:
        raise StartupError(
            f"It was made for a model whose {what} is {expected}, not {found}. "
            "Use the draft model that was made for it."
        )
