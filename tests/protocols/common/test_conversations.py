"""A conversation gives the same prompt in every protocol, and a field is honored or refused."""

import json
import uuid

import pytest

from app.protocols.openai.responses.request import ResponsesRequest
from app.protocols.openai.responses.store import ResponseStore
from engine import TooLarge
from engine.text.prompt import MultiModalItem, PlaceholderRange, TokenizedPrompt
from tests.protocols.samples import CITY, COLOR, RED, SUM, TONES, TOOL, TWO_CITIES, WEATHER, turn, user, video
from tests.support.paths import ROOT

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
BODIES = {
    CHAT: {"messages": user(SUM)},
    "/v1/completions": {"prompt": turn(SUM)},
    RESPONSES: {"input": SUM},
    MESSAGES: {"messages": user(SUM), "max_tokens": 50},
    "/api/chat": {"messages": user(SUM), "stream": False},
    "/api/generate": {"prompt": SUM, "stream": False},
    "/generate": {"text": turn(SUM)},
}
CONVERSATIONS = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages", "/api/chat": "messages"}


def sample(name):
    return json.loads((ROOT / "tests" / "fixtures" / "conversations" / f"{name}.json").read_bytes())


def prompt(server, **body):
    ids = server.http.post("/tokenize", json=body).json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"].replace('<|"|>', "`")


def post(server, path, **fields):
    return server.http.post(path, json=BODIES[path] | {"temperature": 0} | fields)


def counts(response):
    """The tokens of the prompt, of the reply, and from the cache."""
    assert response.status_code == 200, response.text
    reply = response.json()
    match reply.get("usage") or reply.get("meta_info") or reply:
        case {"prompt_eval_count": read, "eval_count": written}:
            return read, written, None
        case {"input_tokens": fresh, "cache_read_input_tokens": cached, "output_tokens": written}:
            return fresh + cached, written, cached
        case {"input_tokens": read, "output_tokens": written, "input_tokens_details": details}:
            return read, written, details["cached_tokens"]
        case usage:
            cached = usage.get("prompt_tokens_details", usage)["cached_tokens"]
            return usage["prompt_tokens"], usage["completion_tokens"], cached


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("results-out-of-order", ["Lima", "Tokyo`", "sunny", "rainy"]),
        ("two-assistant-turns", ["The total is 12\n\n5 items are left"]),
        ("system-parts", ["Be brief.\n\n# Rules\n- one"]),
        ("speaker-names", ["Ada: I like tea.", "Boris: I like rum.", "\nWho likes tea?"]),
        (
            "schema-facts-dropped",
            ["integer", "Most rows", "rpt-4471", "small", "large", "Celsius", "Fahrenheit", "Billing month", "2031-04"],
        ),
    ],
)
def test_the_prompt_says_these_in_order(server, name, expected):
    rest = prompt(server, **sample(name))
    for text in expected:
        assert text in rest
        rest = rest.partition(text)[2]


def test_a_stop_string_that_spells_a_control_token(server):
    [choice] = server.http.post("/v1/completions", json=sample("stop-is-control-token")).json()["choices"]
    assert (choice["text"], choice["finish_reason"], bool(choice["reasoning_content"])) == ("", "stop", True)


@pytest.mark.parametrize("path", CONVERSATIONS)
@pytest.mark.parametrize(
    "messages",
    [
        sample("two-assistant-turns")["messages"],
        sample("speaker-names")["messages"],
        [{"role": "user", "content": COLOR, "images": [RED], "videos": [video("red")], "audios": [TONES]}],
    ],
    ids=["neighbors", "names", "attachments"],
)
def test_every_protocol_gives_chats_prompt(server, path, messages):
    """The reference's prompt is the cached one, so what the protocol reads from the cache is equal token for token."""
    fields = {"max_tokens": 1, "cache_salt": uuid.uuid4().hex}
    expected = counts(post(server, CHAT, messages=messages, **fields))[0]
    read, _, cached = counts(post(server, path, **{CONVERSATIONS[path]: messages}, **fields))
    assert read == expected and cached in (None, expected - 1)


def test_attachments_are_parts(server):
    parts = [{"type": "image", "image": RED}, {"type": "video", "video": video("red")}, {"type": "text", "text": COLOR}]
    attached = {"role": "user", "content": COLOR, "images": [RED], "videos": [video("red")]}
    assert prompt(server, messages=[attached]) == prompt(server, messages=user(parts))
    assert "model\nNo.<turn|>" in prompt(server, messages=[*user(SUM), {"role": "assistant", "refusal": "No."}])


@pytest.mark.parametrize("path", [*CONVERSATIONS, "/api/generate"])
def test_a_system_text_at_the_top(server, path):
    messages = [{"role": "system", "content": "Be brief."}, *user(SUM)]
    assert counts(post(server, path, system="Be brief."))[0] == counts(post(server, CHAT, messages=messages))[0]


@pytest.mark.parametrize("path", BODIES)
def test_a_limit_holds_in_any_spelling(server, path):
    names = "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict", "num_predict"
    limits = [{name: 2} for name in names] + [{"options": {"num_predict": 2}}, {"sampling_params": {"max_tokens": 2}}]
    limits += [{"max_tokens_to_sample": 2}, {"generation_config": {"max_new_tokens": 2}}]
    limits += [{"max_tokens": 2, "max_completion_tokens": 9}, {"max_tokens": 9, "max_completion_tokens": 2}]
    limits += [{"max_tokens": 9, "n_predict": 2}, {"max_tokens": 2, "n_predict": -1}]
    assert [counts(post(server, path, **limit))[1] for limit in limits] == [2] * len(limits)
    whole = counts(post(server, path, n_predict=-1))[1]
    for stop in ("stop", "stop_sequences"):
        assert counts(post(server, path, **{stop: [" sum"]}))[1] < whole
    assert "max_new_tokens must be" in post(server, path, max_new_tokens="two").text


def test_a_limit_at_the_top_holds_for_each_prompt_of_a_batch(server):
    fields = {"text": [turn(SUM)] * 2, "sampling_params": [{"max_new_tokens": 1}, {}], "max_tokens": 2}
    assert [each["meta_info"]["completion_tokens"] for each in post(server, "/generate", **fields).json()] == [1, 2]


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        (CHAT, "images", [RED]),
        (CHAT, "instructions", "Be brief."),
        (CHAT, "format", "json"),
        (CHAT, "mirostat", 2),
        ("/v1/completions", "system", "Be brief."),
        ("/v1/completions", "image_data", RED),
        (RESPONSES, "messages", user(SUM)),
        (RESPONSES, "n", 2),
        (MESSAGES, "response_format", {"type": "json_object"}),
        (MESSAGES, "seed", 0),
        (MESSAGES, "thread", {"type": "continue", "previous_message_id": "msg_1"}),
        ("/api/chat", "prompt", SUM),
        ("/api/generate", "tools", [TOOL]),
        ("/generate", "regex", "a"),
    ],
)
def test_a_field_that_the_route_cannot_honor_is_refused(server, path, name, value):
    response = post(server, path, **{name: value})
    assert (response.status_code, f"{name} is not supported" in response.text) == (400, True)


@pytest.mark.parametrize("path", BODIES)
def test_what_no_route_can_honor_is_refused_wherever_it_stands(server, path):
    fields = {"bad_words": ["a"], "allowed_token_ids": [5], "truncate_prompt_tokens": 5, "stop_regex": "a"}
    for name, value in (fields | {"max_length": 30}).items():
        for body in ({name: value}, {"options": {name: value}}, {"sampling_params": {name: value}}):
            assert f"{name} is not supported" in post(server, path, **body).text
    assert "cache_salt is not supported" in post(server, path, options={"cache_salt": "a"}).text


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_a_message_with_parts_is_refused(server, path):
    messages = [*user(SUM), {"role": "assistant", "parts": [{"type": "text", "text": "7"}]}, *user(SUM)]
    assert "parts is not supported" in post(server, path, **{CONVERSATIONS[path]: messages}).text


def test_anthropic_takes_parallel_tool_calls(server):
    tool = {"name": "get_weather", "description": "Look up the weather.", "input_schema": CITY}
    fields = {"messages": user(TWO_CITIES), "tools": [tool], "max_tokens": 200}
    replies = [post(server, MESSAGES, **fields, parallel_tool_calls=parallel).json() for parallel in (True, False)]
    assert [len(reply["content"]) for reply in replies] == [2, 1]


def test_a_tools_fields_may_stand_beside_its_function(server):
    split = TOOL["function"] | {"type": "function", "function": {"name": "get_weather"}}
    assert prompt(server, messages=user(SUM), tools=[split]) == prompt(server, messages=user(SUM), tools=[TOOL])


@pytest.mark.parametrize("path", BODIES)
def test_fields_that_do_nothing_pass(server, path):
    idle = {"n": 1, "typical_p": 1, "mirostat": 0, "images": [], "tools": [], "response_format": {"type": "text"}}
    assert post(server, path, **idle, mystery="a").status_code == 200


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_chats_calls_in_another_protocols_message_are_refused(server, path):
    response = post(server, path, **{CONVERSATIONS[path]: sample("results-out-of-order")["messages"][:2]})
    assert (response.status_code, "tool_calls is not supported" in response.text) == (400, True)


@pytest.mark.parametrize("path", [path for path in BODIES if not path.startswith("/api")])
def test_a_salt_parts_the_prefix_cache(server, path):
    one, other = uuid.uuid4().hex, uuid.uuid4().hex
    read = counts(post(server, path))[0]
    cached = [counts(post(server, path, cache_salt=salt))[2] for salt in (one, other, one, "")]
    assert cached == [0, 0, read - 1, read - 1]


def test_a_salt_parts_the_encoders_cache():
    def key(salt):
        place = PlaceholderRange(0, MultiModalItem(b"picture", 1, 1, list))
        return TokenizedPrompt([1], (place,)).salted(salt).placeholders[0].item.key

    assert key("a") == key("a") and len({key(""), key("a"), key("b")}) == 3


def test_a_conversation_that_cannot_be_stored_is_refused(monkeypatch):
    def thread(**fields):
        return ResponsesRequest.model_validate({"input": SUM, **fields}).full_input(ResponseStore())

    monkeypatch.setattr("app.protocols.openai.responses.request.MAX_CONVERSATION_BYTES", 10)
    assert thread(store=False).history is None
    with pytest.raises(TooLarge, match="store: false"):
        thread()


def test_thinking_and_tool_choice_work_in_any_spelling(server):
    assert post(server, "/api/chat", reasoning_effort="low").json()["message"]["thinking"]
    assert post(server, MESSAGES, enable_thinking=True).json()["content"][0]["type"] == "thinking"
    reply = post(server, "/api/chat", messages=user(WEATHER), tools=[TOOL], tool_choice="none").json()
    assert "tool_calls" not in reply["message"]


def test_a_reasoning_summary_is_filled_when_it_is_asked_for(client):
    fields = {"model": "any", "input": SUM, "temperature": 0}
    assert client.responses.create(**fields, reasoning={"effort": "low"}).output[0].summary == []
    stream = list(client.responses.create(**fields, reasoning={"effort": "low", "summary": "auto"}, stream=True))
    thought = stream[-1].response.output[0]
    added, *deltas, text, part = (event for event in stream if "reasoning_summary" in event.type)
    assert (added.type, added.part.text) == ("response.reasoning_summary_part.added", "")
    told = "".join(event.delta for event in deltas)
    assert told == text.text == part.part.text == thought.summary[0].text == thought.content[0].text != ""
    assert [event.sequence_number for event in stream] == list(range(len(stream)))


def test_a_results_schema_reaches_the_model(server):
    tool = {"type": "function", "name": "f", "parameters": CITY, "output_schema": {"description": "In kelvin."}}
    assert "In kelvin." in prompt(server, messages=user(SUM), tools=[tool])


@pytest.mark.parametrize(
    ("path", "tools"),
    [
        (CHAT, [TOOL, {"type": "web_search"}]),
        ("/api/chat", [TOOL, {"type": "web_search"}]),
        (RESPONSES, [{"type": "web_search"}]),
        (RESPONSES, [TOOL, {"type": "file_search", "vector_store_ids": ["a"]}]),
        (RESPONSES, [TOOL, {"type": "computer"}]),
        (MESSAGES, [{"type": "web_search_20250305", "name": "web_search"}]),
        (MESSAGES, [{"type": "computer_20250124", "name": "computer"}]),
    ],
)
def test_a_tool_that_the_server_lacks_is_refused(server, path, tools):
    response = post(server, path, tools=tools)
    assert (response.status_code, tools[-1]["type"] in response.text) == (400, True)


def test_ollamas_context_needs_its_images_again(server):
    context = post(server, "/api/generate", prompt=COLOR, images=[RED]).json()["context"]
    assert "Send them again" in post(server, "/api/generate", context=context).text
    assert post(server, "/api/generate", context=context, images=[RED]).status_code == 200
