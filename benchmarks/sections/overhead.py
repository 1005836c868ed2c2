"""What a decode step costs beyond ONNX Runtime."""

import statistics
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.client import Client
from benchmarks.figures import Figure, interleave, ratios, scaled
from benchmarks.plan import Plan
from benchmarks.servers import connect, describe
from engine import Chat, Message, Request, Sampling
from engine.core.decoding import Decoding
from engine.layers.shortlist import shortlist_shapes
from engine.sampling.sampler import falling
from engine.sampling.scores import Shortlist
from engine.text.tokenizer import Tokenizer

_LARGER_THAN_CACHES = 2**28


def outside_the_runtime(plan: Plan) -> Iterator[Figure | str]:
    """The share of a decode step that is spent outside ONNX Runtime, and the share of sampling alone."""
    sizes = plan.sizes
    with connect(plan) as client:
        yield f"{describe(client)}."

        def step() -> dict[str, float]:
            # A request for one token has the same fixed costs and the same prefill, so the difference is decoding.
            whole, once = (_outside(client, sizes.short_prompt, reply) for reply in (sizes.reply, 1))
            return {"step": whole[1] / (sizes.reply - 1), "outside": (whole[0] - once[0]) / (sizes.reply - 1)}

        found = interleave({"ours": step}, sizes.rounds, warm_up=True)["ours"]
    yield Figure("Decode step", "ms", scaled(found["step"], 1e3))
    yield Figure("Outside ONNX Runtime", "ms", scaled(found["outside"], 1e3))
    share = scaled(ratios(found["outside"], found["step"]), 100)
    yield Figure("Outside ONNX Runtime: share of a step", "%", share, at_most=3)

    vocabulary, sampling = _sampling(plan)
    yield Figure(f"Sampling from the shortlist of {vocabulary:,} logits", "ms", scaled(sampling, 1e3))
    yield Figure("Sampling: share of a step", "%", scaled(ratios(sampling, found["step"]), 100), at_most=2)


def _outside(client: Client, prompt: int, reply: int) -> tuple[float, float]:
    """One request's seconds outside ONNX Runtime, and its seconds from the first token to the last."""
    messages, before = client.prompt(prompt), client.metrics()["gemma_component_seconds_total"]
    timing = client.cold(messages, reply)
    inside = client.metrics()["gemma_component_seconds_total"] - before
    return timing.seconds - inside, timing.seconds - timing.first_token


def _sampling(plan: Plan) -> tuple[int, list[float]]:
    """Each round's median seconds from a shortlist to text, with the model's default settings, in this process."""
    family = plan.family()
    vocabulary, tokenizer = family.text.vocab_size, Tokenizer(family.files.folder)
    decoding = Decoding(tokenizer, family.chat_format(tokenizer), family.generation_config, vocabulary)
    request = Request(Chat((Message("user", "Hello"),), thinking=False), Sampling(ignore_eos=True))
    random, ballast = np.random.default_rng(0), np.ones(_LARGER_THAN_CACHES, np.uint8)
    medians = []
    for _ in range(plan.sizes.rounds):
        (choice,) = decoding.choices(request, tokenizer.encode("Hello"), plan.sizes.reply)
        seconds = []
        while not choice.finished:
            drawn = 3 * random.standard_normal(vocabulary, np.float32)
            ids = falling(drawn, shortlist_shapes(vocabulary)["top.ids"])
            ballast.max()  # A real step pushes everything but its logits out of the caches.
            shortlist = Shortlist(ids.copy(), drawn[ids], None, drawn.copy)
            began = time.perf_counter()
            choice.advance(shortlist)
            seconds.append(time.perf_counter() - began)
        medians.append(statistics.median(seconds))
    return vocabulary, medians
