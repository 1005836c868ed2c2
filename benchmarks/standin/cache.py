"""Random-weight models that are written on first use, and kept in the cache folder.

Each is written under another name first, so that an interrupted run leaves no half of one.
"""

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks.standin.folder import write_model
from benchmarks.standin.llama_file import write_gguf


def cached_model(cache_dir: Path, name: str, config: Mapping[str, Any], precision: str) -> Path:
    # The engine reads q4 on the CPU and q4f16 on a GPU.
    automatic = ["q4", "q4f16"] if shutil.which("nvidia-smi") else ["q4"]
    precisions = automatic if precision == "auto" else [precision]
    folder = cache_dir / f"{name}-standin-{'-'.join(precisions)}"
    if not folder.exists():
        print(f"Writing the random-weight model to {folder}", file=sys.stderr)
        unfinished = folder.with_suffix(".partial")
        write_model(unfinished, config, precisions)
        unfinished.rename(folder)
    return folder


def add_gguf(folder: Path, config: Mapping[str, Any]) -> None:
    gguf, unfinished = folder.with_suffix(".gguf"), folder.with_suffix(".gguf-partial")
    if not gguf.exists():
        write_gguf(unfinished, config)
        unfinished.rename(gguf)
