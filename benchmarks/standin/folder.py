"""A whole model folder: graphs, tokenizer and settings."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.standin.graphs import write_decoder, write_embedding
from benchmarks.standin.tokenizer import make_tokenizer
from benchmarks.standin.weights import RandomWeights
from benchmarks.standin.writer import FORMATS, Writer

_PUBLISHED_FILE_BYTES = 2**31


def write_model(
    folder: Path,
    config: Mapping[str, Any],
    precisions: Sequence[str] = ("q4",),
    seed: int = 0,
    max_file_bytes: int | None = None,
    tokenizer: Path | None = None,
) -> None:
    """Write the text model that `config` (a Gemma 4 config.json) describes. It has no encoders.

    Every precision holds exactly the same weights. Data files are split at `max_file_bytes`, 2 GiB by default.
    `tokenizer` is a tokenizer.json to copy; without it, one of the right size is made.
    """
    if unknown := set(precisions) - set(FORMATS):
        raise ValueError(f"Unknown precision {', '.join(sorted(unknown))}. Choose from {', '.join(FORMATS)}.")
    (folder / "onnx").mkdir(parents=True, exist_ok=True)
    file_counts = {}
    for precision in precisions:
        for component, write in (("embed_tokens", write_embedding), ("decoder_model_merged", write_decoder)):
            out = Writer(folder / "onnx", component, precision, max_file_bytes or _PUBLISHED_FILE_BYTES)
            write(out, config, RandomWeights(seed))
            file_counts[out.path.name] = len(out.data_files)
    export = {"use_external_data_format": file_counts, "kv_cache_dtype": {"q4f16": "float16", "fp16": "float16"}}
    write_settings(folder, {**config, "transformers.js_config": export}, tokenizer)


def write_settings(folder: Path, config: Mapping[str, Any], tokenizer: Path | None = None) -> None:
    if tokenizer:
        shutil.copyfile(tokenizer, folder / "tokenizer.json")
    else:
        make_tokenizer(config).save(str(folder / "tokenizer.json"), pretty=False)
    for name, settings in _settings(config).items():
        (folder / name).write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def _settings(config: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    patches = {"patch_size": 16, "pooling_kernel_size": 3, "rescale_factor": 1 / 255, "resample": 3}
    return {
        "tokenizer_config.json": {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
        "generation_config.json": {
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 64,
            "top_p": 0.95,
            "bos_token_id": 2,
            "eos_token_id": [1, 106, 50],
            "pad_token_id": 0,
        },
        "processor_config.json": {
            "image_seq_length": 280,
            "image_processor": patches | {"max_soft_tokens": 280},
            "video_processor": patches | {"max_soft_tokens": 70, "num_frames": 32},
            "audio_seq_length": 750,
            "audio_ms_per_token": 40,
            "feature_extractor": {
                "feature_size": 128,
                "sampling_rate": 16000,
                "frame_length": 320,
                "hop_length": 160,
                "fft_length": 512,
                "min_frequency": 0.0,
                "max_frequency": 8000.0,
                "mel_floor": 0.001,
            },
        },
        "config.json": config,
    }
