"""What each GPU back end makes of our decoders, beside the CPU. It needs no model: it runs Gemma 4 on dummy weights."""

import json
import logging
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from engine.arrays import Floats
from engine.diagnostics.dummy_weights import TOKENS, DummyWeights
from engine.diagnostics.hardware import hardware
from engine.diagnostics.timing import decoder_rates
from engine.errors import EngineError, StartupError
from engine.kernels import choose
from engine.loading import isolation
from engine.loading.check import limit
from engine.loading.decoder_probe import DecoderProbe
from engine.loading.probes import distance
from engine.models.family import Candidate, exact
from engine.runtime import host
from engine.runtime.devices.base import Device, Target
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.registry import GPUS

log = logging.getLogger(__name__)

_PROMPT, _STREAMS = 512, (1, 8, 32)
_SECONDS = 60
"""For each trial."""
Trials = Iterator[tuple[str, Target, Callable[[], object]]]
"""Each with the heading that its finding goes under."""


def write_gpu_report(path: Path) -> None:
    """Raises StartupError if there is no GPU to report on. A trial that fails is a finding."""
    found = {gpu: gpu.detect() for gpu in GPUS}
    if not (working := [gpu for gpu in GPUS if found[gpu].works]):
        raise StartupError(f"There is no GPU to report on: {'; '.join(each.detail for each in found.values())}.")
    sections: dict[str, dict[str, dict[str, object]]] = {}
    machine = {"hardware": hardware()}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for device in (*working, CPU):
                for heading, target, trial in _trials(device, Path(folder)):
                    log.info("Trying the decoder with %s, %s", device.backend, target)
                    findings = sections.setdefault(device.backend, {}).setdefault(heading, {})
                    try:
                        findings[str(target)] = trial()
                    except EngineError as error:
                        findings[str(target)] = f"failed: {error}"
                    # An interrupted run leaves its part.
                    path.write_text(json.dumps(machine | sections, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise StartupError(f"Cannot write {error.filename or path}: {error.strerror}. Name another file.") from error


def _trials(device: Device, folder: Path) -> Trials:
    ids, bests = np.random.default_rng(0).integers(TOKENS, size=_PROMPT + 128).tolist(), _best_targets(device)
    for best in bests:
        model = DummyWeights.of(best, small=True)
        probe = DecoderProbe(ids, model.embedder(), bidirectional=False)
        expected = probe.run_reference(model.decoder(exact(best), folder), host.cores())
        for target in _ways(best):
            trial = partial(_distance, probe, model, target, folder, expected)
            yield "distance from the CPU's stock kernels, on a small random model", target, trial
    for target in [*_ways(bests[0])[:3], *(_ways(best)[0] for best in bests if best.symmetric)]:
        trial = partial(_speeds, DummyWeights.of(target), target, folder)
        yield f"tokens a second at E2B's size, after prompts of {_PROMPT}, without HTTP", target, trial


def _best_targets(device: Device) -> list[Target]:
    """The default comes first."""
    if device == CPU:
        return [Target(CPU, "q4", int8=True, kernels=choose("auto"))]
    bests = [Target(device, precision) for precision in (("q4f16", "q4") if device.prefers_half else ("q4", "q4f16"))]
    return [*bests, Target(device, "q4f16", symmetric=True)] if device.prefers_symmetric else bests


def _ways(best: Target) -> list[Target]:
    return [best] if best.device == CPU else best.device.decoder_targets(best, bidirectional=False)


def _distance(
    probe: DecoderProbe, model: DummyWeights, target: Target, folder: Path, expected: Floats
) -> dict[str, float]:
    run = partial(probe.run, model.decoder(target, folder), host.cores())
    found = distance(isolation.run_apart(run, target.device, _SECONDS), expected)
    allowed = limit(Candidate("decoder", target, "tuned"), Candidate("decoder", exact(target), "tuned"))
    return {"found": float(f"{found:.2g}"), "limit": allowed}


def _speeds(model: DummyWeights, target: Target, folder: Path) -> dict[str, float]:
    run = partial(decoder_rates, model.decoder(target, folder), model.embedder(), host.cores(), _PROMPT, _STREAMS)
    names = ["prefill", *(f"decode, {streams} at once" for streams in _STREAMS)]
    rates = isolation.run_apart(run, target.device, _SECONDS)
    return {name: round(float(rate), 1) for name, rate in zip(names, rates, strict=False)}
