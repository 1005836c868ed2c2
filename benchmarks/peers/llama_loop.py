"""llama.cpp through its C API: llama_loop.py GGUF THREADS STREAMS CONTEXT

It runs in the environment that holds llama-cpp-python, so it imports nothing of this project.
"""

import json
import random
import sys
import time

import llama_cpp as llama

_BATCH = 2048


class Loop:
    def __init__(self, path: str, threads: int, streams: int, context: int) -> None:
        llama.llama_backend_init()
        loading = llama.llama_model_default_params()
        loading.n_gpu_layers = 999  # All of them, if it was built for a GPU.
        model = llama.llama_model_load_from_file(path.encode(), loading)
        if not model:
            sys.exit(f"llama.cpp cannot load {path}")
        settings = llama.llama_context_default_params()
        settings.n_threads = settings.n_threads_batch = threads
        settings.n_seq_max, settings.n_ctx, settings.n_batch = streams, streams * context, _BATCH
        settings.swa_full = False  # As in llama-server: a sliding layer keeps only its window.
        self._context = llama.llama_init_from_model(model, settings)
        if not self._context:
            sys.exit("llama.cpp cannot make a context")
        self._vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(_BATCH, 0, 1)
        self._length = 0

    def run(self, prompt: int, reply: int, streams: int) -> dict[str, float]:
        rates = {}
        if prompt:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
            self._length = 0
            rates["prefill"] = streams * prompt / self._extend(streams, prompt)
        if reply > 1:
            rates["decode"] = streams * (reply - 1) / sum(self._extend(streams, 1) for _ in range(reply - 1))
        return rates

    def _extend(self, streams: int, tokens: int) -> float:
        """Add tokens to every sequence, with logits for the last of each. Returns the seconds inside llama.cpp."""
        end, batch, seconds = self._length + tokens, self._batch, 0.0
        places = [(stream, position) for stream in range(streams) for position in range(self._length, end)]
        for start in range(0, len(places), _BATCH):
            batch.n_tokens = min(_BATCH, len(places) - start)
            for row, (stream, position) in enumerate(places[start : start + _BATCH]):
                batch.token[row], batch.pos[row] = random.randrange(self._vocabulary), position
                batch.n_seq_id[row], batch.seq_id[row][0], batch.logits[row] = 1, stream, position == end - 1
            began = time.perf_counter()
            if status := llama.llama_decode(self._context, batch):
                sys.exit(f"llama_decode returned {status}")
            llama.llama_synchronize(self._context)
            seconds += time.perf_counter() - began
        self._length = end
        return seconds


def main() -> None:
    loop = Loop(sys.argv[1], *map(int, sys.argv[2:]))
    features = [part.split()[-3] for part in llama.llama_print_system_info().decode().split("|") if "= 1" in part]
    print(json.dumps({"version": f"llama-cpp-python {llama.__version__} ({' '.join(features)})"}), flush=True)
    for line in sys.stdin:
        print(json.dumps(loop.run(**json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
