import json
from typing import Literal

import openai
import pydantic
import pytest

from app.protocols.openai.responses.store import Blob, ResponseStore, Stored
from tests.protocols.samples import COLOR, FUNCTION, RED_URI, SUM, WEATHER, user

GREEDY = {"model": "any", "temperature": 0}


def test_instructions_and_thinking(client, reference):
    fields = {"instructions": "Be brief.", "input": "What is 8 plus 9?", "reasoning": {"effort": "low"}}
    response = client.responses.create(**GREEDY, **fields)
    assert (response.status, response.output_text) == ("completed", "The sum is 17.")
    assert response.output[0].content[0].text == "Add 8 and 9."
    counted = client.responses.input_tokens.count(**fields).input_tokens
    assert response.usage.input_tokens == counted == len(reference["sum, thinking"]["prompt_ids"])


def test_a_stream_opens_and_closes_each_item(client):
    stream = list(client.responses.create(**GREEDY, input=SUM, reasoning={"effort": "low"}, stream=True))
    assert [event.sequence_number for event in stream] == list(range(len(stream)))
    kinds = [event.type.removeprefix("response.") for event in stream if not event.type.endswith("delta")]
    opening, closing = ["output_item.added", "content_part.added"], ["content_part.done", "output_item.done"]
    items = [*opening, "reasoning_text.done", *closing, *opening, "output_text.done", *closing]
    assert kinds == ["created", "in_progress", *items, "completed"]
    said = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
    assert said == stream[-1].response.output_text == "The sum is 7."


def test_an_image(client):
    content = [{"type": "input_image", "image_url": RED_URI, "detail": "low"}, {"type": "input_text", "text": COLOR}]
    assert client.responses.create(**GREEDY, input=user(content)).output_text == "red"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_that_sends_the_output_back(client, streamed):
    def step(items):
        fields = {"input": items, "tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "low"}}
        if not streamed:
            return client.responses.create(**GREEDY, **fields)
        with client.responses.stream(**GREEDY, **fields) as stream:
            return stream.get_final_response()

    thought, call = step(user(WEATHER)).output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Lima"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    assert step([*user(WEATHER), thought, call, result]).output_text == "It is rainy in Lima."


def test_parse(client):
    class Verdict(pydantic.BaseModel):
        verdict: Literal["yes", "no"]

    assert isinstance(client.responses.parse(**GREEDY, input=SUM, text_format=Verdict).output_parsed, Verdict)


def test_a_cut_reply_is_incomplete(client):
    response = client.responses.create(**GREEDY, input=SUM, max_output_tokens=2, top_logprobs=1)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    [message] = response.output
    assert (message.status, [entry.token for entry in message.content[0].logprobs]) == ("incomplete", ["The", " sum"])


def test_a_stored_response_goes_on_until_it_is_deleted(client):
    with client.responses.stream(**GREEDY, input="My name is Dana.", instructions="Be brief.") as stream:
        first = stream.get_final_response()
    second = client.responses.create(**GREEDY, input="What is my name?", previous_response_id=first.id)
    assert (second.output_text, second.previous_response_id) == ("Your name is Dana.", first.id)
    assert client.responses.retrieve(second.id) == second

    items = [*user("My name is Dana."), {"type": "item_reference", "id": first.output[0].id}, *user("What is my name?")]
    assert client.responses.input_tokens.count(input=items).input_tokens == second.usage.input_tokens

    client.responses.delete(first.id)
    for ask in (client.responses.retrieve, client.responses.delete, lambda _: client.responses.create(input=items)):
        with pytest.raises(openai.NotFoundError, match="not found"):
            ask(first.id)
    assert (
        "Dana"
        in client.responses.create(**GREEDY, input="What is my name?", previous_response_id=second.id).output_text
    )


def test_a_tool_loop_that_sends_only_what_is_new(client):
    fields = {**GREEDY, "tools": [{"type": "function", **FUNCTION}], "reasoning": {"effort": "low"}}
    asked = client.responses.create(**fields, input=WEATHER)
    result = {"type": "function_call_output", "call_id": asked.output[-1].call_id, "output": "rainy"}
    assert (
        client.responses.create(**fields, input=[result], previous_response_id=asked.id).output_text
        == "It is rainy in Lima."
    )


def test_store_false_keeps_nothing(client):
    response = client.responses.create(**GREEDY, input=SUM, store=False)
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(input=SUM, previous_response_id=response.id)
    assert (caught.value.code, caught.value.param) == ("previous_response_not_found", "previous_response_id")


def test_the_store_keeps_its_bounds_and_counts_a_shared_history_once(monkeypatch):
    monkeypatch.setattr("app.protocols.openai.responses.store.MAX_RESPONSES", 3)
    monkeypatch.setattr("app.protocols.openai.responses.store.MAX_BYTES", 100)
    store, shared = ResponseStore(), Blob(bytes(60))

    def held():
        return "".join(id for id in "abcde" if store.get(id))

    for id in "abcd":
        store.put(id, Stored(Blob(bytes(10)), (shared,)))
    assert held() == "bcd"
    store.get("b")
    store.put("e", Stored(Blob(bytes(25)), ()))
    assert held() == "be"


def test_huge_responses_give_way_before_many_small_ones(monkeypatch):
    monkeypatch.setattr("app.protocols.openai.responses.store.MAX_BYTES", 10_000)
    store, small = ResponseStore(), [str(number) for number in range(100)]
    for id, size in [*((id, 10) for id in small), *((f"huge {number}", 2500) for number in range(20))]:
        store.put(id, Stored(Blob(bytes(size)), ()))
        assert store.get(id)
    assert all(map(store.get, small)) and not store.get("huge 0")
