"""A caller's grammar on its way into llguidance, whose own format is a variant of Lark."""

import json
import re

from engine.structured_output.gbnf import is_gbnf, read_gbnf
from engine.structured_output.lexemes import write_lark
from engine.structured_output.rewrites import WHITESPACE, for_llguidance, rewrite

_TOKEN = re.compile(
    r"""
    (?://|\#).* | "(?:\\.|[^"\\\n])*"? | /(?:\\.|[^/\\\n])*/? | <[^<>\s]*>  # Comments, strings, regexes and tokens.
    | (?P<schema>%json\s*) | (?P<temperature>[\[,]\s*temperature\s*=) | (?P<gbnf>::=)
    """,
    re.VERBOSE,
)


def as_lark(grammar: str) -> str:
    """From GBNF or Lark. Raises ValueError."""
    grammar = grammar.removeprefix("\ufeff")
    if is_gbnf(grammar):
        return write_lark(read_gbnf(grammar))
    if grammar.lstrip().startswith("{"):
        raise ValueError("it is JSON, not GBNF or Lark. Send a schema in a field for JSON schemas.")
    pieces, at = [], 0
    while token := _TOKEN.search(grammar, at):
        pieces.append(grammar[at : token.end()])
        at = token.end()
        if token["gbnf"]:
            raise ValueError("it has GBNF's ::=, but does not start with a rule. Remove the text before the first.")
        if token["temperature"]:
            raise ValueError("a rule cannot have its own temperature. Set the request's.")
        if token["schema"]:
            schema, at = json.JSONDecoder().raw_decode(grammar, at)
            pieces.append(_inline(schema))
    return "".join([*pieces, grammar[at:]])


def _inline(schema: object) -> str:
    """A `%json` schema gets the same rewrites as one that is sent alone."""
    if lost := rewrite(schema):
        raise ValueError(f"in its %json, at {lost[0].place}: {lost[0].refusal}")
    if isinstance(schema, dict):
        schema.setdefault("x-guidance", {"whitespace_pattern": WHITESPACE})
    return for_llguidance(json.dumps(schema))
