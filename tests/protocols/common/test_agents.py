"""Small requests in the shapes that Codex CLI and Claude Code send."""

import re
from typing import get_args

import openai
import pytest
from anthropic.types.beta import BetaMemoryTool20250818Command

from app.protocols.anthropic.request import CountRequest
from app.protocols.openai.responses.request import ResponsesRequest
from app.protocols.openai.responses.store import ResponseStore
from tests.protocols.samples import CITY, FUNCTION, SUM, WEATHER, events, user
from tests.support.text import FORMAT, TOKENIZER, spelled

GREEDY = {"model": "any", "temperature": 0, "max_output_tokens": 200, "store": False}
WEATHER_TOOL = {"type": "function", **FUNCTION}
PATCH = 'start: "*** Delete " NAME "\\n"\nNAME: /[a-c]{2}/'


def namespace(name, *tools):
    return {"type": "namespace", "name": name, "description": "", "tools": list(tools)}


def shown(chat):
    return spelled(FORMAT.render(chat)).replace('<|"|>', "`")


def responses_prompt(items, **fields):
    return shown(ResponsesRequest.model_validate({"input": items, **fields}).full_input(ResponseStore()).chat)


def declared(prompt):
    return re.findall(r"declaration:([\w.]+)", prompt)


def test_a_call_comes_back_with_its_namespace(client):
    tools = [namespace("sky", WEATHER_TOOL), namespace("sea", WEATHER_TOOL)]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}
    [call] = client.responses.create(
        **GREEDY, input=WEATHER, tools=tools, tool_choice=choice, parallel_tool_calls=False
    ).output
    assert (call.type, call.namespace, call.name) == ("function_call", "sea", "get_weather")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "calm"}
    prompt = responses_prompt([*user(WEATHER), call.to_dict(), result], tools=tools)
    assert declared(prompt) == ["sky.get_weather", "sea.get_weather"]
    assert "call:sea.get_weather{" in prompt and "response:sea.get_weather{value:`calm`}" in prompt


def test_a_custom_tools_input_fits_its_grammar_in_a_stream(client):
    tool = {"type": "custom", "name": "edit", "format": {"type": "grammar", "syntax": "lark", "definition": PATCH}}
    choice = {"type": "custom", "name": "edit"}
    stream = list(client.responses.create(**GREEDY, input=SUM, tools=[tool], tool_choice=choice, stream=True))
    added, delta, done, closed = stream[2:-1]
    [call] = stream[-1].response.output
    assert (call.type, call.name, added.item.input) == ("custom_tool_call", "edit", "")
    assert re.fullmatch(r"\*\*\* Delete [a-c]{2}\n", call.input)
    assert (delta.type, delta.delta, done.input, closed.item) == (
        "response.custom_tool_call_input.delta",
        call.input,
        call.input,
        call,
    )
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "gone"}
    prompt = responses_prompt([*user(SUM), call.to_dict(), result], tools=[tool])
    assert (
        PATCH in prompt and f"call:edit{{input:`{call.input}`}}" in prompt and "response:edit{value:`gone`}" in prompt
    )


def test_a_custom_tool_in_chat(client, server):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": r"\d{3}"}}
    tools = [{"type": "custom", "custom": {"name": "dial", "format": grammar}}]
    body = {"model": "any", "messages": user(SUM), "tools": tools, "tool_choice": tools[0], "temperature": 0}
    message = client.chat.completions.create(**body).choices[0].message
    [call] = message.tool_calls
    assert (call.type, call.custom.name) == ("custom", "dial") and re.fullmatch(r"\d{3}", call.custom.input)
    chunks = events(server.http.post("/v1/chat/completions", json=body | {"stream": True}))
    assert chunks[1]["choices"][0]["delta"]["tool_calls"][0]["custom"] == call.custom.to_dict()
    body["messages"] += [message, {"role": "tool", "tool_call_id": call.id, "content": "busy"}]
    assert client.chat.completions.create(**body).choices[0].message.tool_calls
    grammar["grammar"]["definition"] = "("
    with pytest.raises(openai.BadRequestError, match=r"tools\[0\].custom.format"):
        client.chat.completions.create(**body)


@pytest.mark.parametrize(
    ("tool", "output", "seen"),
    [
        (
            {"type": "shell"},
            {"output": [{"stdout": "a", "stderr": "b", "outcome": {"type": "exit", "exit_code": 3}}]},
            "a\nb\nExit code: 3",
        ),
        ({"type": "local_shell"}, {"output": "a"}, "a"),
        ({"type": "apply_patch"}, {"status": "failed", "output": "No such file."}, "Status: failed. No such file."),
        ({"type": "tool_search", "execution": "client", "parameters": CITY}, {"tools": []}, "No tools were found."),
    ],
    ids=lambda value: value.get("type", "") if isinstance(value, dict) else "",
)
def test_the_tools_that_a_client_runs_have_their_own_items(client, tool, output, seen):
    kind, closers = tool["type"], {52: 30, **dict.fromkeys(TOKENIZER.encode("]") + TOKENIZER.encode("}"), 15)}
    fields = {
        "tools": [tool],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "extra_body": {"logit_bias": closers},
    }
    [call] = client.responses.create(**GREEDY, input=WEATHER, **fields).output
    assert call.type == f"{kind}_call"
    result = {"type": "tool_search_output" if kind == "tool_search" else f"{kind}_call_output", "call_id": call.call_id}
    prompt = responses_prompt([*user(WEATHER), call.to_dict(), result | output], tools=[tool])
    assert f"call:{kind}{{" in prompt and f"response:{kind}{{value:`{seen}" in prompt


def test_a_search_loads_deferred_tools():
    hidden = WEATHER_TOOL | {"defer_loading": True}
    tools = [{"type": "tool_search", "execution": "client"}, hidden]
    assert declared(responses_prompt(SUM, tools=tools)) == ["tool_search"]
    assert declared(responses_prompt(SUM, tools=[{"type": "tool_search"}, hidden])) == ["get_weather"]
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "note"}]},
        *user(SUM),
        {"type": "tool_search_call", "call_id": "1", "execution": "client", "arguments": {"query": "sky"}},
        {"type": "tool_search_output", "call_id": "1", "tools": [namespace("sky", hidden)]},
    ]
    assert declared(responses_prompt(items, tools=tools)) == ["tool_search", "note", "sky.get_weather"]


def test_codexs_web_search_is_left_out_unless_it_is_forced(server):
    forced = {"type": "web_search"}
    path, body = "/v1/responses", {"input": WEATHER, "tools": [WEATHER_TOOL, forced]}
    response = server.http.post(path, json=body | {"temperature": 0})
    assert '{\\"city\\": \\"Lima\\"}' in response.text and "web_search" in response.headers["x-gemma-notice"]
    for fields in ({"tool_choice": forced}, {"tool_choice": "required", "tools": [forced]}):
        response = server.http.post(path, json=body | fields)
        assert (response.status_code, "forces web_search" in response.text) == (400, True)


def test_messages_may_stand_between_calls_and_their_outputs():
    first, second = ({"type": "function_call", "call_id": name, "name": name, "arguments": "{}"} for name in "fg")
    outputs = [{"type": "function_call_output", "call_id": name, "output": name} for name in "fg"]
    aside = {"role": "developer", "content": "Approved."}
    in_order = responses_prompt([*user(SUM), first, outputs[0], aside, second, outputs[1]])
    assert responses_prompt([*user(SUM), first, aside, second, *outputs]) == in_order


@pytest.mark.parametrize("arguments", ['{"city": "Li', "[1]", '{"a":"\\ud83d"}'])
def test_broken_arguments_are_shown_as_they_were(server, arguments):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    messages = [*user(SUM), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Bad JSON."}]
    ids = server.http.post("/tokenize", json={"messages": messages}).json()["tokens"]
    assert f"call:f{arguments}<tool_call|>" in TOKENIZER.decode(ids)
    items = [{"type": "function_call", **call["function"]}, {"type": "function_call_output", "output": "Bad JSON."}]
    assert f"call:f{arguments}<tool_call|>" in responses_prompt([*user(SUM), *items])


def test_a_schema_that_is_not_enforced_in_full_gets_a_notice(server):
    schema = {"name": "numbers", "schema": {"type": "array", "uniqueItems": True}}

    def ask(**fields):
        return server.http.post("/v1/chat/completions", json={"messages": user(SUM), "max_tokens": 1, **fields})

    assert (
        "uniqueItems" in ask(response_format={"type": "json_schema", "json_schema": schema}).headers["x-gemma-notice"]
    )
    assert ask(response_format={"type": "json_schema", "json_schema": schema | {"strict": True}}).status_code == 400
    assert ask(guided_json=schema["schema"]).status_code == 400


def test_claude_codes_changing_first_line_does_not_spoil_the_cache(anthropic_client):
    def usage(stamp):
        texts = [f"x-anthropic-billing-header: cc_version=1.{stamp};", "Mind the tide tables. " * 5]
        system = [{"type": "text", "text": text} for text in texts]
        thinking = {"type": "adaptive", "display": "omitted"}
        messages = [*user(SUM), {"role": "system", "content": [{"type": "text", "text": "It is Friday."}]}]
        fields = {"system": system, "messages": messages, "thinking": thinking}
        return anthropic_client.messages.create(model="any", max_tokens=1, **fields).usage

    usage("a1")
    assert usage("b2").input_tokens == 1


def test_anthropics_tools_are_loaded_added_and_removed():
    def tool(name, **fields):
        return {"name": name, "input_schema": CITY, **fields}

    def prompt(*turns, more=()):
        tools = [tool("find"), tool("a", defer_loading=True), tool("b", defer_loading=True), *more]
        return shown(CountRequest.model_validate({"messages": [*user(SUM), *turns], "tools": tools}).chat())

    def change(kind, **tool):
        return {"role": "system", "content": [{"type": f"tool_{kind}", "tool": tool}]}

    assert declared(prompt()) == ["find"]
    assert declared(prompt(more=[{"type": "tool_search_tool_bm25_20251119", "name": "s"}])) == ["find", "a", "b"]
    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "find", "input": {}}]}
    found = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "tool_reference", "tool_name": "b"}]}
    assert declared(prompt(call, *user([found]), more=[tool("z")])) == ["find", "z", "b"]
    assert "value:`Error: No.`" in prompt(call, *user([found | {"content": "No.", "is_error": True}]))
    changed = prompt(
        change("addition", type="tool_reference", name="a"),
        change("addition", type="tool_definition", definition=tool("c")),
        change("removal", type="tool_reference", name="find"),
    )
    assert declared(changed) == ["a", "c"] and changed.count("<|turn>system") == 1
    passing = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    assert "Hurry." in prompt(passing) and "Hurry." not in prompt(passing, *user(SUM))


def test_anthropics_client_tools_are_declared():
    names = {
        "bash_20250124": "bash",
        "text_editor_20250728": "str_replace_based_edit_tool",
        "memory_20250818": "memory",
    }
    tools = [{"type": type, "name": name} for type, name in names.items()]
    tools[0]["input_examples"] = [{"command": "ls -l"}]
    chat = CountRequest.model_validate({"messages": user(SUM), "tools": tools}).chat()
    assert declared(shown(chat)) == list(names.values()) and "ls -l" in shown(chat)
    commands, memory = get_args(get_args(BetaMemoryTool20250818Command)[0]), chat.tools[2].parameters["properties"]
    assert set(memory) == {name for command in commands for name in command.model_fields}
    assert set(memory["command"]["enum"]) == {get_args(each.model_fields["command"].annotation)[0] for each in commands}


def test_only_the_billing_line_is_left_out():
    system = [{"type": "text", "text": "x-anthropic-billing-header: a;\nBe brief."}]
    assert "system\nBe brief." in shown(CountRequest.model_validate({"messages": user(SUM), "system": system}).chat())


@pytest.mark.hub
def test_adaptive_thinking_on_a_model_that_cannot_think(smollm_server):
    def status(kind):
        body = {"messages": user(SUM), "max_tokens": 1, "thinking": {"type": kind}}
        return smollm_server.http.post("/v1/messages", json=body).status_code

    assert (status("adaptive"), status("enabled")) == (200, 400)
