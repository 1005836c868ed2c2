"""No client's body, reply or connection may take what the others need."""

import contextlib
import errno
import gc
import json
import os
import shutil
import socket
import ssl
import subprocess
import tempfile
import threading
import tracemalloc
from dataclasses import replace

import httpx
import pytest

from app.protocols.common import exchange, memory
from app.server.middleware import body
from engine import EngineConfig
from tests.media.makers import picture, saved, tones, uri, wav
from tests.protocols.samples import SUM, user
from tests.support.documents import PROSE, pdf, written
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
QUESTION = {"messages": user(SUM), "max_tokens": 1}
MB = 1 << 20


@pytest.fixture
def http(host):
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(httpx.Client(base_url=host(**settings), trust_env=False))


@contextlib.contextmanager
def uploading(client, path, length, sent, headers=""):
    with socket.create_connection((client.base_url.host, client.base_url.port), timeout=30) as connection:
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: a\r\n{headers}Content-Length: {length}\r\n\r\n".encode() + sent
        )
        yield connection


def showing(size):
    image = uri(saved(picture(), "JPEG") + bytes(size))
    return {"messages": user([{"type": "image_url", "image_url": image}]), "max_tokens": 1}


def test_large_bodies_share_a_budget_that_small_ones_never_wait_for(http, monkeypatch):
    monkeypatch.setattr(body, "ALL_LARGE_BYTES", 0)  # Then it is four times the largest body.
    client, large = http(max_body_mb=1), json.dumps(QUESTION).ljust(MB // 2)
    with contextlib.ExitStack() as stack:
        for _ in range(20):  # What is only announced takes nothing.
            stack.enter_context(uploading(client, CHAT, MB, b"{"))
        assert client.post(CHAT, content=large).status_code == 200
        # At most four of these fit, and the last to come is refused first.
        while (refusal := client.post(CHAT, content=large)).status_code == 200:
            stack.enter_context(uploading(client, CHAT, MB, bytes(MB - 1)))
        assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1") and "4 MiB" in refusal.text
        assert client.post(CHAT, json=QUESTION).status_code == 200
    eventually(lambda: client.post(CHAT, content=large).status_code == 200)


@pytest.mark.parametrize(
    ("path", "headers"), [(CHAT, ""), ("/v1/audio/translations", "Content-Type: multipart/form-data; boundary=b\r\n")]
)
def test_a_body_that_only_drips_is_given_up(http, monkeypatch, path, headers):
    monkeypatch.setattr(body, "PATIENCE_SECONDS", 0.1)
    start = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
    with uploading(http(), path, MB, start, headers) as connection:
        connection.settimeout(0.02)

        def answer():
            with contextlib.suppress(TimeoutError):
                return connection.recv(4096)
            connection.send(b"a")
            return b""

        assert eventually(answer, 30).startswith(b"HTTP/1.1 408")


def test_a_large_picture_takes_under_three_times_its_body(http):
    client, content = http(), json.dumps(showing(18 * MB)).encode()
    pieces = [content[at : at + MB] for at in range(0, len(content), MB)]
    tracemalloc.start()
    try:
        response = client.post(CHAT, content=iter(pieces))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert response.status_code == 200 and peak < 3 * len(content)


@pytest.mark.parametrize(
    "fault",
    [
        {"max_tokens": -1},
        {"max_completion_tokens": 9999, "max_tokens": None},
        {"max_tokens": "a"},
        {"guided_regex": "("},
        {},
        None,
    ],
    ids=str,
)
def test_a_body_is_freed_without_the_garbage_collector(http, logged, fault):
    """It is refused at each stage, answered, or left."""
    asked = showing(3 * MB)
    client, content = http(), json.dumps(asked | ({"max_tokens": 3000, "ignore_eos": True} if fault is None else fault))
    gc.disable()
    tracemalloc.start()
    try:
        with uploading(client, CHAT, len(content), content.encode()):
            eventually(logged if fault is not None else lambda: client.get("/health").json()["running"])
        eventually(lambda: tracemalloc.get_traced_memory()[0] < 3 * MB, 10)
    finally:
        tracemalloc.stop()
        gc.enable()


def test_too_many_log_probabilities_are_refused_before_they_are_computed(server):
    def steps():
        return [line for line in server.http.get("/metrics").text.splitlines() if "completion_tokens_total " in line]

    asked = {"prompt": [300] * 4000, "echo": True, "logprobs": 20, "prompt_logprobs": 20, "n": 16, "max_tokens": 1}
    batch = {"input_ids": [[300] * 4000] * 13, "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 20}
    for path, fields in [("/v1/completions", asked), ("/generate", batch | {"sampling_params": {"max_new_tokens": 0}})]:
        before, response = steps(), server.http.post(path, json=fields)
        assert response.status_code == 413 and "1,048,576 log-probabilities" in response.text
        assert steps() == before


def test_a_whole_reply_counts_its_log_probabilities_and_a_stream_holds_none(http, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_LOGPROBS", 100)
    monkeypatch.setattr(exchange, "_INLINE_LOGPROBS", 50)
    client = http()
    asked = {"messages": user("Count to 50."), "max_tokens": 9, "logprobs": True, "top_logprobs": 20, "temperature": 0}
    assert client.post(CHAT, json=asked).status_code == 413
    assert client.post(CHAT, json=asked | {"stream": True}).text.count('"logprob":') == 9 * 21


def test_metadata_past_the_limit_on_settings_evicts_nobody(server):
    first = server.http.post("/v1/responses", json={"input": SUM, "max_output_tokens": 1}).json()["id"]
    for settings in (
        {"metadata": {"a": "b" * 9 * MB}},
        {"metadata": {"a" * 9 * MB: "b"}},
        {"instructions": "é" * 9 * MB},
    ):
        response = server.http.post("/v1/responses", json={"input": SUM} | settings)
        assert response.status_code == 413 and "the limit is 8 MiB" in response.text
    assert server.http.get(f"/v1/responses/{first}").status_code == 200


def test_what_a_value_holds_is_what_python_allocated_for_it():
    text = json.dumps([{"type": "text", "text": f"🙂 {number}" * 9, f"key {number}": []} for number in range(2000)])
    gc.collect()
    tracemalloc.start()
    value = json.loads(text)
    allocated = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert memory.held_bytes(value) == pytest.approx(allocated, rel=0.05)


@pytest.mark.slow
def test_a_full_temporary_folder_is_named_and_stops_no_pdf(http, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    monkeypatch.setattr("engine.media.fetch.Fetcher.fetch", lambda self, url, into, lease: into.write(bytes(3 * MB)))
    client, picture_url = http(), {"type": "image_url", "image_url": "http://media.test/a.jpg"}
    for response in (
        client.post("/v1/audio/transcriptions", files={"file": wav(tones(300, seconds=40))}),
        client.post(CHAT, json={"messages": user([picture_url])}),
    ):
        assert response.status_code == 503 and "No space left" in response.text and "TMPDIR" in response.text
    document = {"type": "file", "file": {"file_data": uri(pdf(written(PROSE), trailer="/Full 1"))}}
    assert client.post(CHAT, json=QUESTION | {"messages": user([document])}, timeout=60).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_hung_up_on_without_an_error(pocket, http, monkeypatch, caplog, logged, stream):
    monkeypatch.setattr(pocket, "options", replace(pocket.options, config=EngineConfig(stalled_client_seconds=0.1)))
    monkeypatch.setattr(memory, "MAX_SETTINGS_BYTES", 32 * MB)
    echoed = json.dumps({"input": SUM, "store": False, "stream": stream, "metadata": {"a": "b" * 16 * MB}}).encode()
    with uploading(http(), "/v1/responses", len(echoed), echoed) as connection:
        eventually(logged, 30)
        received = 0
        with contextlib.suppress(ConnectionResetError):
            while data := connection.recv(MB):  # It would time out on a socket that was left open.
                received += len(data)
    assert 0 < received < 16 * MB
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="Install openssl.")
def test_replies_pass_over_tls_and_a_client_may_leave(host, tmp_path, logged, caplog):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    url = host({"ssl_keyfile": key, "ssl_certfile": certificate}).replace("http", "https")
    with httpx.Client(verify=ssl.create_default_context(cafile=certificate), trust_env=False) as client:
        assert client.post(url + CHAT, json=QUESTION | {"stream": True}).text.endswith("[DONE]\n\n")
        long = client.post(f"{url}/v1/responses", json={"input": SUM, "store": False, "metadata": {"a": "b" * MB}})
        assert len(long.json()["metadata"]["a"]) == MB
        with pytest.raises(httpx.ReadTimeout):
            endless = QUESTION | {"max_tokens": 1500, "n": 8, "ignore_eos": True}
            client.post(url + CHAT, json=endless, timeout=httpx.Timeout(10, read=0.2))
    eventually(lambda: any(f"{CHAT} 499" in line for line in logged()))
    assert "AttributeError" not in caplog.text


def test_counting_tokens_holds_up_no_chat_and_stops_with_its_client(pocket, http, monkeypatch, logged):
    begun, go_on, client = [], threading.Event(), http()
    monkeypatch.setattr(pocket, "encode", lambda text: begun.append(text) or [go_on.wait(30)])
    content = json.dumps({"prompt": "a", "add_special_tokens": False}).encode()
    with contextlib.ExitStack() as stack:
        for _ in range(10):
            stack.enter_context(uploading(client, "/tokenize", len(content), content))
        eventually(lambda: len(begun) == 2)
        assert client.post(CHAT, json=QUESTION).status_code == 200
    eventually(lambda: len(logged()) == 11)
    client.get("/health")  # The loop has then passed the cancellations on.
    go_on.set()
    assert client.post("/detokenize", json={"tokens": []}).status_code == 200 and len(begun) == 2


@pytest.mark.slow
def test_an_idle_connection_outlasts_the_five_seconds_that_clients_keep_one(server):
    with uploading(server.http, "/detokenize", 14, b'{"tokens": []}') as connection:
        answer = b""
        while b'"prompt"' not in answer:
            answer += connection.recv(4096)
        connection.settimeout(5.5)
        with pytest.raises(TimeoutError):
            connection.recv(1)
