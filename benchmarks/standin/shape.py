"""The sizes of a Gemma 4 text model, and the config.json of E2B's."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Layer:
    index: int
    kind: str
    """`sliding_attention` or `full_attention`."""
    head_size: int
    mlp_size: int
    cache: int
    """The layer whose keys and values it reads: itself, unless it shares a cache."""

    @property
    def sliding(self) -> bool:
        return self.kind == "sliding_attention"

    @property
    def has_cache(self) -> bool:
        return self.cache == self.index


def layers(text: Mapping[str, Any]) -> list[Layer]:
    """Read the layers from config.json's `text_config`."""
    kinds = text["layer_types"]
    if len(kinds) != text["num_hidden_layers"]:
        raise ValueError(
            f"layer_types lists {len(kinds)} layers, but num_hidden_layers is {text['num_hidden_layers']}."
        )
    first_shared = len(kinds) - text["num_kv_shared_layers"]
    found = []
    for index, kind in enumerate(kinds):
        shared = index >= first_shared
        found.append(
            Layer(
                index,
                kind,
                head_size=text["head_dim"] if kind == "sliding_attention" else text["global_head_dim"],
                mlp_size=text["intermediate_size"] * (2 if shared and text["use_double_wide_mlp"] else 1),
                cache=max(n for n in range(first_shared) if kinds[n] == kind) if shared else index,
            )
        )
    return found


def e2b_config() -> dict[str, Any]:
    """Gemma 4 E2B without its encoders."""
    return {
        "architectures": ["Gemma4ForConditionalGeneration"],
        "model_type": "gemma4",
        "eos_token_id": [1, 106],
        "boi_token_id": 255999,
        "boa_token_id": 256000,
        "image_token_id": 258880,
        "audio_token_id": 258881,
        "eoi_token_id": 258882,
        "eoa_token_id": 258883,
        "video_token_id": 258884,
        "tie_word_embeddings": True,
        "vision_config": None,
        "audio_config": None,
        "text_config": {
            "model_type": "gemma4_text",
            "vocab_size": 262144,
            "vocab_size_per_layer_input": 262144,
            "max_position_embeddings": 131072,
            "hidden_size": 1536,
            "hidden_size_per_layer_input": 256,
            "intermediate_size": 6144,
            "use_double_wide_mlp": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "num_hidden_layers": 35,
            "num_kv_shared_layers": 20,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "num_attention_heads": 8,
            "num_key_value_heads": 1,
            "head_dim": 256,
            "global_head_dim": 512,
            "sliding_window": 512,
            "attention_bias": False,
            "attention_k_eq_v": False,
            "enable_moe_block": False,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
                "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
            "rms_norm_eps": 1e-6,
            "final_logit_softcapping": 30.0,
            "tie_word_embeddings": True,
            "pad_token_id": 0,
            "eos_token_id": 1,
            "bos_token_id": 2,
        },
    }


def narrow_config() -> dict[str, Any]:
    """E2B's layers, heads and vocabulary with widths of 32. A step of it is nearly all fixed cost."""
    config = e2b_config()
    widths = ("hidden_size", "hidden_size_per_layer_input", "intermediate_size", "head_dim", "global_head_dim")
    config["text_config"] |= dict.fromkeys(widths, 32)
    return config
