"""Reads a .env file, however it was saved."""

import io
import json
import re
from collections.abc import Mapping
from itertools import zip_longest
from pathlib import Path

from dotenv.parser import Binding, parse_stream
from dotenv.variables import Variable, parse_variables

from engine import StartupError

_OURS = r"(GEMMA_\w+|HF_TOKEN|ACCESS_TOKEN)"
_KEY = "GEMMA_API_KEY"
_MEANT_FOR_US = re.compile(rf"^[^#=\n]*?\b{_OURS}\b", re.IGNORECASE | re.MULTILINE)
# What `echo >>` makes of a file whose last line has no end: ours follows a value, or the last word of a comment.
_JOINED = re.compile(
    r"""(?: ^[^\#=\n]*=[ \t]* (?: "[^"\n]*" | '[^'\n]*' | (?![ \t"']) (?:(?![ \t]\#).)*? )
            [ \t]* (?:export[ \t]+)?
          | \#.* (?: [^\s\#"'`(_] | \w["'`] ) )
        (GEMMA_\w+|HF_TOKEN|(?i:GEMMA_API_KEY)) [ \t]*=""",
    re.MULTILINE | re.VERBOSE,
)


def read_env_file(path: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Its variables, by upper-case name.

    Other programs share the file, so their lines are never errors. One of ours is never skipped: that could leave the
    server open while its owner believes that a key is set.
    """
    values: dict[str, str] = {}
    bindings = list(parse_stream(io.StringIO(_text(path), newline=None)))
    for binding, following in zip_longest(bindings, bindings[1:]):
        name = (binding.key or "").upper()
        _check_form(path, binding, name)
        if binding.value is None:
            continue
        atoms, known = list(parse_variables(binding.value)), values | dict(environment)
        for atom in atoms if re.fullmatch(_OURS, name) else ():
            needed = isinstance(atom, Variable) and atom.default is None and atom.name
            if needed and (needed not in known or (name == _KEY and not known[needed].strip())):
                raise StartupError(f"{path}: {name} refers to a variable, but {needed} is not set.")
        value = "".join(atom.resolve(known) for atom in atoms)
        if name == _KEY and not value.strip():
            if values.get(name, "").strip():
                raise _fault(path, binding, f"an empty {name} follows one that has a value. Remove one of the two.")
            if following and following.key and following.value is None:
                raise _fault(path, following, f"if this is the value of {name}, move it up behind the = sign.")
        values[name] = value
    return values


def _check_form(path: Path, binding: Binding, name: str) -> None:
    source, understood = binding.original.string, binding.value is not None and name.isidentifier()
    for meant in _MEANT_FOR_US.finditer(source):
        if not understood or meant[1].upper() != name:
            raise _fault(path, binding, f"write it as {meant[1]}=value, and close any quotes before it.", meant.end())
    if joined := _JOINED.search(source):
        raise _fault(path, binding, f"{joined[1]} is joined to what stands before it. Give it a line of its own.")


def _fault(path: Path, binding: Binding, mend: str, at: int | None = None) -> StartupError:
    source = binding.original.string  # It begins with the blank lines before it.
    line = binding.original.line + source.count("\n", 0, at or len(source) - len(source.lstrip()))
    return StartupError(f"{path}, line {line}: {mend}")


def _text(path: Path) -> str:
    # Some people keep a virtual environment under this name. Secret managers put a pipe or a link there.
    if path.is_dir() or not (path.exists() or path.is_symlink()):
        return ""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    # json's sniffing suits any text that opens in ASCII: UTF-8, UTF-16 or UTF-32, with a byte order mark or without.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "")
    if "\0" in text or data.count(b"GEMMA_") > text.count("GEMMA_"):
        raise StartupError(f"{path} mixes encodings, as >> can leave it on Windows. Write it again as UTF-8.")
    return text
