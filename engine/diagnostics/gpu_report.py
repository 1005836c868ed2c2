"""What a GPU makes of our decoders, in one file. It needs no model: it runs Gemma 4 on dummy weights."""

import json
import logging
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from engine.arrays import Floats
from engine.core.batch import Row
from engine.diagnostics.dummy_weights import TOKENS, DummyWeights
from engine.diagnostics.hardware import hardware
from engine.errors import EngineError, StartupError
from engine.kv_cache.config import CacheLimits
from engine.loading import isolation
from engine.loading.check import ROUNDED
from engine.loading.decoder_probe import DecoderProbe
from engine.loading.probes import distance
from engine.models.family import exact
from engine.request import Sampling
from engine.runner.decoder import Decoder
from engine.runner.dummy_run import DummyRun
from engine.runtime import host
from engine.runtime.devices import registry
from engine.runtime.devices.base import Target
from engine.runtime.session import Executable
from engine.sampling.sampler import Sampler
from engine.sampling.scores import Scores
from engine.weights.converted import PRECISIONS

log = logging.getLogger(__name__)

_PRECISIONS = "q4f16", "q4"
_PROMPT, _STEPS, _STREAMS = 512, 64, (1, 8, 32)
_SECONDS = 30  # For each of eight trials, so that the whole takes under five minutes.


def write_gpu_report(path: Path) -> None:
    """Raises StartupError if there is no GPU to report on. A trial that fails is a finding."""
    gpu = registry.DEVICES["cuda"]
    if not (found := gpu.detect()).works:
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
                model, best = DummyWeights(PRECISIONS[precision][0], small=True), Target(gpu, precision)
                probe = DecoderProbe(ids, model.embedder(), bidirectional=False)
                expected = probe.run_reference(model.decoder(exact(best), folder), host.cores())
                for target in gpu.decoder_targets(best, bidirectional=False):
                    record(distances, target, partial(_distance, probe, model.decoder(target, folder), expected))
            model = DummyWeights(PRECISIONS[_PRECISIONS[0]][0])
            for target in gpu.decoder_targets(Target(gpu, _PRECISIONS[0]), bidirectional=False)[:2]:
                record(speeds, target, partial(_speeds, model.decoder(target, folder), model.embedder()))
    except OSError as error:
        raise StartupError(f"Cannot write {error.filename or path}: {error.strerror}. Name another file.") from error


def _distance(probe: DecoderProbe, decoder: Decoder, expected: Floats) -> float:
    found = isolation.run_apart(partial(probe.run, decoder, 1), decoder.target.device, _SECONDS)
    return float(f"{distance(found, expected):.2g}")


def _speeds(decoder: Decoder, embedder: Executable) -> dict[str, int]:
    rates = isolation.run_apart(partial(_time, decoder, embedder), decoder.target.device, 2 * _SECONDS)
    names = ["prefill", *(f"decode, {streams} at once" for streams in _STREAMS)]
    return {name: round(float(rate)) for name, rate in zip(names, rates, strict=True)}


def _time(decoder: Decoder, embedder: Executable) -> Floats:
    """With the host's share of a step: the lookup, the inputs, and sampling as Gemma does by default."""
    limits = CacheLimits(2**62, _PROMPT + _STEPS * len(_STREAMS), _PROMPT, max(_STREAMS))
    runner = decoder.runner({"decoder": decoder.open(1), "embed_tokens": embedder.open(1)}, limits)
    runner.capture()
    dummy_run, sampler = DummyRun(runner), Sampler(Sampling(temperature=1, top_k=64, top_p=0.95), [], 0, 0)
    ends = {dummy_run.table(): 0 for _ in range(max(_STREAMS))}

    def rate(steps: list[list[Row]]) -> float:
        seconds = []
        for rows in steps:
            start = time.perf_counter()
            for result in dummy_run.step(rows):
                sampler.draw(Scores(result.at(0), decoder.vocab_size).leading(sampler.reach)[0])
            seconds.append(time.perf_counter() - start)
        return sum(len(row.ids) for row in steps[0]) / float(np.median(seconds))

    def rows(count: int, streams: slice) -> list[Row]:
        made = [Row(table, ends[table], [n % TOKENS for n in range(count)], 1) for table in list(ends)[streams]]
        ends.update((row.table, row.end) for row in made)
        return made

    rates = [rate([rows(_PROMPT, slice(n, n + 1)) for n in range(len(ends))])]
    rates += [rate([rows(1, slice(streams)) for _ in range(_STEPS)]) for streams in _STREAMS]
    return np.array(rates, np.float32)
