"""On our kernels, a request's logits have the same bits however it is scheduled."""

import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from engine import Chat, Media, Message, Request, Sampling
from engine.core.choice import Choice
from engine.sampling.scores import Shortlist
from tests.models.cases import RECORDED, picture
from tests.models.driving import png
from tests.protocols.samples import user
from tests.support.loading import load
from tests.support.paths import POCKET
from tests.support.server import serve

pytestmark = pytest.mark.slow
STORY = "The ferry left at seven, with forty passengers and a crate of hens. The fog came down at eight. "
TEXTS = ["Count to 50.", f"{STORY * 9}Repeat that.", f"{STORY * 9}Who left?", f"{STORY}Repeat that word for word."]


@pytest.fixture
def ask(monkeypatch):
    """Submits requests together. Each gives its tokens, and the hash of all the logits that they were drawn from."""
    hashes = {}

    def advance(choice, logits, real=Choice.advance):
        whole = logits.fetch() if isinstance(logits, Shortlist) else logits
        hashes.setdefault(choice._sampling.seed, hashlib.sha256()).update(whole.tobytes())
        return real(choice, logits)

    def ask(engine, requests):
        hashes.clear()
        generations = [engine.submit(request) for request in requests]
        tokens = [[token.id for token in generation.result()[0].tokens] for generation in generations]
        return [(ids, hashes[request.sampling.seed].digest()) for ids, request in zip(tokens, requests, strict=True)]

    monkeypatch.setattr(Choice, "advance", advance)
    return ask


@pytest.mark.parametrize("model", ["pocket", "gemma3", pytest.param("smollm", marks=pytest.mark.hub)])
def test_alone_or_batched_cold_or_cached_in_any_chunks_with_drafts_or_without(
    request, cache_dir, ask, model, free_drafts
):
    sees = model != "smollm"
    model = {"pocket": POCKET / "model", "gemma3": RECORDED / "gemma3"}.get(model) or request.getfixturevalue(model)
    contents = [
        *((text,) for text in TEXTS),
        *[(STORY, Media("image", png(picture(60, 40))), "What color is this?")] * sees,
    ]
    requests = [
        Request(
            Chat((Message("user", parts),)), Sampling(temperature=seed % 2, seed=seed, max_tokens=32, ignore_eos=True)
        )
        for seed, parts in enumerate(contents)
    ]

    def engine(**config):
        return load(cache_dir, model, vision=sees, config={"text": "cpu", "image": "cpu"} | config)

    with engine(draft_tokens=0, prefix_cache_mb=0) as plain:
        assert plain.info.kernels != "stock"
        alone = [result for one in requests for result in ask(plain, [one])]
    with engine(prefill_chunk_size=37) as busy:
        assert ask(busy, requests) == alone
        assert ask(busy, requests[::-1]) == alone[::-1]
        assert [result for one in requests for result in ask(busy, [one])] == alone
        assert busy.stats().drafted_tokens and busy.stats().prefix_cache_bytes


def test_with_any_number_of_threads_and_after_preemption(cache_dir):
    def logprobs(server, text):
        body = {
            "messages": user(text),
            "max_tokens": 150,
            "ignore_eos": True,
            "seed": 1,
            "logprobs": True,
            "top_logprobs": 5,
        }
        return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["logprobs"]

    with serve({"text": "cpu", "threads": 1}, GEMMA_CACHE_DIR=cache_dir) as server:
        alone = [logprobs(server, text) for text in TEXTS]
    tight = {"text": "cpu", "threads": 5, "cpu_cache_gb": 0.0007}
    with serve(tight, GEMMA_CACHE_DIR=cache_dir) as server, ThreadPoolExecutor(12) as pool:
        assert list(pool.map(partial(logprobs, server), TEXTS * 3)) == alone * 3
        (count,) = re.findall(r"^gemma_preemptions_total (\S+)$", server.http.get("/metrics").text, re.MULTILINE)
        assert float(count) > 0
