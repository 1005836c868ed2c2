"""Gemma 4's audio encoder, a causal conformer, as a graph over one clip's real frames.

Its convolutions are written as gathers and matmuls, so a GPU needs no convolution library.
"""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from engine.arrays import Feed
from engine.inputs.multimodal import Encoder
from engine.layers.attention.standard import head_rows
from engine.layers.builder import FLOAT, INT64, Value
from engine.layers.model import Activation
from engine.model_config import Config, Unimplemented
from engine.models.gemma4.clipped import EncoderBuilder
from engine.runtime.devices.base import Target
from engine.weights.converted import Converted
from engine.weights.matrix import Derived

_PREFIX = "model.audio_tower."
_EPSILON = 1e-6  # transformers gives most of its norms this one, whatever the config says.
_KEY_SCALE = math.log(1 + math.e) / math.log(2)


class AudioTower(Config):
    """config.json's audio_config, with transformers' defaults."""

    hidden_size: int = 1024
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    output_proj_dims: int = 1536
    subsampling_conv_channels: tuple[int, int] = 128, 32
    conv_kernel_size: int = 5
    residual_weight: float = 0.5
    attention_logit_cap: float = 50
    rms_norm_eps: float = _EPSILON
    use_clipped_linears: bool = True
    attention_chunk_size: Literal[12] = 12
    attention_context_left: Literal[13] = 13
    attention_context_right: Literal[0] = 0
    hidden_act: Literal["silu"] = "silu"

    def model_post_init(self, context: object) -> None:
        if self.rms_norm_eps != _EPSILON:
            raise Unimplemented("audio_config.rms_norm_eps", self.rms_norm_eps)

    @property
    def distances(self) -> NDArray[np.int64]:
        """[queries, keys] of one chunk: how far back each key lies. A query sees those from 0 to a chunk less one."""
        size = self.attention_chunk_size
        return np.arange(size)[:, None] + size - 1 - np.arange(2 * size - 1)

    def build(self, weights: Converted, target: Target) -> tuple[EncoderBuilder, Value]:
        b = EncoderBuilder(target, weights, _PREFIX, _EPSILON, self.use_clipped_linears)
        x = self._subsample(b)
        for layer in (f"layers.{i}" for i in range(self.num_hidden_layers)):
            x = self._feed_forward(b, x, f"{layer}.feed_forward1")
            y = self._attend(b, x, f"{layer}.norm_pre_attn", f"{layer}.self_attn")
            x = b.norm(y, b.gain(f"{layer}.norm_post_attn"), residual=x)
            x = b.add(x, self._convolve(b, x, f"{layer}.lconv1d"))
            x = b.norm(self._feed_forward(b, x, f"{layer}.feed_forward2"), b.gain(f"{layer}.norm_out"))
        return b, b.embedded(b.linear(x, "output_proj", bias=True), self.output_proj_dims, "model.embed_audio")

    def _subsample(self, b: EncoderBuilder) -> Value:
        def convolved(x: Value, layer: str) -> Value:
            x = b.linear(x, b.weights.dense(f"{_PREFIX}{layer}.conv.weight", lambda w: np.moveaxis(w, 1, -1)))
            return b.op("Relu", b.op("LayerNormalization", x, b.gain(f"{layer}.norm"), epsilon=_EPSILON))

        module, (channels, _) = "subsample_conv_projection", self.subsampling_conv_channels
        x = convolved(b.cast(b.input("windows", FLOAT, ["windows", 9]), FLOAT, b.dtype), f"{module}.layer0")
        x = b.op("Gather", x, b.input("neighbors", INT64, [1, "tokens", "bins", 9]))
        x = convolved(b.reshape(x, 0, 0, 0, 9 * channels), f"{module}.layer1")
        return b.linear(b.reshape(x, 0, 0, -1), f"{module}.input_proj_linear")

    def _feed_forward(self, b: EncoderBuilder, x: Value, module: str) -> Value:
        (y,) = b.clipped(x, f"{module}.ffw_layer_1", norm=f"{module}.pre_layer_norm", activation=Activation.SILU)
        (y,) = b.clipped(y, f"{module}.ffw_layer_2")
        return b.norm(y, b.vector(f"{module}.post_layer_norm.weight", lambda w: w * self.residual_weight), residual=x)

    def _convolve(self, b: EncoderBuilder, x: Value, module: str) -> Value:
        (x,) = b.clipped(x, f"{module}.linear_start", norm=f"{module}.pre_layer_norm")
        x, gate = b.node("Split", x, outputs=2, axis=2, num_outputs=2)
        last = self.conv_kernel_size - 1
        x = b.op("Pad", b.mul(x, b.op("Sigmoid", gate)), b.constant([0, last, 0, 0, 0, 0]))
        taps, total = b.weights.checkpoint.read(f"{_PREFIX}{module}.depthwise_conv1d.weight")[:, 0].T, None
        for n, tap in enumerate(taps):
            term = b.mul(b.slice(x, range(n, n - last or 2**62), 1), b.weight(ir.tensor(tap.astype(b.dtype.numpy()))))
            total = b.add(total, term) if total else term
        assert total
        return b.clipped(
            b.activated(b.norm(total, b.gain(f"{module}.conv_norm")), Activation.SILU), f"{module}.linear_end"
        )[0]

    def _attend(self, b: EncoderBuilder, x: Value, norm: str, module: str) -> Value:
        """In float32 and chunk by chunk: [chunks, heads, queries or keys, size]."""
        heads, size = self.num_attention_heads, self.hidden_size // self.num_attention_heads
        queries, keys = self.distances.shape
        cap, read = self.attention_logit_cap, b.weights.checkpoint.read

        def chunked(x: Value, which: str, count: int) -> Value:
            rows = b.cast(b.reshape(x, -1, size), b.dtype, FLOAT)
            return b.op("Gather", rows, b.input(which, INT64, ["chunks", heads, count]))

        def relative_keys() -> list[NDArray[Any]]:
            """[heads, size, distances]"""
            half = self.hidden_size // 2
            turned = np.arange(queries)[:, None] * 1e4 ** -(np.arange(half) / max(half - 1, 1))
            sinusoid = np.concatenate([np.sin(turned), np.cos(turned)], axis=1)
            return [read(f"{_PREFIX}{module}.relative_k_proj.weight").astype(np.float32) @ sinusoid.T]

        def floats(numbers: Any) -> Value:
            return b.weight(ir.tensor(np.array(numbers, np.float32)))

        q, k, v = b.clipped(x, *(f"{module}.{which}_proj" for which in "qkv"), norm=norm)
        scale = np.logaddexp(read(f"{_PREFIX}{module}.per_dim_scale").astype(np.float32), 0) / size**0.5 / math.log(2)
        q = b.mul(chunked(q, "queries", queries), floats(scale / cap))
        scores = b.scores(q, chunked(k, "keys", keys), _KEY_SCALE)
        relative = b.weight(Derived(f"{_PREFIX}{module}.relative_keys", (heads, size, queries), FLOAT, relative_keys))
        places = np.arange(queries)[:, None] * queries + self.distances.clip(0, queries - 1)
        by_distance = b.op(
            "Gather", b.reshape(b.op("MatMul", q, relative), 0, 0, -1), b.weight(ir.tensor(places)), axis=2
        )
        scores = b.mul(b.op("Tanh", b.add(scores, by_distance)), floats(cap))
        weights = b.op("Softmax", b.add(scores, b.input("mask", FLOAT, ["chunks", 1, queries, keys])))
        y = b.reshape(b.op("MatMul", weights, chunked(v, "keys", keys)), -1, size)
        y = b.reshape(b.op("Gather", y, b.input("results", INT64, ["tokens", heads])), 1, -1, self.hidden_size)
        return b.clipped(b.cast(y, FLOAT, b.dtype), f"{module}.post")[0]


@dataclass(frozen=True)
class AudioSession:
    """Takes the inputs of the published encoder."""

    tower: AudioTower
    session: Encoder

    def run(self, feed: Feed) -> NDArray[Any]:
        windows = _windows(feed["input_features"][feed["input_features_mask"]])
        # The first layer makes zeros of a window of zeros, so one in front serves as the second layer's padding.
        neighbors = _windows(1 + np.arange(windows[..., 0].size).reshape(windows.shape[:2]))
        tokens, heads, distances = len(neighbors), self.tower.num_attention_heads, self.tower.distances
        size = len(distances)
        starts = np.arange(0, tokens, size)[:, None]
        keys = starts - distances[0]
        seen = (distances >= 0) & (distances < size) & (keys >= 0)[:, None, None]
        queries = head_rows(np.minimum(starts + np.arange(size), tokens - 1), heads)
        return self.session.run(
            {
                "windows": np.pad(windows.reshape(-1, 9), ((1, 0), (0, 0))),
                "neighbors": neighbors[None],
                "queries": queries,
                "keys": head_rows(keys.clip(0, tokens - 1), heads),
                "mask": np.where(seen, np.float32(0), np.float32(-np.inf)),
                "results": np.arange(queries.size).reshape(queries.shape).swapaxes(1, 2).reshape(-1, heads)[:tokens],
            }
        )


def _windows(plane: NDArray[Any]) -> NDArray[Any]:
    """What a 3 by 3 convolution with a stride of 2 sees: [rows / 2, columns / 2, 9]."""
    windows = sliding_window_view(np.pad(plane, 1), (3, 3))[::2, ::2]
    return windows.reshape(*windows.shape[:2], 9)
