"""Reads a .env file, however it was saved."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import Variable, parse_variables

from engine import StartupError

_OURS = r"(GEMMA_\w+|HF_TOKEN|ACCESS_TOKEN)"
_MEANT_FOR_US = re.compile(rf"^[^#=\n]*?\b{_OURS}\b", re.IGNORECASE | re.MULTILINE)


def read_env_file(path: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Its variables, by upper-case name.

    Other programs share the file, so their lines are never errors. One of ours is never skipped: that could leave the
    server open while its owner believes that a key is set.
    """
    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(_text(path), newline=None)):
        name, source = (binding.key or "").upper(), binding.original.string
        understood = binding.value is not None and name.isidentifier()
        for meant in _MEANT_FOR_US.finditer(source):
            if not understood or meant[1].upper() != name:
                line = binding.original.line + source.count("\n", 0, meant.start(1))
                raise StartupError(
                    f"{path}, line {line}: write it as {meant[1]}=value, and close any quotes before it."
                )
        if binding.value is None:
            continue
        atoms, known = list(parse_variables(binding.value)), values | dict(environment)
        for atom in atoms:
            missing = isinstance(atom, Variable) and atom.default is None and atom.name not in known and atom.name
            if missing and re.fullmatch(_OURS, name):
                raise StartupError(f"{path}: {name} refers to a variable, but {missing} is not set.")
        values[name] = "".join(atom.resolve(known) for atom in atoms)
    return values


def _text(path: Path) -> str:
    if not path.is_file():  # Some people keep a virtual environment under this name.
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
