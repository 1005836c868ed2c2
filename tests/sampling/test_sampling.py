import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import GenerationFailed, Guide, InvalidRequest, RawPrompt, Request, Sampling, Tool
from engine.core.decoding import Decoding
from engine.sampling.sampler import Sampler, largest
from engine.sampling.settings import read_defaults, with_defaults
from tests.support.text import DECODING, FORMAT, GENERATION_CONFIG, TOKENIZER, ask, start

SIZE = TOKENIZER.size


def intended(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The definitions, the slow way."""
    chances = np.exp(logits.astype(np.float64) / temperature)
    order = np.argsort(-chances)
    chances[order[top_k or len(order) :]] = 0
    chances /= chances.sum()
    chances[order[np.cumsum(chances[order]) - chances[order] >= top_p]] = 0
    chances[chances < min_p * chances.max()] = 0
    return chances / chances.sum()


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5, "top_k": 5},
        {"temperature": 1.0, "top_k": 20, "top_p": 0.8},
        {"temperature": 1.0, "top_k": 20, "min_p": 0.2},
        {"temperature": 2.0, "top_k": 200, "top_p": 0.7},
        {"temperature": 1.5, "top_p": 0.6},
        {"temperature": 1.0, "min_p": 0.2},
        {"temperature": 2.0, "top_p": 0.9, "min_p": 0.3},
    ],
)
def test_frequencies_match_the_intended_distribution(settings):
    random, draws = np.random.default_rng(0), 4000
    logits = random.normal(size=3001).astype(np.float32)
    logits[[*random.choice(3000, 11, replace=False), 3000]] = np.linspace(6, 9, 12)
    sampler = Sampler(Sampling(seed=1, **settings), [], 0, logits.size)
    seen = np.bincount([sampler.draw(logits.copy()) for _ in range(draws)], minlength=logits.size)
    expected = intended(logits, **settings) * draws
    assert not seen[expected == 0].any()
    rare = expected < 10
    seen, expected = np.append(seen[~rare], seen[rare].sum()), np.append(expected[~rare], expected[rare].sum())
    assert (abs(seen - expected) <= 4 * np.sqrt(expected)).all()


@given(st.integers(1, 5000), st.integers(1, 70), st.sampled_from([1, 3, 10**6]))
def test_largest_equals_a_full_sort_even_with_ties(size, count, levels):
    values, count = np.random.default_rng(size).integers(levels, size=size).astype(np.float32), min(count, size)
    places = largest(values, count)
    assert len(set(places)) == count
    assert sorted(values[places]) == sorted(values)[-count:]


def test_a_seed_repeats_whatever_the_neighbors_draw():
    def run(choice, neighbor=None):
        flat = np.zeros(SIZE, np.float32)
        tokens = []
        for _ in range(20):
            tokens.append(choice.advance(flat.copy())[0])
            if neighbor:
                neighbor.advance(flat.copy())
        return tokens

    settings = {"top_k": 0, "ignore_eos": True}
    first, second = start(n=2, seed=-7, **settings)
    alone = run(start(seed=-7, **settings)[0])
    assert run(first, start(**settings)[0]) == alone
    assert run(second) != alone != run(start(seed=8, **settings)[0])


def test_penalties_and_bias():
    settings = Sampling(presence_penalty=0.5, frequency_penalty=0.25, repetition_penalty=2, logit_bias={4: -3})
    sampler = Sampler(settings, [0, 1], 0, 6)
    for token in (2, 2, 3):
        sampler.record(token)
    logits = np.array([4, -4, 4, 4, 4, 4], np.float32)
    sampler.adjust(logits)
    assert logits.tolist() == [2, -8, 2 - 0.5 - 0.5, 2 - 0.5 - 0.25, 1, 4]


def test_logprobs_are_the_models_own():
    logits = np.full(SIZE, -np.inf, np.float32)
    logits[[300, 301, 302]] = np.log([0.2, 0.7, 0.1]) + 5
    [choice] = start(temperature=0.3, logprobs=4, logit_bias={302: 100})
    [token] = choice.advance(logits)[1][0].tokens
    assert (token.id, token.logprob) == (302, pytest.approx(math.log(0.1), abs=1e-5))
    assert [top.id for top in token.top[:3]] == [301, 300, 302]
    assert [top.logprob for top in token.top] == pytest.approx([*np.log([0.7, 0.2, 0.1]), -9999], abs=1e-5)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0},
        {"top_k": 0},
        {"top_k": 3},
        {"logprobs": 1},
        {"guide": Guide("regex", "a")},
        {"prompt": ask(tools=(Tool("f"),), tool_choice="required")},
    ],
)
def test_non_finite_logits_fail_the_request(bad, options):
    logits = np.zeros(SIZE, np.float32)
    logits[700] = bad
    with pytest.raises(GenerationFailed, match="not finite"):
        start(**options)[0].advance(logits)


def test_padding_past_the_vocabulary_is_never_chosen():
    decoding = Decoding(TOKENIZER, FORMAT, GENERATION_CONFIG, SIZE + 64)
    [choice] = decoding.choices(Request(RawPrompt(""), Sampling(temperature=0)), [], 1)
    assert choice.advance(np.arange(SIZE + 64, dtype=np.float32))[0] == SIZE - 1


def test_defaults_come_from_the_generation_config():
    assert (DECODING.defaults.temperature, DECODING.defaults.top_k, DECODING.defaults.top_p) == (1.0, 64, 0.95)
    greedy = read_defaults({"eos_token_id": 2})
    assert with_defaults(Request(ask()), greedy).temperature == 0
    assert with_defaults(Request(ask(), Sampling(top_p=0.9)), greedy).temperature == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("temperature", value) for value in (-0.1, 2.1, math.nan, math.inf)],
        ("top_p", 1.1),
        ("top_k", -2),
        ("top_k", 1.5),
        ("min_p", -1),
        ("presence_penalty", 3),
        ("frequency_penalty", math.nan),
        ("repetition_penalty", 0),
        ("logit_bias", {SIZE: 1}),
        ("logit_bias", {1: math.inf}),
        ("seed", 2**64),
        ("stop", ("a",) * 65),
        ("stop_token_ids", (-1,)),
        ("max_tokens", 0),
        ("min_tokens", 11),
        ("logprobs", 21),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(name, value):
    with pytest.raises(InvalidRequest, match=name) as caught:
        start(**{"max_tokens": 10, name: value})
    assert caught.value.param == name
