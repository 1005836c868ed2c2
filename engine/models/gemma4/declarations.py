"""Tool declarations. Gemma knows a small dialect of JSON Schema, so a schema is first flattened into it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from engine.models.gemma4.notation import in_order, key, quoted, write
from engine.models.gemma4.schema import Schema, Unfolded, Walk, combined, types
from engine.request import Tool

# The dialect has no place for these, so the description says them.
_LIMITS = {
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
}


def declarations(tools: Iterable[Tool]) -> list[str]:
    """In the form of `notation`."""
    unfolded = Unfolded()
    return [_declaration(tool, Walk(tool, unfolded)) for tool in tools]


def _declaration(tool: Tool, walk: Walk) -> str:
    fields = [f"description:{quoted(tool.description or '')}"]
    if tool.parameters:
        schema = _flatten(walk, {"type": "object", **tool.parameters}, "#", 0, ("#",))
        inner = [f"properties:{_properties(schema)}"] if schema.get("properties") else []
        inner += [f"required:{write(schema['required'])}"] if schema.get("required") else []
        fields.append("parameters:" + _braced([*inner, f"type:{quoted('OBJECT')}"]))
    return f"declaration:{tool.name}{_braced(fields)}"


def _braced(fields: list[str]) -> str:
    return "{" + ",".join(fields) + "}"


def _properties(schema: Schema) -> str:
    return _braced([f"{key(name)}:{_property(value)}" for name, value in in_order(schema.get("properties", {}))])


def _property(schema: Schema) -> str:
    kind = schema.get("type", "string").upper()
    notes = [schema.get("description", ""), "" if "type" in schema else "Any JSON value."]
    if schema.get("enum") and kind != "STRING":
        notes.append(f"One of: {', '.join(map(_shown, schema['enum']))}.")
    notes += [f"{label}: {schema[name]}." for name, label in _LIMITS.items() if name in schema]

    fields = [f"description:{quoted(_sentences(notes))}"] if any(notes) else []
    if kind == "STRING" and schema.get("enum"):
        fields.append(f"enum:{write(schema['enum'], quote_keys=True)}")
    if kind == "ARRAY" and schema.get("items"):
        fields.append(f"items:{_items(schema['items'])}")
    if schema.get("nullable"):
        fields.append("nullable:true")
    if kind == "OBJECT":
        fields.append(f"properties:{_properties(schema)}")
        fields += [f"required:{write(schema['required'])}"] if schema.get("required") else []
    return _braced([*fields, f"type:{quoted(kind)}"])


def _items(schema: Schema) -> str:
    """Here Google's template prints every key, whether the dialect has it or not."""
    fields = []
    for name, value in in_order(schema):
        if name == "properties":
            fields.append(f"properties:{_properties(schema)}")
        elif value is not None:
            fields.append(f"{key(name)}:{write(value.upper() if name == 'type' else value, quote_keys=True)}")
    return _braced(fields)


def _flatten(walk: Walk, node: object, place: str, depth: int, inside: tuple[str, ...]) -> Schema:
    """No references or unions, and at most one type. `inside` holds the references being unfolded."""
    schema = walk.enter(node, place, depth)

    def child(node: object, *steps: object) -> Schema:
        return _flatten(walk, node, "/".join([place, *map(str, steps)]), depth + 1, inside)

    if "properties" in schema:
        schema["properties"] = {name: child(value, "properties", name) for name, value in schema["properties"].items()}
    if isinstance(schema.get("additionalProperties"), Mapping):
        schema["additionalProperties"] = child(schema["additionalProperties"], "additionalProperties")
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if "items" in schema:
        schema["items"] = child(schema["items"], "items")
    if positions := [child(item, "prefixItems", at) for at, item in enumerate(schema.pop("prefixItems", ()))]:
        schema["items"] = _union([*positions, schema["items"]] if schema.get("items") else positions)
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]

    if (reference := schema.pop("$ref", None)) is not None:
        target = walk.target(reference, place)
        if reference in inside:
            name = "the arguments" if reference == "#" else "the enclosing " + reference.rsplit("/", 1)[-1]
            base = {"type": (types(walk.enter(target, reference, depth)) or ["object"])[0]}
            schema = _noted(base | schema, f"Shaped like {name}.")
        else:
            schema = combined(_flatten(walk, target, reference, depth + 1, (*inside, reference)), schema)
    for at, part in enumerate(schema.pop("allOf", ())):
        schema = combined(child(part, "allOf", at), schema)
    for keyword in ("anyOf", "oneOf"):
        if options := [child(option, keyword, at) for at, option in enumerate(schema.pop(keyword, ()))]:
            union = _union(options)
            description = _sentences([schema.get("description", ""), union.get("description", "")])
            schema = combined(union, schema) | ({"description": description} if description else {})

    kinds = types(schema)
    if len(kinds) > 1:
        schema = _union([schema | {"type": kind} for kind in kinds])
    elif kinds and not isinstance(schema.get("type"), str):
        schema["type"] = kinds[0]
    return schema


def _union(options: list[Schema]) -> Schema:
    """The first type, with all that its options allow. The description names the other types."""
    real = [option for option in options if types(option) != ["null"]] or options
    alike = [option for option in real if types(option) == types(real[0])]
    union = {name: value for name, value in alike[0].items() if all(other.get(name) == value for other in alike)}
    if all("enum" in option for option in alike):
        union["enum"] = list({_shown(value): value for option in alike for value in option["enum"]}.values())
    if items := [option["items"] for option in alike if option.get("items")]:
        union["items"] = _union(items)
    if any("properties" in option for option in alike):
        by_name: dict[str, list[Schema]] = {}
        for option in alike:
            for name, value in option.get("properties", {}).items():
                by_name.setdefault(name, []).append(value)
        union["properties"] = {name: _union(values) for name, values in by_name.items()}
        always = set.intersection(*(set(option.get("required", ())) for option in alike))
        if required := [name for name in alike[0].get("required", ()) if name in always]:
            union["required"] = required
    if len(real) < len(options) or any(option.get("nullable") for option in real):
        union["nullable"] = True
    others = dict.fromkeys(kind for option in real for kind in types(option) if [kind] != types(real[0]))
    return _noted(union, f"May also be: {', '.join(others)}.") if others else union


def _noted(schema: Schema, note: str) -> Schema:
    return schema | {"description": _sentences([schema.get("description", ""), note])}


def _sentences(sentences: list[str]) -> str:
    return " ".join(filter(None, sentences))


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
