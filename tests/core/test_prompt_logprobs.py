"""The log-probabilities of a prompt's tokens against transformers', on every runner."""

from dataclasses import replace

import numpy as np
import pytest

from engine import RawPrompt, Request, Sampling
from engine.sampling.sampler import Logprobs, falling
from engine.sampling.scores import Shortlist
from tests.models.cases import CHATS, RECORDED, TAIL
from tests.models.driving import chat, engine_on, recorded
from tests.support.loading import load

SCORING = Sampling(max_tokens=1, prompt_logprobs=20)
EXACT = {"int8_activations": False, "prefill_chunk_size": 20}


def scored(engine, prompt, start=0):
    generation = engine.submit(Request(prompt, replace(SCORING, prompt_logprobs_start=start)))
    return generation.result()[0].prompt_logprobs, generation.cached_tokens


@pytest.mark.parametrize(("folder", "name", "case"), [("genai", "llama-tied", "text"), ("gemma3", "gemma3", "images")])
def test_genai_and_pictures(cache_dir, folder, name, case):
    ids, logits = (recorded(name)[f"{case}.{part}"] for part in ("ids", "logits"))
    expected = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[:-1]
    with engine_on(RECORDED / folder, cache_dir, {"cache_bucket": 16, "prefill_chunk_size": 20}) as engine:
        for start in (0, 0, len(ids) - TAIL + 1):
            tokens, _ = scored(engine, chat(CHATS[case]), start)
            assert [token.id for token in tokens] == ids[start:].tolist()
            for token, row in zip(tokens[1 - TAIL :], expected, strict=True):
                assert token.rank == 1 + np.count_nonzero(row > row[token.id])
                ours = [one.logprob for one in (token, *token.top)]
                np.testing.assert_allclose(ours, [row[token.id], *np.sort(row)[:-21:-1]], atol=1e-4)


@pytest.mark.parametrize("decoder", ["tuned", "published"])
def test_gemma_4_cold_and_from_the_cache(cache_dir, reference, decoder):
    case = reference["tool result, thinking"]
    prompt, length = RawPrompt((*case["prompt_ids"], *case["reply_ids"])), len(case["prompt_ids"])
    with load(cache_dir, decoder=decoder, config=EXACT | {"text": "cpu"}) as engine:
        for start, reused in [(0, 0), (0, 0), (length, length - 1)]:
            tokens, cached = scored(engine, prompt, start)
            assert (cached, tokens[0].logprob is None) == (reused, start == 0)
            for token, expected in zip(tokens[length - start :], case["top_logprobs"], strict=False):
                ours = {one.id: one.logprob for one in token.top}
                assert [ours[id] for id, _ in expected] == pytest.approx([value for _, value in expected], abs=1e-3)
                assert (token.logprob, token.rank) == (ours[token.id], 1)


def test_a_token_that_is_not_on_a_gpus_shortlist(pocket):
    logits = np.random.default_rng(0).normal(size=1024).astype(np.float32)
    ids, last = falling(logits, 32), int(logits.argmin())
    (choice,) = pocket._model.decoding.choices(Request(RawPrompt(""), SCORING), [], 1)
    token = choice.score(last, Shortlist(ids, logits[ids], np.logaddexp.reduce(logits), logits.copy))
    assert (token.logprob, token.rank) == (Logprobs(logits).of(last), 1024)
