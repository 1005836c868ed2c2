"""An idle engine gives back the KV pages that hold nothing."""

import sys

import numpy as np
import pytest

from engine import RawPrompt, Request, Sampling
from engine.core import engine_core
from tests.support.waiting import eventually


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux takes the pages at once.")
def test_free_blocks_lose_their_pages_and_cached_ones_keep_them(pocket, monkeypatch):
    def written():
        return sum(np.count_nonzero(buffer.owner) for buffer in buffers)

    def score(ids):
        with pocket.submit(Request(RawPrompt(ids), Sampling(max_tokens=1, temperature=0, logprobs=5))) as generation:
            return generation.result()[0].tokens, generation.cached_tokens

    full = [buffer for tensor, buffer in pocket._model.runner.buffers().items() if not tensor.window]
    buffers, kept = full[:1], [2, *range(300, 600)]
    score([2, *[400] * 2000])
    pocket.flush_cache()
    first, before = score(kept)[0], written()
    monkeypatch.setattr(engine_core, "TRIM_SECONDS", 0)
    score([2])
    eventually(lambda: written() < before / 2, 30)
    assert score(kept) == (first, len(kept) - 1)
