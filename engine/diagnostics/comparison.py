"""Times each component on the CPU and on every GPU back end that works, to find the fastest placement."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from engine.arrays import Floats
from engine.config import Component, Options
from engine.diagnostics import timing
from engine.errors import EngineError
from engine.inputs.multimodal import MultiModalProcessor
from engine.inputs.vision import sample_picture
from engine.loading import isolation
from engine.loading.loader import as_startup_errors
from engine.loading.pooling_model import pooling_models
from engine.loading.probes import EncoderProbe, PoolingProbe
from engine.loading.resources import Loan
from engine.media.lease import Lease
from engine.models.chat_family import ChatFamily
from engine.models.registry import open_family, open_pooling_family
from engine.pooling.tokenizer import PoolingTokenizer
from engine.request import Media, MediaOptions
from engine.runtime.devices.base import Device
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.registry import GPUS
from engine.runtime.devices.webgpu import WEBGPU
from engine.text.prompt import MultiModalItem
from engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

GPU_SECONDS = 30
"""A GPU that takes longer over one component, its loading included, is given up."""
_CPU_SECONDS = 300
_PROMPT, _REPLY = 256, 128
_SOUND = 160_000
_WORK = {
    "text": f"a prompt of {_PROMPT} tokens and a reply of {_REPLY}",
    "image": "a picture",
    "audio": "10 s of sound",
    "embedding": "4 texts",
    "rerank": "4 documents",
}
Trial = Callable[[Device], Callable[[], Floats]]
"""Builds a component for a device, and gives what a child process runs to time it."""


@dataclass
class Comparison:
    """Components are named by their keys in engine_config.json."""

    work: dict[str, str] = field(default_factory=dict)
    """What each was timed on."""
    seconds: dict[str, dict[str, float | str]] = field(default_factory=dict)
    """By component and back end. A string says why there is no time."""
    given_up: set[str] = field(default_factory=set)
    """Back ends."""

    def fastest(self) -> dict[str, str]:
        """The keys of engine_config.json that give the least time in all. All components share one GPU back end."""

        def time(key: str, backend: str) -> float:
            found = self.seconds[key].get(backend)
            return found if isinstance(found, float) else _CPU_SECONDS

        def total(backend: str) -> float:
            return sum(min(time(key, backend), time(key, CPU.backend)) for key in self.seconds)

        gpu = min((each.backend for each in GPUS), key=total)
        placed = {key: "gpu" if time(key, gpu) < time(key, CPU.backend) else "cpu" for key in self.seconds}
        return placed | ({"gpu_backend": gpu} if "gpu" in placed.values() else {})


def compare_devices(options: Options) -> Comparison | None:
    """None unless WebGPU works, since only there may the CPU be faster. Raises StartupError."""
    if not WEBGPU.detect().works:
        return None
    comparison, devices = Comparison(), [CPU, *(gpu for gpu in GPUS if gpu.detect().works)]
    with as_startup_errors(options.model):
        for key, trial in _trials(options, Loan(options.config).threads):
            comparison.work[key] = _WORK[key]
            comparison.seconds[key] = {each.backend: _timed(key, trial, each, comparison.given_up) for each in devices}
    return comparison


def _timed(key: str, trial: Trial, device: Device, given_up: set[str]) -> float | str:
    if device.backend in given_up:
        return "given up"
    log.info("Timing %s on %s", key, device.backend)
    limit = _CPU_SECONDS if device == CPU else GPU_SECONDS
    try:
        return float(isolation.run_apart(trial(device), device, limit)[0])
    except isolation.TimedOut:
        given_up.add(device.backend)
        return f"over {limit} s, so it was stopped"
    except EngineError as error:
        return f"failed: {error}"


def _trials(options: Options, threads: int) -> Iterator[tuple[str, Trial]]:
    family = open_family(options)
    if "embed_tokens" in family.components:  # A genai folder is exported for one device.
        yield "text", partial(_text, family, threads)
    encoders: dict[Component, Media] = {
        "vision_encoder": Media("image", sample_picture(640, 480)),
        "audio_encoder": Media("audio", np.random.default_rng(0).normal(0, 0.1, _SOUND).astype(np.float32)),
    }
    for component, media in encoders.items():
        if component in family.components:
            reference = family.build(family.reference(family.candidates(component, CPU)[0]))
            tokenizer, encode = Tokenizer(family.tokenizer_folder), partial(_encode, media)
            probe = EncoderProbe.record(family, tokenizer, component, reference, threads, encode)
            yield media.kind, partial(_encoder, family, component, probe, threads)
    for component, name in pooling_models(options).items():
        yield component, partial(_pooling, component, name, options, threads)


def _text(family: ChatFamily, threads: int, device: Device) -> Callable[[], Floats]:
    decoder = family.decoder(family.candidates("decoder", device)[0])
    lookup = family.candidates("embed_tokens", device)[0]
    embedder = family.build(lookup if device == CPU else family.reference(lookup))
    return partial(_request_seconds, partial(timing.decoder_rates, decoder, embedder, threads, _PROMPT, [1]))


def _request_seconds(rates: Callable[[], Floats]) -> Floats:
    prefill, decode = rates()
    return np.array([_PROMPT / prefill + _REPLY / decode], np.float32)


def _encode(media: Media, processor: MultiModalProcessor) -> None:
    with Lease() as lease:
        for piece in processor.expand(media, MediaOptions(), 2**31, lease).pieces:
            if isinstance(piece, MultiModalItem):
                piece.encode()


def _encoder(
    family: ChatFamily, component: Component, probe: EncoderProbe, threads: int, device: Device
) -> Callable[[], Floats]:
    return partial(timing.encoder_seconds, family.build(family.candidates(component, device)[0]), threads, probe.feeds)


def _pooling(component: Component, name: str, options: Options, threads: int, device: Device) -> Callable[[], Floats]:
    family = open_pooling_family(component, name, options)
    best = family.candidates(component, device)[0]
    probe = PoolingProbe.of(component, PoolingTokenizer(family.files), family.pooler(best.target))
    return partial(timing.pooling_seconds, family.build(best), threads, probe)
