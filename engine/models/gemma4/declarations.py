"""Tool declarations, in Gemma's notation."""

from collections.abc import Iterable, Mapping
from typing import Any

from engine.models.gemma4.dialect import in_dialect
from engine.models.gemma4.notation import in_order, key, quoted, write
from engine.request import Tool


def declarations(tools: Iterable[Tool]) -> list[str]:
    return [_declaration(tool) for tool in in_dialect(tools)]


def _declaration(tool: Tool) -> str:
    fields = [f"description:{quoted(tool.description)}"]
    if schema := tool.parameters:
        inner = [f"properties:{_properties(schema)}"] if schema.get("properties") else []
        inner += [f"required:{write(schema['required'])}"] if schema.get("required") else []
        fields.append("parameters:" + _braced([*inner, f"type:{quoted('OBJECT')}"]))
    return f"declaration:{tool.name}{_braced(fields)}"


def _braced(fields: list[str]) -> str:
    return "{" + ",".join(fields) + "}"


def _properties(schema: Mapping[str, Any]) -> str:
    return _braced([f"{key(name)}:{_fields(value)}" for name, value in in_order(schema["properties"])])


def _fields(schema: Mapping[str, Any], is_items: bool = False) -> str:
    """Google's template prints the items of an array's items as plain data."""
    fields = []
    for name, value in in_order(schema):
        if name == "properties":
            fields.append(f"properties:{_properties(schema)}")
        elif name == "items" and not is_items:
            fields.append(f"items:{_fields(value, is_items=True)}")
        elif value is not None:
            fields.append(f"{key(name)}:{write(value.upper() if name == 'type' else value, quote_keys=True)}")
    return _braced(fields)
