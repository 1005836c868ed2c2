"""Vectors and scores against sentence-transformers', and how a model is chosen, checked and refused."""

import asyncio
import json
import os
import shutil

import numpy as np
import onnx
import pytest
from huggingface_hub import constants, hf_hub_download

from engine import StartupError, kernels
from engine.loading import isolation
from engine.runtime import session
from engine.runtime.devices.cuda import CUDA
from tests.pooling.cases import BESIDE_IT, EMBEDDERS, EXPORT, LONG_QUERY, QUERY, RECORDED, RERANKER, TEXTS
from tests.support.gpu import detect_a_gpu, run_cuda_on_the_cpu
from tests.support.hub import files_of, running_hub
from tests.support.skips import downloaded

FAST = "quantized" if kernels.choose("auto") else "fp32"


def cosine(a, b):
    """The worst of the rows'."""
    return min((a * b).sum(axis=1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))


def logits(results):
    scores = np.array([score for _, score in sorted(results)])
    return np.log(scores / (1 - scores))


def changed(tmp_path, model, file, **changes):
    folder = shutil.copytree(RECORDED / model, tmp_path / model)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_bytes()) | changes))
    return folder


def state_pooling(folder, content):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(content))


@pytest.mark.parametrize("name", ["bert", "roberta", "bert-export", "gemma-export"])
def test_tiny_embedders_give_the_reference(open_model, expected, name):
    exact, fast, key = open_model("embedding", name, "fp32"), open_model("embedding", name), name.split("-")[0]
    np.testing.assert_allclose(exact.embed(TEXTS), expected[key], atol=2e-5)
    if name != "bert-export":  # No file of it names a prompt.
        np.testing.assert_allclose(exact.embed(QUERY, "query"), expected[f"{key}:query"], atol=2e-5)
        np.testing.assert_allclose(exact.embed(TEXTS, "document"), expected[f"{key}:document"], atol=2e-5)
    assert fast.placement.precision == FAST
    assert fast.model.runner.pads == (name == "gemma-export" or FAST == "fp32")
    assert cosine(fast.embed(TEXTS), expected[key]) > 0.995


@pytest.mark.parametrize("name", ["bert-rerank", "roberta-rerank"])
def test_tiny_rerankers_give_the_reference(open_model, expected, name):
    exact = open_model("rerank", name, "fp32")
    np.testing.assert_allclose(logits(exact.rerank(QUERY, TEXTS)), expected[name], atol=2e-5)
    np.testing.assert_allclose(logits(exact.rerank(LONG_QUERY, BESIDE_IT)), expected[f"{name}:long"], atol=2e-5)
    fast = open_model("rerank", name, "quantized")
    assert fast.model.runner.pads == (FAST == "fp32")
    assert cosine(logits(fast.rerank(QUERY, TEXTS))[None], expected[name][None]) > 0.995


def test_the_stock_kernels_serve_every_precision(open_model, expected):
    for precision, chosen in {"auto": "fp32", "quantized": "quantized", "fp16": "fp16"}.items():
        service = open_model("embedding", "bert", precision, kernels="stock")
        assert (service.placement.precision, service.model.runner.pads) == (chosen, True)
        assert cosine(service.embed(TEXTS), expected["bert"]) > 0.999


def test_only_fp32_carries_over_from_the_chat_model(open_model):
    for asked, chosen in {"q4": FAST, "fp32": "fp32"}.items():
        assert open_model("embedding", "bert", options={"precision": asked}).placement.precision == chosen


@pytest.mark.skipif(FAST == "fp32", reason="They need a CPU that runs our kernels.")
def test_on_our_kernels_a_text_has_the_same_vector_in_any_batch(open_model):
    service = open_model("embedding", "bert")
    np.testing.assert_array_equal(service.embed(TEXTS * 9)[:8], [service.embed(text)[0] for text in TEXTS])


def test_an_export_that_also_takes_media_is_given_none(open_model, expected, tmp_path):
    folder = changed(tmp_path, "gemma-export", "config.json", model_type="embedding_gemma2")
    model = onnx.load(path := folder / "onnx" / "model.onnx", load_external_data=False)
    model.graph.input.append(
        onnx.helper.make_tensor_value_info("image_features", onnx.TensorProto.FLOAT, ["rows", 512])
    )
    onnx.save(model, path)
    assert cosine(open_model("embedding", folder, "fp32").embed(QUERY, "query"), expected["gemma:query"]) > 0.99999


@pytest.mark.skipif(FAST == "fp32", reason="They need a CPU that runs our kernels.")
def test_a_fast_path_that_is_wrong_gives_way(open_model, expected, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(isolation, "run_apart", lambda probe, *_: probe()[::-1])
    service = open_model("embedding", "bert", options={"cache_dir": tmp_path})
    assert service.placement.precision == "fp32"
    assert "Cannot use the embedding model on the CPU (quantized" in caplog.text


def test_a_gpu_runs_fp16_or_gives_way(open_model, expected, tmp_path, monkeypatch):
    run_cuda_on_the_cpu(monkeypatch.setattr)
    detect_a_gpu(monkeypatch.setattr)
    monkeypatch.setattr(isolation, "run_apart", lambda probe, *_: probe())  # A child would not have these patches.
    service = open_model("embedding", "bert-export", options={"cache_dir": tmp_path / "sound"})
    assert (service.placement.device, service.placement.precision) == ("gpu", "fp16")
    assert cosine(service.embed(TEXTS), expected["bert"]) > 0.9999
    assert open_model("embedding", "bert", embedding="cpu").placement.device == "cpu"

    monkeypatch.setattr(isolation, "run_apart", lambda probe, device, *_: probe() * (np.nan if device == CUDA else 1))
    assert open_model("rerank", "bert-rerank", options={"cache_dir": tmp_path}).placement.device == "cpu"
    with pytest.raises(StartupError, match=r"NaN or infinity[\s\S]*require_gpu"):
        open_model("rerank", "bert-rerank", options={"cache_dir": tmp_path, "require_gpu": True})


@pytest.mark.parametrize(
    ("component", "model", "file", "changes", "message"),
    [
        ("rerank", "bert", "config.json", {}, "not made for Options.rerank_model"),
        ("rerank", "bert-export", "config.json", {}, "not made for Options.rerank_model"),
        ("embedding", "bert-rerank", "config.json", {}, "not made for Options.embedding_model"),
        ("embedding", "bert", "config.json", {"model_type": "mpnet"}, "has no ONNX export"),
        ("embedding", "bert", "config.json", {"position_embedding_type": "alibi"}, "'alibi' in config.json is not"),
        ("embedding", "bert", "1_Pooling/config.json", {"pooling_mode": "median"}, "'median' in 1_Pooling"),
    ],
)
def test_what_is_not_implemented_is_refused(open_model, tmp_path, component, model, file, changes, message):
    with pytest.raises(StartupError, match=message):
        open_model(component, changed(tmp_path, model, file, **changes))


def test_the_pooling_is_read_from_a_mirror_or_the_start_is_refused(open_model, expected, tmp_path):
    with running_hub(tmp_path / "hub") as hub, pytest.MonkeyPatch.context() as patch:
        hub.mirror = True
        hub.push("owner/embedder", files_of(RECORDED / "roberta"))
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
            hf_hub_download("owner/embedder", name)
        hub.interfere = lambda _, path: path.endswith("modules.json") and (403, {})
        with pytest.raises(StartupError, match="HTTP 403"):
            open_model("embedding", "owner/embedder", "fp32")
        hub.interfere = lambda *_: None
        for offline in (False, True):
            patch.setattr(constants, "HF_HUB_OFFLINE", offline)
            service = open_model("embedding", "owner/embedder", "fp32")
            np.testing.assert_allclose(service.embed(TEXTS), expected["roberta"], atol=2e-5)


def test_without_a_list_of_modules_the_stated_pooling_is_used(open_model, expected, tmp_path):
    folder = shutil.copytree(RECORDED / "bert", tmp_path / "bert")
    state_pooling(folder, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False})
    listed = open_model("embedding", folder, "fp32")
    (folder / "modules.json").unlink()
    np.testing.assert_array_equal(open_model("embedding", folder, "fp32").embed(TEXTS), listed.embed(TEXTS))
    assert cosine(listed.embed(TEXTS), expected["bert"]) < 0.99
    assert listed.model.info.fingerprint != open_model("embedding", "bert", "fp32").model.info.fingerprint


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("bert-export", lambda folder: shutil.rmtree(folder / "1_Pooling"), '"pooling_mode".*1_Pooling/config.json'),
        ("bert-export", lambda folder: state_pooling(folder, {"pooling": "cls"}), "names no pooling"),
        ("roberta", lambda folder: (folder / "modules.json").unlink(), "dense layer, but no modules.json"),
        ("bert", lambda folder: (folder / "adapter_config.json").write_text("{}"), "holds an adapter"),
    ],
)
def test_vectors_that_cannot_be_known_are_refused(open_model, tmp_path, model, change, message):
    change(folder := shutil.copytree(RECORDED / model, tmp_path / model))
    with pytest.raises(StartupError, match=message):
        open_model("embedding", folder)


def test_a_text_that_spells_a_control_token_stays_text(open_model):
    (found,) = open_model("embedding", "bert", "fp32").model.tokenizer.texts(["a [SEP] b"], None, False)
    assert list(found.ids).count(2) == 1


@pytest.mark.hub
@pytest.mark.parametrize(("name", "key"), [*zip(EMBEDDERS.values(), EMBEDDERS, strict=True), (EXPORT, "minilm")])
def test_real_embedders_give_the_reference_and_its_ranking(open_model, expected, name, key, tmp_path):
    folder, texts = downloaded(name, "onnx/model.onnx" if name == EXPORT else "model.safetensors"), TEXTS
    if name == EXPORT:
        name, texts = shutil.copytree(folder, tmp_path / "export"), TEXTS[:-1]  # Its files let it read twice as far.
        state_pooling(name, {"pooling_mode": "mean"})
    reference = expected[key][: len(texts)]
    for precision, least, tie in (("auto", 0.995, 0.005), ("fp32", 0.99999, 0)):
        service = open_model("embedding", name, precision)
        assert service.placement.precision == (FAST if precision == "auto" else precision)
        found, query = service.embed(texts), service.embed(QUERY, "query")[0]
        assert cosine(found, reference) > least
        in_our_order = (reference @ expected[f"{key}:query"][0])[np.argsort(found @ query)]
        assert np.diff(in_our_order).min() > -tie  # Rounding may swap two that are all but tied.


@pytest.mark.hub
def test_a_real_reranker_gives_the_reference_and_its_ranking(open_model, expected):
    downloaded(RERANKER, "model.safetensors")
    for precision, error in {"auto": 0.2, "fp32": 1e-3}.items():
        service = open_model("rerank", RERANKER, precision)
        assert service.placement.precision == (FAST if precision == "auto" else precision)
        results = service.rerank(QUERY, TEXTS)
        np.testing.assert_allclose(logits(results), expected["marco"], atol=error)
        assert [index for index, _ in results] == list(np.argsort(-expected["marco"]))


def test_no_more_threads_are_started_than_can_run(open_model, monkeypatch):
    usual, sizes = session.session_options, []
    monkeypatch.setattr(session, "session_options", lambda graph, n: sizes.append(n) or usual(graph, n))
    open_model("embedding", "gemma-export", "fp32", threads=1024)
    assert sizes and max(sizes) <= os.cpu_count()


def test_bulk_jobs_are_tokenized_in_turns_and_no_further_once_left(open_model, monkeypatch):
    service, read = open_model("embedding", "bert", "fp32"), []
    encode = service.tokenizer._encode

    def counted(*arguments):
        for each in encode(*arguments):
            read.append(1)
            yield each

    async def query_behind_bulk():
        bulk = [service.arun(service.embedding(["ferry " * 500] * 5000, None, None, True)) for _ in range(6)]
        tasks = [asyncio.create_task(each) for each in bulk]
        await asyncio.sleep(0)
        answer = await service.arun(service.embedding("ferry", None, None, True))
        for task in tasks:
            task.cancel()
        return answer.vectors

    monkeypatch.setattr(service.tokenizer, "_encode", counted)
    np.testing.assert_array_equal(asyncio.run(query_behind_bulk()), service.embed("ferry"))
    service._tokenizing.shutdown()
    assert len(read) < 15_000 and not service.intake.count
