import pytest

from benchmarks.figures import Figure
from benchmarks.plan import POCKET_MODEL, Plan, Sizes
from benchmarks.sections.drafter import scripted_acceptance


@pytest.mark.slow
def test_the_script_sets_the_acceptance(cache_dir, free_drafts):
    plan = Plan(POCKET_MODEL, 1, cache_dir, Sizes(rounds=1, task_reply=200), config={"text": "cpu"})
    figures = {item.name: item.median for item in scripted_acceptance(plan) if isinstance(item, Figure)}
    # With as many drafts as are of use, a step gives 1 / (1 - acceptance) tokens, or a little less.
    found = [figures[f"Tokens a step, {percent}% scripted"] for percent in (0, 50, 80)]
    assert found[0] == 1 and 1.8 < found[1] <= 2 and 3.8 < found[2] <= 5
