"""No body, however odd, gets a 422 or a 500."""

import json

import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.protocols import registry
from app.protocols.common.errors import ErrorBody
from app.protocols.common.router import protocol_router
from app.settings import Settings
from engine import InvalidRequest
from tests.protocols.samples import SUM, TOOL, user

_CALL = {"id": "1", "function": {"name": "get_weather", "arguments": {"city": "Lima"}}}
_LOOP = [
    *user([{"type": "text", "text": SUM}]),
    {"role": "assistant", "tool_calls": [_CALL]},
    {"role": "tool", "content": "x"},
]
BODIES = {
    "/v1/chat/completions": {"messages": _LOOP, "tools": [TOOL], "max_tokens": 1, "logit_bias": {"5": 1}, "seed": 1},
    "/v1/completions": {"prompt": [[2, 300]], "max_tokens": 1, "temperature": 1, "stop": ["x"], "logprobs": 1, "n": 1},
    "/v1/responses": {"input": user(SUM), "max_output_tokens": 1, "tool_choice": "auto", "top_p": 1},
    "/tokenize": {"messages": user(SUM), "visual_token_budget": 70, "thinking_token_budget": 1},
    "/detokenize": {"tokens": [300]},
    "/generate": {"text": ["a"], "rid": "r", "sampling_params": {"max_new_tokens": 1, "top_k": 1, "regex": "a"}},
    "/v1/messages": {"messages": user([{"type": "text", "text": SUM}]), "max_tokens": 1, "system": "x"},
    "/api/chat": {"messages": user(SUM), "stream": False, "format": {}, "options": {"num_predict": 1}},
}
ODD = ['"\\ud83d"', "NaN", "1e999", "1e308", "-1", "9" * 40, '""', '"\\u0000"', "[]", "[[]]", "{}", "true"]


def _calling(arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


def with_one_odd_value(value):
    """Yields copies in which one value at a time is a placeholder."""
    yield "ODD"
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for inner in with_one_odd_value(value[key]):
            copy = value.copy()
            copy[key] = inner
            yield copy


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.slow
def test_an_odd_value_anywhere(server, path):
    assert server.http.post(path, json=BODIES[path]).status_code == 200
    for body in with_one_odd_value(BODIES[path]):
        for odd in ODD:
            content = json.dumps(body).replace('"ODD"', odd)
            response = server.http.post(path, content=content)
            assert response.status_code in ((400,) if odd in ODD[:2] else (200, 400)), (
                f"{content}\n{server.log[-2000:]}"
            )


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe", b"[" * 5000, b'{"prompt": "\xff"}'])
def test_a_body_that_is_not_a_request(server, content):
    assert server.http.post("/v1/completions", content=content).status_code == 400


@pytest.mark.parametrize(
    ("message", "copies", "status"),
    [
        ({"role": "user", "content": [{"type": "text", "text": ""}] * 9000}, 8, 413),
        (_calling('{"a":[' + "0," * 99_999 + "0]}"), 3, 413),
        (_calling('{"a":' * 150 + "0" + "}" * 150), 1, 400),
    ],
)
def test_limits_cover_the_whole_request_and_json_inside_strings(server, message, copies, status):
    messages = [*user(SUM), *[message] * copies, _LOOP[-1]]
    assert server.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1}).status_code == status


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/v1/chat/completions", {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ("/v1/chat/completions", {"max_completion_tokens": 0}, "max_completion_tokens"),
        ("/v1/chat/completions", {"stop_regex": "a+"}, "stop_regex"),
        ("/v1/chat/completions", {"documents": [{"text": "a"}]}, "documents"),
        ("/v1/responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("/generate", {"sampling_params": {"max_new_tokens": -5}}, "max_new_tokens"),
        ("/generate", {"sampling_params": {"min_new_tokens": 200}}, "min_new_tokens"),
        ("/v1/messages", {"stop_sequences": ["a"] * 65}, "stop_sequences"),
        ("/api/chat", {"options": {"repeat_penalty": 0}}, "options.repeat_penalty"),
    ],
)
def test_a_refusal_names_the_field_as_the_caller_wrote_it(server, path, fields, name):
    response = server.http.post(path, json=BODIES[path] | fields)
    assert (response.status_code, f"{name} " in response.text, " max_tokens" in response.text) == (400, True, False)


@pytest.mark.parametrize(
    ("path", "last"),
    [
        ("/api/chat", _LOOP[1]),
        ("/v1/messages", {"role": "assistant", "content": [{"type": "tool_use", "name": "f", "input": {}}]}),
    ],
)
def test_a_last_turn_that_calls_is_told_to_add_the_result(server, path, last):
    response = server.http.post(path, json=BODIES[path] | {"messages": [*user(SUM), last]})
    assert (response.status_code, "Add a tool message" in response.text) == (400, True)


def test_calls_and_results_behind_the_wrong_role_are_not_dropped(server):
    messages = [{"role": "user", "content": SUM, "tool_calls": [_CALL]}, _LOOP[-1]]
    response = server.http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    assert (response.status_code, "assistant" in response.text) == (400, True)


def test_a_byte_order_mark_is_skipped(server):
    assert server.http.post("/tokenize", content='{"prompt": "a"}'.encode("utf-8-sig")).status_code == 200


def test_an_error_never_repeats_the_input(server):
    response = server.http.post("/v1/chat/completions", json={"messages": "my secret" * 10_000})
    assert (response.status_code, "secret" in response.text) == (400, False)


@pytest.mark.parametrize(
    ("asked", "advice"),
    [
        ("POST /chat/completions", "Use POST /v1/chat/completions. The base URL ends in /v1"),
        ("POST /completions", "Use POST /v1/completions."),
        ("POST /v1/v1/messages", "Use POST /v1/messages."),
        ("POST /api/v1/chat/completions", "Use POST /v1/chat/completions."),
        ("POST /v1/chat/completions/chat/completions", "Use POST /v1/chat/completions."),
        ("POST /embeddings", "Use POST /v1/embeddings."),
        ("GET /models", "Use GET /v1/models."),
        ("GET /v1/api/tags", "Use GET /api/tags."),
        ("POST /v1/api/generate", "Use POST /api/generate."),
        ("GET /v1", "The base URL ends in /v1"),
        ("GET /v1/messages", "Use POST."),
        ("POST /health", "Use GET"),
        ("GET /v1/realtime", "Open a WebSocket"),
        ("POST /api/pull", "gemma-server download"),
        ("DELETE /api/delete", "gemma-server models remove NAME"),
    ],
)
def test_a_wrong_base_url_or_method_is_told_the_right_one(server, asked, advice):
    response = server.http.request(*asked.split())
    assert response.is_client_error and advice in response.text


def test_unknown_routes_answer_in_their_protocols_shape(server):
    assert "/docs" in server.http.post("/api/copy").json()["error"]
    assert server.http.post("/v1/messages/batches").json()["error"]["type"] == "not_found_error"
    wrong_method = server.http.get("/v1/chat/completions")
    assert (wrong_method.status_code, wrong_method.headers["allow"]) == (405, "POST")


def test_a_new_protocol_gets_its_own_shape(pocket, monkeypatch):
    class Failure(ErrorBody):
        status: int

        @classmethod
        def of(cls, status, message, param, cause):
            return cls(status=status)

    router = protocol_router()

    @router.get("/v1/new/{name}")
    def refuse(name: str):
        raise InvalidRequest("No.")

    monkeypatch.setattr(registry, "PROTOCOLS", [*registry.PROTOCOLS, registry.Protocol("New", Failure, [router])])
    with TestClient(create_app(Settings(api_key="plum"), pocket), headers={"x-api-key": "plum"}) as client:
        assert client.get("/v1/new/a").json() == {"status": 400}
        assert client.get("/v1/new/a/b").json() == {"status": 404}
        assert client.get("/v1/new/a", headers={"x-api-key": "pear"}).json() == {"status": 401}
        assert client.get("/v1/newer").json()["error"]["type"] == "not_found_error"


def test_the_documented_examples_work(server):
    spec = server.http.get("/openapi.json").json()
    tried = []
    for path, operations in spec["paths"].items():
        operation = operations.get("post", {})
        if media := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            assert "422" not in operation["responses"]
            [example] = spec["components"]["schemas"][media["schema"]["$ref"].rpartition("/")[2]]["examples"]
            response = server.http.post(path, json=example)
            if needed := next((name for name in ("EMBEDDING", "RERANK") if name[:5].lower() in path), None):
                assert f"GEMMA_{needed}_MODEL" in response.text, path  # The body was taken, and the model is off.
            else:
                assert response.status_code == 200, path
            tried.append(path)
    assert set(tried) >= set(BODIES)
