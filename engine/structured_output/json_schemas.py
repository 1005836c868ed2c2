"""JSON schemas on their way into llguidance, which says what is wrong with one but not where."""

import itertools
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from llguidance import LLMatcher

from engine.structured_output.grammar_trial import SAFE_LENGTH, TooComplex, tried

Schema = dict[str, Any]

_SAFE_PROPERTIES = 2000
_SEARCHED_PARTS = 2000
_SEARCHED_LARGE_PARTS = 20  # Each takes a child process.
_ELSEWHERE = {"$ref", "$defs", "definitions", "required", "minProperties", "description"}
_MAPS = ("properties", "patternProperties")
_SLOTS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_TYPES = ((bool, "boolean"), (int, "integer"), (float, "number"), (str, "string"), (Mapping, "object"))


def read_schema(text: str) -> Any:
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def field(node: Schema, key: str, kind: type) -> Any:
    """A keyword's value, or an empty `kind` if it is absent or has another type. llguidance reports the latter."""
    return node[key] if isinstance(node.get(key), kind) else kind()


def type_of(value: object) -> str:
    """A value's type, as JSON Schema names it."""
    return "null" if value is None else next((name for kind, name in _TYPES if isinstance(value, kind)), "array")


def resolve(reference: object, root: Any) -> Any:
    """What a `$ref` points to, or None if it is not a JSON pointer to a part of `root`."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    node = root
    for step in reference.split("/")[1:]:
        name = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            node = node[int(name)] if isinstance(node, list) else node[name]
        except (LookupError, TypeError, ValueError):
            return None
    return node


def schema_problem(schema: str) -> str:
    """Why llguidance cannot compile the schema. Empty if it can."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
        with tried(grammar):
            problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        found = locate_width(read_schema(schema)) if isinstance(error, TooComplex) else None
        problem = found[1] if found else str(error)
    return problem.strip()


def locate_problem(schema: Any) -> tuple[str, str] | None:
    """The place, as a JSON pointer, and the problem: found by trying each part without the parts inside it."""
    large = 0
    for place, node in itertools.islice(parts(schema), _SEARCHED_PARTS):
        if isinstance(node, Mapping):
            inner = {path.split("/")[0] for path, _ in _children(node)} | _ELSEWHERE
            alone = json.dumps({key: node[key] for key in node if key not in inner})
            large += len(alone) > SAFE_LENGTH / 2
            if large > _SEARCHED_LARGE_PARTS:
                break
            if problem := schema_problem(alone):
                return place, problem
        elif not isinstance(node, bool):
            return place, "a schema must be an object."
    return None


def locate_width(schema: object) -> tuple[str, str] | None:
    """The place of an object with too many properties, and the problem. llguidance recurses once for each."""
    for place, node in subschemas(schema):
        if len(properties := field(node, "properties", dict)) > _SAFE_PROPERTIES:
            fix = f"Group them in objects of {_SAFE_PROPERTIES:,} or fewer."
            return place, f"one object has {len(properties):,} properties, too many to compile. {fix}"
    return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number.")
    return number


def parts(schema: object) -> Iterator[tuple[str, Any]]:
    """Each part that is in use, with its place. The caller may change a part before those inside it are listed."""
    queue: deque[tuple[str, Any]] = deque([("#", schema)])
    seen: dict[int, object] = {}  # It holds the parts, so that no id is used again.
    while queue:
        place, node = queue.popleft()
        if id(node) in seen:
            continue
        seen[id(node)] = node
        yield place, node
        if isinstance(node, Mapping):
            queue.extend((f"{place[:300]}/{path}", child) for path, child in _children(node))
            if (target := resolve(node.get("$ref"), schema)) is not None:
                queue.append((node["$ref"], target))


def subschemas(schema: object) -> Iterator[tuple[str, Schema]]:
    """The `parts` that are objects, which leaves out `true`, `false` and whatever is no schema."""
    return ((place, node) for place, node in parts(schema) if isinstance(node, dict))


def _children(node: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if key in _MAPS and isinstance(value, Mapping):
            yield from ((f"{key}/{name}", child) for name, child in value.items())
        elif key in _SLOTS and isinstance(value, list):
            yield from ((f"{key}/{at}", child) for at, child in enumerate(value))
        elif key in _SLOTS and isinstance(value, Mapping):
            yield key, value
