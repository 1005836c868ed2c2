"""Reads a .env file, however it was saved."""

import io
import json
import re
from pathlib import Path

from dotenv.parser import parse_stream
from dotenv.variables import parse_variables

from engine import StartupError

_OURS = re.compile(r"\b(GEMMA_\w+|HF_TOKEN|ACCESS_TOKEN)\b", re.IGNORECASE)


def read_env_file(path: Path, environment: dict[str, str]) -> dict[str, str]:
    """Its variables, by upper-case name. Other programs share the file, so only a line of ours can be an error."""
    if not path.is_file():  # Some people keep a virtual environment under this name.
        return {}
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    # json's sniffing suits any text that opens in ASCII: UTF-8, UTF-16 or UTF-32, with a byte order mark or without.
    text = data.decode(json.detect_encoding(data), errors="replace").replace("\ufeff", "")
    if "\0" in text:
        raise StartupError(f"{path} mixes encodings, as PowerShell's >> leaves a UTF-8 file. Save it again as UTF-8.")

    values: dict[str, str] = {}
    for binding in parse_stream(io.StringIO(text, newline=None)):
        name, line = (binding.key or "").upper(), binding.original.string
        if binding.value is not None:
            known = values | environment
            values[name] = "".join(atom.resolve(known) for atom in parse_variables(binding.value))
        understood = binding.value is not None and name.isidentifier()
        # To skip such a line could leave the server open while its owner believes that a key is set.
        if (binding.error or name) and not understood and (ours := _OURS.search(line.partition("=")[0])):
            number = binding.original.line + line[: ours.start()].count("\n")
            raise StartupError(f"{path}, line {number}: write it as {ours[0]}=value, and close any quotes.")
    return values
