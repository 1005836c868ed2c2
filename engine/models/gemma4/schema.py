"""The parts of JSON Schema that declarations and grammars both need: checks, references and implied types."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from engine.errors import InvalidRequest
from engine.request import Tool
from engine.structured_output.json_schemas import Schema, resolve, type_of

MAX_NODES = 50_000
MAX_CHARACTERS = 8_000_000
MAX_DEPTH = 32

_SHAPES: Mapping[str, tuple[str, tuple[type, ...]]] = {
    **dict.fromkeys(("properties", "$defs", "definitions"), ("an object", (Mapping,))),
    **dict.fromkeys(("enum", "anyOf", "oneOf", "allOf", "prefixItems"), ("an array", (list, tuple))),
    **dict.fromkeys(("$ref", "pattern", "format", "description"), ("a string", (str,))),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), ("a whole number", (int,))),
    "type": ("a string or an array", (str, list, tuple)),
}
_NESTED = {"properties", "additionalProperties", "items", "prefixItems", "anyOf", "oneOf", "allOf"}


@dataclass
class Unfolded:
    """How large a request's tools have become. A few references can unfold into millions of parts."""

    nodes: int = 0
    characters: int = 0


class Walk:
    """One pass over a tool's schema."""

    def __init__(self, tool: Tool, unfolded: Unfolded) -> None:
        self.tool = tool
        self._unfolded = unfolded

    def count(self, place: str, characters: int) -> None:
        self._unfolded.nodes += 1
        self._unfolded.characters += len(place) + characters
        if self._unfolded.nodes > MAX_NODES or self._unfolded.characters > MAX_CHARACTERS:
            self.refuse(
                place,
                f"with $ref expanded, the tools exceed {MAX_NODES} parts or {MAX_CHARACTERS} characters. Simplify them",
            )

    def refuse(self, place: str, problem: str) -> NoReturn:
        raise InvalidRequest(f"The parameters of tool {self.tool.name!r}, at {place[:300]}: {problem[:600]}.", "tools")

    def enter(self, node: object, place: str, depth: int) -> Schema:
        """A checked copy of one schema, without the keys that are null."""
        if depth > MAX_DEPTH:
            self.refuse(place, f"the schema is more than {MAX_DEPTH} levels deep. Flatten it")
        own = {key: value for key, value in node.items() if key not in _NESTED} if isinstance(node, Mapping) else {}
        self.count(place, len(json.dumps(own, default=str)))
        if isinstance(node, bool):
            return {}
        if not isinstance(node, Mapping):
            self.refuse(place, "a schema must be an object")
        schema = {key: value for key, value in node.items() if value is not None or key in ("const", "default")}
        if schema.get("type") in ("", []):
            del schema["type"]
        for key, value in schema.items():
            if isinstance(value, float) and value.is_integer() and key in _SHAPES:  # JSON Schema takes 2.0 for 2.
                schema[key] = value = int(value)
            if key in _SHAPES and not isinstance(value, _SHAPES[key][1]):
                self.refuse(place, f"{key} must be {_SHAPES[key][0]}")
        if isinstance(schema.get("required"), bool):  # Draft 3 put it on the property, and people still do.
            del schema["required"]
        for key in ("required", "type"):
            names = schema.get(key, ())
            if not isinstance(names, list | tuple | str) or not all(isinstance(name, str) for name in names):
                self.refuse(place, f"{key} must hold strings")
        if isinstance(schema.get("required"), str):
            self.refuse(place, "required must be an array")
        if isinstance(schema.get("type"), list) and len(schema["type"]) > 7:
            self.refuse(place, "type lists more types than JSON has")
        return schema

    def target(self, reference: str, place: str) -> object:
        if reference != "#" and not reference.startswith("#/"):
            self.refuse(place, f"$ref must point into this schema, as in #/$defs/Name, not to {reference!r}")
        if (node := resolve(reference, self.tool.parameters)) is None:
            self.refuse(place, f"$ref points to {reference!r}, which does not exist")
        return node


def types(schema: Schema) -> list[str]:
    """Stated or implied, in lower case; empty if any value will do."""
    if stated := schema.get("type"):
        return [name.lower() for name in ([stated] if isinstance(stated, str) else stated)]
    if values := [schema["const"]] if "const" in schema else schema.get("enum"):
        return list(dict.fromkeys(map(type_of, values)))
    if schema.keys() & {"properties", "required", "additionalProperties"}:
        return ["object"]
    return ["array"] if schema.keys() & {"items", "prefixItems"} else []
