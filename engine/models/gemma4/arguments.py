"""Gives the bare values of a call the types that its tool declares: `zip:94107` may be a number or a string."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from engine.models.gemma4.notation import Word
from engine.models.gemma4.schema import Unfolded, Walk, types
from engine.request import Tool
from engine.structured_output.json_schemas import Schema, type_of

_MOST_OPTIONS = 1000
"""How many schemas are looked at for one value. It is bounded since this runs on the core's thread."""


def typed(arguments: dict[str, Any], tool: Tool) -> dict[str, Any]:
    """Raises ValueError for a number that is out of range. The tool's schema has been checked for the prompt."""
    walk = Walk(tool, Unfolded())
    result: dict[str, Any] = _typed(walk, arguments, _options(walk, [tool.parameters]))
    return result


def _typed(walk: Walk, value: Any, options: list[Schema]) -> Any:
    if isinstance(value, Word):
        return _scalar(value, options)
    if isinstance(value, dict):
        return {name: _typed(walk, each, _options(walk, _member(options, name))) for name, each in value.items()}
    if isinstance(value, list):
        return [_typed(walk, each, _options(walk, _item(options, at))) for at, each in enumerate(value)]
    return value


def _scalar(word: Word, options: list[Schema]) -> Any:
    """A string if the schema allows one and rules out the type that the word looks like.

    null stays null, since models write it for "no value" of any type.
    """
    kinds = {kind for option in options for kind in types(option)}
    if "string" not in kinds:
        return word.value()
    try:
        value = word.value()
    except ValueError:
        return word.text
    if value is None:
        is_listed = any(word.text in (option.get("enum") or ()) for option in options)
        return word.text if is_listed and "null" not in kinds else None
    fits = type_of(value) in kinds or (type_of(value) == "integer" and "number" in kinds)
    return value if fits else word.text


def _options(walk: Walk, nodes: Iterable[object]) -> list[Schema]:
    """These schemas, and all that they refer to or are made of."""
    found: dict[int, Schema] = {}
    waiting = list(nodes)
    while waiting and len(found) < _MOST_OPTIONS:
        node = waiting.pop()
        if isinstance(node, Mapping) and id(node) not in found:
            found[id(node)] = dict(node)
            waiting += [part for keyword in ("allOf", "anyOf", "oneOf") for part in node.get(keyword) or ()]
            if reference := node.get("$ref"):
                waiting.append(walk.target(reference, reference))
    return list(found.values())


def _member(options: list[Schema], name: str) -> Iterator[object]:
    for option in options:
        if name in (properties := option.get("properties") or {}):
            yield properties[name]
        else:
            yield option.get("additionalProperties")
            yield from (option.get("patternProperties") or {}).values()


def _item(options: list[Schema], at: int) -> Iterator[object]:
    for option in options:
        items = option.get("items")
        positions = items if isinstance(items, list) else option.get("prefixItems") or ()
        yield positions[at] if at < len(positions) else items
