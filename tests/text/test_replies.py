"""Reply parsing and stop rules, with a model that writes what it is told to."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Delta, Finished, Message, RawPrompt, Tool, ToolCall, replies
from engine.text.stops import Stops
from tests.support.text import FORMAT, TOKENIZER, ask, events_of, ids_of, play, start

TOOLS = ask(tools=(Tool("add"), Tool("read-file")))
THINKING = ask(thinking=True)
STRING = {"type": "string"}
THOUGHT = "<|channel>thought\nAdd them.<channel|>"
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="▁"), max_size=12)
AWKWARD = TEXT | st.sampled_from(['<|"|>', "<tool_call|>", "a:b", " a", "true", "{", "'", "\\", "\n"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | AWKWARD,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3),
    max_leaves=5,
)


def called(text, prompt=TOOLS, **sampling):
    return play("<|tool_call>" + text.replace("`", '<|"|>') + "<tool_call|><|tool_response>", prompt, **sampling)


def test_the_thought_is_split_from_the_answer_by_token_id():
    reply = play(THOUGHT + "Nine", THINKING)
    assert (reply.reasoning, reply.text) == ("Add them.", "Nine")
    assert reply.finished.reasoning_tokens == len(TOKENIZER.encode("Add them."))
    spelled = play(TOKENIZER.encode(THOUGHT), THINKING)
    assert (spelled.reasoning, spelled.text) == ("", THOUGHT)


def test_after_a_tool_result_the_reply_starts_inside_a_thought():
    history = Message("user", "?"), Message("assistant", tool_calls=(ToolCall("add", {}),)), Message("tool", "3")
    reply = play("It says 3.<channel|>Three.", ask(*history, thinking=True))
    assert (reply.reasoning, reply.text) == ("It says 3.", "Three.")
    assert play("Three.", ask(*history)).text == "Three."


@pytest.mark.parametrize("max_tokens", range(1, 9))
def test_a_thought_that_is_cut_short_never_reaches_the_answer(max_tokens):
    reply = play("<|channel>thought\nAdd them, add them all.", THINKING, max_tokens=max_tokens)
    assert (reply.text, reply.finished.reason, len(reply.tokens)) == ("", "length", max_tokens)
    assert "Add them, add them all.".startswith(reply.reasoning)


@pytest.mark.parametrize(
    ("text", "name", "arguments"),
    [
        (
            "call:plan{steps:[{at:{h:9}},{at:{h:10}}],ok:true}",
            "plan",
            {"steps": [{"at": {"h": h}} for h in (9, 10)], "ok": True},
        ),
        ('call:note{s:`say "hi", {a:1} C:\\new`}', "note", {"s": 'say "hi", {a:1} C:\\new'}),
        ("call:add{}", "add", {}),
        ("call:add(a:2)", "add", {"a": 2}),
        ("call:add(a=2, b=None,)", "add", {"a": 2, "b": None}),
        ('call:add({"a": "x\\ny"})', "add", {"a": "x\ny"}),
        ("call:read-file{p:'a, b.txt'}", "read-file", {"p": "a, b.txt"}),
        ("call:files.Read_File{p:New York}", "read-file", {"p": "New York"}),
    ],
)
def test_calls_are_read_and_fixed(text, name, arguments):
    reply = called(text)
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [(name, arguments)]
    assert (reply.text, reply.finished.reason, reply.finished.matched) == ("", "tool_calls", 50)


@pytest.mark.parametrize(
    ("written", "value"), [("`ls -l`", "ls -l"), ("`a, {b}` ", "a, {b}"), ("`a` or `b`", "`a` or `b`")]
)
def test_backticks_around_a_value_are_quotes(written, value):
    [call] = play(f"<|tool_call>call:add{{cmd:{written}}}<tool_call|>", TOOLS).tool_calls
    assert call.arguments == {"cmd": value}


@pytest.mark.parametrize(("said", "meant"), [("f", "a.f"), ("b::g", "b.g"), ("g", "g"), ("c.f", "c.f")])
def test_a_namespace_is_supplied_only_where_there_is_no_doubt(said, meant):
    tools = ask(tools=(Tool("a.f"), Tool("a.g"), Tool("b.g")))
    assert called(f"call:{said}{{}}", tools).tool_calls[0].name == meant


@pytest.mark.parametrize(
    "text",
    [
        "call:add",
        "call:{a:1}",
        "call:add{a:1",
        "call:add{a:`x}",
        "call:add{p:a, b.txt}",
        "call:add{a:1 b:2}",
        "call:add{a:1}{b:2}",
        "call:add{a:1e999}",
        "call:add{p:'C:\\new'}",
        'call:add{a:"\\ud800"}',
        "call:add{a:" + "[" * 70 + "]" * 70 + "}",
    ],
)
def test_a_call_with_no_plain_meaning_comes_back_as_text(text):
    reply = called(text)
    assert (reply.text, reply.tool_calls, reply.finished.reason) == (text.replace("`", '"'), (), "stop")


def test_a_call_that_is_cut_short_is_text_and_one_that_is_left_open_is_a_call():
    cut = called("call:add{a:12345}", max_tokens=len(ids_of("<|tool_call>call:add{a:12")))
    assert (cut.text, cut.tool_calls, cut.finished.reason) == ("call:add{a:12", (), "length")
    reply = play("<|channel>thought\nGo.<|tool_call>call:add{a:1}<|tool_response>", TOOLS)
    assert (reply.reasoning, reply.tool_calls[0].arguments) == ("Go.", {"a": 1})


@given(st.dictionaries(AWKWARD, JSON, max_size=4))
def test_any_arguments_survive_render_then_parse(arguments):
    call = Message("assistant", tool_calls=(ToolCall("add", arguments),))
    ids = ids_of(FORMAT.render(ask(Message("user", "?"), call, Message("tool", ""))))
    [parsed] = play(ids[ids.index(48) : ids.index(50) + 1], TOOLS).tool_calls
    assert parsed.arguments == arguments


@given(TEXT, TEXT, TEXT, st.randoms(use_true_random=False))
def test_pieces_join_to_the_whole_however_the_model_splits_them(thought, answer, argument, random):
    def tokens(text):
        """Some characters as their own tokens, the others byte by byte."""
        pieces = (TOKENIZER.encode(c) if random.random() < 0.5 else [byte(b) for b in c.encode()] for c in text)
        return [id for piece in pieces for id in piece]

    def byte(value):
        return TOKENIZER.id(f"<0x{value:02X}>")

    call = [48, *tokens("call:add{a:"), 52, *tokens(argument), 52, *tokens("}"), 49]
    ids = [100, *tokens("thought\n" + thought), 101, *tokens(answer), *call, *call, 50]
    reply = play(ids, TOOLS)
    assert (reply.reasoning, reply.text) == (thought, answer)
    assert [call.arguments for call in reply.tool_calls] == [{"a": argument}] * 2
    assert len({call.id for call in reply.tool_calls}) == 2
    assert [token.id for token in reply.tokens] == ids


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3), st.booleans())
def test_stop_strings_do_not_depend_on_the_split(pieces, stops, include):
    whole = "".join(pieces)
    hits = [(end, -len(stop)) for end in range(len(whole) + 1) for stop in stops if whole[:end].endswith(stop)]
    end, back = min(hits, default=(len(whole), 0))
    matcher, sent = Stops(stops, include), ""
    for piece in pieces:
        sent += matcher.feed(piece) if matcher.matched is None else ""
    assert sent + matcher.flush() == whole[: end if include else end + back]
    assert matcher.matched == (whole[end + back : end] or None)


def test_stop_strings_bind_only_the_answer():
    reply = play(THOUGHT + "I Add them.", THINKING, stop=("", "dd th"))
    assert (reply.reasoning, reply.text, reply.finished.matched) == ("Add them.", "I A", "dd th")
    assert called("call:add{a:1}", stop=("a",)).finished.reason == "tool_calls"
    assert play("The sum", stop=("sum is",)).text == "The sum"


def test_stop_tokens():
    [is_] = TOKENIZER.encode(" is")
    reply = play("The sum is 7.", stop_token_ids=(is_,))
    assert (reply.text, reply.finished.matched, reply.tokens[-1].id) == ("The sum", is_, is_)
    assert play("The sum is 7.", stop_token_ids=(is_,), include_stop=True).text == "The sum is"


def test_min_tokens_and_ignore_eos():
    assert play("", min_tokens=5).finished == Finished(0, "stop", 6, 0, 106)
    assert play("1,2,3,4", stop=(",",), min_tokens=2).text == "1,2"
    reply = play("a<turn|>b", ignore_eos=True, max_tokens=5)
    assert (reply.text, reply.finished.reason, reply.finished.completion_tokens) == ("ab", "length", 5)


def test_a_raw_prompt_is_parsed_but_keeps_its_calls():
    call = '<|tool_call>call:f{a:<|"|>x<|"|>}<tool_call|>'
    reply = play("Hm.<channel|>" + call + "<|tool_response>", RawPrompt("<|turn>model\n<|channel>thought\n"))
    assert (reply.reasoning, reply.text, reply.tool_calls, reply.finished.reason) == ("Hm.", call, (), "stop")
    assert play("thought\nHm.", RawPrompt("<|channel>")).reasoning == "Hm."
    verbatim = play(THOUGHT + "Nine<turn|>", RawPrompt("a"), skip_special_tokens=False)
    assert (verbatim.reasoning, verbatim.text) == ("", THOUGHT + "Nine")


def test_a_character_is_never_split():
    assert [event.text for event in events_of("🙂") if isinstance(event, Delta)] == ["", "", "", "🙂", ""]


def test_abort_sends_what_was_held():
    [choice] = start(temperature=0, stop=("ab",))
    _, events = choice.advance(np.eye(TOKENIZER.size, dtype=np.float32)[TOKENIZER.id("a")])
    assert events[0].text == ""
    [reply] = replies(events + choice.abort())
    assert (reply.text, reply.finished, choice.abort()) == ("a", Finished(0, "abort", 1), [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        *((STRING, word, word) for word in ("94107", "1.10", "12e3", "1e999", "-0", "true", "9" * 30)),
        (STRING, "null", None),
        ({"enum": ["None", "Some"]}, "None", "None"),
        ({"type": ["string", "null"]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"anyOf": [STRING, {"type": "number"}]}, "7", 7),
        ({"type": "number"}, "1.10", 1.1),
        ({}, "1.10", 1.1),
        ({"items": STRING}, "[1,2.50]", ["1", "2.50"]),
        ({"prefixItems": [{"type": "integer"}, STRING]}, "[1,2]", [1, "2"]),
        ({"additionalProperties": STRING, "properties": {"n": {}}}, "{n:1,m:2}", {"n": 1, "m": "2"}),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "{a:{zip:1}}", {"a": {"zip": "1"}}),
    ],
)
def test_a_bare_value_has_its_declared_type(schema, written, value):
    tool = Tool("Send", "", {"properties": {"a": schema, "zip": STRING}})
    [call] = called(f"call:send{{a:{written}}}", ask(tools=(tool,))).tool_calls
    assert repr(call.arguments) == repr({"a": value})


@pytest.mark.parametrize("prompt", [THINKING, RawPrompt("<|turn>model\n")], ids=["chat", "raw"])
@pytest.mark.parametrize(
    ("stop", "reasoning", "text"),
    [
        ("<channel|>", "Add them.", ""),
        ("em.<channel|>Ni", "Add th", ""),
        ("<|channel>thought", "", ""),
        ("\n<|turn>user", "Add them.", "Nine\nand ten"),
    ],
)
def test_a_stop_string_may_spell_a_control_token(prompt, stop, reasoning, text):
    written = THOUGHT + "Nine\nand ten\n<|turn>user\nMore"
    reply = play(written, prompt, stop=(stop,))
    assert (reply.reasoning, reply.text, reply.finished.matched) == (reasoning, text, stop)
    assert stop not in TOKENIZER.decode(token.id for token in reply.tokens[:-1])


def test_stop_strings_with_control_tokens_lose_nothing_else():
    assert play("One\n<|turn>model\n", stop=("\n<|turn>user",)).text == "One\nmodel\n"
    assert play("One\n<|turn>user\n", stop=("\n<|turn>user",), include_stop=True).text == "One\nuser"
    assert play("a<turn|>b", stop=("<turn|>",), ignore_eos=True).finished.completion_tokens == 2
    assert play(THOUGHT + "Nine", THINKING, stop=("channel", "|")).text == "Nine"
    reply = called("call:add{a:1}<tool_call|><|tool_call>call:add{a:2}", stop=("<tool_call|>",))
    assert ([call.arguments for call in reply.tool_calls], reply.finished.reason) == ([{"a": 1}], "tool_calls")
