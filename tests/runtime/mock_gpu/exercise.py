"""Runs on the mock: python -m tests.runtime.mock_gpu.exercise CACHE_DIR [MODEL PRECISION]...

It prints JSON. A precision that ends in "-blind" switches vision off. A fault in a session ends it with a traceback.
"""

import contextlib
import ctypes
import json
import sys
from functools import partial
from pathlib import Path
from unittest import mock

from engine import Options
from engine.core.batch import Row
from engine.inputs.tokenizer import Tokenizer
from engine.loading.check import Check
from engine.loading.plan import Plan
from engine.loading.probe import Probe
from engine.loading.warm_up import warm_runner
from engine.runner.base import Rehearsal
from engine.runtime import session

counters = (ctypes.c_long * 5).in_dll(ctypes.CDLL("libcuda.so.1"), "mock")
LAUNCHES, COPIED, _, PEAK, FAULTS = range(5)


def without_the_cpu(graph, provider, threads, real=session.session_options):
    options = real(graph, provider, threads)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(provider == session.CUDA_PROVIDER)))
    return options


def fill_the_context(family, built, lookup):
    """Says what its last step took."""
    decoder, embedder = built.session(1), session.Session("embed_tokens", lookup, "cpu")
    runner = warm_runner(partial(built.runner, decoder, embedder), family, "gpu", [decoder])
    rehearsal, chunk = Rehearsal(runner), runner.cache.limits.chunk
    table, last = rehearsal.table(), runner.cache.context - 1
    for start in range(0, last, chunk):
        rehearsal.run([Row(table, start, [1] * min(chunk, last - start), 0)])
    launches, copied = counters[LAUNCHES], counters[COPIED]
    rehearsal.run([Row(table, last, [1], 1)])
    return {"launches": counters[LAUNCHES] - launches, "copied": counters[COPIED] - copied, "context": last + 1}


def exercise(options):
    plan = Plan(options)
    family, target, found = plan.family, plan.targets["decoder"], {}
    lookup = family.graph("embed_tokens", plan.targets["embed_tokens"])
    probe = Probe.of(Tokenizer(family.files.folder), family, lookup, 1)
    # The published decoder computes shapes on the GPU, which the mock cannot.
    for candidate in (one for one in Check(family, target, None).candidates() if one.kind == "tuned"):
        built = candidate.build(family)
        probe.run(built)
        found[type(built.spec.backend).__name__] = fill_the_context(family, built, lookup)
    if "vision_encoder" in plan.targets and not family.has_published_decoder:
        encoder = session.Session(
            "vision_encoder", family.graph("vision_encoder", plan.targets["vision_encoder"]), "gpu"
        )
        family.multimodal(Tokenizer(family.files.folder), {"vision_encoder": encoder}).warm_up()
    return {"gpu": plan.gpu, "backends": found, "peak": counters[PEAK], "faults": counters[FAULTS]}


if __name__ == "__main__":
    with mock.patch.object(session, "session_options", without_the_cpu), contextlib.redirect_stdout(sys.stderr):
        results = [
            exercise(
                Options(
                    model,
                    precision=precision.removesuffix("-blind"),
                    vision=not precision.endswith("-blind"),
                    audio=False,
                    cache_dir=Path(sys.argv[1]),
                )
            )
            for model, precision in zip(sys.argv[2::2], sys.argv[3::2], strict=True)
        ]
    print(json.dumps(results))
