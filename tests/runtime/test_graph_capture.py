"""CUDA's fast path, computed in NumPy with CUDA's rounding."""

import json
import logging

import numpy as np
import pytest

from engine import Chat, Guide, Message, Options, Request, StartupError
from engine.diagnostics import dummy_weights, gpu_report, timing
from engine.kv_cache.config import CacheLimits
from engine.layers.builder import FLOAT, Builder
from engine.layers.shortlist import write_shortlist
from engine.loading import isolation
from engine.loading.check import HALF
from engine.models.gemma4.decoder import build
from engine.models.registry import open_family
from engine.runner import graph_capture, model_runner
from engine.runner.model_runner import ModelRunner
from engine.runtime.devices.base import Detection, Target
from engine.runtime.devices.cuda import CUDA
from engine.runtime.devices.webgpu import WebGpu
from engine.runtime.session import Session
from engine.sampling.scores import Shortlist
from tests.models.cases import RECORDED
from tests.models.driving import gemma4_folder
from tests.runtime import host_gpu
from tests.support.loading import FLOAT16, answer, load, question, worst_logprob_error
from tests.support.paths import POCKET
from tests.support.text import start

pytestmark = pytest.mark.slow
FEW = {"max_context": 600, "max_running": 4}


@pytest.fixture
def sessions(faults, monkeypatch):
    monkeypatch.setattr(graph_capture, "_SIZES", (1, 4, 16))
    return host_gpu.install(monkeypatch.setattr)


def test_replayed_graphs_give_the_reference(sessions, tmp_path, reference, monkeypatch):
    monkeypatch.setattr(graph_capture, "_REACHES", (24,))
    with load(tmp_path, vision=True, config=FEW) as engine:
        assert engine.info.notes[0].startswith(
            "Chose the tuned decoder on the GPU (q4f16, PagedAttention, graph capture, fused kernels)"
        )
        cases = {name: reference[name] for name in ("history", "image, budget 70")}
        assert worst_logprob_error(engine, cases) < FLOAT16
        asked = ["Count to 50.", "What is 3 plus 4?", "Count to 50."]
        replies = [each.result()[0].text for each in [engine.submit(question(text, max_tokens=30)) for text in asked]]
        assert replies[1] == "The sum is 7." and replies[0] == replies[2] and len(replies[0]) >= 30
        assert " ".join(map(str, range(1, 51))).startswith(replies[0])
        guided = Request(Chat((Message("user", "What is 3 plus 4?"),)), guide=Guide("choice", ("never", "always")))
        assert engine.submit(guided).result()[0].text in ("never", "always")
        assert sessions[-1].replays > engine.stats().steps / 2


@pytest.mark.parametrize(
    ("target", "edges"),
    [
        (Target(CUDA, "q4f16", graph_capture=True, fused=True), (16, 32)),
        (Target(CUDA, "q8f16", graph_capture=True, symmetric=True), (5, 32)),
        (Target(CUDA, "q8f16", graph_capture=True, symmetric=True, fused=True), (32,)),
        (Target(CUDA, "fp16"), ()),
    ],
)
def test_neither_drafts_nor_padding_pass_the_fast_kernels_rows(target, edges):
    assert model_runner._edges(target, running=32) == edges
    assert set(edges) <= set(graph_capture.step_sizes(target, running=32))


def test_a_card_too_small_for_the_context_still_holds_many_streams():
    model, limits = dummy_weights.DummyWeights(FLOAT), CacheLimits(4 * 10**9, 131072, 1024, running=16)
    cache = ModelRunner.fit(build(model.config, model, Target(CUDA, "q4", paged_attention=True)).spec, limits)
    assert 50_000 < cache.context < cache.limits.context
    assert all(blocks * cache.block_size > 16 * 1024 for blocks in cache.blocks.values())
    assert cache.scratch_bytes + sum(n * cache.block_bytes[window] for window, n in cache.blocks.items()) <= 4e9


def refuse_capture(self, binding, options, real=host_gpu.InferenceSession.run_with_iobinding):
    if options and options.get_run_config_entry("gpu_graph_id") != "-1":
        raise RuntimeError("CUDA failure 901: operation failed due to a previous error during capture")
    real(self, binding, options)


def lose_the_device(self, binding, options, real=host_gpu.InferenceSession.run_with_iobinding):
    if options and options.get_run_config_entry("gpu_graph_id") != "-1":
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")
    real(self, binding, options)


def replay_stale_inputs(self, binding, options, real=host_gpu.InferenceSession.run_with_iobinding):
    real(self, binding, options)
    for _, inputs, _ in self.graphs.values():
        inputs["inputs_embeds"] = inputs["inputs_embeds"].copy()


def pick_wrongly(self, binding, options, real=host_gpu.InferenceSession.run_with_iobinding):
    real(self, binding, options)
    if "top.ids" in binding.outputs:
        binding.outputs["top.ids"][:, -1] = 0


@pytest.mark.parametrize(
    ("fault", "words"), [(refuse_capture, "capture"), (replay_stale_inputs, "differ"), (pick_wrongly, "likeliest")]
)
def test_faulty_graphs_cost_only_the_graphs(sessions, tmp_path, monkeypatch, fault, words):
    monkeypatch.setattr(host_gpu.InferenceSession, "run_with_iobinding", fault)
    with load(tmp_path, config=FEW) as engine:
        assert all(words in note and "graph capture" in note for note in engine.info.notes[:2])
        assert engine.info.notes[2].startswith("Chose the tuned decoder on the GPU (q4f16, PagedAttention):")
        assert answer(engine) == "The sum is 7."


def test_so_does_a_capture_that_fails_after_the_check(sessions, tmp_path, monkeypatch, caplog):
    def check_then_break(probe, device, real=isolation.run_apart):
        result = real(probe, device)
        if probe.args[0].name == "attention":  # The last part of the check.
            monkeypatch.setattr(host_gpu.InferenceSession, "run_with_iobinding", refuse_capture)
        return result

    monkeypatch.setattr(isolation, "run_apart", check_then_break)
    with caplog.at_level(logging.WARNING), load(tmp_path, config=FEW) as engine:
        assert answer(engine) == "The sum is 7." and "graph capture failed" in caplog.text


def test_a_device_that_is_lost_during_the_capture_leaves_the_cpu(sessions, tmp_path, monkeypatch):
    load(tmp_path, config=FEW).close()
    monkeypatch.setattr(host_gpu.InferenceSession, "run_with_iobinding", lose_the_device)
    with pytest.raises(StartupError, match="illegal memory access"):
        load(tmp_path, config=FEW, require_gpu=True)
    with load(tmp_path, config=FEW) as engine:
        assert (engine.info.components["decoder"].device, answer(engine)) == ("cpu", "The sum is 7.")


def test_a_fused_kernel_that_is_slightly_wrong_costs_only_the_fused_kernels(sessions, tmp_path, monkeypatch):
    def a_little_large(self, *inputs, real=host_gpu.RMSNormRotary.compute, **attributes):
        return (1.01 * real(self, *inputs, **attributes)[0],)

    monkeypatch.setattr(host_gpu.RMSNormRotary, "compute", a_little_large)
    with load(tmp_path, config=FEW) as engine:
        passed_over, chosen = engine.info.notes
    assert "fused kernels): in a test of its attention alone, its results differ" in passed_over
    assert chosen.startswith("Chose the tuned decoder on the GPU (q4f16, PagedAttention, graph capture):")


def test_attention_that_is_slightly_wrong_is_caught_alone(sessions, tmp_path, monkeypatch):
    def a_little_flat(self, *inputs, scale, real=host_gpu.PagedAttention.compute, **attributes):
        return real(self, *inputs, scale=0.97 * scale, **attributes)

    monkeypatch.setattr(host_gpu.PagedAttention, "compute", a_little_flat)
    with load(tmp_path, config=FEW) as engine:
        *passed_over, chosen = engine.info.notes
    assert len(passed_over) == 3 and all(
        "test of its attention alone, its results differ" in note for note in passed_over
    )
    assert chosen.startswith("Chose the tuned decoder on the GPU (q4f16):")


@pytest.mark.parametrize(("model", "precision"), [(POCKET / "model", "q4f16"), (RECORDED / "llama-tied", "fp16")])
def test_an_honest_gpu_passes_with_room_to_spare(sessions, cache_dir, model, precision):
    assert 0 < host_gpu.rounding(open_family(Options(str(model), cache_dir=cache_dir, precision=precision))) < HALF / 10


def test_so_does_a_checkpoint_in_its_default_precision(sessions, tmp_path):
    family = open_family(Options(str(gemma4_folder("gemma4-e4b", tmp_path)), cache_dir=tmp_path))
    assert family.candidates("decoder", CUDA)[0].target.symmetric
    assert 0 < host_gpu.rounding(family) < HALF / 10


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 2, "top_k": 64, "top_p": 0.95},
        {"temperature": 2, "top_k": 40, "min_p": 0.2, "min_tokens": 50, "logprobs": 20},
        {"temperature": 2, "top_k": 0, "logprobs": 3},
        {"temperature": 2, "top_k": 200},
        {"temperature": 2, "top_k": 5, "frequency_penalty": 2, "logit_bias": {7: 9.0}},
    ],
)
@pytest.mark.parametrize("step", [2**-7, 2])  # The coarse one makes ties across the shortlist's edge.
def test_a_shortlist_gives_the_tokens_of_the_whole_row(options, step):
    width, b, random, fetched = 4096, Builder(), np.random.default_rng(0), []
    write_shortlist(b, b.input("logits", FLOAT, [1, "rows", width]), width)
    sampling = {"seed": 1, "ignore_eos": True, "max_tokens": 99} | options
    (whole,), (short,) = start(**sampling), start(**sampling)
    rows = (np.rint(random.standard_normal((40, width)) * 2 / step) * step).astype(np.float32)
    rows[:, whole._tokenizer.size + 3 :] -= 20
    rows[::2, list(whole._ends)] += 8
    found = Session("top", b.finish()).run_all({"logits": rows[None]})
    for row, ids, logits, parts in zip(rows, *found.values(), strict=True):
        order, fetch = np.lexsort((ids, -logits)), lambda row=row: fetched.append(1) or row.copy()
        token, events = short.advance(Shortlist(ids[order], logits[order], np.logaddexp.reduce(parts), fetch))
        expected, expected_events = whole.advance(row.copy())
        assert token == expected
        for ours, theirs in zip(*([t for e in x for t in e.tokens] for x in (events, expected_events)), strict=True):
            assert ours.logprob == pytest.approx(theirs.logprob, abs=1e-5)
            assert [t.logprob for t in ours.top] == pytest.approx([t.logprob for t in theirs.top], abs=1e-5)
    if step < 1:
        assert bool(fetched) == (options.get("top_k", 1) in (0, 200) or "logit_bias" in options)


def test_dummy_weights_are_the_same_in_any_pieces():
    """Our kernels' weights are made in other pieces than their reference's."""
    read = dummy_weights.DummyWeights(FLOAT, small=True).matrix("lm_head.weight").read
    np.testing.assert_array_equal(read(range(3, 8))[0], read(range(8))[0][3:])


def test_the_report_has_a_distance_for_each_candidate_and_speeds(sessions, tmp_path, monkeypatch):
    tiny = dummy_weights._SMALL | {"vocab_size": 512, "hidden_size": 64, "head_dim": 32, "global_head_dim": 64}
    monkeypatch.setattr(dummy_weights, "_SMALL", tiny)
    monkeypatch.setattr(dummy_weights, "_E2B", dummy_weights._E2B | tiny)
    monkeypatch.setattr(gpu_report, "_PROMPT", 32)
    monkeypatch.setattr(gpu_report, "_STREAMS", (1, 2))
    monkeypatch.setattr(timing, "_STEPS", 3)
    monkeypatch.setattr(WebGpu, "detect", lambda _: Detection(False, False, "no adapter"))
    gpu_report.write_gpu_report(tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text())
    assert list(report) == ["hardware", "cuda", "cpu"] and "NumPy" in report["hardware"]["CUDA"]
    for backend, counts in {"cuda": (12, 4), "cpu": (1, 1)}.items():
        distances, speeds = report[backend].values()
        assert (len(distances), len(speeds)) == counts
        assert all(0 <= each["found"] < each["limit"] / 2 for each in distances.values()), distances
        assert all(len(rates) == 3 and min(rates.values()) > 0 for rates in speeds.values())
