"""Every fact of a tool's schema reaches Gemma 4, in the dialect or in a description."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Chat, Tool
from tests.models.gemma4.prompts import WITH_A_RULE, chosen, declared, shown
from tests.support.text import spelled

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def shape(kind, **properties):
    return {"type": "object", "properties": {"kind": {"const": kind}, **properties}, "required": ["kind", *properties]}


@pytest.mark.parametrize(
    ("schema", "description"),
    [
        (TEXT | {"default": "a", "examples": ["b", "c"]}, 'Default: "a". Examples: "b", "c".'),
        (WHOLE | {"default": 0, "title": "P"}, "Default: 0."),
        (
            TEXT | {"title": "Month", "deprecated": True, "x-unit": "kg"},
            'Title: Month. deprecated: true. x-unit: "kg".',
        ),
        ({"type": "array", "uniqueItems": True}, "uniqueItems: true."),
        ({"type": "array", "prefixItems": [TEXT, WHOLE]}, "Items in order: string, integer."),
        ({"prefixItems": [TEXT], "items": False}, "Maximum items: 1. Items in order: string."),
        ({"additionalProperties": WHOLE}, "Values of any other keys: integer."),
        ({"additionalProperties": True}, "It may have any other keys."),
        ({"anyOf": [WHOLE, {"enum": ["all"]}]}, 'May also be: {"enum":["all"]}.'),
        ({"anyOf": [{"enum": ["auto"]}, TEXT]}, 'Options: {"enum":["auto"]} or {"type":"string"}.'),
        ({"anyOf": [WHOLE | {"minimum": 1}, {"type": "null", "description": "All."}]}, "Null means: All. Minimum: 1."),
        ({"allOf": [TEXT | {"pattern": "a"}, {"pattern": "b"}]}, 'Pattern: a. Also: {"pattern":"b"}.'),
        ({"$ref": "#/$defs/Unit", "description": "Outer."}, "Outer. Inner."),
        (TEXT | {"not": {"$ref": "#/$defs/Unit"}}, 'not: {"type":"string","description":"Inner."}.'),
        (
            {"anyOf": [shape("dot"), shape("disc", r=WHOLE)]},
            'Options: {"properties":{"kind":{"enum":["dot"]}},"required":["kind"]} or '
            '{"properties":{"kind":{"enum":["disc"]},"r":{}},"required":["kind","r"]}.',
        ),
    ],
)
def test_what_the_dialect_lacks_is_in_the_description(schema, description):
    assert shown(schema, **{"$defs": {"Unit": TEXT | {"description": "Inner."}}}).split("`")[1] == description


def test_facts_of_the_whole_go_to_the_tools_description():
    one_of = {"properties": {"a": TEXT, "b": TEXT}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert declared(one_of | {"description": "More."}).split("`")[1] == (
        'D More. Options: {"required":["a"]} or {"required":["b"]}.'
    )
    plain = {"properties": {"a": TEXT}}
    noise = {"title": "fArguments", "description": "D", "additionalProperties": False, "$schema": "draft-07"}
    assert declared(plain | noise) == declared(plain)


def _wrapped(inner):
    several = st.lists(inner, min_size=1, max_size=3)
    return st.one_of(
        *(several.map(lambda each, key=key: {key: each}) for key in ("anyOf", "oneOf", "allOf", "prefixItems")),
        *(inner.map(lambda one, key=key: {key: one}) for key in ("items", "additionalProperties", "not")),
        st.dictionaries(st.sampled_from("ab"), inner).map(lambda each: {"properties": each}),
        st.tuples(inner, inner).map(lambda two: two[0] | two[1]),
    )


_FACTS = st.sampled_from(["description", "pattern", "const", "x-note"]).flatmap(
    lambda key: st.integers(1000, 9999).map(lambda number: {key: f"fact{number}"})
)
_TYPES = st.sampled_from([TEXT, WHOLE, {"type": "object"}, {"type": ["array", "string"]}, {"type": "null"}])


@given(st.recursive(_FACTS | _TYPES, _wrapped, max_leaves=8))
def test_no_fact_is_lost_however_the_schema_is_composed(schema):
    text = shown(schema)
    assert [fact[:4] for fact in str(schema).split("fact")[1:] if f"fact{fact[:4]}" not in text] == []


def test_nested_unions_do_not_multiply():
    schema = TEXT
    for level in range(14):
        schema = {"anyOf": [shape("a", next=schema), shape("b", level={"const": level}), TEXT | {"pattern": '"'}]}
    assert len(shown(schema)) < 100_000


@pytest.mark.parametrize("whole", [False, True])
def test_a_template_that_would_drop_facts_gets_them_in_descriptions(tmp_path, whole):
    tokenizer, format = chosen(tmp_path, WITH_A_RULE + "{{ tools | tojson }}" * whole)
    tool = Tool("f", "D", {"properties": {"a": TEXT | {"default": "x"}}, "required": ["a"]})
    text = spelled(format.render(Chat("Hi.", (tool,))), tokenizer)
    assert ('"default": "x"' in text, 'Default: "x".' in text) == (whole, not whole)
