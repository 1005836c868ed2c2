"""The benchmark's arithmetic, and that it runs. No test here judges a speed."""

import json
import math
import sys
from pathlib import Path

import httpx
import pytest

from benchmarks.__main__ import main
from benchmarks.baseline import baseline_plan, logprob_difference
from benchmarks.client import Client, Timing, joint_rate, said
from benchmarks.divergence import divergence, mean_divergence, positions
from benchmarks.figures import Figure, interleave, table
from benchmarks.plan import POCKET_MODEL, BenchmarkError, Plan
from benchmarks.sections.kernels import by_run
from benchmarks.sections.reads import step_bytes
from benchmarks.servers import start
from benchmarks.standin.shape import layers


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


@pytest.mark.skipif(sys.platform == "win32", reason="Its Python is a shell script.")
def test_the_baseline_imports_its_own_checkout_and_has_its_own_cache(tmp_path):
    python = tmp_path / "python"
    python.write_text('#!/bin/sh\necho "path=[$PYTHONPATH] cache=[$GEMMA_CACHE_DIR]"\n')
    python.chmod(0o755)
    plan = baseline_plan(Plan(POCKET_MODEL, 1, tmp_path, baseline_python=python))
    with pytest.raises(BenchmarkError) as raised, start(plan):
        pass
    assert f"path=[] cache=[{tmp_path / 'baseline'}]" in str(raised.value)


def test_one_changed_log_probability_shows(server):
    def changed(request):
        reply = server.http.post(request.url.path, json=json.loads(request.content)).json()
        reply["choices"][0]["logprobs"]["content"][-1]["top_logprobs"][-1]["logprob"] -= 0.5
        return httpx.Response(200, json=reply)

    other = Client(httpx.Client(base_url=server.url, transport=httpx.MockTransport(changed)))
    assert logprob_difference(Client(server.http), other).median == pytest.approx(0.5, abs=0.02)


def test_divergence_takes_unlisted_tokens_as_one():
    expected, got = {b"a": 0.5, b"b": 0.25, b"c": 0.125}, {b"a": 0.25, b"b": 0.25, b"d": 0.4}
    assert divergence(expected, got) == pytest.approx(0.5 * math.log(2) + 0.25 * math.log(0.5))


def test_a_server_does_not_diverge_from_itself(server):
    client = Client(server.http)
    places = positions(client, [said("Tell me a story.")], 4)
    assert len({place.messages[-1]["content"] for place in places}) > 1
    assert mean_divergence(client, places) == pytest.approx(0, abs=1e-3)


def test_a_steps_codes_are_those_of_the_configs_matrices(tmp_path):
    text = json.loads(Path(POCKET_MODEL, "config.json").read_text())["text_config"]
    heads, kv_heads = text["num_attention_heads"], text["num_key_value_heads"]
    rows = {
        "Attention": sum(2 * layer.head_size * (heads + kv_heads * layer.has_cache) for layer in layers(text)),
        "MLP": sum(3 * layer.mlp_size for layer in layers(text)),
        "Per-layer inputs": 3 * text["num_hidden_layers"] * text["hidden_size_per_layer_input"],
        "Head": text["vocab_size"],
    }
    _, *figures = step_bytes(Plan(POCKET_MODEL, 1, tmp_path, precision="q4"))
    found = {figure.name: figure.median * 1e6 for figure in figures}
    for role, count in rows.items():
        assert found[f"{role}: codes"] == pytest.approx(count * text["hidden_size"] / 2)
        assert found[f"{role}: zero points"] == pytest.approx(found[f"{role}: codes"] / 32)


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
