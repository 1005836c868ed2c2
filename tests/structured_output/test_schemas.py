"""The schemas that pydantic and zod write. pydantic, the calendar and an independent validator are the judges."""

import calendar
import datetime
import enum
import json
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema_rs
import pydantic
import pytest

from engine import Guide, InvalidRequest, Request, Tool
from tests.support.text import DECODING, ask, babble, permits


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"]


class Branch(pydantic.BaseModel):
    kind: Literal["branch"]
    rest: "Tree"


Tree = Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")]


def holding(schema):
    return {"type": "object", "properties": {"p": schema}, "required": ["p"], "additionalProperties": False}


def as_guide(schema, strict):
    return ask(), Guide("json", schema, strict=strict)


def as_tool(schema, strict):
    return ask(tools=(Tool("f", parameters=schema, strict=strict),), required_tool="f"), None


def written(chat, guide):
    """What a model with no idea writes, and the notices."""
    reply = babble(0, chat, guide)
    value = json.loads(reply.text) if guide else reply.tool_calls[0].arguments
    return value, " ".join(DECODING.notices(Request(chat, guide=guide)))


@pytest.mark.parametrize("bind", [as_guide, as_tool])
@pytest.mark.parametrize(
    "kind",
    [
        Path,
        pydantic.UUID4,
        pydantic.IPvAnyAddress,
        datetime.datetime,
        Tree,
        dict[Side, int],
        pydantic.conint(ge=-(2**63), le=2**63 - 1),
        pydantic.confloat(ge=-3.4028235e38, le=3.4028235e38),
    ],
)
def test_pydantics_types_are_enforced_in_full(bind, kind):
    model = pydantic.create_model("Model", p=(kind, ...))
    value, notices = written(*bind(model.model_json_schema(), strict=True))
    model.model_validate(value)
    assert not notices


@pytest.mark.parametrize("bind", [as_guide, as_tool])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": False, "minItems": 2.0, "maxItems": 2.0},
        {"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]{3}$", "maxLength": 2**53},
        {"type": "string", "pattern": r"^(?=.*\d)(?=.*[(x])(?=.{4}$).+$"},
        {"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"const": 1}},
        {"type": "object", "propertyNames": {"pattern": "^x$"}, "additionalProperties": {"const": 1}},
        {"type": "object", "properties": {"a": {"not": {}}}, "additionalProperties": False},
        {"properties": {"a": {"const": 1}}, "unevaluatedProperties": False},
        {"properties": {"a": {"const": 1}, "b": {"const": 2}}, "minProperties": 1, "maxProperties": 1},
        {"oneOf": [{"const": 1, "title": "Low"}, {"const": 2, "title": "High"}, {"type": "null"}]},
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}]},
    ],
)
def test_what_has_an_equivalent_is_enforced_in_full(bind, schema):
    value, notices = written(*bind(holding(schema), strict=True))
    jsonschema_rs.validate(holding(schema), value)
    assert not notices


@pytest.mark.parametrize("bind", [as_guide, as_tool])
@pytest.mark.parametrize(
    ("schema", "enforced", "named"),
    [
        (pydantic.TypeAdapter(set[int]).json_schema(), {"type": "array", "items": {"type": "integer"}}, "uniqueItems"),
        ({"type": "string", "pattern": r"^(?!0(0|\)))\d{3}$"}, {"pattern": r"^\d{3}$"}, "look-arounds"),
        ({"type": "string", "pattern": r"(a)\1", "maxLength": 2}, {"maxLength": 2}, "pattern"),
        ({"oneOf": [{"type": "number"}, {"type": "integer"}]}, {"type": "number"}, "oneOf"),
    ],
)
def test_the_rest_is_named_in_a_notice_or_under_strict_refused(bind, schema, enforced, named):
    value, notices = written(*bind(holding(schema), strict=False))
    jsonschema_rs.validate(holding(enforced), value)
    assert re.search(f"not enforced: .*{named}.* at #/properties/p", notices)
    with pytest.raises(InvalidRequest, match="#/properties/p"):
        written(*bind(holding(schema), strict=True))


def test_a_forced_tool_that_no_grammar_can_bind_is_still_called():
    chat, _ = as_tool(holding({"type": "text"}), strict=False)
    assert permits("<|tool_call>call:f{p:1}<tool_call|>", chat) and not permits("Hi.", chat)
    assert "not a type" in DECODING.notices(Request(chat))[0]


@pytest.mark.parametrize("bind", [as_guide, as_tool])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"type": "object", "minProperties": 2},
        {"type": "integer", "multipleOf": 4_000_000_007},
        {"oneOf": [holding({}) | {"additionalProperties": True}, {"properties": {"q": {}}, "required": ["q"]}]},
        {"oneOf": [{"enum": [1, 2]}, {"const": 2.0}]},
    ],
)
def test_a_match_that_cannot_be_kept_is_not_promised(bind, schema):
    with pytest.raises(InvalidRequest, match=r"#/properties/p.*no grammar can enforce"):
        written(*bind(holding(schema), strict=True))


@pytest.mark.parametrize("bind", [as_guide, as_tool])
def test_only_the_definitions_in_use_count(bind):
    parts = {"Unused": {"uniqueItems": True}, "Id": {"const": 7}}
    assert written(*bind(holding({"$ref": "#/$defs/Id"}) | {"$defs": parts}, strict=True)) == ({"p": 7}, "")
    with pytest.raises(InvalidRequest, match=r"#/parts/Unused.*uniqueItems"):
        written(*bind(holding({"$ref": "#/parts/Unused"}) | {"parts": parts}, strict=True))


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("number", [1234567890123456789, 2**53 + 1, -(10**23), 191067.09150239054])
def test_a_long_number_is_written_exactly_or_refused(number, strict):
    assert written(*as_tool(holding({"enum": [number]}), strict)) == ({"p": number}, "")
    for schema in ({"enum": [1, number]}, {"const": {"id": [number]}}):
        with pytest.raises(InvalidRequest, match=f"{number} at #/properties/p has too many digits"):
            written(*as_guide(holding(schema), strict))


@pytest.mark.parametrize("number", [2**53, -(10**18), 3.141592653589793, 1e-7])
def test_a_number_that_a_float_holds_is_written_exactly(number):
    assert written(*as_guide(holding({"const": number}), strict=True)) == ({"p": number}, "")


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize("edge", [1234567890123456789, 1234567890123456700, 2**60])
def test_a_long_bound_is_never_passed(kind, edge):
    for key, outward in (("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)):
        guide = Guide("json", {"type": kind, key: edge})
        assert not permits(f"{edge + outward * (not key.startswith('ex'))}<turn|>", guide=guide)
        assert permits(f"{edge - outward * 10**6}<turn|>", guide=guide)
    with pytest.raises(InvalidRequest, match="differ only past"):
        written(*as_guide({"type": kind, "minimum": edge, "maximum": edge + 9}, strict=True))


@pytest.mark.parametrize("address", ["a.b@c.de", "o'k@c.de", ".a@c.de", "a..b@c.de", "a.@c.de"])
def test_zods_email_is_enforced(address):
    pattern = r"^(?!\.)(?!.*\.\.)([a-z'\.]*)[a-z]@([a-z]+\.)+[a-z]{2,}$"
    guide = Guide("json", {"type": "string", "pattern": pattern})
    assert permits(f'"{address}"<turn|>', guide=guide) == bool(re.match(pattern, address))


@pytest.mark.parametrize(("name", "reference"), [({"$anchor": "a"}, "#a"), ({"$id": "urn:a"}, "urn:a")])
def test_a_part_that_is_referred_to_by_name_is_checked_too(name, reference):
    schema = holding({"$ref": reference}) | {"$defs": {"A": name | {"const": 2**53 + 1}}}
    with pytest.raises(InvalidRequest, match="too many digits"):
        written(*as_guide(schema, strict=True))


@pytest.mark.parametrize("bind", [as_guide, as_tool])
@pytest.mark.parametrize("key", ["anyOf", "oneOf"])
def test_a_reference_into_a_union_keeps_its_target(bind, key):
    union = {key: [{"not": {}} if key == "anyOf" else False, {"const": 1}, {"const": 2}]}
    schema = {"properties": {"a": union, "b": {"$ref": f"#/properties/a/{key}/1"}}, "required": ["b"]}
    assert written(*bind(schema, strict=True))[0]["b"] == 1


def test_nullable_allows_null():
    assert permits('{"p":null}<turn|>', guide=Guide("json", holding({"type": "string", "nullable": True})))


def test_an_old_draft_does_not_switch_keywords_off():
    schema = holding({"const": 1}) | {"$schema": "http://json-schema.org/draft-04/schema#"}
    assert written(*as_guide(schema, strict=True)) == ({"p": 1}, "")


def test_a_date_is_one_that_the_calendar_has():
    def fits(day):
        return permits(f'"{day}T10:00:00Z"<turn|>', guide=Guide("json", {"type": "string", "format": "date-time"}))

    for year, month in [(2023, month) for month in range(1, 13)] + [(2024, 2), (1900, 2), (2000, 2)]:
        last = calendar.monthrange(year, month)[1]
        assert fits(f"{year}-{month:02}-{last}") and not fits(f"{year}-{month:02}-{last + 1}")


def test_a_wide_schema_is_told_its_real_fault():
    schema = {"type": "object", "properties": {f"p{number}": {} for number in range(8000)}}
    with pytest.raises(InvalidRequest, match="one object has 8,000 properties"):
        written(*as_guide(schema, strict=True))
