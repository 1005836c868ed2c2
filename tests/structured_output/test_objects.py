"""An object that lists its properties takes no others, and loses none that any part of its schema lists."""

import json

import jsonschema_rs
import pydantic
import pytest

from engine import Guide, Tool
from engine.models.gemma4 import notation
from tests.support.text import ask, babble, permits


class Place(pydantic.BaseModel):
    city: str
    country: str


class Trip(pydantic.BaseModel):
    stops: list[Place]
    home: Place | None = None
    notes: dict[str, int] = {}


class Open(pydantic.BaseModel, extra="allow"):
    city: str


def listing(*names, **rest):
    return {"type": "object", "properties": {name: {"type": "integer"} for name in names}, **rest}


def inside(schema):
    return {"type": "object", "properties": {"p": schema}}


def in_answer(schema, value):
    return permits(json.dumps(value) + "<turn|>", guide=Guide("json", schema))


def in_grammar(schema, value):
    return permits(f"={json.dumps(value)}<turn|>", guide=Guide("grammar", f'start: "=" %json {json.dumps(schema)}'))


def in_call(schema, value):
    """In Gemma's notation, or with the whole or the property `p` as JSON."""
    chat = ask(tools=(Tool("f", parameters=schema, strict=True),), required_tool="f")
    whole, inner = (json.dumps(part, separators=",:") for part in (value, value.get("p")))
    spellings = [notation.write(value).replace(notation.QUOTE, '<|"|>'), whole]
    spellings += [f"{{p:{inner}}}"] if list(value) == ["p"] else []
    return any(permits(f"<|tool_call>call:f{text}<tool_call|>", chat) for text in spellings)


LIMA = {"city": "Lima", "country": "Peru"}
AB = {"a": 1, "b": 2}
BASE = {"$defs": {"Base": listing("a")}}


@pytest.mark.parametrize("fits", [in_answer, in_grammar, in_call])
@pytest.mark.parametrize(
    ("schema", "listed", "invented"),
    [
        (Place.model_json_schema(), LIMA, LIMA | {"x": 1}),
        (Trip.model_json_schema(), {"stops": [LIMA], "notes": {"x": 1}}, {"stops": [LIMA | {"x": 1}]}),
        (Trip.model_json_schema(), {"stops": [], "home": LIMA}, {"stops": [], "home": LIMA | {"x": 1}}),
        (listing("a", required=["b"]), AB, AB | {"x": 1}),
        (listing("a", patternProperties={"^b$": {}}), AB, AB | {"x": 1}),
        ({"allOf": [listing("a"), listing("b")]}, AB, AB | {"x": 1}),
        (listing("b", **BASE) | {"$ref": "#/$defs/Base"}, {"b": 2, "a": 1}, AB | {"x": 1}),
        ({"anyOf": [listing("a"), listing("b")]}, {"b": 2}, AB),
        (listing("a", anyOf=[listing("b"), listing("c")]), AB, AB | {"c": 1}),
        ({"allOf": [inside(listing("a")), inside(listing("b"))]}, {"p": AB}, {"p": AB | {"x": 1}}),
        (inside({"allOf": [{"items": listing("a")}, {"items": listing("b")}]}), {"p": [AB]}, {"p": [AB | {"x": 1}]}),
        (inside({"$ref": "#"}), {"p": {"p": {}}}, {"p": {"x": 1}}),
    ],
)
def test_only_listed_properties_are_written(fits, schema, listed, invented):
    assert jsonschema_rs.is_valid(schema, listed) and jsonschema_rs.is_valid(schema, invented)
    assert fits(schema, listed) and not fits(schema, invented)


@pytest.mark.parametrize("fits", [in_answer, in_call])
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (Open.model_json_schema(), {"city": "Lima", "x": 1}),
        (listing("a", additionalProperties={"type": "integer"}), AB),
        (listing("a", required=["a"], minProperties=2), AB),
        ({"allOf": [listing("a"), {"additionalProperties": True}]}, AB),
        ({"type": "object"}, AB),
        (inside(listing()), {"p": AB}),
    ],
)
def test_a_schema_may_allow_more_or_list_none(fits, schema, value):
    assert fits(schema, value)


def test_the_properties_of_a_condition_that_is_not_enforced_may_still_be_written():
    schema = listing("a") | {"if": {"required": ["a"]}, "then": listing("b", required=["b"])}
    assert permits(json.dumps(AB) + "<turn|>", guide=Guide("json", schema, strict=False))


def test_properties_imply_an_object():
    guide = Guide("json", {"properties": {"a": {"const": 1}}, "required": ["a"]})
    assert [json.loads(babble(seed, guide=guide).text) for seed in range(4)] == [{"a": 1}] * 4
