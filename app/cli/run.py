"""`gemma-server run`: one answer, or a chat in the terminal."""

import contextlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from app.cli.connection import Connection
from app.cli.files import STDIN, InputPart, attached_file, piped_part, read, text_part
from app.cli.terminal import CommandError, printable, remark, show

CUT_JSON = "The reply was cut off in the middle of its JSON. Raise --max-tokens, or the context."
_FENCE = '"""'
_HELP = f"""/file PATH  attach a file to the next message
/clear      start again
/bye        leave, as Ctrl+D does
{_FENCE}         begin and end a message of several lines
Ctrl+C stops a reply."""


@dataclass(frozen=True)
class Question:
    files: list[InputPart]
    texts: list[InputPart]
    """What was piped in, and then the prompt."""
    options: dict[str, Any]
    """Fields of the Responses API."""

    @classmethod
    def read(cls, files: Sequence[Path], prompt: str, options: dict[str, Any]) -> "Question":
        attached, texts = [attached_file(path) for path in files], []
        if not sys.stdin.isatty() and (piped := read(STDIN)).strip():
            texts.append(piped_part(piped))
        if prompt:
            texts.append(text_part(f"\n\n{prompt}" if texts and "text" in texts[0].body else prompt))
        return cls(attached, texts, options)

    @property
    def has_schema(self) -> bool:
        return "text" in self.options


class ChatClient:
    def __init__(self, connection: Connection, options: dict[str, Any]) -> None:
        """`options` are fields of the Responses API."""
        self._connection, self._options = connection, connection.with_model(options)
        self.turns: list[tuple[Sequence[InputPart], str]] = []

    def ask(self, parts: Sequence[InputPart]) -> None:
        """Stream the answer to standard output. What arrived before a Ctrl+C stays in the history."""
        answer, thinking, end = "", False, None
        try:
            for event in self._connection.events("/v1/responses", content=json.dumps(self._body(parts))):
                if event["type"] == "response.reasoning_text.delta":
                    print(printable(event["delta"]), end="", file=sys.stderr, flush=True)
                    thinking = True
                elif event["type"] == "response.output_text.delta":
                    if thinking:
                        remark("\n")
                    answer, thinking = answer + event["delta"], False
                    show(event["delta"])
                elif event["type"] in ("response.completed", "response.incomplete"):
                    end = event["response"]["status"]
        except CommandError as error:
            raise CommandError(in_users_words(str(error), parts, len(self.turns))) from error
        finally:
            if thinking:
                remark("")
            if answer:
                self.turns.append((parts, answer))
                show("" if answer.endswith("\n") else "\n")
        if end == "incomplete" and "text" in self._options:
            raise CommandError(CUT_JSON)
        if end == "incomplete":
            remark("The reply was cut short by --max-tokens or by the end of the context.")
        elif end != "completed":
            raise CommandError("The server stopped before the reply was complete.")

    def _body(self, parts: Sequence[InputPart]) -> dict[str, Any]:
        items: list[dict[str, Any]] = []
        for asked, answer in [*self.turns, (parts, "")]:
            items.append({"role": "user", "content": [part.body for part in asked]})
            items += [{"role": "assistant", "content": answer}] if answer else []
        truncation = "auto" if self.turns else "disabled"
        return {**self._options, "input": items, "stream": True, "store": False, "truncation": truncation}


def in_users_words(message: str, parts: Sequence[InputPart], turn: int = 0) -> str:
    """The server names a part by its place in the request, and an option by its field."""
    place = rf"input\[{2 * turn}\]\.content\[(\d+)\][\w.]*"
    message = message.replace("Set use_audio_in_video to false", "Add --no-soundtrack")
    message = message.replace("max_output_tokens", "--max-tokens").replace("text.format.schema", "--schema")
    return re.sub(place, lambda found: parts[int(found[1])].name, message)


def chat(client: ChatClient, attached: list[InputPart]) -> None:
    with contextlib.suppress(ImportError):  # It gives `input` editing and history. Windows has its own.
        import readline  # noqa: F401

    remark("Type a message, or /help.")
    while True:
        try:
            text = _typed()
            command, _, argument = text.partition(" ")
            if text in ("/bye", "/exit", "/quit"):
                return
            if text == "/clear":
                client.turns, attached = [], []
            elif command == "/file" and argument:
                attached.append(attached_file(_pasted_path(argument)))
            elif re.fullmatch(r"/(\w*|\?)", text):
                remark(_HELP)
            elif text:
                parts, attached = [*attached, text_part(text)], []  # A refused file must not spoil the next message.
                client.ask(parts)
                show("\n")
        except CommandError as error:
            remark(str(error))
        except KeyboardInterrupt:
            remark("")
        except EOFError:
            remark("")
            return


def _typed() -> str:
    text = input(">>> ").strip()
    if not text.startswith(_FENCE):
        return text
    text = text.removeprefix(_FENCE)
    while not text.rstrip().endswith(_FENCE):
        text += "\n" + input("... ")
    return text.rstrip().removesuffix(_FENCE).strip("\n")


def _pasted_path(text: str) -> Path:
    """A file that is dragged into a terminal arrives in quotes, or with its spaces escaped."""
    return Path(re.sub(r"^~(?=[/\\])", lambda _: str(Path.home()), text.strip(" \"'").replace("\\ ", " ")))
