"""Variables as text, from the environment and from a .env file, which other programs may share.

A command that only calls a server reads them here, since app.settings is slow to import.
"""

import io
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dotenv.main import DotEnv
from dotenv.parser import Binding, parse_stream

from engine import StartupError

ENV_FILE = Path(".env")
_HUB_TOKEN = re.compile(r"hf_[\w.-]+", re.ASCII)
_COMMENT = re.compile(r"(^|\s)#.*")
_LONGER_NAME = re.compile(r"^\s*(export\s+)?[\w.]+_GEMMA_API_KEY\s*=", re.IGNORECASE | re.MULTILINE)
_SHELL_EXPANSION = re.compile(r"\$[A-Za-z_(]")
_SINGLE_QUOTED = re.compile(r"[^=]*=\s*'")
_OURS = re.compile(r"(?<![\w.])GEMMA_\w+", re.IGNORECASE)


@dataclass(frozen=True)
class EnvFile:
    values: dict[str, str]
    """By upper-case name."""
    names_key: bool
    """Whether GEMMA_API_KEY stands anywhere outside a comment, even where it sets nothing."""


def read_env_file(path: Path) -> EnvFile:
    text = _text(path)
    # As dotenv_values, except that in ${NAME} the environment outranks the file.
    values = DotEnv(None, io.StringIO(text), override=False).dict()
    for statement in parse_stream(io.StringIO(text)):
        _check_ours(path, statement, {*values, *os.environ})
    return EnvFile(
        {name.upper(): value or "" for name, value in values.items()},
        "GEMMA_API_KEY" in _LONGER_NAME.sub("", _COMMENT.sub("", text)).upper(),
    )


def set_variables(file: EnvFile, environment: Mapping[str, str]) -> dict[str, str]:
    """Those that have a value. The environment outranks the file."""
    given = [*file.values.items(), *environment.items()]
    return {name: text for name, value in given if _is_set(name, text := _unquoted(value))}


def _unquoted(value: str) -> str:
    """cmd's `set` and Docker's --env-file leave the quotes in the value."""
    quoted = re.fullmatch(r"""(["'])(.*)\1""", value.strip())
    return (quoted[2] if quoted else value).strip()


def _is_set(name: str, value: str) -> bool:
    if name == "ACCESS_TOKEN":  # Many programs use this name, and their secrets must not go to the hub.
        return _HUB_TOKEN.fullmatch(value) is not None
    return value != ""


def _check_ours(path: Path, statement: Binding, defined: set[str]) -> None:
    """python-dotenv passes over a line that it cannot read, which for one of ours could serve the wrong weights."""
    ours = _OURS.search(statement.key or _COMMENT.sub("", statement.original.string))
    if not ours:
        return
    if not (statement.key or "").isidentifier():
        raise StartupError(f"{path}: write {ours[0]}=value on a line of its own, and close any quotes around it.")
    if not defined.issuperset(re.findall(r"\$\{(\w+)\}", statement.value or "")):
        raise StartupError(f"{path}: {ours[0]} refers to a variable that is not set. Set that, or remove the line.")
    # python-dotenv leaves $NAME as it is, where a shell and Compose expand it. As a key, anybody could guess it.
    if _SHELL_EXPANSION.search(statement.value or "") and not _SINGLE_QUOTED.match(statement.original.string):
        raise StartupError(
            f"{path}: {ours[0]} has a $ that would not be expanded. Write ${{NAME}} to use a variable, or put the "
            "value in single quotes to keep the $."
        )


def _text(path: Path) -> str:
    # Some people keep a virtual environment under this name. Secret managers put a pipe or a link there.
    if path.is_dir() or not (path.exists() or path.is_symlink()):
        return ""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    # json's sniffing suits any text that opens in ASCII: UTF-8, UTF-16 or UTF-32, with a byte order mark or without.
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors="replace").read()
    if "\0" in text or data.count(b"GEMMA_") > text.count("GEMMA_"):
        raise StartupError(f"{path} mixes encodings, as >> can leave it on Windows. Write it again as UTF-8.")
    return text.replace("\ufeff", "")
