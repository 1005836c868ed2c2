"""The schemas that pydantic and zod write. pydantic, the calendar and an independent validator are the judges."""

import calendar
import datetime
import enum
import json
import re
from pathlib import Path

import jsonschema_rs
import pydantic
import pytest

from engine import Guide, InvalidRequest, Request, Tool
from tests.support.text import DECODING, ask, babble, permits


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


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
    schema = {"properties": {f"p{number}": {} for number in range(65)}}
    chat, _ = as_tool(schema, strict=False)
    assert permits("<|tool_call>call:f{p64:1}<tool_call|>", chat) and not permits("Hi.", chat)
    assert "at most 64 parameters" in DECODING.notices(Request(chat))[0]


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
