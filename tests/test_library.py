"""The calls that only the library has."""

import itertools

import numpy as np
import pytest

from engine import InvalidRequest, Overloaded, Request, Sampling
from engine.status import public_name
from tests.pooling.cases import QUERY, RECORDED, TEXTS
from tests.support.loading import load
from tests.support.waiting import eventually

GREEDY = Sampling(temperature=0)
SUM = "What is 3 plus 4?"


@pytest.fixture(scope="module")
def small(cache_dir):
    """It holds three requests at a time."""
    config = {"max_running": 2, "max_waiting": 1, "precision": {"embedding": "fp32", "rerank": "fp32"}}
    models = {"embedding_model": str(RECORDED / "bert"), "rerank_model": str(RECORDED / "bert-rerank")}
    with load(cache_dir, config=config, **models) as engine:
        yield engine


def test_a_string_or_a_list_of_messages_is_a_request(pocket):
    messages = [{"role": "user", "content": SUM}]
    assert pocket.generate(SUM, GREEDY).text == pocket.generate(messages, GREEDY).text == "The sum is 7."
    with pocket.submit(SUM) as generation:
        assert generation.prompt_tokens == len(pocket.tokenize(messages))


@pytest.mark.slow
def test_more_requests_than_the_queue_holds_are_answered_in_order(small):
    pairs = list(itertools.product(range(9), repeat=2))
    prompts = ["Count to 50.", *(f"What is {a} plus {b}?" for a, b in pairs)]
    count, *sums = (reply.text for reply in small.generate_all(prompts, GREEDY))
    assert count.endswith("49 50") and sums == [f"The sum is {a + b}." for a, b in pairs]


def test_an_error_comes_in_its_turn(small):
    requests = [Request(SUM, GREEDY, n=2), Request(SUM, Sampling(temperature=-1)), Request(SUM, GREEDY)]
    kinds = [type(reply).__name__ for reply in small.generate_all(requests, return_errors=True)]
    assert kinds == ["Reply", "Reply", "InvalidRequest", "Reply"]
    replies = small.generate_all(requests)
    assert [next(replies).text, next(replies).text] == ["The sum is 7."] * 2
    with pytest.raises(InvalidRequest, match=r"temperature[\s\S]*request 1,"):
        next(replies)
    with pytest.raises(InvalidRequest, match="For one, use generate"):
        small.generate_all(SUM)


def test_leaving_an_endless_supply_cancels_what_is_left(small):
    outcomes, long = [], Request(SUM, Sampling(max_tokens=1500, ignore_eos=True))
    small.observe(lambda report: outcomes.append(report.outcome))
    replies = small.generate_all(itertools.chain([Request(SUM, GREEDY)], itertools.repeat(long)))
    assert next(replies).text == "The sum is 7."
    replies.close()
    eventually(lambda: small.stats().running + small.stats().waiting == 0)
    assert "abort" in outcomes and len(outcomes) < 12


def test_embed_and_rerank(small):
    expected = np.load(RECORDED / "expected.npz")
    result, short = small.embed(iter(TEXTS), truncate=True), expected["bert"][0, :8]
    np.testing.assert_allclose(result.vectors, expected["bert"], atol=2e-5)
    np.testing.assert_allclose(small.embed(TEXTS[0], dimensions=8).vectors[0], short / np.linalg.norm(short), atol=2e-5)
    assert result.truncated == (7,) and small.embed([]).vectors.shape == (0, 40)
    ranking = small.rerank(QUERY, TEXTS, truncate=True)
    assert [index for index, _ in ranking.results] == list(np.argsort(-expected["bert-rerank"]))
    for wrong, message in ((TEXTS, r"input\[7\] has"), (["a", None], r"input\[1\] is NoneType"), ("\ud83d", "half")):
        with pytest.raises(InvalidRequest, match=message):
            small.embed(wrong)


def test_a_stopping_engine_refuses_them(small):
    small.drain()
    for call in (small.generate, small.embed):
        with pytest.raises(Overloaded, match="shutting down"):
            call(SUM)


def test_a_folder_is_known_by_its_own_name(tmp_path, monkeypatch):
    (cached := tmp_path / "models--acme--tiny" / "snapshots" / "0a1b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    names = [public_name(model) for model in ("acme/tiny", f"{tmp_path}/", ".", str(cached))]
    assert names == ["acme/tiny", tmp_path.name, tmp_path.name, "acme/tiny"]
