"""A schema means the same in every protocol."""

import json

import pydantic
import pytest

MESSAGES = [{"role": "user", "content": "Which city is the capital of France? Answer in JSON."}]
CHATS = {
    "/v1/chat/completions": lambda schema: {
        "messages": MESSAGES,
        "max_tokens": 60,
        "response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": schema, "strict": True}},
    },
    "/v1/responses": lambda schema: {
        "input": MESSAGES,
        "max_output_tokens": 60,
        "text": {"format": {"type": "json_schema", "name": "n", "schema": schema, "strict": True}},
    },
    "/v1/messages": lambda schema: {
        "messages": MESSAGES,
        "max_tokens": 60,
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    },
    "/api/chat": lambda schema: {"model": "m", "messages": MESSAGES, "format": schema, "stream": False},
}
ROUTES = CHATS | {
    "/api/generate": lambda schema: {"model": "m", "prompt": "Hi.", "format": schema, "stream": False},
    "/v1/completions": lambda schema: {"prompt": "Hi.", "response_format": {"type": "json_object", "schema": schema}},
    "/generate": lambda schema: {"text": "Hi.", "sampling_params": {"json_schema": json.dumps(schema)}},
}


@pytest.mark.parametrize("path", ROUTES)
@pytest.mark.parametrize(
    ("schema", "cause"),
    [({"type": "array", "uniqueItems": True}, "uniqueItems"), ({"enum": [1234567890123456789]}, "1234567890123456789")],
)
def test_a_promised_match_that_cannot_be_kept_is_refused(server, path, schema, cause):
    response = server.http.post(path, json=ROUTES[path](schema))
    assert response.status_code == 400 and cause in response.text


@pytest.mark.parametrize(
    ("path", "counter", "used", "counted"),
    [
        ("/v1/chat/completions", "/tokenize", "prompt_tokens", "count"),
        ("/v1/responses", "/v1/responses/input_tokens", "input_tokens", "input_tokens"),
        ("/v1/messages", "/v1/messages/count_tokens", "input_tokens", "input_tokens"),
    ],
)
def test_a_schema_that_the_model_reads_is_counted(server, path, counter, used, counted):
    plain, described = (CHATS[path]({"const": 1, **more}) for more in ({}, {"description": "A count."}))
    short, long = (server.http.post(counter, json=body).json()[counted] for body in (plain, described))
    usage = server.http.post(path, json=described).json()["usage"]
    assert short < long == usage[used] + usage.get("cache_read_input_tokens", 0)


def test_the_description_of_a_format_reaches_the_model(server):
    named = {"name": "n", "description": "A census.", "schema": {"description": "A count.", "const": 1}}
    body = {"messages": MESSAGES, "response_format": {"type": "json_schema", "json_schema": named}}
    tokens = server.http.post("/tokenize", json=body).json()["tokens"]
    prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert "A census." in prompt and "A count." in prompt


class Place(pydantic.BaseModel):
    city: str
    country: str


@pytest.mark.hub
def test_a_real_model_writes_only_a_pydantic_models_fields(smollm_server):
    body = CHATS["/v1/chat/completions"](Place.model_json_schema()) | {"temperature": 0}
    [choice] = smollm_server.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert Place.model_validate_json(choice["message"]["content"], extra="forbid").city == "Paris"
