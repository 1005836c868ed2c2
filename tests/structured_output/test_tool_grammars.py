"""Whatever a model writes under a tool's grammar must pass an independent validator."""

from typing import Annotated, Literal

import jsonschema_rs
import pytest
from pydantic import BaseModel, Field

from engine import Guide, InvalidRequest, Tool
from tests.support.text import ask, babble, permits, start


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(min_length=1, max_length=2)
    place: tuple[float, bool]
    notes: dict[str, int] = {}


def chat(parameters):
    return ask(tools=(Tool("f", parameters=parameters, strict=True),), required_tool="f")


def holding(schema):
    return {"properties": {"p": schema}, "required": ["p"], "$defs": {"small": {"type": "integer", "maximum": 3}}}


VALUES = [
    {},
    {"type": ["string", "null", "boolean"]},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r"^\d{2}/[^a-y]$"},
    {"type": "string", "pattern": "^ab"},
    {"type": "string", "pattern": "^a$|^b$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "uri", "minLength": 30, "maxLength": 40},
    {"type": "string", "format": "email", "maxLength": 20},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5},
    {"type": "integer", "multipleOf": 5, "minimum": -20, "maximum": 20},
    {"enum": ["", 'a"b', "é\n", 1.5, None, [1, "x"], {"a b": {}}]},
    {"type": "string", "enum": ["a", 1]},
    {"type": "integer", "enum": [1, 7], "minimum": 5},
    {"const": None},
    {"enum": [f"w{n}" for n in range(3000)]},
    {"type": "array", "items": {"$ref": "#/$defs/small"}, "minItems": 2, "maxItems": 3},
    {"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": False},
    {"type": "array", "prefixItems": [{"const": 1}], "items": {"const": 2}, "minItems": 3},
    {"type": "array", "maxItems": 0},
    {"type": "array", "items": {"type": "string", "maxLength": 10**6}, "maxItems": 10**9},
    {"type": "object"},
    {"properties": {"a:b": {"type": "null"}, "": {"const": 1}, "never": False}, "required": ["a:b", "", "extra"]},
    {"properties": {"a": {"const": 1}}, "additionalProperties": {"const": 2}},
    {"type": "object", "additionalProperties": {"$ref": "#/$defs/small"}, "minProperties": 1},
    {"$ref": "#/$defs/small", "minimum": 2},
    {"$ref": "#/$defs/small", "minimum": 2, "maximum": 9},
    {"allOf": [{"properties": {"a": {"const": 1}}, "required": ["a"]}, {"required": ["b"]}]},
    {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
]


@pytest.mark.parametrize("schema", [{}, {"type": "object"}, Home.model_json_schema(), *map(holding, VALUES)])
def test_arguments_fit_the_schema(schema):
    validator = jsonschema_rs.validator_for(schema, validate_formats=True)
    for seed in range(6):
        reply = babble(seed, chat(schema))
        assert reply.finished.reason == "tool_calls", reply.text
        validator.validate(reply.tool_calls[0].arguments)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {f"p{number}": {"const": number} for number in range(65)}, "required": ["p64"]},
        {"patternProperties": {"^x$": {"const": 1}}, "additionalProperties": False, "minProperties": 1},
    ],
)
def test_arguments_that_the_notation_cannot_bind_are_bound_as_json(schema):
    tools = Tool("f", parameters=schema, strict=True), Tool("f2", parameters=holding({"const": 1}), strict=True)
    calls = [babble(seed, ask(tools=tools, tool_choice="required")).tool_calls[0] for seed in range(8)]
    assert {call.name for call in calls} == {"f", "f2"}
    for call in calls:
        jsonschema_rs.validate(schema if call.name == "f" else holding({"const": 1}), call.arguments)


def test_a_tool_without_parameters_takes_none():
    for parameters in ({}, {"type": "object", "properties": {}}, {"type": "object", "properties": {}, "required": []}):
        assert permits("<|tool_call>call:f{}<tool_call|>", chat(parameters))
        assert not permits("<|tool_call>call:f{a", chat(parameters))


def test_members_come_in_any_order_once_each_in_gemmas_own_notation():
    prompt = chat({"properties": {"a": {"type": "integer"}, "ab": {"type": "string"}, "c": {}}, "required": ["ab"]})

    def fits(members):
        return permits("<|tool_call>call:f{" + members.replace("`", '<|"|>') + "}<tool_call|>", prompt)

    assert all(map(fits, ["ab:``", 'ab:`x, "y"\n}`,a:-1', "c:[{k:`v`},1.5],a:0,ab:`🙂`"]))
    assert not any(map(fits, ["", "a:1", "ab:1", "ab:``,ab:``", "ab:``,d:1", "ab:``,", "ab:``,a:1.5"]))


@pytest.mark.parametrize(
    ("schema", "complaint"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "text"}, "not a type"),
        ({"type": "string", "pattern": "(a"}, "unclosed group"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, "anyOf"),
        ({"enum": []}, "no value"),
    ],
)
def test_what_cannot_be_bound_is_refused_at_its_place(schema, complaint):
    with pytest.raises(InvalidRequest, match=f"(?s)'f', at #/properties/p: .*{complaint}"):
        start(chat(holding(schema)))
    assert start(ask(tools=(Tool("f", parameters=holding(schema)),))), "without a grammar the schema is only advice"


@pytest.mark.parametrize(
    ("kind", "value", "fitting", "unfitting"),
    [
        ("regex", r"^\d+/x?$", "12/", "12"),
        ("regex", "a*", "", "b"),
        ("grammar", 'root ::= text "."\ntext ::= [^\\n]+', "Hi.", "Hi"),
        ("grammar", "start: line+\nline: /[+-]/ /.*/ LF -> change\n%import common.LF", '+a "}"\n-\n', "+a"),
    ],
)
def test_a_tools_one_text_fits_its_grammar(kind, value, fitting, unfitting):
    prompt = ask(tools=(Tool("f", strict=True, grammar=Guide(kind, value)),))
    call = '<|tool_call>call:f{input:<|"|>%s<|"|>}<tool_call|>'
    assert permits(call % fitting, prompt) and not permits(call % unfitting, prompt)
