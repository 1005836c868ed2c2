"""Closes a schema's objects. pydantic leaves them open, and a model then invents keys until it is cut off."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from engine.structured_output.grammar_trial import Budget
from engine.structured_output.json_schemas import Schema, field, resolve, subschemas

_COMPOSITES = {"$ref", "allOf", "anyOf", "oneOf"}
_WIDENING = {"patternProperties", "enum", "const"}
_SHAPING = {"properties", "required", "additionalProperties", "minProperties", "items", "prefixItems"} | _WIDENING


def close_objects(schema: object) -> None:
    """An object that lists properties takes no others, unless it says so. In place. Raises TooComplex."""
    nodes = [node for _, node in subschemas(schema)]
    companions = _Companions(schema, nodes)
    closed = []
    for node in nodes:
        if not field(node, "properties", dict) or "additionalProperties" in node:
            continue
        others = companions.of(node)
        names = {name: True for part in (node, *others) for name in _names(part)}
        least = max(field(part, "minProperties", int) for part in (node, *others))
        if least <= len(names) and not any(map(_allows_more, others)):
            closed.append((node, names, bool(others)))
    for node, names, shared in closed:
        node.update(properties=names | node["properties"], additionalProperties=False)
        if not shared and not node.keys() & _COMPOSITES:
            node.setdefault("type", "object")


def _names(node: Schema) -> list[str]:
    return [*field(node, "properties", dict), *map(str, field(node, "required", list))]


def _allows_more(node: Schema) -> bool:
    return node.get("additionalProperties", False) is not False or bool(node.keys() & _WIDENING)


class _Companions:
    """The parts that may describe one value together, as those of an allOf do. Each must allow the others' names."""

    def __init__(self, root: object, nodes: list[Schema]) -> None:
        self._root, self._budget = root, Budget()
        self._found = defaultdict[int, dict[int, Schema]](dict)
        for node in nodes:
            groups, shapes = list(self._groups(node)), bool(node.keys() & _SHAPING)
            if len(groups) + shapes < 2:
                continue
            groups = [self._in_place(group) for group in groups]
            if shapes:
                groups.append([node])
            for first, second in itertools.combinations(groups, 2):
                self._join(first, second)

    def of(self, node: Schema) -> list[Schema]:
        self._budget.spend(sum(len(_names(other)) for other in self._found[id(node)].values()))
        return list(self._found[id(node)].values())

    def _groups(self, node: Schema) -> Iterator[list[Any]]:
        """Lists of schemas. A value must match at least one schema of each list."""
        if "$ref" in node:
            yield [resolve(node["$ref"], self._root)]
        yield from ([part] for part in field(node, "allOf", list))
        yield from (node[key] for key in ("anyOf", "oneOf") if field(node, key, list))

    def _in_place(self, nodes: list[Any]) -> list[Schema]:
        """The nodes, and all that they refer to for the same value."""
        found: dict[int, Schema] = {}
        pending = list(nodes)
        while pending:
            self._budget.spend(1)
            if isinstance(node := pending.pop(), dict) and id(node) not in found:
                found[id(node)] = node
                pending += itertools.chain(*self._groups(node))
        return [node for node in found.values() if node.keys() & _SHAPING]

    def _join(self, firsts: list[Schema], seconds: list[Schema]) -> None:
        self._budget.spend(1 + len(firsts) * len(seconds))
        for first, second in itertools.product(firsts, seconds):
            if first is second or id(second) in self._found[id(first)]:
                continue
            self._found[id(first)][id(second)], self._found[id(second)][id(first)] = second, first
            for name in dict.fromkeys([*_names(first), *_names(second), None]):
                self._join(self._in_place(_values(first, name)), self._in_place(_values(second, name)))
            self._join(self._in_place(_items(first)), self._in_place(_items(second)))


def _values(node: Schema, name: str | None) -> list[Any]:
    """What may describe a property's value. None stands for any name that is not listed."""
    listed = field(node, "properties", dict).get(name, node.get("additionalProperties"))
    return [listed, *field(node, "patternProperties", dict).values()]


def _items(node: Schema) -> list[Any]:
    return [node.get("items"), *field(node, "items", list), *field(node, "prefixItems", list)]
