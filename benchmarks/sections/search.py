"""Embeddings: their speed beside other libraries', and what a bulk job costs everybody else."""

import contextlib
import itertools
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks import peers
from benchmarks.client import WORDS, Client, exactly
from benchmarks.figures import Figure, Trial, interleave, ratios, scaled
from benchmarks.plan import POCKET_MODEL, BenchmarkError, Plan
from benchmarks.servers import describe, start

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_PEERS = {"sentence-transformers": MODEL, "fastembed": EXPORT}
_CALM_STEPS = 16
_QUERY_PAUSE = 0.25


def passages(count: int) -> list[str]:
    """From a title's length to the model's limit, with a median of 80 words. Each word is one token."""
    draw = random.Random(0)
    lengths = (min(250, max(4, round(draw.lognormvariate(4.4, 0.7)))) for _ in range(count))
    return [" ".join(draw.choices(WORDS, k=length)) for length in lengths]


def _embed(client: Client, texts: list[str]) -> list[list[float]]:
    return [item["embedding"] for item in client.call("/v1/embeddings", {"input": texts}).json()["data"]]


def embeddings(plan: Plan) -> Iterator[Figure | str]:
    """Passages a second over HTTP, beside sentence-transformers and fastembed in their own processes."""
    texts = passages(plan.sizes.passages)
    with contextlib.ExitStack() as stack:
        client = stack.enter_context(start(plan, GEMMA_MODEL=POCKET_MODEL, GEMMA_EMBEDDING_MODEL=MODEL)).client
        placed, first = client.health()["components"]["embedding"], _embed(client, texts[:32])[0]
        words = sum(len(text.split()) for text in texts)
        yield f"{MODEL}, {placed['precision']} on the {placed['device'].upper()}; {len(texts)} passages, {words} words."

        def ours() -> dict[str, float]:
            began = time.perf_counter()
            return {"rate": len(_embed(client, texts)) / (time.perf_counter() - began)}

        def theirs(peer: peers.Peer) -> dict[str, float]:
            return {"rate": peer.ask({"texts": texts})["rate"]}

        trials: dict[str, Trial] = {"ours": ours}
        for library, model in _PEERS.items() if plan.search_python else ():
            peer = stack.enter_context(peers.embedder(plan, library, model))
            if np.dot(peer.ask({"texts": texts[:32]})["first"], first) < 0.995:
                raise BenchmarkError(f"{library} gives other vectors than ours.")
            trials[peer.version] = partial(theirs, peer)
        rates = {name: found["rate"] for name, found in interleave(trials, plan.sizes.slow_rounds).items()}
    yield from (Figure(f"Passages: {name}", "/s", rate) for name, rate in rates.items())
    if others := [rate for name, rate in rates.items() if name != "ours"]:
        best = max(others, key=statistics.median)
        yield Figure("Passages: ours / the faster peer", "x", ratios(rates["ours"], best), at_least=1.5)


def bulk(plan: Plan) -> Iterator[Figure | str]:
    """The longest wait of a running stream, and of a query's embedding, while passages are embedded."""
    with start(plan, GEMMA_EMBEDDING_MODEL=MODEL) as server:
        yield f"{describe(server.client)}, beside {MODEL}."
        trial = partial(_disturb, server.client, passages(plan.sizes.passages))
        found = interleave({"ours": trial}, plan.sizes.slow_rounds)["ours"]
    yield Figure("Ordinary step", "ms", scaled(found["step"], 1e3))
    yield Figure("Step beside the job", "ms", scaled(found["shared"], 1e3))
    yield Figure("Longest pause", "ms", scaled(found["pause"], 1e3))
    yield Figure("Longest pause, in ordinary steps", "", ratios(found["pause"], found["step"]), at_most=15)
    yield Figure("Longest wait of a query's embedding", "ms", scaled(found["query"], 1e3))


def _disturb(client: Client, texts: list[str]) -> dict[str, float]:
    # With log-probabilities, a token that has no text still gets a chunk, and is not taken for a pause.
    stream = client.follow(client.prompt(64), logprobs=True, **exactly(client.context() - 128))
    with contextlib.closing(stream), ThreadPoolExecutor(2) as pool:
        *_, timing = itertools.islice(stream, _CALM_STEPS + 1)
        job = pool.submit(client.call, "/v1/embeddings", {"input": texts})  # Parsing it here would stop the clock.

        def queries() -> Iterator[float]:
            while not job.done():
                began = time.perf_counter()
                _embed(client, ["When does the ferry leave?"])
                yield time.perf_counter() - began
                time.sleep(_QUERY_PAUSE)

        waits = pool.submit(lambda: max(queries()))
        if not any(job.done() for _ in stream):
            raise BenchmarkError("The stream ended before the job did.")
        next(stream)  # A pause that began before the job's end ends here at the latest.
        job.result()
    gaps = [later - earlier for (earlier, _), (later, _) in itertools.pairwise(timing.marks)]
    calm, disturbed = gaps[:_CALM_STEPS], gaps[_CALM_STEPS:]
    figures = {"step": statistics.median(calm), "shared": statistics.median(disturbed), "pause": max(disturbed)}
    return figures | {"query": waits.result()}
