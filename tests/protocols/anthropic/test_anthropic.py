import json

import anthropic
import pytest

from tests.protocols.samples import CITY, COLOR, RED, SUM, TONES, TWO_CITIES, VERDICT, VERDICTS, WEATHER, user

THINKING = {"type": "enabled", "budget_tokens": 1024}
TOOLS = [{"name": "get_weather", "description": "Look up the weather.", "input_schema": CITY}]
SEARCH = {"type": "web_search_20250305", "name": "web_search"}


@pytest.fixture(params=["whole", "streamed"])
def ask(request, anthropic_client):
    def ask(messages, **fields):
        fields = {"model": "any", "max_tokens": 2000, "messages": messages, "extra_body": {"temperature": 0}} | fields
        if request.param == "whole":
            return anthropic_client.messages.create(**fields)
        with anthropic_client.messages.stream(**fields) as stream:
            return stream.get_final_message()

    return ask


def test_thinking_and_usage(ask, anthropic_client, reference):
    case = reference["sum, thinking"]
    fields = {"messages": user("What is 8 plus 9?"), "system": "Be brief."}
    message = ask(**fields, thinking=THINKING)
    thought, answer = message.content
    assert (thought.thinking, answer.text, message.stop_reason) == ("Add 8 and 9.", "The sum is 17.", "end_turn")
    counted = anthropic_client.messages.count_tokens(model="any", **fields, thinking=THINKING).input_tokens
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted == len(case["prompt_ids"])
    assert message.usage.output_tokens == len(case["reply_ids"])
    assert [block.type for block in ask(**fields, thinking=THINKING | {"display": "omitted"}).content] == ["text"]


def test_media(ask):
    for kind, data, answer in (("image", RED, "red"), ("audio", TONES, "low high")):
        block = {"type": kind, "source": {"type": "base64", "media_type": "image/png", "data": data}}
        assert ask(user([block, {"type": "text", "text": COLOR}])).content[0].text == answer


def test_a_tool_loop(ask):
    asked = ask(user(WEATHER), tools=TOOLS, thinking=THINKING)
    call = asked.content[-1]
    assert (asked.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Lima"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "windy"}]}
    history = [*user(WEATHER), {"role": "assistant", "content": asked.content}, *user([result])]
    assert ask(history, tools=TOOLS, thinking=THINKING).content[-1].text == "It is windy in Lima."


def test_tool_choice(ask):
    def cities(**choice):
        blocks = ask(user(TWO_CITIES), tools=TOOLS, tool_choice=choice, max_tokens=60).content
        return [block.input["city"] for block in blocks if block.type == "tool_use"]

    assert cities(type="any") == ["Tokyo", "Paris"]
    assert cities(type="tool", name="get_weather", disable_parallel_tool_use=True) == ["Tokyo"]
    assert cities(type="none") == []


def test_stop_reasons_and_prefill(ask):
    stopped = ask(user(SUM), stop_sequences=[" is"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("The sum", "stop_sequence", " is")
    assert ask(user(SUM), max_tokens=2).stop_reason == "max_tokens"
    assert ask(user(SUM), max_tokens=8192).stop_reason == "end_turn"  # More than the context holds.
    assert ask([*user(SUM), {"role": "assistant", "content": "The sum is"}]).content[0].text == " 7."


def test_a_full_context_has_its_own_stop_reason(ask):
    long = {"format": {"type": "json_schema", "schema": {"const": "7 " * 100}}}
    assert ask(user("7 " * 2030), max_tokens=500, output_config=long).stop_reason == "model_context_window_exceeded"


def test_a_schema(ask):
    message = ask(user(SUM), output_config={"format": {"type": "json_schema", "schema": VERDICT}})
    assert json.loads(message.content[0].text) in VERDICTS


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "messages"),
        ({"messages": user([{"type": "document", "source": {"type": "base64", "data": "JVBERi0x" * 8}}])}, "PDF"),
        ({"messages": user(SUM), "tools": [SEARCH]}, "does not provide"),
    ],
)
def test_a_bad_request_raises_the_clients_error(ask, fields, message):
    with pytest.raises(anthropic.BadRequestError, match=message) as caught:
        ask(**fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_models(anthropic_client, client):
    assert [model.id for model in anthropic_client.models.list()] == [model.id for model in client.models.list()]
