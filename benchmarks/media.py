"""python -m benchmarks.media: time and peak memory for large media, each beside one a tenth its size."""

import argparse
import base64
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import httpx
import numpy as np
import soundfile
from PIL import Image

from benchmarks import machine
from benchmarks.figures import Figure, interleave, ratios, table
from benchmarks.plan import POCKET_MODEL, BenchmarkError, Plan
from benchmarks.servers import Started, describe, start
from engine.runtime import host

_FPS = 30
_GROUP = 2 * _FPS  # Frames from one keyframe to the next, as phones and screen recorders write them.


def _scene(width: int, height: int) -> Image.Image:
    """Smooth, so that it compresses like a photo."""
    patches = np.random.default_rng(0).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    return Image.fromarray(patches).resize((width, height), Image.Resampling.BICUBIC)


def _write_photo(path: Path, megapixels: float) -> None:
    unit = (megapixels * 1e6 / 12) ** 0.5
    _scene(round(4 * unit), round(3 * unit)).save(path, quality=90)


def _write_video(path: Path, minutes: float) -> None:
    """One group of H.264 pictures, over and over: a decoder works as hard, and encoding takes seconds."""
    scene = np.asarray(_scene(1920, 1080))
    with av.open(group := io.BytesIO(), "w", "mp4") as container:
        options = {"preset": "veryfast", "g": str(_GROUP)}
        stream = container.add_stream("libx264", _FPS, options, width=1920, height=1080)
        for number in range(_GROUP):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, 4 * number, axis=1))))
        container.mux(stream.encode())
    group.seek(0)
    with av.open(group, "r") as source, av.open(path, "w") as container:
        copy = container.add_stream_from_template(source.streams.video[0])
        for repeat in range(round(minutes * 60 * _FPS / _GROUP)):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.size and packet.pts is not None and packet.dts is not None:
                    shift = round(Fraction(repeat * _GROUP, _FPS) / packet.time_base)
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, copy
                    container.mux(packet)


def _write_audio(path: Path, minutes: float) -> None:
    """Stereo at 44.1 kHz, so that it is mixed down and resampled."""
    rng, times = np.random.default_rng(0), np.arange(6 * 44100) / 44100
    with soundfile.SoundFile(path, "w", 44100, 2) as file:
        for _ in range(round(minutes * 10)):
            tone = 0.3 * np.sin(2 * np.pi * rng.uniform(200, 3000) * times) * (times < 5.5)
            file.write(np.stack([tone, tone], axis=1))


def _chat(http: httpx.Client, kind: str, url: str) -> httpx.Response:
    content = [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    return http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}], "max_tokens": 1})


def _send_photo(http: httpx.Client, path: Path) -> httpx.Response:
    return _chat(http, "image", f"data:image/jpeg;base64,{base64.b64encode(path.read_bytes()).decode()}")


def _send_video(http: httpx.Client, path: Path) -> httpx.Response:
    return _chat(http, "video", path.name)


def _send_audio(http: httpx.Client, path: Path) -> httpx.Response:
    with path.open("rb") as file:
        return http.post("/v1/audio/transcriptions", files={"file": file})


_CASES = (
    ("{:g}-megapixel JPEG", 48, "jpg", _write_photo, _send_photo),
    ("{:g} min of 1080p H.264", 10, "mp4", _write_video, _send_video),
    ("{:g} min of FLAC", 60, "flac", _write_audio, _send_audio),
)


def _start(plan: Plan, folder: Path) -> AbstractContextManager[Started]:
    # With the caches off, frames that repeat are encoded each time, and what a cache keeps is not counted.
    variables = {"GEMMA_ENABLE_VISION": True, "GEMMA_ENABLE_AUDIO": True, "GEMMA_MEDIA_DIR": folder}
    return start(plan, {"encoder_cache_mb": 0, "prefix_cache_mb": 0}, GEMMA_MAX_BODY_MB=1024, **variables)


def _trial(plan: Plan, send: Callable[[httpx.Client, Path], httpx.Response], path: Path) -> dict[str, float]:
    """A new server each time, because a process keeps the memory that an earlier request made it take."""
    with _start(plan, path.parent) as server, ThreadPoolExecutor(1) as pool:
        idle = peak = server.private_bytes()
        began = time.perf_counter()
        reply = pool.submit(send, server.client.http, path)
        while not reply.done():
            peak = max(peak, server.private_bytes())
            time.sleep(0.005)
        seconds = time.perf_counter() - began
        if reply.result().status_code != 200:
            raise BenchmarkError(f"{path.name} was refused: {reply.result().text}")
        return {"time": seconds, "peak memory above idle": (peak - idle) / 1e6}


def measure(plan: Plan, folder: Path, rounds: int, scale: float) -> Iterator[Figure]:
    for title, full, suffix, write, send in _CASES:
        trials = {}
        for size in (full * scale / 10, full * scale):
            write(path := folder / f"{size:g}.{suffix}", size)
            trials[f"{title.format(size)} ({path.stat().st_size / 1e6:.0f} MB)"] = partial(_trial, plan, send, path)
        found = interleave(trials, rounds)
        small, large = found.values()
        for key, unit in (("time", "s"), ("peak memory above idle", "MB")):
            yield from (Figure(f"{name}: {key}", unit, samples[key]) for name, samples in found.items())
            yield Figure(f"Ten times the size: {key}", "times", ratios(large[key], small[key]))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.media", description=__doc__)
    parser.add_argument("--model", default=POCKET_MODEL, help="one that sees and hears; by default the pocket model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="media a tenth as large")
    arguments = parser.parse_args()
    model = str(Path(arguments.model).absolute()) if Path(arguments.model).is_dir() else arguments.model
    with tempfile.TemporaryDirectory() as name:
        plan = Plan(model, host.cores(), Path(name, "cache"))
        with _start(plan, Path(name)) as server:  # It leaves the decoder check's verdict for the measured servers.
            print(f"{machine.describe(plan.threads)}. {describe(server.client)}.\n", flush=True)
        print(table(measure(plan, Path(name), arguments.rounds, 0.1 if arguments.quick else 1)))


if __name__ == "__main__":
    main()
