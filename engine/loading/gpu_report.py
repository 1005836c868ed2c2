"""What a GPU makes of our decoders, in one file. It needs no model: it runs imitations of Gemma 4."""

import json
import logging
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from engine.core.batch import Row
from engine.errors import EngineError, StartupError
from engine.kv_cache.config import Limits
from engine.layers.decoder import DecoderSpec
from engine.loading import isolation
from engine.loading.candidate import Built, Candidate
from engine.loading.placement import exact, tuned_targets
from engine.loading.probe import ROUNDED, Probe, distance
from engine.models.gemma4.decoder import build
from engine.models.gemma4.imitation import TOKENS, Imitation
from engine.request import Sampling
from engine.runner.base import Logits, Rehearsal
from engine.runner.model_runner import ModelRunner
from engine.runtime import cuda, host
from engine.runtime.graph import Graph, Target
from engine.runtime.report import hardware
from engine.runtime.session import Session
from engine.sampling.sampler import Sampler
from engine.sampling.scores import Scores
from engine.stamps import Contents
from engine.weights.converted import PRECISIONS
from engine.weights.store import Store

log = logging.getLogger(__name__)

_PRECISIONS = "q4f16", "q4"
_PROMPT, _STEPS, _STREAMS = 512, 64, (1, 8, 32)
_SECONDS = 30  # For each of eight trials, so that the whole takes under five minutes.


def write_gpu_report(path: Path) -> None:
    """Raises StartupError if there is no GPU to report on. A trial that fails is a finding."""
    if not (found := cuda.inspect()).works:
        raise StartupError(f"There is no GPU to report on: {found.detail}.")
    distances: dict[str, object] = {}
    speeds: dict[str, object] = {}
    report = {
        "hardware": hardware(),
        f"distance from the CPU on a small random model (the check allows {ROUNDED})": distances,
        f"tokens a second at E2B's size, after prompts of {_PROMPT}, without HTTP": speeds,
    }

    def record(findings: dict[str, object], target: Target, trial: Callable[[], object]) -> None:
        log.info("Trying the decoder %s", target)
        try:
            findings[str(target)] = trial()
        except EngineError as error:
            findings[str(target)] = f"failed: {error}"
        path.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")  # An interrupted run leaves its part.

    try:
        with tempfile.TemporaryDirectory() as name:
            folder, ids = Path(name), np.random.default_rng(0).integers(TOKENS, size=_PROMPT + 128).tolist()
            for precision in _PRECISIONS:
                model, best = Imitation(PRECISIONS[precision][0], small=True), Target("gpu", precision)
                probe = Probe(ids, model.embedder(), host.cores(), bidirectional=False)
                expected = probe.run(imitate(model, exact(best), folder))
                for target in tuned_targets(best, bidirectional=False):
                    record(distances, target, partial(_distance, probe, imitate(model, target, folder), expected))
            model = Imitation(PRECISIONS[_PRECISIONS[0]][0])
            for target in tuned_targets(Target("gpu", _PRECISIONS[0]), bidirectional=False)[:2]:
                record(speeds, target, partial(_speeds, imitate(model, target, folder), model.embedder()))
    except OSError as error:
        raise StartupError(f"Cannot write {error.filename or path}: {error.strerror}. Name another file.") from error


def imitate(model: Imitation, target: Target, folder: Path) -> Built:
    written = build(model.config, model, target)
    graph = Store(folder, f"imitation-{target.precision}{'-small' * model.small}", [], Contents(folder)).graph(
        written.model
    )
    graph = replace(graph, captures=target.cuda_graphs)
    return Built(Candidate("tuned", target), graph, written.spec, model.config.vocab_size)


def _distance(probe: Probe, built: Built, expected: Logits) -> float:
    return float(f"{distance(isolation.run_apart(partial(probe.run, built), 'gpu', _SECONDS), expected):.2g}")


def _speeds(built: Built, embedder: Graph) -> dict[str, int]:
    rates = isolation.run_apart(partial(_time, built, embedder), "gpu", 2 * _SECONDS)
    names = ["prefill", *(f"decode, {streams} at once" for streams in _STREAMS)]
    return {name: round(float(rate)) for name, rate in zip(names, rates, strict=True)}


def _time(built: Built, embedder: Graph) -> Logits:
    """With the host's share of a step: the lookup, the inputs, and sampling as Gemma does by default."""
    assert isinstance(built.spec, DecoderSpec)
    limits = Limits(2**62, _PROMPT + _STEPS * len(_STREAMS), _PROMPT, max(_STREAMS))
    runner = ModelRunner(built.session(1), built.spec, Session("embed", embedder, "cpu"), built.vocab_size, limits)
    runner.capture()
    rehearsal, sampler = Rehearsal(runner), Sampler(Sampling(temperature=1, top_k=64, top_p=0.95), [], 0, 0)
    ends = {rehearsal.table(): 0 for _ in range(max(_STREAMS))}

    def rate(steps: list[list[Row]]) -> float:
        seconds = []
        for rows in steps:
            start = time.perf_counter()
            for result in rehearsal.step(rows):
                sampler.draw(Scores(result[0], built.vocab_size).leading(sampler.reach)[0])
            seconds.append(time.perf_counter() - start)
        return sum(len(row.ids) for row in steps[0]) / float(np.median(seconds))

    def rows(count: int, streams: slice) -> list[Row]:
        made = [Row(table, ends[table], [n % TOKENS for n in range(count)], 1) for table in list(ends)[streams]]
        ends.update((row.table, row.end) for row in made)
        return made

    rates = [rate([rows(_PROMPT, slice(n, n + 1)) for n in range(len(ends))])]
    rates += [rate([rows(1, slice(streams)) for _ in range(_STEPS)]) for streams in _STREAMS]
    return np.array(rates, np.float32)
