"""The expected strings agree with Google's template, except in the tests named for one of its faults."""

from typing import Literal

import pytest
from pydantic import BaseModel

from engine import InvalidRequest, Media, Message, Tool, ToolCall
from engine.text.prompt import Breakpoint
from tests.models.gemma4.prompts import CALL, LOOP, RESULT, START, USER, declared, render, shown
from tests.support.text import FORMAT, TOKENIZER, ask, ids_of, spelled


def test_the_system_turn_holds_thinking_text_and_tools():
    chat = ask(Message("system", " Be brief. "), USER, thinking=True, tools=(Tool("f", "D"),))
    pieces = FORMAT.render(chat)
    tools = '<bos><|turn>system\n<|think|>\nBe brief.<|tool>declaration:f{description:<|"|>D<|"|>}<tool|>'
    assert [spelled(pieces[:at]) for at, piece in enumerate(pieces) if piece == Breakpoint()] == [
        tools,
        tools + "<turn|>\n",
    ]
    assert render(USER) == START


def test_system_parts_and_later_system_messages():
    assert render(Message("system", ("a", "b")), USER, Message("system", "c")) == (
        "<bos><|turn>system\na b <turn|>\n<|turn>user\nHi.<turn|>\n<|turn>system\nc<turn|>\n<|turn>model\n"
    )


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("text", ["<|think|>Be brief.", "<|think|>\n<|think|> Be brief."])
def test_a_system_message_can_switch_thinking_on_once(text, thinking):
    ids = ids_of(FORMAT.render(ask(Message("system", text), USER, thinking=thinking)))
    assert ids == ids_of(FORMAT.render(ask(Message("system", "Be brief."), USER, thinking=True)))


def test_media_stay_in_place():
    message = Message("user", (Media("image", b""), " Look. ", Media("audio", b"")))
    assert render(message) == "<bos><|turn>user\n<|image|>Look.<|audio|><turn|>\n<|turn>model\n"
    result = Message("tool", (Media("image", b""), "ok"), tool_call_id="1")
    assert render(USER, CALL, result) == START + LOOP + "<|image|>"


def test_only_the_thoughts_of_the_current_tool_loop_are_kept():
    thoughtful = Message("assistant", reasoning="Hm.", tool_calls=CALL.tool_calls)
    assert render(USER, thoughtful, RESULT, thinking=True).endswith(
        "<|turn>model\n<|channel>thought\nHm.\n<channel|>" + LOOP + "<|channel>thought\n"
    )
    answer = Message("assistant", "<|channel>thought\nSo.<channel|>Done.", reasoning="So.")
    assert render(USER, thoughtful, RESULT, answer, USER) == START + LOOP + "Done.<turn|>\n" + START[len("<bos>") :]


def test_the_last_message_can_be_continued():
    assert render(USER, Message("assistant", "One, "), continue_final_message=True) == START + "One, "
    thought = Message("assistant", reasoning="First")
    assert render(USER, thought, continue_final_message=True) == START + "<|channel>thought\nFirst"
    assert render(USER, Message("assistant", "One.")) == START + "One.<turn|>\n<|turn>model\n"


@pytest.mark.parametrize(
    ("messages", "options", "complaint"),
    [
        ((USER,), {"continue_final_message": True}, "from the assistant"),
        ((USER, RESULT), {}, "must follow"),
        ((USER, CALL), {}, "each result"),
        ((USER, CALL, Message("tool", "ok", tool_call_id="9")), {}, "none of the tool calls"),
    ],
)
def test_a_conversation_that_makes_no_sense_is_refused(messages, options, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        render(*messages, **options)


def test_tool_choice_none_hides_the_tools_unless_they_were_used():
    options = {"tools": (Tool("f"),), "tool_choice": "none"}
    assert render(USER, **options) == START
    assert "declaration:f" in render(USER, CALL, RESULT, **options)


def test_fault_text_beside_a_call_leaves_the_turn_open():
    assert render(USER, Message("assistant", "Wait.", tool_calls=CALL.tool_calls), RESULT) == START + "Wait." + LOOP


@pytest.mark.parametrize("parts", [("one ", "two"), ("one", " two"), ("one", "", "two")])
def test_fault_text_parts_keep_their_words_apart(parts):
    assert "user\none two<turn|>" in render(Message("user", parts))


def test_fault_no_text_becomes_a_control_token():
    def controls(text):
        tool = Tool("f", text, {"properties": {text: {"description": text, "enum": [text]}}, "required": [text]})
        call = Message("assistant", text, text, (ToolCall(text, {text: text}),))
        chat = ask(Message("system", text), Message("user", (text, text)), call, Message("tool", text), tools=(tool,))
        return [id for id in ids_of(FORMAT.render(chat)) if id in TOKENIZER.control_ids]

    assert controls(":" + "".join(TOKENIZER.controls)) == controls(":plain")
    with pytest.raises(InvalidRequest, match="surrogate"):
        controls("\ud800")


def test_a_plain_declaration():
    properties = {
        "type": {"type": "string", "enum": ["a"], "description": "Kind."},
        "At": {"type": "array", "items": {"type": "object", "properties": {"h": {"type": "integer"}}, "title": "T"}},
    }
    assert declared({"type": "object", "properties": properties, "required": ["type"]}) == (
        "declaration:f{description:`D`,parameters:{properties:{At:{items:{properties:{h:{type:`INTEGER`}},title:`T`,"
        "type:`OBJECT`},type:`ARRAY`},type:{description:`Kind.`,enum:[`a`],type:`STRING`}},required:[`type`],"
        "type:`OBJECT`}}"
    )


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": ["string", "null"]}, "{nullable:true,type:`STRING`}"),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "{nullable:true,type:`INTEGER`}"),
        ({"type": ["string", "integer"]}, "{description:`May also be: integer.`,type:`STRING`}"),
        ({"oneOf": [{"const": "a"}, {"const": "b"}]}, "{enum:[`a`,`b`],type:`STRING`}"),
        ({"type": "integer", "enum": [1, 2]}, "{description:`One of: 1, 2.`,type:`INTEGER`}"),
        ({"type": "integer", "minimum": 0, "description": "Age."}, "{description:`Age. Minimum: 0.`,type:`INTEGER`}"),
        ({"type": "object", "title": "T"}, "{description:`Title: T.`,properties:{},type:`OBJECT`}"),
        ({"type": "string", "description": None}, "{type:`STRING`}"),
        (
            {"type": "array", "prefixItems": [{"type": "number"}] * 2},
            "{description:`Items in order: number, number.`,items:{type:`NUMBER`},type:`ARRAY`}",
        ),
        ({"type": []}, "{description:`Any JSON value.`,type:`STRING`}"),
        (True, "{description:`Any JSON value.`,type:`STRING`}"),
    ],
)
def test_fault_schemas_are_flattened(schema, expected):
    assert shown(schema) == expected


def test_fault_nested_and_recursive_models_are_unfolded():
    class Node(BaseModel):
        kind: Literal["a"]
        next: "Node | None" = None

    assert shown({"$ref": "#/$defs/Node", "description": "Head."}, **{"$defs": Node.model_json_schema()["$defs"]}) == (
        "{description:`Head. Title: Node.`,properties:{kind:{enum:[`a`],type:`STRING`},next:{description:`Shaped like "
        "the enclosing Node. Default: null.`,nullable:true,properties:{},type:`OBJECT`}},required:[`kind`],"
        "type:`OBJECT`}"
    )


def test_fault_parameters_without_a_type_or_description():
    assert declared({"properties": {}}, None) == "declaration:f{description:``,parameters:{type:`OBJECT`}}"


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"$ref": "#/$defs/Missing"}, "#/properties/p: .*does not exist"),
        ({"$ref": "other.json"}, "must point into this schema"),
        ({"properties": ["a"]}, "properties must be an object"),
        ({"items": 3}, "#/properties/p/items"),
        ({"$ref": "#/$defs/0"}, "the tools exceed"),
    ],
)
def test_a_bad_schema_is_refused_at_its_place(schema, complaint):
    both = {"description": "x" * 10_000}
    bomb = {str(n): both | {"properties": dict.fromkeys("abcd", {"$ref": f"#/$defs/{n + 1}"})} for n in range(12)}  # noqa: RUF024
    with pytest.raises(InvalidRequest, match=complaint):
        shown(schema, **{"$defs": bomb | {"12": {}}})
