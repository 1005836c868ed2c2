"""Batching, caching and overload over a real socket."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.media.makers import picture, saved, uri
from tests.protocols.samples import BLUE, COLOR, RED, TONES, TOOL, WEATHER, user
from tests.support.server import serve

pytestmark = pytest.mark.slow
COUNT = " ".join(map(str, range(1, 51)))
SYSTEM = {"role": "system", "content": "Be brief. " * 30}


@pytest.fixture(scope="module")
def small():
    """Chunks so small that every prompt takes several."""
    with serve({"prefill_chunk_size": 16, "max_running": 12, "max_waiting": 20}) as server:
        yield server


@pytest.fixture
def ask(small):
    def ask(messages, **fields):
        return client.chat.completions.create(model="any", messages=messages, temperature=0, extra_body=fields)

    assert small.http.post("/flush_cache").status_code == 200
    with openai.OpenAI(base_url=f"{small.url}/v1", api_key="none", max_retries=0) as client:
        yield ask


def text(reply):
    return reply.choices[0].message.content


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def looking(image, question=COLOR):
    return user([{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}])


def test_32_mixed_requests_at_once_each_get_their_lone_answer_cold_and_warm(ask, small):
    hearing = user(
        [
            {"type": "input_audio", "input_audio": {"data": TONES, "format": "wav"}},
            {"type": "text", "text": "What do you hear?"},
        ]
    )
    cases = [(user(f"What is {n} plus 4?"), {"enable_thinking": n % 2 == 0}, f"The sum is {n + 4}.") for n in range(10)]
    for name in ("Ada", "Boris", "Chen", "Dana"):
        history = [*user(f"My name is {name}."), {"role": "assistant", "content": f"Hello, {name}."}]
        cases += [
            (history + user("What is my name?"), {}, f"Your name is {name}."),
            (user("Count to 50."), {}, COUNT),
            (user("Say hello in Japanese."), {}, "こんにちは 🙂"),
            (hearing, {}, "low high"),
        ]
    cases += [(looking(image), {}, color) for image, color in [(RED, "red"), (BLUE, "blue")] * 3]
    assert len(cases) == 32

    def outcome(case):
        reply = ask(case[0], logprobs=True, **case[1])
        return text(reply), [token.token for token in reply.choices[0].logprobs.content], cached(reply)

    lone = [outcome(case)[:2] for case in cases]
    assert [answer for answer, _ in lone] == [case[2] for case in cases]
    small.http.post("/flush_cache")
    with ThreadPoolExecutor(32) as pool:
        cold, warm = list(pool.map(outcome, cases)), list(pool.map(outcome, cases))
    assert [result[:2] for result in cold] == [result[:2] for result in warm] == lone
    assert min(result[2] for result in warm) > 10


def test_the_next_turn_and_a_regenerated_answer_hit_the_cache(ask):
    first = ask(user("Count to 50."))
    second = ask([*user("Count to 50."), {"role": "assistant", "content": COUNT}, *user("What is 1 plus 1?")])
    assert (cached(first), cached(second)) == (0, first.usage.total_tokens - 1)
    again = ask(user("Count to 50."))
    assert (text(again), cached(again)) == (COUNT, first.usage.prompt_tokens - 1)


def test_the_next_turn_hits_although_the_thought_is_dropped(ask):
    first = ask([SYSTEM, *user("Count to 50.")], enable_thinking=True)
    history = [SYSTEM, *user("Count to 50."), first.choices[0].message.model_dump(exclude_none=True)]
    assert cached(ask(history + user("What is 1 plus 1?"), enable_thinking=True)) == first.usage.prompt_tokens


@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop_hits(ask, thinking):
    first = ask(user(WEATHER), tools=[TOOL], enable_thinking=thinking)
    call = first.choices[0].message
    result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "sunny"}
    second = ask([*user(WEATHER), call.model_dump(exclude_none=True), result], tools=[TOOL], enable_thinking=thinking)
    assert text(second) == "It is sunny in Lima."
    assert cached(second) >= (first.usage.prompt_tokens if thinking else first.usage.total_tokens - 1)


def test_chats_behind_one_system_prompt_share_it(ask, small):
    system_tokens = small.http.post("/tokenize", json={"prompt": SYSTEM["content"]}).json()["count"]
    ask([SYSTEM, *user("Say hello in Japanese. " * 20)], max_tokens=1)
    assert cached(ask([SYSTEM, *user("What is 1 plus 1?")], max_tokens=1)) >= system_tokens


def test_images_of_one_size_are_never_confused(ask):
    colors = ["red", "blue", "red"]
    replies = [ask(looking(uri(saved(picture(color))))) for color in colors]
    assert [text(reply) for reply in replies] == colors
    assert cached(replies[1]) < 10 and cached(replies[2]) == replies[2].usage.prompt_tokens - 1
    assert cached(ask(looking(uri(saved(picture("red")))), visual_token_budget=70)) < 10


def test_choices_share_one_prompt(ask):
    reply = ask(user("What is 2 plus 3?"), n=3)
    assert [(c.index, c.message.content) for c in reply.choices] == [(index, "The sum is 5.") for index in range(3)]


def test_past_the_queue_comes_503_and_leaving_frees_it_all(ask, small):
    body = {"messages": user("Count to 50."), "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as streams:
        for _ in range(32):
            assert (
                streams.enter_context(small.http.stream("POST", "/v1/chat/completions", json=body)).status_code == 200
            )
        refused = small.http.post("/v1/chat/completions", json=body)
        assert (refused.status_code, refused.headers["content-type"]) == (503, "application/json")
        assert int(refused.headers["retry-after"]) > 0
        health = small.http.get("/health").json()
        assert health["running"] + health["waiting"] == 32
    while (health := small.http.get("/health").json())["running"] + health["waiting"]:
        time.sleep(0.01)
    assert 'gemma_requests_total{outcome="abort"} 32.0' in small.http.get("/metrics").text
    assert text(ask(user("Count to 50."))) == COUNT


def test_a_prompt_past_the_context_is_refused_with_the_numbers(ask):
    with pytest.raises(openai.BadRequestError, match=r"prompt has \d{4} tokens.*holds 4096"):
        ask(user("1 " * 2500))
