"""Runs on the mock: python -m tests.runtime.mock_gpu.exercise CACHE_DIR [MODEL PRECISION]...

It prints JSON. A precision that ends in "-blind" switches vision off, and the model "E2B" is an imitation at full size.
A fault in a session ends it with a traceback.
"""

import contextlib
import ctypes
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from engine import EngineConfig, Options
from engine.core.batch import Row
from engine.inputs.tokenizer import Tokenizer
from engine.layers.builder import FLOAT16
from engine.loading import placement
from engine.loading.check import Check
from engine.loading.gpu_report import imitate
from engine.loading.plan import Plan
from engine.loading.probe import Probe
from engine.loading.warm_up import warm_runner
from engine.models.gemma4.imitation import Imitation
from engine.runner import base, cuda_graphs
from engine.runtime import cuda, session
from engine.runtime.graph import Target

NAMES = "launches", "copied", "live", "peak", "faults", "graph_launches", "in_graph"
counters = (ctypes.c_long * len(NAMES)).in_dll(ctypes.CDLL("libcuda.so.1"), "mock")


def counted():
    return dict(zip(NAMES, counters, strict=True))


def without_the_cpu(graph, provider, threads, real=session.session_options):
    options = real(graph, provider, threads)
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(provider == session.CUDA_PROVIDER)))
    return options


def fill_the_context(family, built, lookup):
    """Says what its last step took."""
    decoder, embedder = built.session(1), session.Session("embed_tokens", lookup, "cpu")
    config = family.options.config
    budget = placement.cache_budget(config, "gpu", [decoder], placement.GpuShares(config, {}))
    runner = warm_runner(partial(built.runner, decoder, embedder), family, "gpu", budget)
    runner.capture()
    rehearsal, chunk = base.Rehearsal(runner), runner.cache.limits.chunk
    table, last, start = rehearsal.table(), runner.cache.context - 1, 0
    while start < last:  # The mock computes nothing, so it is enough to run a chunk at each doubling of the context.
        end = min(start + chunk, last)
        if start & (start - 1) and end < last:
            assert rehearsal._manager.extend(table, start, end)
        else:
            rehearsal.step([Row(table, start, [1] * (end - start), 0)])
        start = end
    before = counted()
    rehearsal.step([Row(table, last, [1], 1)])
    step = {name: counted()[name] - before[name] for name in ("launches", "copied", "graph_launches")}
    return step | {"in_graph": counted()["in_graph"], "context": last + 1}


def full_size(options):
    model, options = Imitation(FLOAT16), replace(options, config=EngineConfig(max_running=64))
    built = imitate(model, placement.tuned_targets(Target("gpu", "q4f16"), False)[0], options.cache_dir)
    family = SimpleNamespace(options=options, text=model.config, longest_item=0)
    return {"CUDA graphs": fill_the_context(family, built, model.embedder())}


@mock.patch.object(cuda_graphs, "_SIZES", (1, 6))  # `full_size` captures them all.
def every_candidate(options):
    plan = Plan(options)
    family, target, found = plan.family, plan.targets["decoder"], {}
    lookup = family.graph("embed_tokens", plan.targets["embed_tokens"])
    probe = Probe.of(Tokenizer(family.files.folder), family, lookup, 1)
    # The published decoder computes shapes on the GPU, which the mock cannot.
    for candidate in (one for one in Check(family, target, None).candidates() if one.kind == "tuned"):
        built = candidate.build(family)
        probe.run(built)
        name = "CUDA graphs" if built.graph.captures else type(built.spec.backend).__name__
        found[name] = fill_the_context(family, built, lookup)
    if not family.has_published_decoder:
        encoders = {
            name: session.Session(name, family.graph(name, target), "gpu")
            for name, target in plan.targets.items()
            if name in family.encoders
        }
        if encoders:
            family.multimodal(Tokenizer(family.files.folder), encoders).warm_up()
    return found


def exercise(model, precision):
    media = not precision.endswith("-blind")
    options = Options(model, media, media, precision=precision.removesuffix("-blind"), cache_dir=Path(sys.argv[1]))
    gpu = cuda.inspect().detail
    return {"backends": (full_size if model == "E2B" else every_candidate)(options), "gpu": gpu} | counted()


if __name__ == "__main__":
    with (
        mock.patch.object(session, "session_options", without_the_cpu),
        mock.patch.object(base, "_verify", id),  # The host reads only zeros.
        contextlib.redirect_stdout(sys.stderr),
    ):
        results = list(map(exercise, sys.argv[2::2], sys.argv[3::2]))
    print(json.dumps(results))
