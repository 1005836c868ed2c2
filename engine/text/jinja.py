"""Finds a model's Jinja chat template, and runs it as transformers does."""

import json
import re
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import InvalidRequest, StartupError

_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


class Source(NamedTuple):
    path: Path
    text: str


def find_template(folders: Iterable[Path]) -> Source | None:
    """The first that any of the folders has."""
    for path in (folder / name for folder in folders for name in _FILES):
        try:
            if path.exists() and (text := _read(path)) is not None:
                return Source(path, text)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise _unreadable(path, error) from error
    return None


class Template:
    """It runs in a sandbox."""

    def __init__(self, source: Source) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
        environment.filters["tojson"] = _to_json
        # The generation tags only mark a span for training.
        text = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source.text)
        text = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", text)
        try:
            tree = environment.parse(text)
            self.literals = [node.data for node in tree.find_all(nodes.TemplateData)]
            self.literals += [node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)]
            self._compiled = environment.from_string(tree)
        except jinja2.TemplateSyntaxError as error:
            raise _unreadable(source.path, f"line {error.lineno}: {error.message}") from error

    def render(self, /, **variables: object) -> str:
        try:
            return self._compiled.render({"tools": None, "documents": None} | variables)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequest(f"This model's chat template refused the messages: {error}", "messages") from error


def _read(path: Path) -> str | None:
    if path.suffix == ".jinja":
        return path.read_text(encoding="utf-8-sig")
    found = json.loads(path.read_bytes()).get("chat_template")
    if isinstance(found, list):
        found = {entry["name"]: entry["template"] for entry in found}
    if isinstance(found, dict):
        found = found.get("default", found)
    if found and not isinstance(found, str):
        raise ValueError("it is neither a string nor a list with one that is named default")
    return found or None


def _unreadable(path: Path, cause: object) -> StartupError:
    return StartupError(f"Cannot read the chat template in {path}: {cause}. Correct it, and save it as UTF-8.")


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
