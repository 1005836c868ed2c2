"""Another installed checkout of this project, such as the last release, as a contestant."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.client import WORDS, Client, exactly, said
from benchmarks.figures import Figure
from benchmarks.plan import Plan
from benchmarks.servers import connect

_PROMPT = " ".join(random.Random(0).choices(WORDS, k=64))


def baseline_plan(plan: Plan) -> Plan:
    """The baseline gets a cache folder of its own, so that neither checkout replaces what the other packed."""
    assert plan.baseline_python
    return replace(plan, python=plan.baseline_python, cache_dir=plan.cache_dir / "baseline")


@contextlib.contextmanager
def with_baseline(plan: Plan) -> Iterator[dict[str, Client]]:
    """The server `ours`, and `baseline` if the plan has one."""
    plans = {"ours": plan, "baseline": baseline_plan(plan)} if plan.baseline_python else {"ours": plan}
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(connect(each)) for name, each in plans.items()}


def logprob_difference(ours: Client, baseline: Client) -> Figure:
    """0 if a change kept the model's results, in a prefill and in the decode steps after it."""
    pairs = zip(_logprobs(ours), _logprobs(baseline), strict=True)
    return Figure("Log-probabilities: largest difference from the baseline", "", [max(abs(a - b) for a, b in pairs)])


def _logprobs(client: Client) -> list[float]:
    steps = client.logprobs([said(_PROMPT)], **exactly(8))
    return [each["logprob"] for step in steps for each in step["top_logprobs"]]
