"""Finds variables that were meant for the server and are no setting. To ignore one could serve the wrong weights."""

import difflib
import re
from collections.abc import Collection, Iterable, Iterator

_OTHER_PROGRAMS = re.compile(
    r"""
      GEMMA\w*_SERVICE_(HOST|PORT\w*)                       # Kubernetes, for a service such as gemma or gemma-api.
    | GEMMA\w*_PORT(_\d+_(TCP|UDP|SCTP)\w*)?                # The same.
    | GEMMA\d*_(API_|SERVER_)?(URL|BASE_URL|HOST|ENDPOINT)  # Where a client finds the server.
    | GEMMA_API_BASE
    | GAMMA_\w+                                             # A word of its own, not a slip.
    """,
    re.VERBOSE,
)


def misspelled(variables: Iterable[str], settings: Collection[str]) -> Iterator[tuple[str, str | None]]:
    """Each such name, with what follows GEMMA_ in the closest setting, if one is close."""
    endings = [setting.removeprefix("GEMMA_") for setting in settings if setting.startswith("GEMMA_")]
    for name in sorted(variables):
        parts = re.fullmatch(r"(GEMMA\d*|G[A-Z]+)[\W_]*(.+)", name.upper())
        if not parts or name in settings or _OTHER_PROGRAMS.fullmatch(name):
            continue
        prefix, ending = parts.groups()
        if name.startswith("GEMMA_"):
            yield name, _closest(f"ENABLE_{ending}", endings, 0.9) or _closest(ending, endings, 0.55)
        elif _closest(prefix, ["GEMMA"], 0.8) and (meant := _closest(ending, endings, 0.8)):
            yield name, meant  # The slip is in the prefix, or in the case.


def _closest(word: str, words: list[str], cutoff: float) -> str | None:
    return next(iter(difflib.get_close_matches(word, words, 1, cutoff)), None)
