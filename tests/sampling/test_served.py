"""Thinking, tools, guides and sampling through a real server, with the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city."}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Look up the weather.", "parameters": CITY},
}
SUM = "What is 3 plus 4?"


def connect(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="unused", max_retries=0, http_client=server.http)


@pytest.fixture(scope="module")
def ask(server):
    client = connect(server)

    def ask(messages, stream=False, tools=openai.omit, **fields):
        """The completion, as the client adds it up."""
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        body = {"model": "any", "messages": messages, "tools": tools, "extra_body": {"temperature": 0, **fields}}
        if not stream:
            return client.chat.completions.create(**body)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(**body, stream=True, stream_options={"include_usage": True}):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return ask


def thought(completion):
    return getattr(completion.choices[0].message, "reasoning_content", None) or ""


def arguments(completion):
    return [json.loads(call.function.arguments) for call in completion.choices[0].message.tool_calls or ()]


@pytest.mark.parametrize("name", ["two calls", "call, thinking", "tool result", "tool result, thinking"])
def test_the_reference_tool_cases_id_for_id(server, ask, reference, name):
    case = reference[name]
    messages = json.loads(json.dumps(case["messages"]))
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    fields = {"tools": case["tools"], "enable_thinking": case.get("thinking", False)}
    assert server.http.post("/tokenize", json={"messages": messages, **fields}).json()["tokens"] == case["prompt_ids"]
    tokens = ask(messages, logprobs=True, **fields).choices[0].logprobs.content
    assert ("".join(token.token for token in tokens), len(tokens)) == (case["reply"], len(case["reply_ids"]))
    raw = {"input_ids": case["prompt_ids"], "sampling_params": {"temperature": 0}}
    assert server.http.post("/generate", json=raw).json()["output_ids"] == case["reply_ids"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [False, True])
def test_a_tool_loop(ask, thinking, stream):
    messages = [{"role": "user", "content": "What is the weather in Cairo?"}]
    first = ask(messages, stream, [WEATHER], enable_thinking=thinking)
    assert (first.choices[0].finish_reason, arguments(first)) == ("tool_calls", [{"city": "Cairo"}])
    assert (thought(first), first.choices[0].message.content or "") == ("Use the tool." * thinking, "")

    message = first.choices[0].message
    messages += [message.to_dict(), {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rainy"}]
    second = ask(messages, stream, [WEATHER], enable_thinking=thinking)
    assert (second.choices[0].finish_reason, second.choices[0].message.content) == ("stop", "It is rainy in Cairo.")
    assert thought(second) == "The tool has answered." * thinking


def test_each_streamed_call_opens_with_its_index_id_type_and_name(server):
    messages = [{"role": "user", "content": "What is the weather in Tokyo and Paris?"}]
    chunks = connect(server).chat.completions.create(
        model="any", messages=messages, tools=[WEATHER], temperature=0, stream=True
    )
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, call.type, call.function.name) for call in calls] == [
        (n, "function", "get_weather") for n in (0, 1)
    ]
    assert calls[0].id != calls[1].id


def test_tool_choice(ask):
    both = "What is the weather in Tokyo and Paris?"
    assert arguments(ask(both, tools=[WEATHER], parallel_tool_calls=False)) == [{"city": "Tokyo"}]
    none = ask(both, tools=[WEATHER], tool_choice="none", max_tokens=30)
    assert none.choices[0].message.content and not arguments(none)

    closed = {**CITY, "properties": {"city": {"type": "string", "enum": ["Oslo"]}}}
    tool = {"type": "function", "function": {**WEATHER["function"], "parameters": closed}}
    for choice in ("required", "any", {"type": "function", "function": {"name": "get_weather"}}):
        forced = ask(SUM, tools=[tool], tool_choice=choice, parallel_tool_calls=False)
        assert (forced.choices[0].finish_reason, arguments(forced)) == ("tool_calls", [{"city": "Oslo"}])
    short = {**CITY, "properties": {"city": {**CITY["properties"]["city"], "not": {}}}}
    with pytest.raises(openai.BadRequestError, match="#/properties/city"):
        ask(SUM, tools=[{"type": "function", "function": {"name": "f", "parameters": short, "strict": True}}])


@pytest.mark.parametrize("max_tokens", [3, 8])
def test_a_thought_cut_short_is_the_same_streamed_and_whole(ask, max_tokens):
    whole, streamed = (ask(SUM, stream, enable_thinking=True, max_tokens=max_tokens) for stream in (False, True))
    assert thought(whole) == thought(streamed) and "Add 3 and 4.".startswith(thought(whole))
    for completion in (whole, streamed):
        assert (completion.choices[0].finish_reason, completion.choices[0].message.content) == ("length", "")


def test_a_spent_budget_leaves_room_to_answer(ask):
    completion = ask(SUM, enable_thinking=True, thinking_token_budget=3, max_tokens=40)
    assert completion.usage.completion_tokens_details.reasoning_tokens == 3
    assert thought(completion) == completion.choices[0].message.reasoning == "Add 3"
    assert completion.choices[0].message.content


@pytest.mark.parametrize("thinking", [True, False, None])
def test_a_schema_binds_the_answer_and_not_the_thought(ask, thinking):
    schema = {"properties": {"sum": {"enum": [6, 7]}}, "required": ["sum"], "additionalProperties": False}
    form = {"type": "json_schema", "json_schema": {"name": "sum", "schema": {"type": "object", **schema}}}
    completion = ask(SUM, response_format=form, enable_thinking=thinking)
    assert json.loads(completion.choices[0].message.content)["sum"] in (6, 7)
    assert thought(completion) == ("Add 3 and 4." if thinking else "")


def test_other_guides_and_their_errors(ask):
    def answer(**fields):
        return ask(SUM, **fields).choices[0].message.content

    assert answer(guided_choice=["The sum is 6.", "The sum is 7."]) == "The sum is 7."
    assert answer(structured_outputs={"regex": r"The sum is [0-9]!"}) == "The sum is 7!"
    assert answer(guided_grammar='root ::= "The sum is " [0-9]') == "The sum is 7"
    with pytest.raises(openai.BadRequestError, match=r"guided_json at #/items .*uniqueItems"):
        answer(guided_json={"items": {"uniqueItems": True}})
    with pytest.raises(openai.BadRequestError, match="temperature"):
        answer(temperature=-1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_across_tokens_never_leaks(ask, stream):
    [choice] = ask("Count to 50.", stream, stop=["0 11"]).choices
    assert (choice.message.content, choice.finish_reason) == ("1 2 3 4 5 6 7 8 9 1", "stop")


def test_the_last_message_can_be_continued(ask):
    messages = [{"role": "user", "content": SUM}, {"role": "assistant", "content": "The sum"}]
    assert ask(messages, continue_final_message=True).choices[0].message.content == " is 7."


def test_a_seed_repeats_among_neighbors(ask):
    def sample(seed):
        fields = {"temperature": 2, "top_k": 0, "top_p": 1, "max_tokens": 12, "min_tokens": 12}
        return ask("Tell me a story.", seed=seed, **fields).choices[0].message.content

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(sample, range(6)))
    assert together == [sample(seed) for seed in range(6)] and len(set(together)) > 1


class Address(BaseModel):
    city: str = Field(max_length=20)
    country: Literal["France", "Peru"]


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    homes: list[Address] = Field(min_length=1, max_length=2)


@pytest.mark.hub
def test_parse_with_nested_models_on_a_real_model(smollm_server):
    messages = [{"role": "user", "content": "As JSON: Ada is 36 years old and lives in Paris, France."}]
    completion = connect(smollm_server).chat.completions.parse(model="any", messages=messages, response_format=Person)
    person = completion.choices[0].message.parsed
    assert (person.name, person.age, person.homes[0]) == ("Ada", 36, Address(city="Paris", country="France"))


@pytest.mark.hub
@pytest.mark.parametrize("fields", [{"tools": [WEATHER]}, {"enable_thinking": True}])
def test_a_model_refuses_what_it_lacks(smollm_server, fields):
    body = {"messages": [{"role": "user", "content": SUM}], **fields}
    response = smollm_server.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and "cannot" in response.json()["error"]["message"]
