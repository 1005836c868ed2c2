"""What happens between a client and its generations, over a real socket, with the engine's side played by hand."""

import asyncio
import contextlib
import json
import queue
import socket
import threading

import anthropic
import httpx
import ollama
import openai
import pytest
import uvicorn

from app import create_app
from app.protocols.common import streaming
from app.settings import Settings
from engine import Delta, EngineConfig, Finished, Generation, GenerationFailed, Overloaded, TooLarge
from tests.protocols.samples import SUM, events, user
from tests.support.waiting import eventually

BODIES = {
    "/v1/chat/completions": {"messages": user(SUM)},
    "/v1/completions": {"prompt": SUM},
    "/v1/responses": {"input": SUM},
    "/generate": {"text": SUM},
    "/v1/messages": {"messages": user(SUM), "max_tokens": 9},
    "/api/chat": {"messages": user(SUM)},
}


class Puppet:
    """An engine whose `script` coroutine decides what happens to each generation."""

    def __init__(self, real):
        self._real, self.script, self.generations = real, None, queue.Queue()

    def __getattr__(self, name):
        return getattr(self._real, name)

    async def asubmit(self, request):
        generation = Generation(request.id, 5, (), lambda: None)
        self.generations.put(generation)
        await self.script(generation)
        return generation


@pytest.fixture(scope="module")
def running(pocket):
    engine = Puppet(pocket)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        engine.address = listener.getsockname()
        engine.url = "http://{}:{}".format(*engine.address)
        engine.app = create_app(Settings(), engine)
        server = uvicorn.Server(uvicorn.Config(engine.app, log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        with httpx.Client(base_url=engine.url, trust_env=False, timeout=30) as engine.http:
            yield engine
        server.should_exit = True
        thread.join()


@pytest.fixture
def puppet(running):
    running.generations = queue.Queue()
    return running


@contextlib.contextmanager
def visit(address, path, body):
    """Sends a request, and hangs up on leaving."""
    content = json.dumps(body).encode()
    with socket.create_connection(address) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content)
        yield


def emitting(*script, error=None):
    async def play(generation):
        generation.put(script, last=bool(script) and isinstance(script[-1], Finished), error=error)

    return play


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("script", [(), (Delta(0, "The"),)], ids=["waiting", "running"])
def test_a_client_that_leaves_cancels_its_generation(puppet, path, stream, script):
    puppet.script = emitting(*script)
    with visit(puppet.address, path, BODIES[path] | {"stream": stream}):
        generation = puppet.generations.get(timeout=20)
        eventually(lambda: not generation.backlog)
        assert not generation.cancelled
    eventually(lambda: generation.cancelled)


def test_a_client_that_leaves_interrupts_the_preparation_and_the_rest_of_its_batch(puppet):
    interrupted = threading.Event()

    async def second_prompt_hangs(generation):
        if generation.id.endswith("-1"):
            try:
                await asyncio.Event().wait()
            finally:
                interrupted.set()

    puppet.script = second_prompt_hangs
    with visit(puppet.address, "/generate", {"text": ["a", "b"]}):
        admitted, _ = (puppet.generations.get(timeout=20) for _ in range(2))
    eventually(lambda: interrupted.is_set() and admitted.cancelled)


def test_a_failure_in_a_batch_cancels_the_rest(puppet):
    async def second_prompt_fails(generation):
        if generation.id.endswith("-1"):
            generation.put((), error=GenerationFailed("It broke."))

    puppet.script = second_prompt_fails
    response = puppet.http.post("/v1/completions", json={"prompt": ["a", "b"]})
    assert (response.status_code, response.json()["error"]["message"]) == (500, "It broke.")
    eventually(lambda: puppet.generations.queue[0].cancelled)


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize(("error", "status"), [(Overloaded("No room."), 503), (TooLarge("No room."), 413)])
def test_a_refusal_is_a_status_even_for_a_stream(puppet, path, error, status):
    async def refuse(_):
        raise error

    puppet.script = refuse
    response = puppet.http.post(path, json=BODIES[path] | {"stream": True})
    assert (response.status_code, "retry-after" in response.headers) == (status, status == 503)
    assert "No room." in str(response.json()["error"])


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_failure_in_a_stream_makes_each_client_raise(puppet):
    puppet.script = emitting(Delta(0, "The"), error=GenerationFailed("It broke."))
    client = openai.OpenAI(base_url=f"{puppet.url}/v1", api_key="-")
    messages = anthropic.Anthropic(base_url=puppet.url, api_key="-").messages
    for error, stream in [
        (openai.APIError, client.chat.completions.create(model="m", messages=user(SUM), stream=True)),
        (openai.APIError, client.completions.create(model="m", prompt=SUM, stream=True)),
        (openai.APIError, client.responses.create(model="m", input=SUM, stream=True)),
        (anthropic.APIStatusError, messages.create(model="m", messages=user(SUM), max_tokens=9, stream=True)),
        (ollama.ResponseError, ollama.Client(puppet.url).chat("m", user(SUM), stream=True)),
    ]:
        next(stream)
        with pytest.raises(error, match="It broke"):
            list(stream)
    begun, failed = events(puppet.http.post("/generate", json={"text": SUM, "stream": True}))
    assert (begun["text"], failed["error"]["message"]) == ("The", "It broke.")


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_notices_go_in_a_header_and_no_text_breaks_a_line(puppet, path, stream):
    async def with_notice(generation):
        generation.notices = ("The soundtrack was left out.",)
        generation.put([Delta(0, "a\u2028b\x85c\nd"), Finished(0, "stop", 1)], last=True)

    puppet.script = with_notice
    response = puppet.http.post(path, json=BODIES[path] | {"stream": stream})
    assert response.headers["x-gemma-notice"] == "The soundtrack was left out."
    assert not stream or "a\\u2028b\\u0085c\\nd" in response.text


def test_an_aborted_reply_never_passes_for_a_whole_one(puppet):
    puppet.script = emitting(Delta(0, "The"), Finished(0, "abort", 1))
    replies = {path: puppet.http.post(path, json=body | {"stream": False}).json() for path, body in BODIES.items()}
    assert replies["/v1/chat/completions"]["choices"][0]["finish_reason"] == "abort"
    assert replies["/v1/responses"]["status"] == "cancelled"
    assert "aborted" in replies["/v1/messages"]["error"]["message"]
    assert replies["/api/chat"]["done_reason"] == "abort"


def test_a_client_that_stops_reading_is_dropped(puppet, monkeypatch):
    monkeypatch.setattr(puppet.app.state.models, "config", EngineConfig(stalled_client_seconds=0.1))
    puppet.script = emitting(*[Delta(0, "x" * 100_000)] * 1000)
    with visit(puppet.address, "/api/chat", BODIES["/api/chat"]):
        generation = puppet.generations.get(timeout=20)
        eventually(lambda: generation.cancelled)
    assert generation.backlog > 500  # The rest was never copied into the socket's buffer.


def test_a_silent_stream_gets_keep_alives(puppet, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0.01)
    puppet.script = emitting()
    with puppet.http.stream("POST", "/v1/chat/completions", json={"messages": user(SUM), "stream": True}) as response:
        assert next(response.iter_lines()).startswith(":")
        assert (response.headers["cache-control"], response.headers["x-accel-buffering"]) == ("no-store", "no")


def test_no_keep_alive_falls_inside_a_large_event(puppet, monkeypatch):
    monkeypatch.setattr(streaming, "KEEP_ALIVE_SECONDS", 0)
    text = "x" * 20_000_000  # More than the socket takes at once.
    puppet.script = emitting(Delta(0, text), Finished(0, "stop", 1))
    response = puppet.http.post("/v1/chat/completions", json={"messages": user(SUM), "stream": True})
    chunks = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    assert [len(chunk["choices"][0]["delta"].get("content", "")) for chunk in chunks] == [0, len(text), 0]


@pytest.mark.parametrize("stream", [False, True])
def test_the_real_engine_stops_for_a_client_that_leaves(server, stream):
    def aborted():
        lines = server.http.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if 'gemma_requests_total{outcome="abort"' in line)

    before, address = aborted(), ("127.0.0.1", httpx.URL(server.url).port)
    with visit(address, "/v1/chat/completions", {"messages": user(SUM), "ignore_eos": True, "stream": stream}):
        eventually(lambda: server.http.get("/health").json()["running"])
    eventually(lambda: aborted() == before + 1)
