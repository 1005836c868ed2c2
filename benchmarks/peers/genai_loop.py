"""onnxruntime-genai's own greedy loop, on one sequence: genai_loop.py FOLDER THREADS"""

import json
import os
import random
import sys
import time
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime_genai as genai


def run(model: genai.Model, vocabulary: int, prompt: int, reply: int) -> dict[str, float]:
    search = genai.GeneratorParams(model)
    search.set_search_options(do_sample=False, min_length=prompt + reply, max_length=prompt + reply)
    generator = genai.Generator(model, search)
    ids = random.choices(range(vocabulary // 2, vocabulary), k=prompt)  # Low ids hold the padding token.
    began = time.perf_counter()
    generator.append_tokens(ids)
    generator.generate_next_token()
    first = time.perf_counter()
    for _ in range(reply - 1):
        generator.generate_next_token()
    return {"prefill": prompt / (first - began), "decode": (reply - 1) / (time.perf_counter() - first)}


def main() -> None:
    folder, threads = sys.argv[1], int(sys.argv[2])
    config = genai.Config(folder)
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    model = genai.Model(config)
    vocabulary = json.loads(Path(folder, "genai_config.json").read_bytes())["model"]["vocab_size"]
    print(json.dumps({"version": f"onnxruntime-genai {genai.__version__}"}), flush=True)
    for line in sys.stdin:
        job = json.loads(line)
        if job["streams"] != 1 or not job["prompt"]:
            sys.exit("This peer runs one new sequence at a time.")
        print(json.dumps(run(model, vocabulary, job["prompt"], job["reply"])), flush=True)


if __name__ == "__main__":
    main()
