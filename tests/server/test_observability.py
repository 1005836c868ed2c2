import base64
import json
from dataclasses import replace

import httpx
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from websockets.sync.client import connect

from app import create_app
from app.settings import Settings
from tests.support.paths import POCKET
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


def test_health_describes_the_engine(server):
    health = server.http.get("/health").json()
    assert health.keys() == {"status", "model", "loaded", "decoder", "kernels", "components", "running", "waiting"}
    assert (health["status"], health["decoder"]) == ("ok", "tuned")
    assert health["components"].keys() == {"embed_tokens", "decoder", "vision_encoder", "audio_encoder"}
    assert health["components"]["decoder"] in (
        {"device": "cpu", "backend": "cpu", "precision": "q4"},
        {"device": "gpu", "backend": "cuda", "precision": "q4f16"},
    )
    assert "vision_encoder" in server.log  # The engine's own lines are shown.


def test_health_fails_with_the_engine(pocket, monkeypatch):
    dead = replace(pocket.stats(), healthy=False)
    monkeypatch.setattr(pocket, "stats", lambda: dead)
    with TestClient(create_app(Settings(), pocket)) as client:
        response = client.get("/health")
        assert (response.status_code, response.json()["status"]) == (503, "error")
        assert client.head("/health").status_code == 503
        assert "gemma_healthy 0.0" in client.get("/metrics").text


def test_a_request_gets_one_line_that_holds_none_of_its_content(server):
    picture = base64.b64encode((POCKET / "media" / "red-top.png").read_bytes()).decode()
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": "zebra-prompt"}]
    headers = {"authorization": "Bearer zebra-key", "x-request-id": "proxy-7"}
    before = len(server.log)
    response = server.http.post(f"{CHAT}?key=zebra", json=asking(content), headers=headers)
    request_id, usage = response.headers["x-request-id"], response.json()["usage"]
    odd_id = server.http.get("/a%0AINFO:%1B[2J", headers={"x-request-id": "a b"}).headers["x-request-id"]
    eventually(lambda: odd_id in server.log)

    log = server.log[before:]
    (line,) = [line for line in log.splitlines() if request_id in line]
    assert f"POST {CHAT} 200 " in line
    assert all(f" {name}={usage[name]} " in line for name in ("prompt_tokens", "completion_tokens"))
    assert line.endswith("caller_id=proxy-7")
    assert "GET /a%0AINFO%3A%1B%5B2J 404" in log
    assert not any(secret in log for secret in ("zebra", picture[:30], "a b", "HTTP/1.1"))


@pytest.mark.parametrize("path", [CHAT, "/v1/messages", "/api/chat"])
def test_a_refusal_is_logged_with_its_reason(pocket, logged, path):
    with TestClient(create_app(Settings(api_key="k"), pocket)) as client:
        client.post(path)
        client.post(path, json={"messages": 3, "max_tokens": 1}, headers={"x-api-key": "k"})
    stranger, mistaken = logged()
    assert f"POST {path} 401 " in stranger
    assert mistaken.endswith(" reason=InvalidRequest field=messages")


def test_a_socket_gets_one_line_with_its_tokens_and_without_its_key(server):
    before, url = len(server.log), server.url.replace("http", "ws") + "/v1/realtime?key=zebra"
    with connect(url, subprotocols=["realtime", "openai-insecure-api-key.zebra"], proxy=None) as socket:
        socket.send(
            json.dumps({"type": "response.create", "response": {"instructions": "zebra", "max_output_tokens": 1}})
        )
        next(event for event in socket if "response.done" in event)
    (line,) = eventually(lambda: [line for line in server.log[before:].splitlines() if "/v1/realtime" in line])
    assert "GET /v1/realtime 101 " in line and "completion_tokens=1" in line and "zebra" not in server.log[before:]


def test_a_client_that_leaves_is_logged_as_such(server):
    body = asking("Count to 50.", stream=True, ignore_eos=True, max_tokens=4000)
    with httpx.stream("POST", server.url + CHAT, json=body, trust_env=False) as response:
        next(response.iter_lines())
    (line,) = eventually(lambda: [line for line in server.log.splitlines() if response.headers["x-request-id"] in line])
    assert line.endswith("disconnected")


def test_a_crash_still_has_an_id_and_a_line(pocket, monkeypatch, logged):
    with TestClient(create_app(Settings(), pocket), raise_server_exceptions=False) as client:
        monkeypatch.setattr(pocket, "stats", lambda: 1 / 0)
        response = client.get("/health")
    (line,) = logged()
    assert line.startswith("GET /health 500")
    assert response.headers["x-request-id"] in line


def test_metrics_add_up_to_the_usage_that_clients_were_told(pocket):
    with TestClient(create_app(Settings(), pocket)) as client:

        def scrape():
            families = text_string_to_metric_families(client.get("/metrics").text)
            return {(s.name, *sorted(s.labels.values())): s.value for family in families for s in family.samples}

        usages = [client.post(CHAT, json=asking("Count to 50.", max_tokens=size)).json()["usage"] for size in (5, 500)]
        client.request("BREW", "/unknown/path")
        eventually(lambda: scrape().get(("gemma_requests_total", "stop")))
        figures = scrape()

    assert figures["gemma_requests_total", "stop"] == figures["gemma_requests_total", "length"] == 1
    assert figures["gemma_prompt_tokens_total",] == sum(usage["prompt_tokens"] for usage in usages)
    assert figures["gemma_completion_tokens_total",] == sum(usage["completion_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert figures["gemma_cached_tokens_total",] == cached
    assert figures["gemma_time_to_first_token_seconds_count",] == 2
    assert 0 < figures["gemma_time_to_first_token_seconds_sum",] < figures["gemma_request_seconds_sum",]
    assert figures["gemma_component_seconds_total", "decoder"] > 0
    assert figures["gemma_requests_waiting",] == 0
    assert figures["gemma_http_requests_total", CHAT, "200", "POST"] == 2
    assert figures["gemma_http_requests_total", "404", "other", "other"] == 1
