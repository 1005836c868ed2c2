"""A grammar has only anyOf. A oneOf is the same thing where no value can match two of its options."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from engine.structured_output.grammar_trial import Budget
from engine.structured_output.json_schemas import Schema, field, resolve, type_of

_KINDS = {"null", "boolean", "number", "string", "array", "object"}
_MAX_DEPTH = 8


def _kinds(types: Iterable[object]) -> set[str]:
    return {str(name).lower().replace("integer", "number") for name in types}


@dataclass
class _Case:
    """Parts that a value matches all at once."""

    parts: list[Schema]

    @cached_property
    def values(self) -> list[Any] | None:
        """The values of its first `const` or `enum`, or None if it has neither."""
        for part in self.parts:
            if "const" in part or "enum" in part:
                return [part["const"]] if "const" in part else field(part, "enum", list)
        return None

    @cached_property
    def kinds(self) -> set[str]:
        """The types that it allows. An integer counts as a number."""
        kinds = set(_KINDS) if self.values is None else _kinds(map(type_of, self.values))
        for part in self.parts:
            if "type" in part:
                kinds &= _kinds(field(part, "type", list) or [part["type"]])
        return kinds

    @cached_property
    def required(self) -> list[str]:
        return [str(name) for part in self.parts for name in field(part, "required", list)]

    def member(self, name: str) -> list[Any]:
        """The schemas that a property's value must match."""
        schemas = []
        for part in self.parts:
            unlisted = "patternProperties" in part or part.get("additionalProperties", True)
            schemas.append(field(part, "properties", dict).get(name, unlisted))
        return schemas


class Unions:
    """Analyzes the oneOfs of one schema, within one budget."""

    def __init__(self, root: object) -> None:
        self._root, self._budget = root, Budget()

    def exclusive(self, node: Schema) -> bool:
        """Whether types, constants or a required property tell the oneOf's options apart. Raises TooComplex."""
        shared = {key: value for key, value in node.items() if key != "oneOf"}
        options = [self._cases([shared, option], 0) for option in node["oneOf"]]
        return all(self._apart(first, second, 0) for first, second in itertools.combinations(options, 2))

    def _cases(self, schemas: list[Any], depth: int) -> list[_Case]:
        """A value that matches all the schemas matches one of these."""
        cases = [_Case([])]
        for node in schemas:
            if node is False:
                return []
            if not isinstance(node, dict) or depth > _MAX_DEPTH:
                continue
            factors = [self._cases([resolve(node.get("$ref"), self._root), *field(node, "allOf", list)], depth + 1)]
            for options in filter(None, (field(node, "anyOf", list), field(node, "oneOf", list))):
                factors.append([case for option in options for case in self._cases([option], depth + 1)])
            for factor in ([_Case([node])], *factors):
                self._budget.spend(1 + len(cases) * len(factor))
                cases = [_Case(first.parts + second.parts) for first in cases for second in factor]
        return cases

    def _apart(self, firsts: list[_Case], seconds: list[_Case], depth: int) -> bool:
        return all(self._differ(first, second, depth) for first in firsts for second in seconds)

    def _differ(self, first: _Case, second: _Case, depth: int) -> bool:
        self._budget.spend(1)
        common = first.kinds & second.kinds
        if not common:
            return True
        if first.values is not None and second.values is not None:
            self._budget.spend(len(first.values) * len(second.values) // 100)
            return not any(value in second.values for value in first.values)
        if common != {"object"} or depth > _MAX_DEPTH:
            return False
        return any(
            self._apart(self._cases(first.member(name), 0), self._cases(second.member(name), 0), depth + 1)
            for name in dict.fromkeys(first.required + second.required)
        )
