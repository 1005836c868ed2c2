"""Peak memory when many videos arrive at once, with the media budget and without."""

import base64
import contextlib
import io
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import numpy as np
import psutil

from benchmarks.client import said
from benchmarks.figures import Figure
from benchmarks.plan import POCKET_MODEL, Plan
from benchmarks.servers import start

_FRAMES, _BUDGET_MB, _CAP_MB = 48, 64, 1024


def _video(seed: int) -> str:
    frames = np.random.default_rng(seed).integers(0, 256, (_FRAMES, 32, 32, 3), np.uint8)
    with av.open(file := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=1, width=32, height=32)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return f"data:video/mp4;base64,{base64.b64encode(file.getvalue()).decode()}"


def _peak(plan: Plan, videos: list[str], budget_mb: float) -> tuple[float, int]:
    """Megabytes above idle, and the number of requests answered."""
    config = {"media_memory_mb": budget_mb, "encoder_cache_mb": 0, "prefix_cache_mb": 0}
    with start(plan, config, GEMMA_ENABLE_VISION=True) as server, ThreadPoolExecutor(len(videos)) as pool:
        idle = peak = server.private_bytes()
        if sys.platform == "linux":
            cap = server.process.memory_info().data + _CAP_MB * 10**6
            server.process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
        replies = []
        for url in videos:
            messages = [said([{"type": "video_url", "video_url": {"url": url}}])]
            body = {"messages": messages, "max_tokens": 1, "video_max_frames": _FRAMES}
            replies.append(pool.submit(server.client.http.post, "/v1/chat/completions", json=body))
        while not all(reply.done() for reply in replies):
            with contextlib.suppress(psutil.Error):  # It may die of the cap.
                peak = max(peak, server.private_bytes())
            time.sleep(0.05)
        return (peak - idle) / 1e6, sum(not reply.exception() and reply.result().is_success for reply in replies)


def flood(plan: Plan) -> Iterator[Figure | str]:
    """Peak memory for many videos at once, with the media budget and without."""
    plan = replace(plan, model=POCKET_MODEL, precision="auto")
    videos = [_video(seed) for seed in range(plan.sizes.mixed_requests)]
    yield (
        f"{len(videos)} videos of {_FRAMES} frames, on the pocket model. On Linux, the server cannot allocate more "
        f"than {_CAP_MB} MB beyond its start, of which its threads' unused stacks take about half."
    )
    for name, budget, least in ((f"A budget of {_BUDGET_MB} MB", _BUDGET_MB, len(videos)), ("No budget", 10**6, None)):
        peak, answered = _peak(plan, videos, budget)
        yield Figure(f"{name}: peak above idle", "MB", [peak])
        yield Figure(f"{name}: answered", "requests", [answered], at_least=least)
