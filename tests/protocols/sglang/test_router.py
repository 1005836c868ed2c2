"""Two replicas behind vllm-router. Opt in by setting VLLM_ROUTER to its executable."""

import contextlib
import os
import subprocess
import time

import httpx
import openai
import pytest

from tests.protocols.samples import COLOR, RED_URI, SUM, TONES, turn, user
from tests.support.server import free_port, serve

NEEDS = "Install vllm-router, and set VLLM_ROUTER as docs/development/testing.md says."
pytestmark = pytest.mark.skipif("VLLM_ROUTER" not in os.environ, reason=NEEDS)


@pytest.fixture(scope="module")
def replicas():
    with serve() as one, serve() as other:
        yield one, other


@pytest.fixture(scope="module")
def router(replicas):
    port = free_port()
    command = [os.environ["VLLM_ROUTER"], "--policy", "cache_aware", "--worker-urls", *(it.url for it in replicas)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--cb-failure-threshold", "2"]
    command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())]
    with subprocess.Popen(command) as process, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
        try:
            while True:
                assert process.poll() is None
                with contextlib.suppress(httpx.TransportError):
                    if http.get("/health").is_success:
                        break
                time.sleep(0.1)
            yield http
        finally:
            process.kill()


@pytest.fixture(scope="module")
def ask(router):
    client = openai.OpenAI(base_url=str(router.base_url.join("/v1")), api_key="-", max_retries=0)
    return lambda messages, **fields: client.chat.completions.create(
        model="any", messages=messages, temperature=0, **fields
    )


def served_by(replicas, reply):
    time.sleep(0.1)  # A request is logged after its reply has been sent.
    [index] = [at for at, replica in enumerate(replicas) if reply.id.removeprefix("chatcmpl-") in replica.log]
    return index


def test_a_chats_turns_stay_on_one_replica(replicas, ask):
    # The router compares how prompts begin, so the two chats begin differently.
    chats = {name: [{"role": "system", "content": f"{name} " * 60}] for name in ("Ada", "Boris")}
    replies = {name: [] for name in chats}

    def say(name, words):
        chats[name] += user(words)
        replies[name].append(ask(chats[name], max_tokens=10))
        chats[name].append({"role": "assistant", "content": replies[name][-1].choices[0].message.content})

    say("Ada", "Hello.")
    # A new chat goes to the least busy replica, so keep Ada's busy. Her own turns must still go there.
    with ask(chats["Ada"][:2], stream=True, n=4, extra_body={"ignore_eos": True}) as busy:
        next(busy)
        say("Boris", "Hello.")
        say("Ada", SUM)
    for name in ("Boris", "Ada", "Boris"):
        say(name, "What is my name?")
    homes = [{served_by(replicas, reply) for reply in turns} for turns in replies.values()]
    assert homes in ([{0}, {1}], [{1}, {0}])
    assert all(
        reply.usage.prompt_tokens_details.cached_tokens > 60 for turns in replies.values() for reply in turns[1:]
    )


def test_streams_media_and_thinking_pass_through(ask, router):
    chunks = list(ask(user(SUM), stream=True, extra_body={"chat_template_kwargs": {"enable_thinking": True}}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The sum is 7."
    assert "".join(getattr(chunk.choices[0].delta, "reasoning", "") for chunk in chunks) == "Add 3 and 4."
    image = {"type": "image_url", "image_url": {"url": RED_URI}}
    audio = {"type": "input_audio", "input_audio": {"data": TONES, "format": "wav"}}
    for part, answer in ((image, "red"), (audio, "low high")):
        assert ask(user([part, {"type": "text", "text": COLOR}])).choices[0].message.content == answer
    reply = router.post("/generate", json={"text": turn(SUM), "sampling_params": {"temperature": 0}})
    assert reply.json()["text"] == "The sum is 7."


def test_requests_go_on_after_a_chats_replica_has_stopped(replicas, ask):
    first = ask(user(SUM))
    home = replicas[served_by(replicas, first)].process
    home.terminate()
    home.wait()
    assert [ask(user(SUM)).choices[0].message.content for _ in range(20)] == ["The sum is 7."] * 20
