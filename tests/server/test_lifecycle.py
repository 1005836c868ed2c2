"""Start-up and shutdown, in real processes under plain uvicorn."""

import json
import signal
import socket
import sys
import time
from urllib.parse import urlsplit

import httpx
import pytest
from websockets import ConnectionClosed
from websockets.sync.client import connect

from tests.support.server import launch, serve
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow
CHAT = "/v1/chat/completions"
TEXT_ONLY = {"GEMMA_ENABLE_VISION": "0", "GEMMA_ENABLE_AUDIO": "0"}
posix = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGTERM")


def counting(tokens, **fields):
    messages = [{"role": "user", "content": "Count to 50."}]
    return {"messages": messages, "stream": True, "ignore_eos": True, "max_tokens": tokens, **fields}


def open_request(server, body, length=None):
    """A client that sends this much and never reads."""
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    client.connect(("127.0.0.1", urlsplit(server.url).port))
    client.sendall(
        f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(body)}\r\n\r\n{body}".encode()
    )
    return client


def assert_clean_exit(server):
    assert server.process.wait(60) == 0
    assert "Application shutdown complete" in server.log
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"GEMMA_ENABLE_AUDIO": "maybe"}, "GEMMA_ENABLE_AUDIO is 'maybe'"),
        ({"GEMMA_MODEL": "nobody/nothing", "HF_HUB_OFFLINE": "1"}, "nobody/nothing"),
    ],
)
def test_a_failed_start_is_one_plain_message(arguments, message):
    with launch(**arguments) as server:
        assert server.process.wait(120) != 0
        complaint, _ = [line for line in server.log.splitlines() if line.startswith("ERROR")]
        assert message in complaint
        assert "Traceback" not in server.log
        assert "running on" not in server.log


@posix
def test_sigterm_ends_a_start_that_is_stuck_in_a_download():
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        silent_hub.settimeout(120)
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_OFFLINE": "0", "NO_PROXY": "*"}
        with launch(GEMMA_MODEL="nobody/nothing", no_proxy="*", **hub) as server, silent_hub.accept()[0]:
            server.process.terminate()
            assert server.process.wait(60) == 128 + signal.SIGTERM
            assert "Traceback" not in server.log


@posix
def test_sigterm_lets_a_running_request_finish_and_refuses_a_new_one():
    late_body = json.dumps(counting(5))
    with (
        serve({"shutdown_seconds": 200}, **TEXT_ONLY) as server,
        open_request(server, late_body[:-1], len(late_body)) as late,
        connect(server.url.replace("http", "ws") + "/v1/realtime", proxy=None) as session,
        server.http.stream("POST", CHAT, json=counting(1500, stream_options={"include_usage": True})) as response,
    ):
        lines = filter(None, response.iter_lines())
        next(lines)
        server.process.terminate()
        eventually(lambda: "Running requests have 200 s" in server.log)
        late.sendall(late_body[-1:].encode())
        assert late.recv(12) == b"HTTP/1.1 503"
        with pytest.raises(ConnectionClosed, match="received 1012"):
            list(session)

        *_, last, done = lines
        assert (json.loads(last[6:])["usage"]["completion_tokens"], done) == (1500, "data: [DONE]")
        assert_clean_exit(server)
        with pytest.raises(httpx.ConnectError):
            server.http.get("/health")


@posix
def test_stalled_clients_and_a_stalled_url_cannot_hold_the_exit_up():
    flood = counting(4000, n=4, logprobs=True, top_logprobs=20)  # Tens of megabytes: more than the socket buffers.
    with (
        serve({"shutdown_seconds": 0}, GEMMA_ENABLE_AUDIO="0", GEMMA_ALLOW_PRIVATE_URLS="1") as server,
        socket.create_server(("127.0.0.1", 0)) as silent_site,
        open_request(server, json.dumps(flood)),
        open_request(server, "{", length=100),
    ):

        def steps():
            return server.http.get("/metrics").text.partition("\ngemma_steps_total ")[2].split()[0]

        def stalled():
            before = steps()
            time.sleep(0.3)
            return float(before) > 200 and before == steps()

        eventually(stalled)
        assert "gemma_requests_total{" not in server.http.get("/metrics").text  # It is paused, not finished.
        image = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{silent_site.getsockname()[1]}/"}}
        with (
            open_request(server, json.dumps({"messages": [{"role": "user", "content": [image]}]})),
            silent_site.accept()[0],
            server.http.stream("POST", CHAT, json=counting(4000, n=4)) as response,
        ):
            lines = filter(None, response.iter_lines())
            next(lines)
            server.process.terminate()
            *_, last, _ = lines
            assert "error" in json.loads(last[6:])  # A client that does read is told.
            assert_clean_exit(server)
        assert "Exiting without waiting" not in server.log  # The fetch was canceled.
