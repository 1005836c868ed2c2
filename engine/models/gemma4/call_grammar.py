"""Tool schemas as Lark grammars over Gemma's notation.

What the notation cannot bound (most string formats, say) goes to llguidance's JSON compiler: the model then writes
that one value as JSON, which the reply parser also reads. What that compiler cannot bound either is refused.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import regex_to_lark

from engine.models.gemma4 import notation
from engine.models.gemma4.schema import Unfolded, Walk, types
from engine.request import Tool
from engine.structured_output.grammar_trial import SAFE_LENGTH
from engine.structured_output.json_schemas import Schema, schema_problem, type_of
from engine.structured_output.lexemes import lark_string
from engine.structured_output.rewrites import UNENFORCEABLE, for_llguidance

_NUMBERS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_STRINGS = {"minLength", "maxLength", "pattern", "format"}
_SHAPES = {"type", "properties", "required", "additionalProperties", "items", "prefixItems", "minItems", "maxItems"}
_IMPLIED = {"string": _STRINGS, "number": _NUMBERS, "array": _SHAPES}
"""A schema that states no type has the first whose keywords it uses."""
_COMPOSITES = {"$ref", "allOf", "anyOf"}
_NATIVE = _NUMBERS | _STRINGS | _SHAPES | _COMPOSITES | {"enum", "const"}
_FOREIGN = {*UNENFORCEABLE, "additionalItems", "patternProperties", "minProperties", "maxProperties", "oneOf"}
_BINDING = _NATIVE | _FOREIGN
_URI_START = r"([A-Za-z0-9._~:?@!&()*+,;=-]|%[0-9A-Fa-f]{2})"
_URI_PART = f"({_URI_START}|/)"
# These formats have no fixed length, so the model must be able to end them with its own quote token.
_FORMATS = {
    "email": r"^[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@([A-Za-z0-9]+(-+[A-Za-z0-9]+)*\.)+[A-Za-z]{2,}$",
    "uri": rf"^[a-z][a-z0-9+.-]*:(//[A-Za-z0-9._~-]*(:[0-9]+)?([/?]{_URI_PART}*)?|/?{_URI_START}{_URI_PART}*)"
    rf"(#{_URI_PART}*)?$",
}
_TRIAL_COST = 100_000  # In characters, so that a request can start only so many trials.
_MAX_MEMBERS = 64  # The bits in a rule's parameter.

_ANY = r"""
any: any_string | any_number | "true" | "false" | "null" | any_object | "[" (any ("," any)*)? "]"
any_object: "{" (any_member ("," any_member)*)? "}"
any_member: KEY any
any_string: quote /(?s:.*)/ quote
any_number: /-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][+-]?[0-9]{1,2})?/
KEY: /[^\s\x1c-\x1f:=,{}\[\]()"']( ?[^\s\x1c-\x1f:=,{}\[\]()"'])*:/
"""


def call_grammar(tools: Sequence[Tool], quote: int, close: int) -> str:
    rules: list[str] = []
    unfolded, calls = Unfolded(), []
    for tool in tools:
        arguments = _Arguments(Walk(tool, unfolded), rules).rule() if tool.strict else "any_object"
        calls.append(_literal(f"call:{tool.name}") + " " + arguments)
    return "\n".join([f"start: ({' | '.join(calls)}) <[{close}]>", f"quote: <[{quote}]>", *rules, _ANY])


def _literal(text: str) -> str:
    """A text in the form of `notation`, as Lark."""
    parts = map(lark_string, text.split(notation.QUOTE))
    return " ".join(word for part in parts for word in ("quote", part) if word != '""').removeprefix("quote").strip()


class _Arguments:
    """Adds one tool's rules to `rules`. Each method returns a Lark expression."""

    def __init__(self, walk: Walk, rules: list[str]) -> None:
        self._walk, self._rules = walk, rules
        self._references: dict[str, str] = {}

    def rule(self) -> str:
        if grammar := self._walk.tool.grammar:
            text = self._define(f"%lark {{\n{grammar.value}\n}}")
            return f'"{{" "input:" quote {text} quote "}}"'
        parameters = self._walk.tool.parameters or {"properties": {}}
        if parameters.get("properties") == {} and not any(map(parameters.get, (*_COMPOSITES, *_FOREIGN, "required"))):
            parameters = {"additionalProperties": False, **parameters}  # A tool without parameters.
        return self._value(parameters, "#", 0, top=True)

    def _name(self) -> str:
        self._rules.append("")
        return f"r{len(self._rules) - 1}"

    def _define(self, body: str, name: str | None = None) -> str:
        name = name or self._name()
        self._rules.append(f"{name}: {body}")
        return name

    def _terminal(self, body: str) -> str:
        return self._define(body, self._name().upper())

    def _value(self, node: object, place: str, depth: int, top: bool = False) -> str:
        if node is False:
            self._walk.refuse(place, "no value can match it")
        schema = self._walk.enter(node, place, depth)
        if schema.pop("nullable", None) is True and not top:
            return self._define(f'"null" | {self._value(schema, place, depth)}')
        if not top and _has_only_patterns(schema):
            return self._define(self._string(schema, place))
        if schema.keys() & _COMPOSITES:
            return self._composite(schema, place, depth, top)
        if schema.keys() & _FOREIGN or (top and schema.keys() & {"enum", "const"}):
            return self._json(schema, place, top)
        if schema.keys() & {"enum", "const"}:
            return self._choice(schema, place)
        if top:
            if "object" not in (types(schema) or ["object"]):
                self._walk.refuse(place, 'the type must be "object"')
            return self._typed("object", schema, place, depth)
        kinds = types(schema) or [kind for kind, keywords in _IMPLIED.items() if schema.keys() & keywords][:1]
        return self._define(" | ".join(self._typed(kind, schema, place, depth) for kind in kinds) or "any")

    def _composite(self, schema: Schema, place: str, depth: int, top: bool) -> str:
        keyword = min(schema.keys() & _COMPOSITES)
        rest = {key: value for key, value in schema.items() if key != keyword and key in _BINDING}
        value = schema[keyword]
        if keyword == "$ref" and not rest and not top:
            if value not in self._references:
                name = self._references[value] = self._name()
                self._define(self._value(self._walk.target(value, place), value, depth + 1), name)
            return self._references[value]
        if not value:
            self._walk.refuse(place, f"{keyword} is empty")
        if keyword == "anyOf":
            groups = {f"{place}/{keyword}/{at}": [option] for at, option in enumerate(value)}
        else:
            groups = {place: [self._walk.target(value, place)] if keyword == "$ref" else value}
        options = {where: self._intersection(rest, parts, where, depth) for where, parts in groups.items()}
        if None in options.values():
            return self._json(schema, place, top)
        return self._define(" | ".join(self._value(both, where, depth + 1, top) for where, both in options.items()))

    def _intersection(self, schema: Schema, parts: Sequence[object], place: str, depth: int) -> Schema | None:
        """The schema merged with all the parts, or None if two of them constrain the same thing."""
        for node in parts:
            part = self._walk.enter(node, place, depth + 1)
            shared = (schema.keys() & part.keys() & _BINDING) - {"properties", "required"}
            ours, theirs = schema.get("properties", {}), part.get("properties", {})
            if (
                node is False
                or any(schema[key] != part[key] for key in shared)
                or ours.keys() & theirs.keys()
                or (theirs and "additionalProperties" in schema)
                or (ours and "additionalProperties" in part)
            ):
                return None
            required = [*schema.get("required", ()), *part.get("required", ())]
            schema = schema | part
            if ours:
                schema["properties"] = {**ours, **theirs}
            if required:
                schema["required"] = list(dict.fromkeys(required))
        return schema

    def _typed(self, kind: str, schema: Schema, place: str, depth: int) -> str:
        match kind:
            case "null":
                return '"null"'
            case "boolean":
                return '"true" | "false"'
            case "number" if not schema.keys() & _NUMBERS:
                return "any_number"
            case "integer" if not schema.keys() & _NUMBERS:
                return "/-?(0|[1-9][0-9]{0,30})/"
            case "integer" | "number":
                return self._json(_part(schema, _NUMBERS, kind), place)
            case "string":
                return self._string(schema, place)
            case "array":
                return self._array(schema, place, depth)
            case "object" if len({*schema.get("properties", ()), *schema.get("required", ())}) > _MAX_MEMBERS:
                return self._json(schema | {"type": kind}, place)
            case "object":
                return f'"{{" {self._members(schema, place, depth)} "}}"'
        return self._walk.refuse(place, f"{kind!r} is not a type of JSON Schema")

    def _choice(self, schema: Schema, place: str) -> str:
        if schema.keys() & (_NATIVE - {"type", "enum", "const"}) or schema.keys() >= {"enum", "const"}:
            return self._json(schema, place)
        kinds = {*types(schema), *(["integer"] if "number" in types(schema) else [])}
        values = [value for value in schema.get("enum", [schema.get("const")]) if type_of(value) in kinds]
        if not values:
            self._walk.refuse(place, "no value can match it")
        # Terminals where possible, since a rule may have only so many alternatives.
        written = [notation.write(value) for value in values]
        texts = [_literal(value) for value in values if value and isinstance(value, str)]
        bare = [_literal(text) for text in written if notation.QUOTE not in text]
        options = [f"quote {self._terminal(' | '.join(texts))} quote"] if texts else []
        options += [self._terminal(" | ".join(bare))] if bare else []
        options += [
            _literal(text)
            for value, text in zip(values, written, strict=True)
            if notation.QUOTE in text and not (value and isinstance(value, str))
        ]
        return self._define(" | ".join(options))

    def _string(self, schema: Schema, place: str) -> str:
        limits = _part(schema, _STRINGS | {"allOf"}, "string")
        if len(limits) == 1:
            return "any_string"
        self._check(limits, place)
        patterns = [part["pattern"] for part in (schema, *schema.get("allOf", ())) if "pattern" in part]
        patterns += [_FORMATS.get(schema["format"])] if "format" in schema else []
        regexes = [f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})"]
        for pattern in patterns:
            # A pattern is searched for, so an end without an anchor is open. Anchors elsewhere are llguidance's job.
            match = pattern is not None and re.fullmatch(r"(\^?)((?:\[\^|\\.|[^^$\\])*)(\$?)", pattern, re.DOTALL)
            if not match:
                return self._json(limits, place)
            start, end = ("" if anchor else "(?s:.*)" for anchor in (match[1], match[3]))
            regexes.append(f"{start}(?:{regex_to_lark(match[2], 'dw')}){end}")
        text = self._terminal(" & ".join(f"/{regex}/" for regex in regexes))
        return f"quote {text} quote"

    def _array(self, schema: Schema, place: str, depth: int) -> str:
        first, rest = schema.get("prefixItems", []), schema.get("items", True)
        if isinstance(rest, list):
            first, rest = rest, True
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        if rest is False:
            most = len(first) if most is None else min(most, len(first))
        if least < 0 or (most is not None and most < least):
            self._walk.refuse(place, "no array can have that many items")
        if most == 0:
            return '"[" "]"'
        items = [self._value(item, f"{place}/prefixItems/{at}", depth + 1) for at, item in enumerate(first[:most])]
        tail = ""
        if most is None or most > len(items):
            item = self._value(rest, f"{place}/items", depth + 1)
            items = items or [item]
            more = "" if most is None else most - len(items)
            tail = f'("," {item}){{{max(least - len(items), 0)},{more}}}' if more != 0 else ""
        for at, item in reversed(list(enumerate(items))):
            tail = self._define(f"""({'","' if at else ""} {item} {tail}){"" if at < least else "?"}""")
        return f'"[" {tail} "]"'

    def _members(self, schema: Schema, place: str, depth: int) -> str:
        """In any order: a forced order would lose an optional member that the model meant to write later.

        The rules' parameter has a bit for each member written so far; the required ones come first.
        """
        declared, required = schema.get("properties", {}), list(dict.fromkeys(schema.get("required", ())))
        others = schema.get("additionalProperties", not declared)
        names = required + [name for name in declared if name not in required and declared[name] is not False]
        members = []
        for name in names:
            node = declared.get(name, schema.get("additionalProperties", True))
            value = self._value(node, f"{place}/properties/{name}", depth + 1)
            members.append(f"{_literal(notation.key(name) + ':')} {value}")
        other = ""
        if others is not False:
            taken = sorted(_literal(name + ":") for name in {*names, *declared} if notation.key(name) == name)
            label = self._terminal(f"KEY & ~({' | '.join(taken)})" if taken else "KEY")
            other = f"{label} {self._value(others, f'{place}/additionalProperties', depth + 1)}"
        if not members:
            return self._define(f'({other} ("," {other})*)?' if other else '""')

        one, after = self._name(), self._name()
        options = [f"{member} {after}::set_bit({bit}) %if bit_clear({bit})" for bit, member in enumerate(members)]
        self._define(" | ".join([*options, f"{other} {after}::_"] if other else options), f"{one}::_")
        done = f" %if is_ones([0:{len(required)}])" if required else ""
        room = "" if other else f" %if not(is_ones([0:{len(names)}]))"
        self._define(f'""{done} | "," {one}::_{room}', f"{after}::_")
        return self._define(f"{one}::0x0" + ("" if required else ' | ""'))

    def _json(self, schema: Schema, place: str, top: bool = False) -> str:
        if top:
            schema = schema | {"type": "object"}
        return self._define(f"%json {self._check(schema, place)}")

    def _check(self, schema: Schema, place: str) -> str:
        """The schema as a document of its own that llguidance accepts."""
        document: Schema = _rebased(schema)
        if "$ref" in json.dumps(document):
            document["$defs"] = {"tool": _rebased(self._walk.tool.parameters)}
        document["x-guidance"] = {"whitespace_flexible": False}
        try:
            text = for_llguidance(json.dumps(document))
        except ValueError as error:
            self._walk.refuse(place, str(error).rstrip("."))
        self._walk.count(place, len(text) + (_TRIAL_COST if len(text) > SAFE_LENGTH else 0))
        if problem := schema_problem(text):
            self._walk.refuse(place, problem.rstrip("."))
        return text


def _has_only_patterns(schema: Schema) -> bool:
    """Whether it is a string whose `allOf` holds nothing but patterns."""
    parts = schema.get("allOf", ())
    plain = all(isinstance(part, dict) and part.keys() == {"pattern"} for part in parts)
    return (
        bool(parts)
        and plain
        and types(schema) == ["string"]
        and schema.keys() & _BINDING <= _STRINGS | {"type", "allOf"}
    )


def _part(schema: Schema, keys: set[str], kind: str) -> Schema:
    return {key: value for key, value in schema.items() if key in keys} | {"type": kind}


def _rebased(node: Any) -> Any:
    if isinstance(node, dict):
        return {
            key: "#/$defs/tool" + value[1:] if key == "$ref" and isinstance(value, str) else _rebased(value)
            for key, value in node.items()
            if not (key in ("$id", "$schema") and isinstance(value, str))
        }
    return [_rebased(item) for item in node] if isinstance(node, list) else node
