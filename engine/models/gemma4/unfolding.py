"""A tool's schema as one tree, with its references and `allOf` written out."""

from collections.abc import Iterable, Mapping, Sized

from engine.models.gemma4.schema import Walk, types
from engine.structured_output.json_schemas import Schema

_ONE = (
    *("items", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames", "not", "if", "then", "else"),
)
_LISTED = ("prefixItems", "anyOf", "oneOf")
_NAMED = ("properties", "patternProperties", "dependentSchemas")
_BOOKKEEPING = ("$schema", "$id", "$anchor", "$comment", "$defs", "definitions")


def unfolded(walk: Walk, node: object, place: str = "#", depth: int = 0, inside: tuple[str, ...] = ("#",)) -> Schema:
    """`inside` holds the references being unfolded."""
    schema = {key: value for key, value in walk.enter(node, place, depth).items() if key not in _BOOKKEEPING}
    if node is False:
        return {"not": {}}

    def child(node: object, *steps: object) -> Schema:
        return unfolded(walk, node, "/".join([place, *map(str, steps)]), depth + 1, inside)

    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
    if isinstance(schema.get("items"), bool) and not schema.pop("items"):
        schema.setdefault("maxItems", len(schema.get("prefixItems", ())))
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    for key, value in schema.items():
        if key in _ONE and not isinstance(value, bool):
            schema[key] = child(value, key)
        elif key in _LISTED:
            schema[key] = [child(each, key, at) for at, each in enumerate(value)]
        elif key in _NAMED:
            if not isinstance(value, Mapping):
                walk.refuse(place, f"{key} must be an object")
            schema[key] = {name: child(each, key, name) for name, each in value.items()}

    parts = [child(part, "allOf", at) for at, part in enumerate(schema.pop("allOf", ()))]
    if (reference := schema.pop("$ref", None)) is not None:
        target = walk.target(reference, place)
        if reference in inside:
            name = "the arguments" if reference == "#" else "the enclosing " + reference.rsplit("/", 1)[-1]
            kind = (types(walk.enter(target, reference, depth)) or ["object"])[0]
            parts.append({"type": kind, "description": f"Shaped like {name}."})
        else:
            parts.append(unfolded(walk, target, reference, depth + 1, (*inside, reference)))
    for part in parts:
        schema = both(schema, part)
        walk.count(place, sum(len(value) for value in schema.values() if isinstance(value, Sized)))  # What was copied.
    return schema


def both(first: Schema, second: Schema) -> Schema:
    """Both at once. Where they differ on a keyword that cannot be added up, the second's goes under `allOf`."""
    schema, differing = second | first, {}
    for key, theirs in second.items():
        ours = schema[key]
        if ours == theirs:
            continue
        if key == "description":
            schema[key] = sentences([ours, theirs])
        elif key == "properties":
            schema[key] = ours | {name: both(ours.get(name, {}), value) for name, value in theirs.items()}
        elif key == "required":
            schema[key] = list(dict.fromkeys([*ours, *theirs]))
        elif key == "allOf":
            schema[key] = [*ours, *theirs]
        elif key == "type" and (common := [kind for kind in types(first) if kind in types(second)]):
            schema[key] = common
        elif key not in ("title", "default"):  # The outer one's replace these.
            differing[key] = theirs
    return schema | {"allOf": [*schema.get("allOf", ()), differing]} if differing else schema


def sentences(texts: Iterable[str]) -> str:
    return " ".join(filter(None, texts))
