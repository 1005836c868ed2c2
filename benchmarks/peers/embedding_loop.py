"""Another library's embeddings, with no HTTP: embedding_loop.py LIBRARY MODEL THREADS

It answers each line {"texts": [...]} with {"rate": texts a second, "first": the first one's vector}.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

Embed = Callable[[list[str]], Any]

_BATCH = 16


def sentence_transformers(model: str, threads: int) -> Embed:
    import_module("torch").set_num_threads(threads)
    embed: Embed = import_module("sentence_transformers").SentenceTransformer(model, device="cpu").encode
    return embed


def fastembed(export: str, threads: int) -> Embed:
    """By itself it pads 256 texts of any length to the longest, so it is given them sorted and a few at a time."""
    library, types = import_module("fastembed"), import_module("fastembed.common.model_description")
    library.TextEmbedding.add_custom_model("export", types.PoolingType.MEAN, True, types.ModelSource(hf=export), 0)
    folder = import_module("huggingface_hub").snapshot_download(export, allow_patterns=["*.json", "onnx/model.onnx"])
    model = library.TextEmbedding("export", threads=threads, specific_model_path=folder)

    def embed(texts: list[str]) -> Any:
        ordered = sorted(texts, key=len)
        vectors = dict(zip(ordered, model.embed(ordered, batch_size=_BATCH), strict=True))
        return [vectors[text] for text in texts]

    return embed


def main() -> None:
    library, model, threads = sys.argv[1:]
    embed = {"sentence-transformers": sentence_transformers, "fastembed": fastembed}[library](model, int(threads))
    print(json.dumps({"version": f"{library} {metadata.version(library)}"}), flush=True)
    for line in sys.stdin:
        texts, began = json.loads(line)["texts"], time.perf_counter()
        vectors = embed(texts)
        rate = len(texts) / (time.perf_counter() - began)
        print(json.dumps({"rate": rate, "first": vectors[0].tolist()}), flush=True)


if __name__ == "__main__":
    main()
