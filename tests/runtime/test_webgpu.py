"""WebGPU's real shaders, on a software driver. They show values and counts, and nothing of speed."""

import base64
import functools
import logging
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

from engine import StartupError
from engine.loading.verdicts import Outcome
from engine.runtime.devices import webgpu
from tests.models.cases import RECORDED
from tests.models.driving import gemma4_folder
from tests.pooling import cases as pooling
from tests.runtime.vulkan import driver, trials
from tests.support.loading import FLOAT32, answer, load, plain_cases
from tests.support.paths import POCKET, POCKET_DRAFTER
from tests.support.server import serve

pytestmark = pytest.mark.slow
WEBGPU = {"gpu_backend": "webgpu"}
TEXT_ONLY = {"GEMMA_ENABLE_VISION": "false", "GEMMA_ENABLE_AUDIO": "false"}
COUNT = " ".join(map(str, range(1, 51)))


@pytest.fixture(scope="module")
def vulkan(tmp_path_factory):
    return driver.build(tmp_path_factory.mktemp("vulkan"))


@pytest.fixture
def faulty(tmp_path):
    """An environment with a driver of its own, and that driver's spy."""
    environment = driver.build(tmp_path)
    return environment, driver.spy_of(environment)


@pytest.fixture(scope="module")
def on_webgpu(vulkan):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), trials.start, (vulkan,)) as process:
        yield lambda trial, *arguments: process.submit(trial, *arguments).result()


@pytest.fixture(scope="module")
def served(vulkan):
    """Its KV cache holds the longest reference case, and few requests at once."""
    models = {
        "GEMMA_DRAFT_MODEL": POCKET_DRAFTER,
        "GEMMA_EMBEDDING_MODEL": pooling.RECORDED / "gemma-export",
        "GEMMA_RERANK_MODEL": pooling.RECORDED / "roberta-rerank",
    }
    config = WEBGPU | {"gpu_mem_gb": 0.031, "max_context": 640, "prefill_chunk_size": 128}
    with serve(config, **vulkan, **models) as server:
        yield server


def chat(server, messages, **fields):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    return server.http.post("/v1/chat/completions", json={"messages": messages, "temperature": 0} | fields)


def text(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def metric(server, name):
    return float(re.search(rf"^gemma_{name} (\S+)", server.http.get("/metrics").text, re.MULTILINE)[1])


def backends(server):
    return {name: each["backend"] for name, each in server.http.get("/health").json()["components"].items()}


def wire_part(part):
    if part["type"] == "text":
        return part
    data = base64.b64encode((POCKET / "media" / part["file"]).read_bytes()).decode()
    if part["type"] == "audio":
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


def test_every_component_passes_its_check_in_its_first_form(served):
    components = served.http.get("/health").json()["components"]
    assert components.pop("embed_tokens") == {"device": "cpu", "backend": "cpu", "precision": "q4"}
    assert components.keys() == {"decoder", "drafter", "vision_encoder", "audio_encoder", "embedding", "rerank"}
    assert {(each["device"], each["backend"]) for each in components.values()} == {("gpu", "webgpu")}
    assert "Chose the tuned decoder on the GPU (q4, graph capture)" in served.log and "Cannot use" not in served.log


def test_text_pictures_and_sound_give_transformers_answers(served, reference):
    for name, case in plain_cases(reference).items():
        messages = [
            each
            | {"content": each["content"] if isinstance(each["content"], str) else [*map(wire_part, each["content"])]}
            for each in case["messages"]
        ]
        fields = {"enable_thinking": case.get("thinking", False), "logprobs": True, "top_logprobs": 5}
        if "budget" in case:
            fields["visual_token_budget"] = case["budget"]
        reply = chat(served, messages, **fields).raise_for_status().json()
        usage = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
        assert usage == (len(case["prompt_ids"]), len(case["reply_ids"])), name
        assert reply["choices"][0]["message"]["content"] in case["reply"], name
        if not case.get("thinking"):
            for token, expected in zip(reply["choices"][0]["logprobs"]["content"], case["top_logprobs"], strict=False):
                ours = [other["logprob"] for other in token["top_logprobs"]]
                assert ours == pytest.approx([logprob for _, logprob in expected[:5]], abs=FLOAT32), name


def test_an_exported_vision_encoder_refuses_the_largest_budget(served):
    picture = wire_part({"type": "image", "file": "red-top.png"})
    reply = chat(served, [{"role": "user", "content": [picture]}], visual_token_budget=1120)
    assert reply.status_code == 400 and "Use 70, 140, 280 or 560" in reply.text


def test_many_requests_are_batched_drafted_preempted_and_cached(served):
    system = {"role": "system", "content": "Be brief."}
    cases = [("Count to 50.", {"max_tokens": 70}, COUNT[:70])] * 6
    cases += [
        ([system, {"role": "user", "content": f"What is {n} plus 4?"}], {}, f"The sum is {n + 4}.") for n in range(6)
    ]
    cases += [("What is 3 plus 4?", {"guided_regex": "The sum is [0-5]\\.|The sum is 7!"}, "The sum is 7!")]
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda case: chat(served, case[0], **case[1]), cases))
    assert list(map(text, replies)) == [expected for *_, expected in cases]
    assert metric(served, "preemptions_total") > 0 and metric(served, "accepted_draft_tokens_total") > 0
    first, again = (chat(served, "What is 9 plus 9?") for _ in range(2))
    usage = again.json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1
    assert text(first) == text(again) == "The sum is 18."


def test_embeddings_and_scores_are_sentence_transformers(served):
    expected = np.load(pooling.RECORDED / "expected.npz")
    reply = served.http.post("/v1/embeddings", json={"input": pooling.TEXTS[:3]}).raise_for_status().json()
    np.testing.assert_allclose([each["embedding"] for each in reply["data"]], expected["gemma"][:3], atol=2e-5)
    reply = served.http.post(
        "/v1/rerank", json={"query": pooling.QUERY, "documents": pooling.TEXTS[:1] + pooling.TEXTS[6:7]}
    )
    scores = [
        each["relevance_score"]
        for each in sorted(reply.raise_for_status().json()["results"], key=lambda each: each["index"])
    ]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-expected["roberta-rerank"][[0, 6]])), atol=2e-5)


@pytest.mark.hub
def test_real_weights_answer(vulkan, smollm):
    with serve(WEBGPU, **vulkan, GEMMA_MODEL=smollm) as server:
        assert backends(server)["decoder"] == "webgpu" and "Cannot use" not in server.log
        assert text(chat(server, "What is the capital of France?", max_tokens=7)) == "The capital of France is Paris."


@pytest.mark.parametrize("fault", [driver.LOSE_THE_DEVICE, driver.REFUSE_MEMORY])
def test_a_fault_while_serving_fails_the_health_check(faulty, fault):
    environment, spy = faulty
    with serve(WEBGPU, **environment, **TEXT_ONLY) as server:
        assert backends(server)["decoder"] == "webgpu"
        spy["fault"] = fault
        reply = chat(server, "Be brief. " * 60)
        assert reply.status_code >= 500 and "Restart the server" in reply.text
        assert server.http.get("/health").status_code == 503


def test_a_cache_that_cannot_be_allocated_leaves_the_cpu(faulty):
    environment, spy = faulty
    spy["fault"], spy["least_refused_bytes"] = driver.REFUSE_MEMORY, 60e6
    with serve(WEBGPU, **environment, **TEXT_ONLY) as server:
        assert backends(server)["decoder"] == "cpu" and text(chat(server, "What is 3 plus 4?")) == "The sum is 7."
        assert re.search("Running on the CPU.*The GPU is out of memory in the KV cache", server.log)


@pytest.mark.parametrize("words", ["libvulkan.so.1", "No supported adapters", "crashed with status -6"])
def test_a_broken_driver_costs_only_the_gpu_and_one_line(faulty, tmp_path, cache_dir, monkeypatch, caplog, words):
    environment, spy = faulty
    spy["fault"] = driver.CRASH
    (tmp_path / "libvulkan.so.1").touch()
    broken = {
        "libvulkan.so.1": {"LD_LIBRARY_PATH": str(tmp_path)},
        "No supported adapters": {"VK_DRIVER_FILES": "none"},
    }
    for name, value in (environment | broken.get(words, {})).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(webgpu, "_detect", functools.cache(webgpu._detect.__wrapped__))
    with load(cache_dir, config=WEBGPU) as engine:
        assert (engine.info.components["decoder"].backend, answer(engine)) == ("cpu", "The sum is 7.")
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert line.startswith("Running on the CPU") and words in line and "\n" not in line
    with pytest.raises(StartupError, match=words):
        load(cache_dir, config=WEBGPU, require_gpu=True)


def test_a_driver_update_is_noticed(faulty, tmp_path, monkeypatch):
    for name, value in faulty[0].items():
        monkeypatch.setenv(name, value)
    first, second = webgpu._detect.__wrapped__(), webgpu._detect.__wrapped__()
    (tmp_path / "spy.so").touch()
    assert first.works and first.driver == second.driver != webgpu._detect.__wrapped__().driver


def test_a_decode_is_one_wait_and_few_bytes_with_no_node_on_the_cpu(on_webgpu, tmp_path):
    step = on_webgpu(trials.decode_at_8k, tmp_path)
    wider = 2 * 4 * (1536 - 64)  # E2B's embedding goes in, and its hidden state comes out.
    assert step["waits"] == 1 and step["copied_bytes"] + wider < 64_000 and 0 < step["dispatches"] <= 1144


@pytest.mark.parametrize("name", ["gemma4-e4b", "gemma3"])
def test_our_own_graphs_run_wholly_on_the_gpu_and_agree_with_the_cpu(on_webgpu, tmp_path, name):
    """Between them they have two KV heads, three kinds of encoder, and pictures whose tokens see each other."""
    notes = on_webgpu(trials.notes, RECORDED / name if name == "gemma3" else gemma4_folder(name, tmp_path), tmp_path)
    assert len(notes) > 1 and all(re.match(r"Chose the .* on the GPU \(fp32", note) for note in notes), notes
    assert "graph capture" in notes[0]


def test_the_check_catches_the_plugins_fused_attention_in_an_encoder(on_webgpu, tmp_path):
    single, half = on_webgpu(trials.fused_vision_verdicts, gemma4_folder("gemma4-e2b", tmp_path), tmp_path)
    assert single.outcome == half.outcome == Outcome.FAILED
    assert (
        "over the limit of 0.002" in single.finding
        and "test of its attention alone, its results differ" in half.finding
    )


def test_and_in_a_decoder(on_webgpu, tmp_path):
    verdict = on_webgpu(trials.fused_decoder_verdict, POCKET / "model", tmp_path, "q4f16")
    assert verdict.outcome == Outcome.FAILED and "test of its attention alone, its results differ" in verdict.finding


def test_each_component_can_be_timed(on_webgpu, cache_dir):
    comparison = on_webgpu(trials.comparison, POCKET / "model", cache_dir, pooling.RECORDED / "bert")
    assert comparison.seconds.keys() == {"text", "audio", "embedding"}
    assert all(times["webgpu"] > 0 and times["cpu"] > 0 for times in comparison.seconds.values()), comparison


def test_rows_are_copied_within_a_buffer(on_webgpu):
    rows, after = on_webgpu(trials.copied_rows)
    np.testing.assert_array_equal(after, np.concatenate([rows[:8], rows[2:6]]))
