"""A tiny Llama that onnxruntime-genai's builder exported, against transformers' logits for the original."""

import re

import numpy as np
import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.settings import Settings
from engine import Guide, MediaOptions, Request, Sampling, StartupError
from engine.loading.chat_model import load_chat_model
from tests.models.cases import CHATS, RECORDED
from tests.models.driving import changed, chat, engine_on, options, recorded, tail_logits
from tests.support.gpu import detect_a_gpu

FOLDER = RECORDED / "genai"


@pytest.fixture(scope="module")
def genai(cache_dir):
    with engine_on(FOLDER, cache_dir, {"cache_bucket": 16, "prefill_chunk_size": 20}) as engine:
        yield engine


def test_logits(cache_dir):
    model = load_chat_model(options(FOLDER, cache_dir, {"prefill_chunk_size": 20}))
    prompt = model.input_processor.process(chat(CHATS["text"]), MediaOptions())
    assert prompt.ids == recorded("llama-tied")["text.ids"].tolist()
    np.testing.assert_allclose(tail_logits(model, prompt), recorded("llama-tied")["text.logits"], atol=1e-4)


def test_replies_that_outgrow_their_generators_equal_the_tuned_decoders(genai, cache_dir):
    sampling = Sampling(max_tokens=80, ignore_eos=True, temperature=1, top_k=50, seed=5)
    request = Request(chat([("user", ["ab ab ab ab ab"])]), sampling, n=3)
    assert len(genai.tokenize(request.prompt)) < 64
    with engine_on(RECORDED / "llama-tied", cache_dir) as tuned:
        ours, theirs = ([[t.id for t in r.tokens] for r in e.submit(request).result()] for e in (tuned, genai))
    assert ours == theirs
    assert genai.stats().cache_bytes == 0


def test_grammars_apply(genai):
    (reply,) = genai.submit(Request(chat(CHATS["text"]), guide=Guide("regex", "(yes|no) [0-9]{3}"))).result()
    assert re.fullmatch("(yes|no) [0-9]{3}", reply.text)


def test_the_server_streams_and_reports_genai(genai):
    with TestClient(create_app(Settings(), genai), base_url="http://127.0.0.1") as client:
        health = client.get("/health").json()
        body = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 4, "ignore_eos": True, "stream": True}
        stream = client.post("/v1/chat/completions", json=body).text
    assert health["decoder"] == "genai"
    assert health["components"] == {"decoder": {"device": "cpu", "backend": "cpu", "precision": "fp32"}}
    assert '"finish_reason":"length"' in stream


def test_an_export_for_the_cpu_stays_there_on_a_gpu_host(cache_dir, monkeypatch):
    detect_a_gpu(monkeypatch.setattr)
    info = load_chat_model(options(FOLDER, cache_dir, {"text": "gpu"})).info
    assert info.components["decoder"].device == "cpu"
    assert "Export it with `-e cuda`" in info.notes[0]
    with pytest.raises(StartupError, match="Export it with `-e cuda`"):
        load_chat_model(options(FOLDER, cache_dir, {"text": "gpu"}, require_gpu=True))


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [
        ({"precision": "q4"}, "exported as fp32, not q4"),
        ({"decoder": "tuned"}, "Options.decoder"),
        ({"config": {"int8_activations": False}}, "int8_activations"),
        ({"config": {"embed": "gpu"}}, "embed"),
    ],
)
def test_settings_that_it_cannot_honor_are_refused(asked, complaint, cache_dir):
    with pytest.raises(StartupError, match=complaint):
        load_chat_model(options(FOLDER, cache_dir, **asked))


def test_a_multimodal_export_is_refused(tmp_path):
    with pytest.raises(StartupError, match="'vision' in genai_config"):
        load_chat_model(options(changed("genai", tmp_path, "genai_config.json", "model", vision={}), tmp_path))


def test_truncated_weights_are_named(tmp_path):
    data = changed("genai", tmp_path, "genai_config.json") / "model.onnx.data"
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(StartupError, match=r"model\.onnx\.data is truncated"):
        load_chat_model(options(data.parent, tmp_path))
