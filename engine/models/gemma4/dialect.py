"""Gemma knows a small dialect of JSON Schema. What that has no place for is said in the descriptions."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from engine.models.gemma4.schema import Unfolded, Walk, types
from engine.models.gemma4.unfolding import both, sentences, unfolded
from engine.request import Tool
from engine.structured_output.json_schemas import Schema

_PLACES = {"string": ("enum",), "array": ("items",), "object": ("properties", "required")}
"""The keywords that the dialect has for a type."""
_LABELS = {
    "title": "Title",
    "enum": "One of",
    "minimum": "Minimum",
    "maximum": "Maximum",
    "exclusiveMinimum": "Greater than",
    "exclusiveMaximum": "Less than",
    "multipleOf": "Multiple of",
    "minLength": "Minimum length",
    "maxLength": "Maximum length",
    "pattern": "Pattern",
    "format": "Format",
    "minItems": "Minimum items",
    "maxItems": "Maximum items",
    "prefixItems": "Items in order",
    "additionalProperties": "Values of any other keys",
    "allOf": "Also",
    "default": "Default",
    "examples": "Examples",
}


def in_dialect(tools: Iterable[Tool]) -> list[Tool]:
    size = Unfolded()
    return [_tool(tool, Walk(tool, size)) for tool in tools]


def _tool(tool: Tool, walk: Walk) -> Tool:
    description = tool.description or ""
    if not tool.parameters:
        return replace(tool, description=description)
    schema = unfolded(walk, {**tool.parameters, "type": "object"})
    if schema.get("description", "") in description:  # Libraries put a class's docstring in both places.
        schema.pop("description", None)
    if _letters(schema.get("title", "")).startswith(_letters(tool.name)):
        schema.pop("title", None)
    parameters = _property(walk, tool.name, schema)
    description = sentences([description, parameters.pop("description", "")])
    return replace(tool, description=description, parameters=parameters)


def _property(walk: Walk, name: str, schema: Schema) -> Schema:
    rest = _single(walk, schema)
    notes = [rest.pop("description", ""), "" if "type" in rest else "Any JSON value."]
    kept = {"type": rest.pop("type", "string")}
    kept |= {key: value for key in (*_PLACES.get(kept["type"], ()), "nullable") if (value := rest.pop(key, None))}
    if kept["type"] == "object":
        kept["properties"] = _properties(walk, kept)
    if "items" in kept:
        kept["items"] = _items(walk, kept["items"])
    if _letters(rest.get("title", name)) == _letters(name):
        rest.pop("title", None)
    if rest.get("additionalProperties") is False:  # A list of properties says as much.
        del rest["additionalProperties"]
    facts = [_fact(key, rest[key]) for key in (_LABELS | rest) if key in rest]
    walk.count(name, sum(map(len, facts)))
    return _noted(kept, *notes, *facts)


def _properties(walk: Walk, schema: Schema) -> Schema:
    return {name: _property(walk, name, value) for name, value in schema.get("properties", {}).items()}


def _items(walk: Walk, schema: Schema) -> Schema:
    """Here Google's template prints every keyword, whether the dialect has it or not."""
    items = _single(walk, schema)
    return items | {"properties": _properties(walk, items)} if "properties" in items else items


def _single(walk: Walk, schema: Schema) -> Schema:
    """A copy with no union and at most one type. The schemas inside it stay as they are."""
    schema = dict(schema)
    for keyword in ("anyOf", "oneOf"):
        if options := schema.pop(keyword, ()):
            inherited = {"type": schema["type"]} if "type" in schema else {}
            schema = both(schema, _union(walk, [inherited | option for option in options]))
    if positions := schema.get("prefixItems"):
        schema["items"] = _either([*positions, schema["items"]] if schema.get("items") else positions)
    kinds = types(schema)
    first, *others = [kind for kind in kinds if kind != "null"] or kinds or [""]
    if first:
        schema["type"] = first
    if "null" in kinds and first != "null":
        schema["nullable"] = True
    return _noted(schema, f"May also be: {', '.join(others)}.") if others else schema


def _union(walk: Walk, options: list[Schema]) -> Schema:
    """The first type, with all that its options allow. The description has what is each option's own."""
    real = [option for option in options if _kinds(option) != ["null"]] or options
    first = _kinds(real[0])
    alike = [option for option in real if _kinds(option) == first]
    union = _single(walk, alike[0]) if len(alike) == 1 else _overlaid(walk, alike)
    if len(real) < len(options):
        nulls = [option.get("description") for option in options if _kinds(option) == ["null"]]
        union = _noted(union | {"nullable": True}, *(f"Null means: {text}" for text in nulls if text))
    if others := [_said(option) for option in real if _kinds(option) != first]:
        union = _noted(union, f"May also be: {', '.join(dict.fromkeys(others))}.")
    walk.count("anyOf", len(union.get("description", "")))
    return union


def _overlaid(walk: Walk, options: list[Schema]) -> Schema:
    """Several of one type."""
    shared = {key: value for key, value in options[0].items() if all(o.get(key, ...) == value for o in options)}
    owns = [{key: value for key, value in option.items() if key not in shared} for option in options]
    union = shared | ({"type": kinds} if (kinds := _kinds(options[0])) else {})
    if all("enum" in own for own in owns):
        union["enum"] = _distinct(value for own in owns for value in own["enum"])
    if items := [own["items"] for own in owns if own.get("items")]:
        union["items"] = _either(items)
    by_name: dict[str, list[Schema]] = {}
    for own in owns:
        for name, value in own.get("properties", {}).items():
            by_name.setdefault(name, []).append(value)
    if by_name:
        properties = union["properties"] = {name: _either(values) for name, values in by_name.items()}
        for own in (own for own in owns if "properties" in own):  # What the union's properties say is not said again.
            own["properties"] = {name: {} if properties[name] == v else v for name, v in own["properties"].items()}
    always = set.intersection(*(set(option.get("required", ())) for option in options))
    if required := [name for name in options[0].get("required", ()) if name in always]:
        union["required"] = required
    union = _single(walk, union)
    if all(own.keys() <= {"type", "enum"} & union.keys() for own in owns):
        return union
    return _noted(union, f"Options: {' or '.join(map(_json, owns))}.")


def _kinds(schema: Schema) -> list[str]:
    """Its types, or else those of its options."""
    options = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    return types(schema) or list(dict.fromkeys(kind for option in options for kind in _kinds(option)))


def _either(options: list[Schema]) -> Schema:
    first, *others = _distinct(options)
    return {"anyOf": [first, *others]} if others else first


def _distinct(values: Iterable[Any]) -> list[Any]:
    return list({_json(value): value for value in values}.values())


def _fact(keyword: str, value: Any) -> str:
    if keyword == "additionalProperties" and value in (True, {}):
        return "It may have any other keys."
    if keyword in ("title", "pattern", "format"):
        text = str(value)
    elif keyword in ("enum", "examples") and isinstance(value, list | tuple):
        text = ", ".join(map(_json, value))
    elif keyword in ("prefixItems", "allOf"):
        text = ", ".join(map(_said, value))
    else:
        text = _said(value) if keyword == "additionalProperties" and isinstance(value, dict) else _json(value)
    return f"{_LABELS.get(keyword, keyword)}: {text}."


def _said(schema: Schema) -> str:
    return " or ".join(types(schema)) if schema.keys() == {"type"} else _json(schema)


def _noted(schema: Schema, *notes: str) -> Schema:
    description = sentences([schema.get("description", ""), *notes])
    return schema | {"description": description} if description else schema


def _letters(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text)).lower()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)
