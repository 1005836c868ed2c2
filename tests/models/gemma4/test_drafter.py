"""Gemma 4's drafter: its logits are transformers', and it changes no reply."""

import contextlib

import pytest

from engine import Chat, EngineConfig, Guide, Media, Message, Options, Request, Sampling, Tool
from engine.loading.chat_model import load_chat_model
from tests.models.cases import RECORDED
from tests.models.driving import gemma4_folder
from tests.support.drafters import distance_from_transformers
from tests.support.loading import load, question
from tests.support.paths import POCKET, POCKET_DRAFTER
from tests.support.server import serve

CPU = {"text": "cpu", "image": "cpu", "audio": "cpu"}
INT8 = 0.07
"""Twice the largest distance measured with int8 activations."""
COUNTED = " ".join(map(str, range(1, 51)))


@contextlib.contextmanager
def loaded(model, drafter, cache_dir, config, precision="auto"):
    settings = {"cache_dir": cache_dir, "precision": precision, "config": EngineConfig(**CPU | config)}
    chat_model = load_chat_model(Options(str(model), False, False, draft_model=str(drafter), **settings))
    with contextlib.closing(chat_model), contextlib.closing(chat_model.drafter):
        yield chat_model


@pytest.mark.parametrize(
    ("config", "precision", "limit"),
    [
        ({"int8_activations": False}, "fp32", 1e-5),
        ({"kernels": "stock"}, "quantized", INT8),
        ({}, "quantized", INT8),
        ({"precision": {"drafter": "fp32"}}, "fp32", INT8),
    ],
)
@pytest.mark.slow
def test_on_the_export_its_logits_are_transformers(cache_dir, config, precision, limit):
    with loaded(POCKET / "model", POCKET_DRAFTER, cache_dir, config) as model:
        assert model.info.components["drafter"].precision == precision
        assert bool(model.drafter.sessions["drafter"].kernels) == (model.info.kernels != "stock")
        assert distance_from_transformers(model, "pocket-drafter", exact=limit < INT8) < limit


def test_so_they_are_on_a_checkpoint_with_two_kv_heads(tmp_path):
    with loaded(gemma4_folder("gemma4-e4b", tmp_path), RECORDED / "gemma4-e4b-drafter", tmp_path, {}, "fp32") as model:
        assert distance_from_transformers(model, "gemma4-e4b-drafter", exact=True) < 1e-4


def test_it_drafts_a_reply_that_it_was_trained_on_past_the_window(cache_dir, free_drafts):
    with load(cache_dir, config=CPU, draft_model=str(POCKET_DRAFTER)) as engine:
        reply, stats = engine.generate(question("Count to 50.")), engine.stats()
    assert reply.text == COUNTED
    assert stats.drafter_hits > 0.8 * stats.drafter_guesses and stats.steps < len(reply.tokens) / 3


def requests():
    weather = Tool(
        "get_weather", "Look up the weather.", {"type": "object", "properties": {"city": {"type": "string"}}}
    )
    picture, sound = ((POCKET / "media" / name).read_bytes() for name in ("red-top.png", "low-high.wav"))
    schema = {"type": "object", "properties": {"sum": {"type": "integer"}}, "required": ["sum"]}

    def request(*parts, tools=(), guide=None, n=1, **sampling):
        chat = Chat((Message("user", parts),), tools=tools, thinking=bool(tools))
        sampling = {"temperature": 0, "seed": 1, "max_tokens": 60, "logprobs": 20} | sampling
        return Request(chat, Sampling(**sampling), guide=guide, n=n)

    return [
        request("Count to 50."),
        request("Count to 50.", temperature=2.0, top_k=0, ignore_eos=True, n=2),
        request("Count to 50.", temperature=1, frequency_penalty=1, stop=("17",)),
        request("Count to 50.", guide=Guide("regex", r"1 2 3 4( [0-5]){20}")),
        request("What is 3 plus 4?", guide=Guide("json", schema)),
        request("What is the weather in Tokyo and Paris?", tools=(weather,)),
        request(Media("image", picture), "What color is this?", ignore_eos=True),
        request(Media("audio", sound), "What do you hear?", ignore_eos=True),
    ]


@pytest.mark.slow
def test_replies_keep_their_bits_in_any_batch(cache_dir, free_drafts):
    def replies(engine, batch):
        results = [generation.result() for generation in list(map(engine.submit, batch))]
        return [[(reply.text, reply.tokens) for reply in result] for result in results]

    with load(cache_dir, media=True, config=CPU | {"draft_tokens": 0}) as plain:
        assert plain.info.kernels != "stock"
        alone = [replies(plain, [request])[0] for request in requests()]
    tight = {"prefill_chunk_size": 37, "cpu_cache_gb": 0.0004}
    with load(cache_dir, media=True, config=CPU | tight, draft_model=str(POCKET_DRAFTER)) as engine:
        assert [replies(engine, [request])[0] for request in requests()] == alone
        assert replies(engine, requests() * 2) == alone * 2
        stats = engine.stats()
    assert 100 < stats.drafter_hits < stats.drafter_guesses and stats.preemptions
    assert 100 < stats.accepted_draft_tokens < stats.drafted_tokens


@pytest.mark.slow
def test_a_server_lists_it_and_drafts_with_it():
    with serve(GEMMA_DRAFT_MODEL=POCKET_DRAFTER, GEMMA_ENABLE_VISION=False, GEMMA_ENABLE_AUDIO=False) as server:
        assert server.http.get("/health").json()["components"]["drafter"]["model"] == "drafter"
        body = {"messages": [{"role": "user", "content": "Count to 50."}], "temperature": 0}
        assert server.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"] == COUNTED
        metrics = dict(line.rsplit(" ", 1) for line in server.http.get("/metrics").text.splitlines())
    assert float(metrics['gemma_component_seconds_total{component="drafter"}']) > 0
    assert float(metrics["gemma_accepted_draft_tokens_total"]) > 0
