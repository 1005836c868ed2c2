"""Random Gemma 4 exports, of shapes that the pocket model lacks."""

import json

from benchmarks.standin import write_model
from engine import Options
from engine.models.registry import open_family
from tests.support.paths import POCKET

LIKE_E4B = {"num_key_value_heads": 2, "head_dim": 256, "global_head_dim": 512, "use_double_wide_mlp": False}


def write(folder, changes, precision):
    config = json.loads((POCKET / "model/config.json").read_text())
    config["text_config"] |= changes
    write_model(folder, config, [precision], max_file_bytes=400_000, tokenizer=POCKET / "model/tokenizer.json")
    return open_family(Options(str(folder), precision=precision))
