import json
import re

import openai
import pytest

from tests.protocols.samples import (
    COLOR,
    RED,
    RED_URI,
    SUM,
    TONES,
    TOOL,
    TWO_CITIES,
    VERDICT,
    VERDICTS,
    WEATHER,
    events,
    user,
    video,
)


@pytest.fixture
def ask(client):
    def ask(content, **fields):
        messages = fields.pop("messages", None) or user(content)
        fields = {"temperature": 0, "max_tokens": 100} | fields
        return client.chat.completions.create(model="any", messages=messages, extra_body=fields)

    return ask


def text(words):
    return {"type": "text", "text": words}


def test_a_whole_reply_has_true_usage_and_logprobs(ask, reference):
    case = reference["sum"]
    reply = ask(SUM, logprobs=True, top_logprobs=2)
    [choice] = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("The sum is 7.", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(case["prompt_ids"]),
        len(case["reply_ids"]),
    )
    assert b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode() == case["reply"]
    assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert choice.logprobs.content[0].logprob == pytest.approx(case["top_logprobs"][0][0][1], abs=0.005)


def test_a_stream_has_whole_characters_then_usage_then_done(server, reference):
    body = {"messages": user("Say hello in Japanese."), "temperature": 0, "stream": True}
    response = server.http.post("/v1/chat/completions", json=body | {"stream_options": {"include_usage": True}})
    *chunks, last = events(response)
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.text.endswith("data: [DONE]\n\n")
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "こんにちは 🙂"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], len(reference["bytes"]["reply_ids"]))
    assert all("usage" not in chunk for chunk in events(server.http.post("/v1/chat/completions", json=body)))


def test_several_choices_stream_side_by_side(client):
    with client.chat.completions.stream(model="any", messages=user(SUM), temperature=0, n=3) as stream:
        choices = stream.get_final_completion().choices
    assert [(choice.index, choice.message.content) for choice in choices] == [(i, "The sum is 7.") for i in range(3)]


def test_a_repeated_prompt_reports_cached_tokens(ask):
    ask("Count to 20.", max_tokens=1)
    assert ask("Count to 20.", max_tokens=1).usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": {"url": RED_URI}},
        {"type": "image_url", "image_url": RED},
        {"type": "image", "image": RED_URI},
        {"type": "image", "url": RED_URI},
        {"type": "image", "image_url": {"url": RED_URI}},
        {"type": "file", "file": {"file_data": RED_URI}},
    ],
)
def test_every_spelling_of_an_image(ask, part):
    assert ask([part, text(COLOR)]).choices[0].message.content == "red"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_audio", "input_audio": {"data": TONES, "format": "mp3"}},
        {"type": "input_audio", "input_audio": {"url": f"data:audio/wav;base64,{TONES}"}},
        {"type": "audio_url", "audio_url": {"url": f"data:audio/webm;codecs=opus;base64,{TONES}"}},
        {"type": "audio", "audio": TONES},
        {"type": "audio", "url": TONES},
    ],
)
def test_every_spelling_of_audio(ask, part):
    assert ask([part, text("What do you hear?")]).choices[0].message.content == "low high"


def test_every_spelling_of_a_video_and_its_options(server):
    data = video("red", "blue", "red", "blue")

    def frames(part, **fields):
        tokens = server.http.post("/tokenize", json={"messages": user([part]), **fields}).json()["tokens"]
        return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"].count("<|image>")

    part = {"type": "video_url", "video_url": {"url": data}}
    others = [{"type": "input_video", "input_video": {key: data}} for key in ("data", "url")]
    assert [frames(it) for it in (part, *others, {"type": "video", "video": data})] == [4] * 4
    for fields in ({"video_fps": 0.5}, {"video_max_frames": 2}, {"mm_processor_kwargs": {"num_frames": 2}}):
        assert frames(part, **fields) == 2


def test_every_spelling_of_the_image_budget(server, reference):
    def count(image, **fields):
        content = [{"type": "image_url", "image_url": {"url": RED, **image}}, text(COLOR)]
        return server.http.post("/tokenize", json={"messages": user(content), **fields}).json()["count"]

    low = count({"detail": "low"})
    assert low == count({}, visual_token_budget=70) == count({}, mm_processor_kwargs={"max_soft_tokens": 70})
    assert low < count({"detail": "auto"}) == len(reference["image"]["prompt_ids"]) < count({"detail": "high"})


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({}, False),
        ({"enable_thinking": True}, True),
        ({"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "low"}, True),
        ({"reasoning": {"effort": "high"}}, True),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, True),
        ({"reasoning_effort": "none"}, False),
        ({"reasoning_effort": "high", "enable_thinking": False}, False),
    ],
)
def test_every_thinking_switch(ask, fields, thinks):
    reply = ask(SUM, **fields)
    message = reply.choices[0].message
    assert message.content == "The sum is 7."
    assert message.reasoning_content == message.reasoning == ("Add 3 and 4." if thinks else None)
    assert (reply.usage.completion_tokens_details.reasoning_tokens > 0) == thinks


@pytest.mark.parametrize(
    "budget", [{"thinking_token_budget": 2}, {"max_thinking_tokens": 2}, {"thinking": {"budget_tokens": 2}}]
)
def test_every_thinking_budget(ask, budget):
    message = ask(SUM, enable_thinking=True, **budget).choices[0].message
    assert message.reasoning and "Add 3 and".startswith(message.reasoning)
    assert message.content


def test_the_thought_can_be_hidden(ask):
    reply = ask(SUM, enable_thinking=True, include_reasoning=False)
    assert reply.usage.completion_tokens_details.reasoning_tokens and reply.choices[0].message.reasoning is None


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(client, thinking, streamed):
    def step(messages):
        fields = {"model": "any", "messages": messages, "tools": [TOOL], "temperature": 0}
        fields["extra_body"] = {"enable_thinking": thinking}
        if not streamed:
            return client.chat.completions.create(**fields).choices[0]
        with client.chat.completions.stream(**fields) as stream:
            return stream.get_final_completion().choices[0]

    asked = step(user(WEATHER))
    [call] = asked.message.tool_calls
    assert (asked.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Lima"}
    answered = step([*user(WEATHER), asked.message, {"role": "tool", "tool_call_id": call.id, "content": "sunny"}])
    assert (answered.finish_reason, answered.message.content) == ("stop", "It is sunny in Lima.")
    assert getattr(answered.message, "reasoning", None) == ("The tool has answered." if thinking else None)


def test_streamed_calls_each_open_with_index_id_type_and_name(client):
    stream = client.chat.completions.create(
        model="m", messages=user(TWO_CITIES), tools=[TOOL], temperature=0, stream=True
    )
    calls = [call for chunk in stream for call in chunk.choices[0].delta.tool_calls or ()]
    assert [(call.index, call.type, call.function.name) for call in calls] == [
        (i, "function", "get_weather") for i in (0, 1)
    ]
    assert len({call.id for call in calls}) == 2


@pytest.mark.parametrize(
    ("content", "fields", "calls"),
    [
        (WEATHER, {"tool_choice": "none"}, 0),
        (TWO_CITIES, {"parallel_tool_calls": False}, 1),
        *(
            (SUM, {"tool_choice": choice, "parallel_tool_calls": False}, 1)
            for choice in (
                "required",
                "any",
                {"type": "function", "function": {"name": "ping"}},
                {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [{"name": "ping"}]}},
            )
        ),
    ],
)
def test_tool_choice(ask, content, fields, calls):
    ping = {"type": "function", "function": {"name": "ping", "parameters": VERDICT}}
    message = ask(content, tools=[ping if content == SUM else TOOL], **fields).choices[0].message
    assert len(message.tool_calls or ()) == calls


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": {"type": "json_schema", "json_schema": {"name": "v", "schema": VERDICT}}},
        {"response_format": {"type": "json_object", "schema": VERDICT}},
        {"structured_outputs": {"json": VERDICT}, "enable_thinking": True},
        {"guided_json": json.dumps(VERDICT)},
    ],
)
def test_every_spelling_of_a_schema(ask, fields):
    assert json.loads(ask(SUM, **fields).choices[0].message.content) in VERDICTS


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("kind", "value"), [("regex", "x|y"), ("choice", ["x", "y"]), ("grammar", 'root ::= "x" | "y"')]
)
def test_every_spelling_of_the_other_guides(ask, nested, kind, value):
    fields = {"structured_outputs": {kind: value}} if nested else {f"guided_{kind}": value}
    assert ask(SUM, **fields).choices[0].message.content in ("x", "y")


def test_sampling_fields_reach_the_engine(ask, reference):
    def said(content=SUM, **fields):
        return ask(content, **fields).choices[0].message.content

    the, _, is_, *_ = reference["sum"]["reply_ids"]
    assert said(stop=" is") == said(stop=["", " is"]) == said(stop_token_ids=[is_]) == "The sum"
    assert said(stop=" is", include_stop_str_in_output=True) == "The sum is"
    assert said(max_completion_tokens=2) == "The sum"
    assert not said(logit_bias={the: -100}).startswith("The ")
    assert ask(SUM, ignore_eos=True, max_tokens=20).choices[0].finish_reason == "length"
    assert ask(SUM, min_tokens=12, max_tokens=20).usage.completion_tokens >= 12
    hot = {"temperature": 2, "top_k": -1, "top_p": 1, "max_tokens": 12}
    assert said(**hot, seed=1) == said(**hot, seed=1) != said(**hot, seed=2)
    for narrowing in ({"top_k": 1}, {"top_p": 0.01}, {"min_p": 0.9}):
        assert said(**hot | narrowing) == "The sum is 7."
    for penalty in ({"frequency_penalty": 2}, {"repetition_penalty": 10}):
        assert said("Count to 50.", max_tokens=30, **penalty) != said("Count to 50.", max_tokens=30)


def test_a_final_message_can_be_continued(ask):
    messages = [*user(SUM), {"role": "assistant", "content": "The sum is"}]
    reply = ask(None, messages=messages, continue_final_message=True, add_generation_prompt=False)
    assert reply.choices[0].message.content == " 7."


def test_model_is_optional_and_unknown_fields_and_nulls_pass(server):
    body = {"messages": user(SUM), "temperature": 0, "stop": None, "n": None, "tools": None, "functions": [], "new": 1}
    reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"][0]["message"]["content"] == "The sum is 7."


@pytest.mark.parametrize(
    ("fields", "blamed"),
    [
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"modalities": ["text", "audio"]}, "modalities[1]"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_choice"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": user([{"type": "image_url"}])}, "messages[0].content[0].image_url"),
        ({"messages": user([text("Hi"), {"type": "image", "image": "bm90IG1lZGlh"}])}, "messages[0].content[1]"),
    ],
)
def test_a_bad_request_raises_the_clients_error_and_names_the_field(ask, fields, blamed):
    with pytest.raises(openai.BadRequestError, match=re.escape(blamed)) as caught:
        ask(SUM, stream=True, **fields)
    assert caught.value.type == "invalid_request_error"


def test_models(client, ask):
    [model] = client.models.list()
    assert model.id == ask(SUM).model == client.models.retrieve("some/other-name").id
    assert model.max_model_len == 4096
