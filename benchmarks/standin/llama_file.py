"""A Q4_0 GGUF of a Gemma 4 text shape, for timing llama.cpp. It has no vocabulary, so it takes token ids."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.standin.shape import layers
from benchmarks.standin.weights import BLOCK, RandomWeights


def write_gguf(path: Path, config: Mapping[str, Any], seed: int = 0) -> None:
    text, weights, kind = config["text_config"], RandomWeights(seed), gguf.GGMLQuantizationType.Q4_0
    file, tensors = gguf.GGUFWriter(path, "gemma4"), _tensors(text)
    _describe(file, text)
    for name, shape in tensors.items():
        if len(shape) == 1:
            file.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float32), 4 * shape[0])
        else:
            stored = gguf.quant_shape_to_byte_shape(shape, kind)
            file.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), stored[0] * stored[1], kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_ti_data_to_file()
    for name, shape in tensors.items():
        if len(shape) == 1:
            file.write_tensor_data(weights.vector(name, *shape))
        else:
            matrix = weights.matrix(name, *shape)
            blocks = np.empty((*matrix.scales.shape, 2 + BLOCK // 2), np.uint8)  # A float16 scale, then the codes.
            blocks[..., :2] = matrix.scales.astype(np.float16)[..., None].view(np.uint8)
            blocks[..., 2:] = matrix.codes
            file.write_tensor_data(blocks)
    file.close()


def _describe(file: gguf.GGUFWriter, text: Mapping[str, Any]) -> None:
    rope = text["rope_parameters"]
    file.add_tokenizer_model("none")
    file.add_vocab_size(text["vocab_size"])
    file.add_context_length(text["max_position_embeddings"])
    file.add_block_count(text["num_hidden_layers"])
    file.add_embedding_length(text["hidden_size"])
    file.add_embedding_length_per_layer_input(text["hidden_size_per_layer_input"])
    file.add_feed_forward_length([layer.mlp_size for layer in layers(text)])
    file.add_head_count(text["num_attention_heads"])
    file.add_head_count_kv(text["num_key_value_heads"])
    file.add_shared_kv_layers(text["num_kv_shared_layers"])
    file.add_sliding_window(text["sliding_window"])
    file.add_sliding_window_pattern([layer.sliding for layer in layers(text)])
    file.add_layer_norm_rms_eps(text["rms_norm_eps"])
    file.add_final_logit_softcapping(text["final_logit_softcapping"])
    for suffix, size, kind in (("", "global_head_dim", "full_attention"), ("_swa", "head_dim", "sliding_attention")):
        file.add_float32(f"gemma4.rope.freq_base{suffix}", rope[kind]["rope_theta"])
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            file.add_uint32(f"gemma4.{key}{suffix}", text[size])


def _tensors(text: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Shapes by llama.cpp's names: (size,) or (rows, columns)."""
    hidden, width, vocabulary = text["hidden_size"], text["hidden_size_per_layer_input"], text["vocab_size"]
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd": (vocabulary, hidden),
        "per_layer_token_embd": (vocabulary, text["num_hidden_layers"] * width),
        "per_layer_model_proj": (text["num_hidden_layers"] * width, hidden),
        "per_layer_proj_norm": (width,),
        "rope_freqs": (text["global_head_dim"] // 2,),
        "output_norm": (hidden,),
    }
    for layer in layers(text):
        queries, keys = (layer.head_size * text[count] for count in ("num_attention_heads", "num_key_value_heads"))
        own: dict[str, tuple[int, ...]] = {
            "attn_norm": (hidden,),
            "attn_q": (queries, hidden),
            "attn_q_norm": (layer.head_size,),
            "attn_output": (hidden, queries),
            "post_attention_norm": (hidden,),
            "ffn_norm": (hidden,),
            "ffn_gate": (layer.mlp_size, hidden),
            "ffn_up": (layer.mlp_size, hidden),
            "ffn_down": (hidden, layer.mlp_size),
            "post_ffw_norm": (hidden,),
            "inp_gate": (width, hidden),
            "proj": (hidden, width),
            "post_norm": (hidden,),
            "layer_output_scale": (1,),
        }
        if layer.has_cache:
            own |= {"attn_k": (keys, hidden), "attn_k_norm": (layer.head_size,), "attn_v": (keys, hidden)}
        shapes |= {f"blk.{layer.index}.{name}": shape for name, shape in own.items()}
    return shapes
