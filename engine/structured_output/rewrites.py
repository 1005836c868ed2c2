"""Rewrites, in place, the JSON schemas that pydantic, zod and people write into what llguidance can compile."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from engine.structured_output.grammar_trial import SAFE_LENGTH
from engine.structured_output.json_schemas import Schema, field, read_schema, resolve, schema_problem, subschemas
from engine.structured_output.numbers import LARGEST, inexact_constant, is_small_divisor, narrow_bounds
from engine.structured_output.objects import close_objects
from engine.structured_output.unions import Unions

WHITESPACE = r"\x20"
"""What may stand between two tokens of JSON. A model spends whatever more it is given on padding."""

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_ENDLESS = 2**31  # No reply is this long.
_NEVER: Schema = {"not": {}}

_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_DAY = r"(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = rf"(?:(?:[1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d(?:\.\d{1,9})?(?:Z|[+-](?:[01]\d|2[0-3]):[0-5]\d)"
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# llguidance's own dates allow February 29 in any year, and its times a 61st second in any minute.
_PATTERNS = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}T{_TIME}$"}
_PATTERNS |= {f"uuid{version}": _UUID % version for version in range(1, 9)}
_FORMATS = {name: name for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")}
_FORMATS |= {"iri": "uri", "idn-email": "email", "idn-hostname": "hostname"}
_UNCHECKED_FORMATS = (
    "uri-reference",
    "iri-reference",
    "uri-template",
    "json-pointer",
    "relative-json-pointer",
    "regex",
)
"""The standard's other formats. Any name that it does not define only annotates."""

UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_NAMING = {"then", "else", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
"""These may allow properties that the object does not list."""
_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")
# The look-aheads in zod's email pattern, each with an equivalent pattern that has none.
_AHEAD = {r"(?!\.)": r"^(?:[^.][\s\S]*)?$", r"(?!.*\.\.)": r"^(?:\.?[^.])*\.?$"}
_DECIMAL = "^(?!^[-+.]*$)"
"""How some releases of pydantic start the pattern of a Decimal, which they also take as a number."""


class Loss(NamedTuple):
    what: str
    place: str
    fix: str = "Remove it, and check the reply yourself"

    @property
    def refusal(self) -> str:
        return f"no grammar can enforce {self.what}. {self.fix}."


def rewrite(schema: object) -> list[Loss]:
    """Returns what it had to take out. Apart from that, whatever matches the schema afterward matched it before."""
    _pin_references(schema)
    for _, node in subschemas(schema):
        node.pop("$schema", None)  # Under an old draft, llguidance ignores newer keywords such as const.
        node.pop("discriminator", None)  # With any key beside a union, llguidance refuses one that recurs.
        _rewrite_numbers(node)
        _rewrite_string(node)
        if isinstance(node.get("propertyNames"), dict):
            _rewrite_names(node, schema)
        if "unevaluatedProperties" in node and not node.keys() & _IN_PLACE:
            node.setdefault("additionalProperties", node.pop("unevaluatedProperties"))
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        if isinstance(node.get("properties"), dict):
            node["properties"] = {name: value != _NEVER and value for name, value in node["properties"].items()}
        if isinstance(node.get("anyOf"), list):
            node["anyOf"] = [option for option in node["anyOf"] if option != _NEVER]
            _drop_decimal_text(node["anyOf"])
    return _loosen(schema)


def _loosen(schema: object) -> list[Loss]:
    """Take out of a rewritten schema what no grammar can enforce, and say what that was."""
    unions = Unions(schema)
    lost = []
    for place, node in subschemas(schema):
        if isinstance(node.get("oneOf"), list):
            if not unions.exclusive(node):
                lost.append(Loss("that only one option of a oneOf matches", place, "Use anyOf"))
            _also(node, "anyOf", node.pop("oneOf"))
        lost += _loosen_pattern(node, place)
        for key in _unenforceable(node):
            del node[key]
            lost.append(Loss(key, place))
            if key in _NAMING:
                node.setdefault("additionalProperties", True)
    return lost


def for_llguidance(text: str) -> str:
    """The last step, which Gemma's own notation does not need. Raises ValueError."""
    close_objects(schema := read_schema(text))
    for place, node in subschemas(schema):
        if (number := inexact_constant(node)) is not None:
            raise ValueError(f"{number} at {place} has too many digits to be matched exactly. Make it a string.")
        narrow_bounds(node)
        if node.get("nullable") is True and isinstance(node.get("type"), str):  # As in OpenAPI.
            node["type"] = [node["type"], "null"]
    return json.dumps(schema)


def _pin_references(schema: object) -> None:
    """Turn each `$ref` into a pointer that stays valid when the options of unions are moved."""
    if not isinstance(schema, dict):
        return
    names, labels = _named_parts(schema), dict[str, str]()
    for _, node in subschemas(schema):
        if not isinstance(node.get("$ref"), str):
            continue
        name, separator, pointer = node["$ref"].partition("#/")
        if name in names:
            node["$ref"] = f"{names[name]}{separator[1:]}{pointer}"
        target = resolve(node["$ref"], schema)
        if re.search("/(any|one)Of/[0-9]", node["$ref"]) and target is not None:
            label = labels.setdefault(node["$ref"], f"union-option-{len(labels)}")
            schema["$defs"] = field(schema, "$defs", dict)
            schema["$defs"][label] = target
            node["$ref"] = f"#/$defs/{label}"


def _named_parts(schema: Schema) -> dict[str, str]:
    """A pointer for each $id and $anchor of the schema and of its definitions."""
    places = {"#": schema}
    for key in ("$defs", "definitions"):
        places |= {f"#/{key}/{name}": node for name, node in field(schema, key, dict).items() if isinstance(node, dict)}
    names = {str(node["$id"]): place for place, node in places.items() if "$id" in node}
    return names | {f"#{node['$anchor']}": place for place, node in places.items() if "$anchor" in node}


def _drop_decimal_text(options: list[Any]) -> None:
    patterns = [field(option, "pattern", str) if isinstance(option, dict) else "" for option in options]
    if any(isinstance(option, dict) and option.get("type") == "number" for option in options):
        options[:] = [option for option, text in zip(options, patterns, strict=True) if not text.startswith(_DECIMAL)]


def _also(node: Schema, key: str, value: object) -> None:
    if key not in node:
        node[key] = value
    elif isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append({key: value})


def _rewrite_numbers(node: Schema) -> None:
    for key in _COUNTS:
        if isinstance(node.get(key), float) and node[key].is_integer():
            node[key] = int(node[key])
        if key.startswith("max") and isinstance(node.get(key), int) and node[key] >= _ENDLESS:
            del node[key]
    for (bound, exclusive), sign in zip(_BOUNDS.items(), (-1, 1), strict=True):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # As in draft 4.
            node[exclusive] = node.pop(bound)
        for key in (bound, exclusive):
            if isinstance(node.get(key), int | float) and sign * node[key] > LARGEST:
                node[key] = sign * LARGEST


def _rewrite_string(node: Schema) -> None:
    if isinstance(pattern := node.get("pattern"), str) and pattern.startswith(("^(?=", "^(?!")):
        _, *units = _units(pattern)
        ahead = list(itertools.takewhile(lambda unit: unit.startswith("(?=") or unit in _AHEAD, units))
        node["pattern"] = "^" + "".join(units[len(ahead) :])
        for unit in ahead:  # A look-ahead at the start is a second pattern.
            inner = unit[3:-1]
            anchored = inner.endswith("$") and not inner.endswith("\\$") and "|" not in _units(inner)
            _also(node, "pattern", _AHEAD.get(unit, f"^{inner}" if anchored else f"^(?:{inner})"))
    if not isinstance(name := node.get("format"), str) or name in _UNCHECKED_FORMATS:
        return
    del node["format"]
    if name in _PATTERNS:
        _also(node, "pattern", _PATTERNS[name])
    elif name in _FORMATS:
        node["format"] = _FORMATS[name]
    elif name == "ipvanyaddress":
        _also(node, "anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])


def _rewrite_names(node: Schema, root: Any) -> None:
    """A map's rule for its keys becomes a list of properties, or a pattern."""
    names = node["propertyNames"]
    if isinstance(target := resolve(names.get("$ref"), root), dict):
        names = target
    rules = {key: value for key, value in names.items() if key not in ("type", "title", "description")}
    values = node.get("additionalProperties", True)
    if rules and node.keys() & {"properties", "patternProperties"}:
        return
    if rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        node.update(properties=dict.fromkeys(map(str, rules["enum"]), values), additionalProperties=False)
    elif rules.keys() == {"pattern"}:
        node.update(patternProperties={str(rules["pattern"]): values}, additionalProperties=False)
    elif rules and rules.keys() <= {"minLength", "maxLength"}:
        pattern = f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
        node.update(patternProperties={pattern: values}, additionalProperties=False)
    elif rules == {"format": "uuid"}:
        node.update(patternProperties={_UUID % "[1-8]": values}, additionalProperties=False)
    elif rules:
        return
    del node["propertyNames"]


def _unenforceable(node: Schema) -> list[str]:
    keys = [key for key in UNENFORCEABLE if key in node]
    if node.get("format") in _UNCHECKED_FORMATS:
        keys.append("format")
    if not _can_count_properties(node):
        keys += [key for key in ("minProperties", "maxProperties") if key in node]
    if node.get("type") != "number":
        bounds = [key for pair in _BOUNDS.items() for key in pair if isinstance(node.get(key), int | float)]
        keys += [key for key in bounds if abs(node[key]) > LARGEST]
    if "multipleOf" in node and not is_small_divisor(node["multipleOf"]):
        keys.append("multipleOf")
    return keys


def _can_count_properties(node: Schema) -> bool:
    required = set(map(str, field(node, "required", list)))
    if field(node, "minProperties", int) > len(required) + 1:  # A grammar would count a repeated key twice.
        return False
    if field(node, "properties", dict).keys() <= required:
        return True
    closed = node.get("additionalProperties", False) is False and "patternProperties" not in node
    return closed and node.get("maxProperties") in (None, len(required) + 1)


def _loosen_pattern(node: Schema, place: str) -> Iterator[Loss]:
    if not isinstance(pattern := node.get("pattern"), str):
        return
    node["pattern"] = _without_looks(pattern)
    text = json.dumps({"pattern": node["pattern"]})
    # A long one is left to the one trial of the whole grammar, since each trial takes a process.
    if len(text) < SAFE_LENGTH - 100 and (problem := schema_problem(text)):
        del node["pattern"]
        yield Loss("the pattern", place, f"Correct or remove it: {problem}")
    elif node["pattern"] != pattern:
        yield Loss("the look-arounds of the pattern", place, "Remove them, and check the reply yourself")


def _units(pattern: str) -> list[str]:
    """A pattern's characters, escapes, classes and outermost groups."""
    units: list[list[str]] = []
    depth = 0
    for token in _PATTERN_TOKEN.findall(pattern):
        if not depth:
            units.append([])
        units[-1].append(token)
        depth += token.startswith("(") - (token == ")")
    return ["".join(unit) for unit in units]


def _without_looks(pattern: str) -> str:
    """The pattern without its look-arounds and word boundaries, so it may match more."""
    kept, depth = [], 0
    for token in _PATTERN_TOKEN.findall(pattern):
        if depth or token in _LOOKS:
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
