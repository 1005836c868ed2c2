"""Guides, thinking budgets and tool_choice."""

import itertools
import json
import re
import time

import jsonschema_rs
import pytest

from engine import GenerationFailed, Guide, InvalidRequest, Message, RawPrompt, Tool, ToolCall
from tests.support.text import TOKENIZER, ask, babble, permits, play, start

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
JSON = Guide("json", SCHEMA, "response_format")
THOUGHT = "<|channel>thought\nNo JSON here.<channel|>"
TOOLS = (Tool("f", parameters=SCHEMA), Tool("g"))
F, G = "<|tool_call>call:f{n:1}<tool_call|>", "<|tool_call>call:g{}<tool_call|>"
END = "<|tool_response>"
IN_LOOP = Message("user", "?"), Message("assistant", tool_calls=(ToolCall("g", {}),)), Message("tool", "3")


@pytest.mark.parametrize(
    ("guide", "fits"),
    [
        (JSON, lambda text: jsonschema_rs.is_valid(SCHEMA, json.loads(text))),
        (Guide("json", json.dumps({"enum": ["a", "é"]})), lambda text: json.loads(text) in "aé"),
        (Guide("regex", r"^[0-9]{3}/(x|🙂)$"), re.compile("[0-9]{3}/(x|🙂)").fullmatch),
        (Guide("choice", ('a "b"', "a", "▁<turn|>", "🙂\n")), {'a "b"', "a", "▁<turn|>", "🙂\n"}.__contains__),
        (Guide("grammar", 'root ::= "(" root ")" | "x"'), lambda text: text.strip("()") == "x"),
        (Guide("grammar", 'start: "a" /[bc]/'), {"ab", "ac"}.__contains__),
    ],
)
def test_the_answer_fits_its_guide(guide, fits):
    for seed in range(8):
        reply = babble(seed, guide=guide)
        assert reply.finished.reason == "stop" and fits(reply.text), reply.text


def test_the_thought_is_free_and_the_answer_is_bound():
    assert permits(THOUGHT + '{"n": 1}<turn|>', ask(thinking=True), JSON)
    assert permits('{"n": 1}<turn|>', ask(thinking=True), JSON)
    assert permits('So.<channel|>{"n":1}', ask(*IN_LOOP, thinking=True), JSON)
    assert permits(THOUGHT + "{", RawPrompt("<|think|><turn|>\n<|turn>model\n"), JSON)
    for reply in (THOUGHT + "No", THOUGHT + THOUGHT, "<|channel>thought\nBye.<turn|>", '{"n":1<turn|>', "{<|channel>"):
        assert not permits(reply, ask(thinking=True), JSON)
    assert not permits(THOUGHT, ask(), JSON)


def test_json_may_be_spaced_but_not_padded():
    assert permits('{ "n": 1 }', guide=JSON) and permits('{"n":1}', guide=JSON)
    for padding in ("\n", "  ", "\t", "\r"):
        assert not permits("{" + padding, guide=JSON)
    assert not permits('{"n":1} ', guide=JSON)


@pytest.mark.parametrize(
    ("bounds", "inside", "edge"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.25", "0"),
        ({"minimum": -1.5, "exclusiveMaximum": -1}, "-1.25", "-1"),
    ],
)
def test_an_exclusive_bound_is_left_out_of_a_narrow_range(bounds, inside, edge):
    guide = Guide("json", {"type": "number", **bounds})
    assert permits(inside + "<turn|>", guide=guide) and not permits(edge + "<turn|>", guide=guide)


def test_a_finished_guide_outranks_min_tokens_and_ignore_eos():
    guide = Guide("regex", "12?")
    assert play("1", guide=guide).text == "1"
    for sampling in ({"min_tokens": 9}, {"ignore_eos": True, "min_tokens": 9}, {"max_tokens": 2, "min_tokens": 2}):
        reply = play("1", guide=guide, **sampling)
        assert (reply.text, reply.finished.reason) == ("12", "stop")


@pytest.mark.parametrize(
    ("kind", "value", "complaint"),
    [
        ("json", {"properties": {"a": {"items": {"uniqueItems": True}}}}, "at #/properties/a/items .*uniqueItems"),
        ("json", {"$defs": {"A": {"type": "text"}}, "$ref": "#/$defs/A"}, r"at #/\$defs/A .*text"),
        ("json", {"items": {"oneOf": [{"type": "number"}, {"type": "integer"}]}}, "at #/items .*anyOf"),
        ("json", {"$ref": "#/missing"}, "/missing"),
        ("json", {"$ref": "#"}, "cannot be used"),
        ("json", {"enum": ["x" * 300_000]}, "too large"),
        ("json", "{", "line 1"),
        ("regex", "(a", "unclosed group"),
        ("regex", "(?=a)b", "look-around"),
        ("regex", "a\ud800", "surrogate"),
        ("choice", (), "at least one"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", "start: missing", "missing"),
        ("regex", r"[^\s\S]", "no text can match"),
        # In this process, these two would overflow llguidance's stack.
        ("grammar", "start: r0\n" + "".join(f'r{n}: r{n + 1} "a"?\n' for n in range(9999)) + 'r9999: "a"', "nest too"),
        ("json", {"$ref": "#/0", **{n: {"$ref": f"#/{n + 1}"} for n in range(7000)}, 7000: {}}, "nest too"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_guide_is_refused_at_its_place(kind, value, complaint):
    with pytest.raises(InvalidRequest, match=complaint) as caught:
        start(guide=Guide(kind, value, "the_field"))
    assert caught.value.param == "the_field" and str(caught.value).startswith("the_field")


def test_a_grammar_that_holds_up_the_worker_fails_its_request(monkeypatch):
    monkeypatch.setattr(time, "thread_time", itertools.count(step=0.1).__next__)
    assert play("a" * 10, guide=Guide("regex", "a*")).text == "a" * 10
    with pytest.raises(GenerationFailed, match="too long"):
        play("12" * 50, guide=Guide("regex", "[12]*"))


def test_a_spent_budget_closes_the_thought():
    reply = play("<|channel>thought\n123456", ask(thinking=True, thinking_budget=4))
    assert (reply.reasoning, reply.text, reply.finished.reasoning_tokens) == ("1234", "56", 4)
    assert play("<|channel>thought\n🙂🙂", ask(thinking=True, thinking_budget=2)).reasoning == "🙂"
    assert not permits("<|channel>thought\n1<channel|><|channel>", ask(thinking=True, thinking_budget=1))
    assert not permits("<|channel>", ask(thinking=True, thinking_budget=0))
    assert play("Three.", ask(*IN_LOOP, thinking=True, thinking_budget=0)).text == "Three."


@pytest.mark.parametrize(
    ("options", "allowed", "denied"),
    [
        ({}, ["Hi.", "Hi." + F + G + END, F.replace("1", "3")], []),
        ({"tool_choice": "none"}, ["Hi."], [F]),
        ({"tools": ()}, ["Hi."], [F]),
        ({"parallel_tool_calls": False}, ["Hi." + F + END], [F + G, F + "Hi."]),
        ({"tool_choice": "required"}, [F + G + F + END], ["Hi.", END, F + "Hi.", F.replace("1", "3"), THOUGHT]),
        ({"tool_choice": "required", "thinking": True}, [THOUGHT + G + END, G], [THOUGHT + "Hi.", THOUGHT + END]),
        ({"tool_choice": "required", "parallel_tool_calls": False}, [G + END], [G + F]),
        ({"required_tool": "f"}, [F + END], [G, F + F]),
        (
            {"tools": (Tool("f", parameters=SCHEMA, strict=True), Tool("g"))},
            ["Hi.<turn|>", "Hi." + F + G.replace("{}", "{a:[1,{b:null}]}") + F + END],
            [F.replace("1", "3"), G + F.replace("1", "3"), F.replace(":f", ":h")],
        ),
    ],
)
def test_tool_choice(options, allowed, denied):
    chat = ask(**{"tools": TOOLS, **options})
    assert [reply for reply in allowed if not permits(reply, chat)] == []
    assert [reply for reply in denied if permits(reply, chat)] == []


def test_with_tools_and_a_guide_the_model_calls_or_answers_in_form():
    chat = ask(tools=TOOLS, thinking=True)
    assert permits(THOUGHT + F + G + END, chat, JSON) and permits(THOUGHT + '{"n":2}<turn|>', chat, JSON)
    assert not any(permits(reply, chat, JSON) for reply in ("Hi.", F + "{", '{"n":2}' + F))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "required_tool": "h"}, "not in tools"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": (Tool("a b{"),)}, "a name is"),
        ({"thinking_budget": -2}, "0 or more"),
    ],
)
def test_contradictions_are_refused(options, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        start(ask(**options))


def test_a_failure_quotes_neither_the_grammar_nor_the_reply(capfd):
    """Failures are logged, and so is whatever the library prints."""
    [choice] = start(guide=Guide("regex", "secret[0-9]"))
    with pytest.raises(GenerationFailed) as failure:
        choice._rules.accept(TOKENIZER.id("Q"))
    assert "Q" not in str(failure.value) and "secret" not in str(failure.value)
    for guide in (Guide("regex", "secret("), Guide("grammar", 'start: "secret" x'), Guide("json", {"type": "secret"})):
        with pytest.raises(InvalidRequest, match="secret"):
            start(guide=guide)
    assert capfd.readouterr() == ("", "")
