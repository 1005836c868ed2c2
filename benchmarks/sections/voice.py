"""The time from the end of speech to the first token of a realtime reply, by stage."""

import base64
import contextlib
import json
import time
from collections.abc import Iterator

import numpy as np
from websockets.sync.client import ClientConnection
from websockets.sync.client import connect as open_socket

from benchmarks.client import Client
from benchmarks.figures import Figure, ratios, scaled
from benchmarks.plan import BenchmarkError, Plan, Skipped
from benchmarks.sections.media import _with_encoders
from benchmarks.servers import connect, describe

_RATE, _CHUNK_SECONDS, _SPEECH_SECONDS, _TURNS = 24_000, 0.02, 3, 10


def _speech() -> bytes:
    """A buzz in syllables, at a pitch that no cache knows."""
    times = np.arange(_SPEECH_SECONDS * _RATE) / _RATE
    buzz = times * np.random.default_rng().uniform(110, 220) % 1 - 0.5
    return bytes((buzz * (0.6 + 0.4 * np.cos(8 * np.pi * times)) * 16000).astype("<i2"))


def _append(socket: ClientConnection, sound: bytes) -> None:
    socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(sound).decode()}))


def _turn(client: Client, socket: ClientConnection) -> dict[str, float]:
    """Silence follows the speech at a microphone's pace. The reply is one token, so the decoder's time is prefill."""
    before = client.metrics()
    _append(socket, _speech())
    while json.loads(socket.recv())["type"] != "input_audio_buffer.speech_started":
        pass
    ended = sent = time.perf_counter()
    due, wait = ended + _CHUNK_SECONDS, None
    while True:
        with contextlib.suppress(TimeoutError):
            event = json.loads(socket.recv(max(0, due - time.perf_counter())))
            if event["type"] == "input_audio_buffer.speech_stopped":
                wait = sent - ended
            if event["type"] in ("response.done", "error"):
                break
            continue
        sent, due = time.perf_counter(), due + _CHUNK_SECONDS
        _append(socket, bytes(round(2 * _RATE * _CHUNK_SECONDS)))
    whole, after = time.perf_counter() - ended, client.metrics()
    if wait is None or not event.get("response", {}).get("usage", {}).get("output_tokens"):
        raise BenchmarkError(f"The turn was not answered: {event}")

    def spent(*names: str) -> float:
        return sum(after[key] - before[key] for key in (f"gemma_component_seconds_total/{name}" for name in names))

    stages = {"detector's wait": wait, "encoder": spent("audio_encoder"), "prefill": spent("embed_tokens", "decoder")}
    return stages | {"the rest": whole - sum(stages.values()), "first token": whole}


def _conversation(client: Client) -> list[dict[str, float]]:
    url = str(client.http.base_url.join("v1/realtime")).replace("http", "ws", 1)
    key = {name: value for name, value in client.http.headers.items() if name == "x-api-key"}
    with open_socket(url, additional_headers=key, proxy=None) as socket:
        socket.send(json.dumps({"type": "session.update", "session": {"max_output_tokens": 1, "temperature": 0}}))
        return [_turn(client, socket) for _ in range(_TURNS)]


def latency(plan: Plan) -> Iterator[Figure | str]:
    """From the end of speech to the first token of a realtime reply, by stage."""
    with connect(_with_encoders(plan), GEMMA_ENABLE_AUDIO=True, GEMMA_ENABLE_VISION=False) as client:
        if "audio_encoder" not in client.health()["components"]:
            raise Skipped("The model has no audio encoder.")
        yield f"{describe(client)}. Conversations of {_TURNS} turns, each {_SPEECH_SECONDS} s of sound."
        rounds = [_conversation(client) for _ in range(plan.sizes.slow_rounds)]
    for stage in rounds[0][0]:
        seconds = [turn[stage] for turns in rounds for turn in turns]
        yield Figure(f"After the speech: {stage}", "ms", scaled(seconds, 1e3), at_most={"the rest": 50}.get(stage))
    second, last = ([turns[at]["first token"] - turns[at]["detector's wait"] for turns in rounds] for at in (1, -1))
    yield Figure("Tenth turn / second, without the wait", "x", ratios(last, second), at_most=1.2)
