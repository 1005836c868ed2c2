"""A random-weight E2B as transformers saves it: bfloat16 safetensors, with both encoders at their real size."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.standin.folder import write_settings
from benchmarks.standin.shape import layers

Shapes = Iterator[tuple[str, tuple[int, ...]]]

VISION = {"hidden_size": 768, "num_hidden_layers": 16, "intermediate_size": 3072, "use_clipped_linears": True}
AUDIO = {"hidden_size": 1024, "num_hidden_layers": 12, "use_clipped_linears": True}
_NOISE = 4_000_037  # Numbers, which repeat. It is prime, so that no two rows are alike.
_BOUND = 4.0


def write_checkpoint(folder: Path, config: Mapping[str, Any]) -> None:
    """The file is written by hand and piece by piece, since the safetensors package wants it all in memory."""
    folder.mkdir(parents=True, exist_ok=True)
    text = config["text_config"]
    shapes = {f"model.language_model.{name}": shape for name, shape in _text(text)}
    shapes |= {f"model.vision_tower.{name}": shape for name, shape in _vision()}
    shapes |= {f"model.audio_tower.{name}": shape for name, shape in _audio()}
    for name, width in (("vision", 768), ("audio", 1536)):
        shapes[f"model.embed_{name}.embedding_projection.weight"] = text["hidden_size"], width
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    encoded, random = json.dumps(header).encode(), np.random.default_rng(0)
    noise = random.standard_normal(_NOISE, np.float32)
    with (folder / "model.safetensors").open("wb") as file:
        encoded += b" " * (-len(encoded) % 8)
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name, shape in shapes.items():
            size = math.prod(shape)
            numbers = np.roll(noise, random.integers(_NOISE))[:size] if len(shape) > 1 else np.ones(size)
            piece = (numbers * _scale(name, shape)).astype(ml_dtypes.bfloat16)
            for start in range(0, size, len(piece)):
                file.write(piece[: size - start].tobytes())
    write_settings(folder, {**config, "vision_config": VISION, "audio_config": AUDIO})


def _scale(name: str, shape: tuple[int, ...]) -> float:
    """Each projection has input bounds of its own, which is the slower case."""
    if not shape:
        return (_BOUND + sum(name.encode()) % 16 / 8) * (1 if name.endswith("max") else -1)
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        return float(shape[0] ** -0.25)  # Sharper attention would make a random model chaotic under rounding.
    if len(shape) == 1:
        return 1
    return float(math.prod(shape[1:]) ** -0.5)


def _norms(layer: str, width: int) -> Shapes:
    for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
        yield f"{layer}.{norm}_layernorm.weight", (width,)


def _clipped(module: str, outputs: int, inputs: int) -> Shapes:
    yield f"{module}.linear.weight", (outputs, inputs)
    yield from ((f"{module}.{side}_{end}", ()) for side in ("input", "output") for end in ("min", "max"))


def _text(text: Mapping[str, Any]) -> Shapes:
    width, small, count = text["hidden_size"], text["hidden_size_per_layer_input"], text["num_hidden_layers"]
    yield "embed_tokens.weight", (text["vocab_size"], width)
    yield "embed_tokens_per_layer.weight", (text["vocab_size"], count * small)
    yield "per_layer_model_projection.weight", (count * small, width)
    yield "per_layer_projection_norm.weight", (small,)
    yield "norm.weight", (width,)
    for layer in layers(text):
        name, size = f"layers.{layer.index}", layer.head_size
        heads, keys = text["num_attention_heads"] * size, text["num_key_value_heads"] * size
        weights = {
            "self_attn.q_proj": (heads, width),
            "self_attn.q_norm": (size,),
            "self_attn.o_proj": (width, heads),
            "mlp.gate_proj": (layer.mlp_size, width),
            "mlp.up_proj": (layer.mlp_size, width),
            "mlp.down_proj": (width, layer.mlp_size),
            "per_layer_input_gate": (small, width),
            "per_layer_projection": (width, small),
            "post_per_layer_input_norm": (width,),
        }
        if layer.has_cache:
            weights |= {
                "self_attn.k_proj": (keys, width),
                "self_attn.v_proj": (keys, width),
                "self_attn.k_norm": (size,),
            }
        yield from ((f"{name}.{module}.weight", shape) for module, shape in weights.items())
        yield from _norms(name, width)
        yield f"{name}.layer_scalar", (1,)


def _vision() -> Shapes:
    width, wide = VISION["hidden_size"], VISION["intermediate_size"]
    yield "patch_embedder.input_proj.weight", (width, 768)
    yield "patch_embedder.position_embedding_table", (2, 10240, width)
    for layer in (f"encoder.layers.{i}" for i in range(VISION["num_hidden_layers"])):
        yield from _norms(layer, width)
        yield from ((f"{layer}.self_attn.{which}_norm.weight", (64,)) for which in "qk")
        for which in "qkvo":
            yield from _clipped(f"{layer}.self_attn.{which}_proj", width, width)
        for which, shape in (("gate", (wide, width)), ("up", (wide, width)), ("down", (width, wide))):
            yield from _clipped(f"{layer}.mlp.{which}_proj", *shape)


def _audio() -> Shapes:
    width = AUDIO["hidden_size"]
    for n, (outputs, inputs) in enumerate(((128, 1), (32, 128))):
        yield f"subsample_conv_projection.layer{n}.conv.weight", (outputs, inputs, 3, 3)
        yield f"subsample_conv_projection.layer{n}.norm.weight", (outputs,)
    yield "subsample_conv_projection.input_proj_linear.weight", (width, 1024)
    yield from (("output_proj.weight", (1536, width)), ("output_proj.bias", (1536,)))
    for layer in (f"layers.{i}" for i in range(AUDIO["num_hidden_layers"])):
        norms = ["norm_pre_attn", "norm_post_attn", "norm_out", "lconv1d.pre_layer_norm", "lconv1d.conv_norm"]
        for half in ("feed_forward1", "feed_forward2"):
            norms += [f"{half}.pre_layer_norm", f"{half}.post_layer_norm"]
            yield from _clipped(f"{layer}.{half}.ffw_layer_1", 4 * width, width)
            yield from _clipped(f"{layer}.{half}.ffw_layer_2", width, 4 * width)
        yield from ((f"{layer}.{norm}.weight", (width,)) for norm in norms)
        for module in (
            "self_attn.q_proj",
            "self_attn.k_proj",
            "self_attn.v_proj",
            "self_attn.post",
            "lconv1d.linear_end",
        ):
            yield from _clipped(f"{layer}.{module}", width, width)
        yield from _clipped(f"{layer}.lconv1d.linear_start", 2 * width, width)
        yield f"{layer}.lconv1d.depthwise_conv1d.weight", (width, 1, 5)
        yield f"{layer}.self_attn.relative_k_proj.weight", (width, width)
        yield f"{layer}.self_attn.per_dim_scale", (128,)
