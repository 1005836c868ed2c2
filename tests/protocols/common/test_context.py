"""Prompts and replies that reach the end of the context."""

import re

import anthropic
import ollama
import openai
import pytest

from tests.protocols.samples import BLUE, COLOR, RED, SUM, user
from tests.support.documents import PROSE, pdf, uri, written

LONG = "7 " * 3000


def test_openai_clients_get_the_code_that_they_know(client):
    for ask in (
        lambda: client.chat.completions.create(model="any", messages=user(LONG)),
        lambda: client.responses.create(input=LONG),
        lambda: client.completions.create(model="any", prompt=LONG * 30),
    ):
        with pytest.raises(openai.BadRequestError) as caught:
            ask()
        assert caught.value.code == "context_length_exceeded" and "prompt is too long" in caught.value.message


def refusal(server, *files, text="Hi"):
    parts = [{"type": "file", "file": {"file_data": uri(file)}} for file in files]
    body = {"messages": user([*parts, {"type": "text", "text": text}]), "max_tokens": 1}
    return server.http.post("/v1/chat/completions", json=body).json().get("error")


def test_the_file_that_overflows_is_named_with_the_pages_that_fit(server):
    page = " ".join(written(PROSE, y=y) for y in range(100, 200, 20))
    overflow = refusal(server, b"Short.", pdf(*[page] * 20))["overflow"]
    fit = overflow.pop("pages_that_fit")
    assert overflow == {"param": "messages[0].content[1]", "pages": 20}
    assert refusal(server, b"Short.", pdf(*[page] * fit)) is None
    assert refusal(server, b"Short.", pdf(*[page] * (fit + 1)))["code"] == "context_length_exceeded"

    assert refusal(server, LONG.encode(), b"Short.")["overflow"] == {"param": "messages[0].content[0]"}
    assert "overflow" not in refusal(server, b"Short.", text=LONG)


def test_files_that_cannot_be_read_have_codes(server):
    assert refusal(server, bytes(9))["code"] == "unknown_file_type"
    assert refusal(server, b"caf\xe9 au lait")["code"] == "unknown_text_encoding"


def test_anthropic_clients_get_the_words_that_they_know(anthropic_client):
    counted = anthropic_client.messages.count_tokens(model="any", messages=user(LONG)).input_tokens
    with pytest.raises(anthropic.BadRequestError) as caught:
        anthropic_client.messages.create(model="any", messages=user(LONG), max_tokens=1)
    assert caught.value.body["error"]["message"] == f"prompt is too long: {counted} tokens > 4095 maximum"


def test_a_limit_past_the_context_lets_the_reply_run_to_its_end(client):
    messages = user("7 " * 2035)
    reply = client.chat.completions.create(
        model="any", messages=messages, max_tokens=9999, extra_body={"ignore_eos": True}
    )
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (4096, "length")
    assert client.responses.create(input=SUM, max_output_tokens=9999, temperature=0).output_text == "The sum is 7."


def test_ollama_and_truncation_auto_drop_old_turns_with_a_notice(server, ollama_client):
    messages = [*user(LONG), {"role": "assistant", "content": "Yes."}, *user(SUM)]
    assert ollama_client.chat("any", messages, options={"temperature": 0}).message.content == "The sum is 7."
    response = server.http.post("/v1/responses", json={"input": messages, "truncation": "auto", "temperature": 0})
    assert response.json()["output"][0]["content"][0]["text"] == "The sum is 7."
    assert re.match("The oldest messages, 2 in all, were left out", response.headers["x-gemma-notice"])
    assert server.http.post("/api/chat", json={"messages": messages, "truncate": False}).status_code == 400
    with pytest.raises(ollama.ResponseError, match="context holds 4096"):
        ollama_client.chat("any", user(LONG))


def test_pictures_count_and_those_that_are_dropped_are_never_decoded(server):
    def turn(image):
        return [{"role": "user", "content": COLOR, "images": [image]}, {"role": "assistant", "content": "red"}]

    messages = [*turn("no image"), *turn(RED) * 20, turn(BLUE)[0]]
    body = {"messages": messages, "stream": False, "options": {"num_predict": 1}}
    response = server.http.post("/api/chat", json=body)
    assert 2000 < response.json()["prompt_eval_count"] < 4096 and "left out" in response.headers["x-gemma-notice"]
