"""A random-weight draft model as Google publishes them. Beside E2B it has the size of E2B's own."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

_WIDTH, _MLP, _HEADS = 256, 2048, 4
_LAYERS = ["sliding_attention"] * 3 + ["full_attention"]
_CLUSTER, _KEPT = 128, 32


def write_drafter(folder: Path, text: Mapping[str, Any]) -> None:
    """`text` is the `text_config` of the model that it drafts for."""
    vocab_size, random = text["vocab_size"], np.random.default_rng(0)
    clusters = vocab_size // math.gcd(vocab_size, _CLUSTER)
    tensors = {"masked_embedding.token_ordering": random.permutation(vocab_size)}
    for name, shape in _shapes(text, clusters).items():
        numbers = np.ones(shape) if len(shape) == 1 else random.standard_normal(shape, np.float32) * shape[1] ** -0.5
        tensors[name] = numbers.astype(ml_dtypes.bfloat16)
    config = {
        "model_type": "gemma4_assistant",
        "backbone_hidden_size": text["hidden_size"],
        "use_ordered_embeddings": True,
        "num_centroids": clusters,
        "centroid_intermediate_top_k": min(_KEPT, clusters),
        "text_config": {"layer_types": _LAYERS, "num_key_value_heads": text["num_key_value_heads"]},
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8")


def _shapes(text: Mapping[str, Any], clusters: int) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {
        "pre_projection.weight": (_WIDTH, 2 * text["hidden_size"]),
        "post_projection.weight": (text["hidden_size"], _WIDTH),
        "model.embed_tokens.weight": (text["vocab_size"], _WIDTH),
        "masked_embedding.centroids.weight": (clusters, _WIDTH),
        "model.norm.weight": (_WIDTH,),
    }
    for index, kind in enumerate(_LAYERS):
        layer, head = f"model.layers.{index}", text["head_dim" if kind == "sliding_attention" else "global_head_dim"]
        shapes |= {
            f"{layer}.self_attn.q_proj.weight": (_HEADS * head, _WIDTH),
            f"{layer}.self_attn.q_norm.weight": (head,),
            f"{layer}.self_attn.o_proj.weight": (_WIDTH, _HEADS * head),
            f"{layer}.mlp.gate_proj.weight": (_MLP, _WIDTH),
            f"{layer}.mlp.up_proj.weight": (_MLP, _WIDTH),
            f"{layer}.mlp.down_proj.weight": (_WIDTH, _MLP),
            f"{layer}.layer_scalar": (1,),
        }
        for norm in ("input", "post_attention", "pre_feedforward", "post_feedforward"):
            shapes[f"{layer}.{norm}_layernorm.weight"] = (_WIDTH,)
    return shapes
