"""The benchmark's arithmetic, and that it runs. No test here judges a speed."""

import json

import pytest

from benchmarks.__main__ import main
from benchmarks.client import Client, Timing, joint_rate
from benchmarks.figures import Figure, interleave, table
from benchmarks.plan import POCKET_MODEL, BenchmarkError
from benchmarks.sections.kernels import by_run


def test_contestants_take_turns_and_the_warm_up_is_dropped():
    calls = []

    def trial(name):
        return lambda: calls.append(name) or {"call": len(calls)}

    found = interleave({"a": trial("a"), "b": trial("b")}, 3, warm_up=True)
    assert "".join(calls) == "baabbaab"
    assert found == {"a": {"call": [3, 6, 7]}, "b": {"call": [4, 5, 8]}}


def test_a_target_is_judged_by_the_median():
    rows = table([Figure("Gain", "x", [9, 1.4, 1.2], at_least=1.5), Figure("Wrong", "", [0], at_most=0)]).splitlines()
    cells = [[cell.strip() for cell in row.strip("|").split("|")] for row in rows[2:]]
    assert cells == [
        ["Gain", "1.4 x", "1.2 to 9", "3", "at least 1.5: MISSED"],
        ["Wrong", "0", "", "1", "at most 0: met"],
    ]


def test_streams_count_only_while_all_of_them_run():
    def stream(*times):
        return Timing(0, [(time, count) for count, time in enumerate(times, 1)])

    early, late = stream(0.8, 0.9, 1, 2, 3, 4, 5), stream(1, 2, 3, 4, 5, 5.1, 5.2)
    assert joint_rate([early, late]) == pytest.approx(2)
    assert joint_rate([stream(1, 2, 3), stream(4, 5, 6)]) is None


def test_prompts_have_the_length_asked_for_and_a_cached_one_is_refused(server):
    client = Client(server.http)
    messages = client.prompt(300)
    assert client.cold(messages, 4).prompt_tokens == 300
    with pytest.raises(BenchmarkError, match="came from the cache"):
        client.cold(messages, 4)


@pytest.mark.slow
def test_it_measures_a_running_server(server, tmp_path, capsys):
    sections, path = ["speed", "overhead", "followup", "media", "voice", "startup"], tmp_path / "figures.json"
    served = "--url", server.url, "--model", POCKET_MODEL
    assert main([*sections, *served, "--quick", "--rounds", "1", "--json", str(path)]) == 0

    results = json.loads(path.read_text())["sections"]
    assert [results[name]["status"] for name in sections] == ["done"] * 5 + ["skipped"]
    medians = {figure["name"]: figure["median"] for result in results.values() for figure in result["figures"]}
    assert min(medians[name] for name in ("Decode, 8 streams", "Decode step", "10 s WAV: encoder")) > 0
    assert medians["Tokens of the next turn that were not cached"] < 100
    assert "| Prefill, 256 tokens" in capsys.readouterr().out


def test_a_profile_is_summed_by_run_and_operator():
    def node(operator, microseconds):
        return {"name": "node", "cat": "Node", "dur": microseconds, "args": {"op_name": operator}}

    end = {"name": "model_run", "cat": "Session", "dur": 99}
    events = [node("Add", 1), node("Add", 2), end, node("Mul", 4), end]
    assert list(by_run(events)) == [{"Add": 3}, {"Mul": 4}]


@pytest.mark.slow
def test_it_profiles_the_decoder(tmp_path, capsys):
    config = tmp_path / "config.json"
    config.write_text('{"text": "cpu"}')
    options = ["--model", POCKET_MODEL, "--config", str(config), "--cache-dir", str(tmp_path), "--quick"]
    assert main(["kernels", *options]) == 0
    assert "| Prefill, 256 tokens: Linear" in capsys.readouterr().out
