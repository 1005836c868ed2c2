"""The latency of images, sounds and videos by stage, and the memory that each encoder takes."""

import base64
import contextlib
import io
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import soundfile
from PIL import Image

from benchmarks.baseline import baseline_plan
from benchmarks.client import Client, Messages, said
from benchmarks.figures import Figure, interleave, ratios, scaled
from benchmarks.plan import POCKET_MODEL, BenchmarkError, Plan, Skipped
from benchmarks.servers import connect, describe, start

_BOTH_ON = {"GEMMA_ENABLE_VISION": True, "GEMMA_ENABLE_AUDIO": True}
_RATE = 44100
_TARGETS = {
    "stock": {
        "1080p JPEG": 1.6,
        "Photo, 70 tokens": 1.8,
        "Photo, 280 tokens": 1.8,
        "Speech, 10 s": 1.8,
        "Speech, 30 s": 1.8,
    },
    "baseline": {"Photo, 280 tokens": 1.4},
}
"""How many times sooner the first token should come, by rival and sample."""

Sample = Callable[[Client], dict[str, float]]


def _picture(width: int, height: int) -> Image.Image:
    """Smooth, so that it compresses like a photo, and new each time, so that no cache knows it."""
    patches = np.random.default_rng().integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def photo() -> bytes:
    _picture(1920, 1080).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def _sound(seconds: int) -> bytes:
    soundfile.write(
        file := io.BytesIO(), np.random.default_rng().uniform(-0.3, 0.3, seconds * _RATE), _RATE, format="WAV"
    )
    return file.getvalue()


def _film() -> bytes:
    scene = np.asarray(_picture(1280, 720))
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=24, options={"preset": "ultrafast", "g": "48"})
        stream.width, stream.height = 1280, 720
        for number in range(4 * 24):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, axis=1), "rgb24")))
        container.mux(stream.encode())
    return file.getvalue()


_SAMPLES = (
    ("1080p JPEG", "image", "image/jpeg", "vision_encoder", photo),
    ("10 s WAV", "audio", "audio/wav", "audio_encoder", partial(_sound, 10)),
    ("4 s 720p MP4", "video", "video/mp4", "vision_encoder", _film),
)


def _with_encoders(plan: Plan) -> Plan:
    """The plan's own model if it has encoders, and otherwise the pocket model."""
    if plan.media_model:
        return replace(plan, model=plan.media_model, precision="auto")
    graphs = Path(plan.model, "onnx")
    if plan.url or (any(graphs.glob("*_encoder*")) if graphs.is_dir() else plan.family().encoders):
        return plan
    return replace(plan, model=POCKET_MODEL, precision="auto")


def latency(plan: Plan) -> Iterator[Figure | str]:
    """Time to first token for an image, a sound and a video, by stage."""
    with connect(_with_encoders(plan), **_BOTH_ON) as client:
        components = client.health()["components"]
        trials = {
            name: partial(_stages, client, kind, media_type, encoder, make)
            for name, kind, media_type, encoder, make in _SAMPLES
            if encoder in components
        }
        if not trials:
            raise Skipped("The model has no encoders.")
        yield f"{describe(client)}."
        for name, stages in interleave(trials, plan.sizes.slow_rounds).items():
            yield Figure(f"{name}: prompt", "tokens", stages.pop("tokens"))
            for stage, seconds in stages.items():
                yield Figure(f"{name}: {stage}", "ms", scaled(seconds, 1e3))


def media_chat(kind: str, media_type: str, file: bytes, text: str = "What is this?", **detail: str) -> Messages:
    url = f"data:{media_type};base64,{base64.b64encode(file).decode()}"
    return [said([{"type": f"{kind}_url", f"{kind}_url": {"url": url, **detail}}, {"type": "text", "text": text}])]


def _stages(
    client: Client, kind: str, media_type: str, encoder: str, make: Callable[[], bytes], **detail: str
) -> dict[str, float]:
    messages = media_chat(kind, media_type, make(), **detail)
    before, timing = client.metrics(), client.cold(messages, 1)
    deadline = time.monotonic() + 5
    # A request is counted just after its last event is sent.
    while (after := client.metrics())["gemma_prepare_seconds_count"] == before["gemma_prepare_seconds_count"]:
        if time.monotonic() > deadline:
            raise BenchmarkError("/metrics never counted the request.")

    def spent(*names: str) -> float:
        return sum(after[f"gemma_{name}"] - before[f"gemma_{name}"] for name in names)

    stages = {
        "decode and prepare": spent("prepare_seconds_sum"),
        "encoder": spent(f"component_seconds_total/{encoder}"),
        "prefill": spent("component_seconds_total/embed_tokens", "component_seconds_total/decoder"),
    }
    rest = timing.first_token - sum(stages.values())
    return {"tokens": timing.prompt_tokens, **stages, "HTTP and the rest": rest, "first token": timing.first_token}


@contextlib.contextmanager
def _with_rival(plan: Plan) -> Iterator[tuple[str, dict[str, Client]]]:
    """The rival's name, and both servers. The rival is the baseline if there is one, or else the stock kernels."""
    plan = _with_encoders(plan)
    if plan.baseline_python:
        name, starting = "baseline", start(baseline_plan(plan), None, **_BOTH_ON)
    else:
        name, starting = "stock", start(plan, {"kernels": "stock"}, **_BOTH_ON)
    with start(plan, None, **_BOTH_ON) as ours, starting as rival:
        yield name, {"ours": ours.client, name: rival.client}


def _by_stage(plan: Plan, clients: Mapping[str, Client], rival: str, name: str, sample: Sample) -> Iterator[Figure]:
    found = interleave({key: partial(sample, client) for key, client in clients.items()}, plan.sizes.slow_rounds)
    for stage in ("decode and prepare", "encoder", "prefill", "HTTP and the rest", "first token"):
        yield from (Figure(f"{name}, {stage}: {key}", "ms", scaled(found[key][stage], 1e3)) for key in found)
    gain = ratios(found[rival]["first token"], found["ours"]["first token"])
    yield Figure(f"{name}, first token: {rival} / ours", "x", gain, at_least=_TARGETS[rival].get(name))


def photo_beside_rival(plan: Plan) -> Iterator[Figure | str]:
    """Time to first token for a photo, by stage, against the stock kernels or the baseline."""
    name, picture = _SAMPLES[0][0], _SAMPLES[0][1:]
    with _with_rival(plan) as (rival, clients):
        yield f"{describe(clients['ours'])}."
        yield from _by_stage(plan, clients, rival, name, lambda client: _stages(client, *picture))


def encoders_beside_rival(plan: Plan) -> Iterator[Figure | str]:
    """The same for Gemma 4's photos at two budgets, and for two lengths of speech."""
    picture, sound = _SAMPLES[0][1:], _SAMPLES[1][1:4]
    samples: dict[str, Sample] = {
        "Photo, 70 tokens": lambda client: _stages(client, *picture, detail="low"),
        "Photo, 280 tokens": lambda client: _stages(client, *picture),
        "Speech, 10 s": lambda client: _stages(client, *sound, partial(_sound, 10)),
        "Speech, 30 s": lambda client: _stages(client, *sound, partial(_sound, 30)),
    }
    with _with_rival(plan) as (rival, clients):
        if "audio_encoder" not in clients["ours"].health()["components"]:
            raise Skipped("It needs a Gemma 4 with both encoders as --media-model.")
        yield f"{describe(clients['ours'])}."
        for name, sample in samples.items():
            yield from _by_stage(plan, clients, rival, name, sample)


def toggles(plan: Plan) -> Iterator[Figure | str]:
    """What switching an encoder off saves in memory and start-up time."""
    plan = _with_encoders(plan)
    with start(plan, None, **_BOTH_ON) as server:  # It also leaves the decoder check's verdict for the timed starts.
        yield f"{describe(server.client)}."
        present = [name for name in ("vision", "audio") if f"{name}_encoder" in server.client.health()["components"]]

    def trial(*off: str) -> dict[str, float]:
        with start(plan, None, **(_BOTH_ON | {f"GEMMA_ENABLE_{name.upper()}": False for name in off})) as server:
            return {"memory": server.private_bytes() / 1e6, "start": server.seconds}

    trials = {"all": partial(trial)} | {name: partial(trial, name) for name in present}
    found = interleave(trials, plan.sizes.slow_rounds)
    for key, title, unit in (("memory", "Private memory", "MB"), ("start", "Warm start", "s")):
        yield Figure(f"{title}: everything on", unit, found["all"][key])
        for name in present:
            saved = [on - off for on, off in zip(found["all"][key], found[name][key], strict=True)]
            yield Figure(f"{title}: saved without {name}", unit, saved)
