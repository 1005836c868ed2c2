"""python -m benchmarks.standin FOLDER"""

import argparse
from pathlib import Path

from benchmarks.standin import e2b_config, write_model
from benchmarks.standin.checkpoint import write_checkpoint
from benchmarks.standin.llama_file import write_gguf
from benchmarks.standin.writer import FORMATS


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.standin",
        description="Write a text-only Gemma 4 E2B with random weights (3.6 GB in q4), "
        "and FOLDER.gguf of the same shape for llama.cpp (2.6 GB).",
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", action="append", choices=FORMATS, help="q4 by default; may be repeated")
    parser.add_argument("--no-gguf", action="store_true")
    parser.add_argument("--safetensors", action="store_true", help="write a checkpoint with encoders instead (10 GB)")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    if folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty. Remove it, or name another folder.")
    if arguments.safetensors:
        write_checkpoint(folder, e2b_config())
        print(f"Wrote {folder}")
        return
    write_model(folder, e2b_config(), arguments.precision or ["q4"])
    print(f"Wrote {folder}")
    if not arguments.no_gguf:
        path = folder.with_name(f"{folder.name}.gguf")
        write_gguf(path, e2b_config())
        print(f"Wrote {path}")


if __name__ == "__main__":
    main()
