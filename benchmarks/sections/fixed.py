"""What a step costs whatever the size of the weights: operators' launches, sampling, text and HTTP."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.baseline import logprob_difference, with_baseline
from benchmarks.client import Client
from benchmarks.figures import Figure, interleave, ratios
from benchmarks.plan import Plan, Skipped
from benchmarks.servers import describe
from benchmarks.standin.cache import cached_model
from benchmarks.standin.shape import narrow_config


def fixed_cost(plan: Plan) -> Iterator[Figure | str]:
    """A step of one stream and of eight, on a random-weight model with E2B's layers and vocabulary and widths of 32."""
    if plan.url:
        raise Skipped("It serves a model of its own, so it does not run with --url.")
    plan = replace(plan, model=str(cached_model(plan.cache_dir, "narrow", narrow_config(), plan.precision)))
    sizes = plan.sizes

    def step(client: Client, streams: int) -> dict[str, float]:
        return {"ms": 1e3 * streams / client.together(streams, sizes.short_prompt, sizes.task_reply)}

    with with_baseline(plan) as clients:
        yield f"{describe(clients['ours'])}."
        for name, streams in (("Step of one stream", 1), ("Step of 8 streams", 8)):
            trials = {key: partial(step, client, streams) for key, client in clients.items()}
            found = interleave(trials, sizes.rounds, warm_up=True)
            yield Figure(name, "ms", found["ours"]["ms"])
            if "baseline" in found:
                yield Figure(f"{name}: baseline", "ms", found["baseline"]["ms"])
                share = ratios(found["ours"]["ms"], found["baseline"]["ms"])
                yield Figure(f"{name}: ours / baseline", "x", share, at_most=0.5)
        if "baseline" in clients:
            yield logprob_difference(clients["ours"], clients["baseline"])
