"""Rewrites, in place, the JSON schemas that pydantic, zod and people write into what llguidance can compile."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from engine.structured_output.grammar_trial import SAFE_LENGTH
from engine.structured_output.json_schemas import OVERLAP, parts, schema_problem

Node = dict[str, Any]

_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_BOUNDS = {"minimum": "exclusiveMinimum", "maximum": "exclusiveMaximum"}
_LARGEST = 2**63 - 1024  # llguidance reads a bound as a float, and counts in 64 bits.
_ENDLESS = 2**31  # No reply is this long.
_NEVER: Node = {"not": {}}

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

_UNENFORCEABLE = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "not", "if", "then", "else"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_PATTERN_TOKEN = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]?|\(\?<?[=!]|.", re.DOTALL)
_LOOKS = ("(?=", "(?!", "(?<=", "(?<!")


def rewrite(schema: object) -> None:
    """Whatever matches the schema afterward matched it before."""
    for _, node in parts(schema):
        if not isinstance(node, dict):
            continue
        _rewrite_numbers(node)
        _rewrite_string(node)
        if isinstance(node.get("propertyNames"), dict):
            _rewrite_names(node, schema)
        if node.get("uniqueItems") is False or node.get("maxItems") in (0, 1):
            node.pop("uniqueItems", None)
        if isinstance(node.get("properties"), dict):
            node["properties"] = {name: value != _NEVER and value for name, value in node["properties"].items()}
        if isinstance(node.get("anyOf"), list):
            node["anyOf"] = [option for option in node["anyOf"] if option != _NEVER]


def loosen(schema: object) -> list[str]:
    """Take out of a rewritten schema what no grammar can enforce, and say what that was."""
    nodes, lost = [], []
    for place, node in parts(schema):
        if isinstance(node, dict):
            nodes.append((place, node))
            lost += [f"{what} at {place}" for what in _loosen(node)]
    unions = [(place, node) for place, node in nodes if isinstance(node.get("oneOf"), list)]
    if unions and schema_problem(json.dumps(schema)) == OVERLAP:
        for place, node in unions:
            _also(node, "anyOf", node.pop("oneOf"))
            lost.append(f"that only one option of the oneOf at {place} matches")
    return lost


def _also(node: Node, key: str, value: object) -> None:
    if key not in node:
        node[key] = value
    elif isinstance(node.setdefault("allOf", []), list):
        node["allOf"].append({key: value})


def _rewrite_numbers(node: Node) -> None:
    for key in _COUNTS:
        if isinstance(node.get(key), float) and node[key].is_integer():
            node[key] = int(node[key])
        if key.startswith("max") and isinstance(node.get(key), int) and node[key] >= _ENDLESS:
            del node[key]
    for (bound, exclusive), sign in zip(_BOUNDS.items(), (-1, 1), strict=True):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:  # As in draft 4.
            node[exclusive] = node.pop(bound)
        for key in (bound, exclusive):
            if isinstance(node.get(key), int | float) and sign * node[key] > _LARGEST:
                node[key] = sign * _LARGEST


def _rewrite_string(node: Node) -> None:
    if isinstance(pattern := node.get("pattern"), str) and pattern.startswith("^(?="):
        _, *units = _units(pattern)
        ahead = list(itertools.takewhile(lambda unit: unit.startswith("(?="), units))
        node["pattern"] = "^" + "".join(units[len(ahead) :])
        for unit in ahead:  # A look-ahead at the start is a second pattern.
            inner = unit[3:-1]
            anchored = inner.endswith("$") and not inner.endswith("\\$") and "|" not in _units(inner)
            _also(node, "pattern", f"^{inner}" if anchored else f"^(?:{inner})")
    if not isinstance(name := node.get("format"), str) or name in _UNCHECKED_FORMATS:
        return
    del node["format"]
    if name in _PATTERNS:
        _also(node, "pattern", _PATTERNS[name])
    elif name in _FORMATS:
        node["format"] = _FORMATS[name]
    elif name == "ipvanyaddress":
        _also(node, "anyOf", [{"format": "ipv4"}, {"format": "ipv6"}])


def _rewrite_names(node: Node, root: Any) -> None:
    """A map's rule for its keys becomes a list of properties, or a pattern."""
    names = node["propertyNames"]
    if match := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(names.get("$ref"))):
        with contextlib.suppress(LookupError, TypeError, ValueError):
            names = dict(root[match[1]][match[2]])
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


def _loosen(node: Node) -> Iterator[str]:
    doomed = [key for key in _UNENFORCEABLE if key in node]
    doomed += ["format"] if node.get("format") in _UNCHECKED_FORMATS else []
    doomed += ["$ref"] if not str(node.get("$ref", "#")).startswith("#") else []
    if node.get("properties") and not _all_required(node):
        doomed += [key for key in ("minProperties", "maxProperties") if key in node]
    large = [key for pair in _BOUNDS.items() for key in pair if isinstance(node.get(key), int | float)]
    doomed += [key for key in large if abs(node[key]) > _LARGEST]
    doomed += ["multipleOf"] if "multipleOf" in node and _fails({"multipleOf": node["multipleOf"]}) else []
    if isinstance(pattern := node.get("pattern"), str):
        node["pattern"] = _without_looks(pattern)
        if _fails({"pattern": node["pattern"]}):
            doomed.append("pattern")
        elif node["pattern"] != pattern:
            yield "the look-arounds of the pattern"
    for key in doomed:
        del node[key]
        yield key


def _all_required(node: Node) -> bool:
    properties, required = node["properties"], node.get("required")
    return isinstance(properties, dict) and isinstance(required, list) and properties.keys() <= set(map(str, required))


def _fails(schema: Node) -> bool:
    """A long one is left to the one trial of the whole grammar, since each trial takes a process."""
    text = json.dumps(schema)
    return len(text) < SAFE_LENGTH - 100 and bool(schema_problem(text))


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
    """It matches all that the pattern does, and more."""
    kept, depth = [], 0
    for token in _PATTERN_TOKEN.findall(pattern):
        if depth or token in _LOOKS:
            depth += token.startswith("(") - (token == ")")
        elif token not in (r"\b", r"\B"):
            kept.append(token)
    return "".join(kept)
