"""JSON schemas on their way into llguidance, which says what is wrong with one but not where."""

import itertools
import json
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from llguidance import LLMatcher

from engine.structured_output.grammar_trial import SAFE_LENGTH, TooComplex, try_out

_NUDGE = 1e-9
_SAFE_PROPERTIES = 2000
_SEARCHED_PARTS = 2000
_SEARCHED_LARGE_PARTS = 20  # Each takes a child process.
_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_SLOTS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
OVERLAP = "the options of a oneOf may overlap. Use anyOf."


def read_schema(text: str) -> Any:
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def mended(schema: str) -> str:
    """llguidance 1.9 lets a whole exclusive bound itself through when the other bound is less than 1 away."""
    document = read_schema(schema)
    for _, node in parts(document):
        if not isinstance(node, dict):
            continue
        lows, highs = (
            [node[key] for key in keys if isinstance(node.get(key), int | float)]
            for keys in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
        )
        if lows and highs and max(lows) < min(highs) and math.floor(min(highs)) - math.ceil(max(lows)) == 0:
            for key, step in (("exclusiveMinimum", _NUDGE), ("exclusiveMaximum", -_NUDGE)):
                if isinstance(node.get(key), int | float) and node[key] % 1 == 0 and abs(node[key]) < 1e6:
                    node[key] = round(node[key] + step, 9)
    return json.dumps(document)


def schema_problem(schema: str) -> str:
    """Empty if it compiles."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
        try_out(grammar)
        problem = LLMatcher.validate_grammar(grammar)
    except ValueError as error:
        found = locate_width(read_schema(schema)) if isinstance(error, TooComplex) else None
        problem = found[1] if found else str(error)
    # The library's own advice here names an option that callers do not have.
    return OVERLAP if problem.startswith("oneOf constraints are not supported") else problem.strip()


def locate_problem(schema: Any) -> tuple[str, str] | None:
    """The place, as a JSON pointer, and the problem: found by trying each part without the parts inside it."""
    searched = list(itertools.islice(parts(schema), _SEARCHED_PARTS))
    large = 0
    for place, node in searched:
        if isinstance(node, Mapping):
            inner = {path.split("/")[0] for path, _ in _children(node)} | {"$ref", "required", "description"}
            alone = json.dumps({key: node[key] for key in node if key not in inner})
            large += len(alone) > SAFE_LENGTH / 2
            if large > _SEARCHED_LARGE_PARTS:
                break
            if problem := schema_problem(alone):
                return place, problem
        elif not isinstance(node, bool):
            return place, "a schema must be an object."
    definitions = {key: schema[key] for key in ("$defs", "definitions") if isinstance(schema, dict) and key in schema}
    unions = [(place, node) for place, node in searched if isinstance(node, Mapping) and "oneOf" in node]
    for place, node in reversed(unions[:_SEARCHED_LARGE_PARTS]):
        if schema_problem(json.dumps({**node, **definitions})) == OVERLAP:
            return place, OVERLAP
    return None


def locate_width(schema: object) -> tuple[str, str] | None:
    """For a schema that could not be compiled at all. llguidance makes a chain of an object's properties."""
    for place, node in parts(schema):
        properties = node.get("properties") if isinstance(node, Mapping) else None
        if isinstance(properties, Mapping) and len(properties) > _SAFE_PROPERTIES:
            mend = f"Group them in objects of {_SAFE_PROPERTIES:,} or fewer."
            return place, f"one object has {len(properties):,} properties, too many to compile. {mend}"
    return None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number.")
    return number


def parts(schema: object) -> Iterator[tuple[str, Any]]:
    queue: deque[tuple[str, Any]] = deque([("#", schema)])
    while queue:
        place, node = queue.popleft()
        yield place, node
        if isinstance(node, Mapping):
            queue.extend((f"{place[:300]}/{path}", child) for path, child in _children(node))


def _children(node: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if key in _MAPS and isinstance(value, Mapping):
            yield from ((f"{key}/{name}", child) for name, child in value.items())
        elif key in _SLOTS and isinstance(value, list):
            yield from ((f"{key}/{at}", child) for at, child in enumerate(value))
        elif key in _SLOTS and isinstance(value, Mapping):
            yield key, value
