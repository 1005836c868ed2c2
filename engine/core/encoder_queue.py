"""Runs the encoders beside the core, one media item at a time, and remembers their outputs."""

import contextlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from engine.core.sequence import Job, as_failure
from engine.errors import DeviceLost, GenerationFailed
from engine.lru import LRUCache
from engine.media.lease import Abandoned
from engine.text.prompt import MultiModalItem


class EncoderQueue:
    def __init__(self, limit: int, wake_core: Callable[[], None], on_lost: Callable[[DeviceLost], None]) -> None:
        self._wake_core, self._on_lost = wake_core, on_lost
        self._thread = ThreadPoolExecutor(1, "engine-encoder")
        self.cache = LRUCache[NDArray[np.float32]](limit)

    def encode(self, job: Job) -> None:
        """Fill `job.features`. It queues again after each item, so that a video takes turns with others' images."""
        if job.encoded or job.error or job.generation.cancelled:
            self._wake_core()
        else:
            self._later(lambda: self._next(job))

    def clear(self) -> None:
        self._later(self.cache.clear)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self.cache.clear()

    def _later(self, work: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # It is closed, and the core has failed every job.
            self._thread.submit(work)

    def _next(self, job: Job) -> None:
        try:
            while not (job.encoded or job.generation.cancelled):
                item = job.prompt.placeholders[len(job.features)].item
                known = self.cache.get(item.key)
                features = self._encode(item) if known is None else known
                item.settle(features)
                job.features.append(features)
                if known is None:
                    break
        except Abandoned:
            job.generation.cancel()
        except DeviceLost as error:
            self._on_lost(error)
            return
        except Exception as error:
            job.error = as_failure(error)
        self.encode(job)

    def _encode(self, item: MultiModalItem) -> NDArray[np.float32]:
        features = item.encode()
        if len(features) != item.length:
            raise GenerationFailed(
                f"An encoder gave {len(features)} rows for {item.length} placeholders. "
                'Try it on the CPU ("image" or "audio" in engine_config.json), and report this.'
            )
        self.cache.put(item.key, features, features.nbytes)
        return features
