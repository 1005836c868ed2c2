import asyncio
import contextlib
import json
import re

import httpx
import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.responses import Response

from app import create_app
from app.server.middleware.body import MAX_DEPTH, MAX_VALUES, BodyGuard
from app.settings import Settings

CHAT = "/v1/chat/completions"
QUESTION = {"messages": [{"role": "user", "content": "What is 3 plus 4?"}], "max_tokens": 1}
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64)"}


@pytest.fixture(scope="module")
def client(pocket):
    """Makes clients that call the app directly, so the names in these tests are never looked up."""
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(TestClient(create_app(Settings(**settings), pocket)))


@pytest.fixture(scope="module")
def keyless(client):
    return client()


def test_the_key_covers_every_route_but_health_and_the_page(client):
    keyed = client(api_key="hunter2")
    paths = keyed.get("/openapi.json", headers={"x-api-key": "hunter2"}).json()["paths"]
    routes = {(method, re.sub(r"\{.*?\}", "x", path)) for path, methods in paths.items() for method in methods}
    routes |= {("get", path) for path in ("/docs", "/openapi.json", "/web/config", "/missing", "/health/", "/static")}
    assert ("post", CHAT) in routes
    assert {route for route in routes if keyed.request(*route).status_code != 401} == {("get", "/health")}
    assert [keyed.get(path).status_code for path in ("/", "/static/main.js")] == [200, 200]
    assert keyed.get("/static/..%2F__init__.py").status_code == 404
    assert keyed.get("/static/..%2Fmetrics").status_code == 404


def test_the_key_goes_in_either_header(client):
    keyed = client(api_key="hunter2")
    for headers, status in [
        ({"authorization": "Bearer hunter2"}, 200),
        ({"authorization": "bearer  hunter2"}, 200),
        ({"authorization": "Bearer placeholder", "x-api-key": "hunter2"}, 200),
        ({"authorization": "Basic hunter2"}, 401),
        ({"authorization": "Bearer hunter"}, 401),
        ({"x-api-key": "hunter22"}, 401),
        ({"x-api-key": b"\xff"}, 401),
    ]:
        assert keyed.get("/v1/models", headers=headers).status_code == status, headers
    refusal = keyed.post(CHAT, json=QUESTION)
    assert refusal.headers["www-authenticate"] == "Bearer"
    assert "GEMMA_API_KEY" in refusal.json()["error"]["message"]
    assert keyed.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_the_guards_see_through_a_root_path(pocket):
    with TestClient(create_app(Settings(api_key="k"), pocket), root_path="/llm") as proxied:
        assert [proxied.get(f"/llm{path}").status_code for path in ("/", "/health", "/metrics")] == [200, 200, 401]


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "public.example.com"},  # A program, under any name.
        {"host": "public.example.com", "user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"},
        BROWSER | {"host": "localhost:8000", "origin": "http://localhost:8000", "sec-fetch-site": "same-origin"},
        BROWSER | {"host": "localhost:8000", "sec-fetch-site": "none"},  # The address bar.
        BROWSER | {"host": "192.168.1.7:8000", "origin": "http://192.168.1.7:8000"},
        BROWSER | {"host": "[fd00::7]:8000", "origin": "http://[fd00::7]:8000"},
        BROWSER | {"host": "gemma_1:8000", "origin": "http://gemma_1:8000"},
        BROWSER | {"host": "box.local:8000"},
        BROWSER | {"host": "box", "origin": "http://box:8080"},  # nginx's $host has no port.
        BROWSER | {"host": "127.0.0.1:8000", "origin": "http://box:81", "x-forwarded-host": "box:81"},
        BROWSER | {"host": "127.0.0.1:8000", "origin": "https://chat.example.com", "sec-fetch-site": "same-origin"},
        BROWSER | {"host": "chat.example.com", "origin": "https://chat.example.com"},
    ],
)
def test_ordinary_use_needs_no_setting(keyless, headers):
    assert keyless.post(CHAT, json=QUESTION, headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("headers", "mend"),
    [
        ({"origin": "https://other.example", "sec-fetch-site": "cross-site"}, "GEMMA_CORS_ORIGINS"),
        ({"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-site"}, "GEMMA_CORS_ORIGINS"),
        ({"origin": "http://127.0.0.1:3000"}, "GEMMA_CORS_ORIGINS"),
        ({"origin": "https://other.example"}, "GEMMA_CORS_ORIGINS"),
        ({"origin": "null"}, "GEMMA_CORS_ORIGINS"),
        ({"origin": "http://[:x"}, "GEMMA_CORS_ORIGINS"),
        ({"sec-fetch-site": "cross-site"}, "GEMMA_CORS_ORIGINS"),  # An <img>.
        ({"host": "rebound.example:8000", "origin": "http://rebound.example:8000"}, "GEMMA_ALLOWED_HOSTS"),
        ({"host": "rebound.example:8000"}, "GEMMA_ALLOWED_HOSTS"),
        ({"host": "rebound.example:8000", "x-forwarded-host": "localhost"}, "GEMMA_ALLOWED_HOSTS"),
        ({"host": "localhost.example:8000"}, "GEMMA_ALLOWED_HOSTS"),
    ],
)
def test_foreign_pages_are_refused(keyless, headers, mend):
    for method, path in (("POST", CHAT), ("OPTIONS", CHAT), ("GET", "/metrics")):
        response = keyless.request(method, path, headers=BROWSER | {"host": "127.0.0.1:8000"} | headers)
        assert response.status_code == 403
        assert mend in response.json()["error"]["message"]
        assert "access-control-allow-origin" not in response.headers


def test_a_link_from_elsewhere_opens_the_page_and_the_docs(keyless):
    page, docs = (keyless.get(path, headers=BROWSER | {"sec-fetch-site": "cross-site"}) for path in ("/", "/docs"))
    assert (page.status_code, docs.status_code) == (200, 200)
    assert "default-src 'none'" in page.headers["content-security-policy"]
    assert "content-security-policy" not in docs.headers  # Swagger UI needs an inline script.


def test_listed_hosts_and_a_key_each_allow_a_public_name(client):
    headers = BROWSER | {"host": "gpu.corp.example:8000", "origin": "http://gpu.corp.example:8000", "x-api-key": "k"}
    for allowing in (client(allowed_hosts="*.corp.example"), client(api_key="k")):
        assert allowing.get("/v1/models", headers=headers).status_code == 200
    assert client(allowed_hosts="corp.example").get("/v1/models", headers=headers).status_code == 403


@pytest.mark.parametrize(("key", "status"), [(None, 200), ("k", 401)])
def test_cors_is_for_listed_origins_only(client, key, status):
    listing = client(cors_origins="http://ui.example", api_key=key)
    ours = {"origin": "http://ui.example", "sec-fetch-site": "cross-site"}
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert listing.options(CHAT, headers=ours | asking).headers["access-control-allow-headers"] == "authorization"
    response = listing.post(CHAT, json=QUESTION, headers=ours)
    assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, "http://ui.example")
    other = listing.post(CHAT, json=QUESTION, headers={"origin": "http://other.example"})
    assert other.status_code in (401, 403)
    assert "access-control-allow-origin" not in other.headers


APP = create_app()


def through_guard(chunks, max_mb=64, headers=()):
    """The status, and how many of the chunks were never read."""
    unread, sent = list(chunks), []

    async def receive():
        return {"type": "http.request", "body": unread.pop(0), "more_body": bool(unread)}

    async def send(message):
        sent.append(message)

    async def accept(scope, receive, send):
        assert (await receive())["body"] == b"".join(chunks)
        await Response()(scope, receive, send)

    scope = {"type": "http", "app": APP, "path": CHAT, "headers": list(headers)}
    asyncio.run(BodyGuard(accept, max_mb)(scope, receive, send))
    return sent[0]["status"], len(unread)


def test_reading_stops_at_the_limit():
    half = b"x" * 2**19
    assert through_guard([half] * 2, max_mb=1) == (200, 0)
    assert through_guard([half] * 10, max_mb=1) == (413, 7)
    assert through_guard([half] * 10, max_mb=1, headers=[(b"content-length", b"5242880")]) == (413, 10)


def test_clients_get_to_read_the_413(host):
    upload = [b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.wav"\r\n\r\n', b"x" * 2**22]
    with httpx.Client(base_url=host(max_body_mb=1), trust_env=False) as http:
        for response in (
            http.post(CHAT, content=b"x" * 2**23),
            http.post(CHAT, content=iter(upload)),
            http.post(
                "/v1/audio/transcriptions",
                content=iter(upload),
                headers={"content-type": "multipart/form-data; boundary=b"},
            ),
        ):
            assert response.status_code == 413
            assert "over 1 MB" in response.json()["error"]["message"]
        assert http.post(CHAT, json=QUESTION).status_code == 200


@settings(max_examples=60)
@given(
    depth=st.integers(MAX_DEPTH - 1, MAX_DEPTH + 2),
    text=st.text('"\\[]{}, \u225b', max_size=6),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32-be"]),
)
def test_nesting_counts_brackets_outside_strings(depth, text, encoding):
    value = text
    for level in range(depth):
        value = {text: value} if level % 2 else [text, value]
    body = json.dumps(value, ensure_ascii=False).encode(encoding)
    assert through_guard([body])[0] == (200 if depth <= MAX_DEPTH else 400)


def test_large_bodies_are_measured_across_blocks():
    long_text = json.dumps("[," * MAX_VALUES).encode()
    assert through_guard([b"[" * MAX_DEPTH, long_text, b"]" * MAX_DEPTH])[0] == 200
    assert through_guard([b"[" * MAX_DEPTH, long_text, b",[]"])[0] == 400
    assert through_guard([b"[", b"0," * MAX_VALUES, b"0]"])[0] == 413


@pytest.mark.parametrize("label", ["application/json", "text/plain", "multipart/form-data; boundary=b"])
def test_deep_json_is_refused_under_any_label(keyless, label):
    response = keyless.post(CHAT, content=b' {"a":' * 100_000, headers={"content-type": label})
    assert response.status_code == 400
    assert "nested more than 64" in response.json()["error"]["message"]
