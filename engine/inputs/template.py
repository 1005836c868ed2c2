"""The chat format of a model that brings its own Jinja template."""

import json
import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from engine.errors import InvalidRequest, StartupError
from engine.inputs.chat_format import Markers, final_message, merged
from engine.inputs.prompt import Mark, Piece
from engine.inputs.tokenizer import Tokenizer, require_unicode, token_name
from engine.outputs.parser import ReplyParser
from engine.request import Chat, Media, Message, Part, Tool

# Valid text holds no surrogates, so they can carry our own signals through a template.
_CUT = "\ud800"
_FIRST_DISGUISE = 0xD801
_PROBE = "gemma-server-probe"
_NO_TOOLS = "This model cannot call tools. Leave tools, tool calls and tool results out, or serve Gemma 4."


class TemplateFormat:
    """Text and images. No thoughts and no tools, since each model has its own syntax for those."""

    tools = False
    thinking = False
    markers: Markers | None = None

    def __init__(self, tokenizer: Tokenizer, folder: Path) -> None:
        self._tokenizer = tokenizer
        config = tokenizer.config
        self._names = {key: name for key in config if key.endswith("_token") and (name := token_name(config[key]))}
        eos = tokenizer.controls.get(self._names.get("eos_token", ""))
        self.stop_ids = frozenset(() if eos is None else (eos,))

        # Messages pass through the template with every character that can start a control token disguised.
        starts = sorted({ord(name[0]) for name in tokenizer.controls})
        self._disguise = {start: _FIRST_DISGUISE + at for at, start in enumerate(starts)}
        self._reveal = {disguise: start for start, disguise in self._disguise.items()}

        self._template = _compile(folder, config)
        self._takes_strings = self._probe(_PROBE) is not None
        plain = self._probe(self._content([_PROBE]))
        if plain is None:
            raise StartupError(f"The chat template in {folder} cannot render one user message. Check the template.")
        pictured = self._probe([{"type": "image"}, {"type": "text", "text": _PROBE}]) or []
        self._placeholder = next((p for p in pictured if isinstance(p, int) and p not in plain), None)
        self.lead = self._find_lead()

    def render(self, chat: Chat) -> list[Piece]:
        last = final_message(chat)
        _refuse_what_it_lacks(chat)
        messages = [{"role": message.role, "content": self._content(message.parts)} for message in chat.messages]
        if chat.continue_final_message:
            pieces = self._split(self._unfinished(messages[:-1], last))
        else:
            pieces = self._split(self._text(messages, open_turn=True))
        shared = self._system_length(messages[0], pieces) if messages[0]["role"] == "system" else 0
        marked: list[Piece] = [*pieces[:shared], Mark(), *pieces[shared:]] if shared else [*pieces]

        media = [part for message in chat.messages for part in message.parts if isinstance(part, Media)]
        places = [at for at, piece in enumerate(marked) if piece == self._placeholder]
        if len(places) != len(media):
            raise InvalidRequest(
                f"This model's chat template has a place for {len(places)} of the {len(media)} media parts. "
                "Put media in user messages, on a model that can see.",
                "messages",
            )
        for at, medium in zip(places, media, strict=True):
            marked[at] = medium
        return marked

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[Tool] | None, spell_controls: bool) -> ReplyParser:
        return ReplyParser(self._tokenizer, spell_controls)

    def call_grammar(self, tools: Sequence[Tool]) -> str:
        raise InvalidRequest(_NO_TOOLS, "tools")

    def _content(self, parts: Sequence[Part], ending: str = "") -> str | list[dict[str, str]]:
        items = [part if isinstance(part, Media) else self._disguised(part) for part in merged(parts)]
        if not items or (ending and isinstance(items[-1], Media)):
            items.append("")
        if isinstance(items[-1], str):
            items[-1] += ending
        if self._takes_strings and len(items) == 1 and isinstance(items[0], str):
            return items[0]
        return [{"type": "text", "text": item} if isinstance(item, str) else self._image(item) for item in items]

    def _image(self, media: Media) -> dict[str, str]:
        """A video takes an image's place too: the family's MultiModalProcessor turn it into frames."""
        if self._placeholder is None or media.kind == "audio":
            raise InvalidRequest(f"{media.where}: this model takes no {media.kind}. Leave it out.", media.where)
        return {"type": "image"}

    def _disguised(self, text: str) -> str:
        require_unicode(text)
        return text.translate(self._disguise)

    def _split(self, text: str) -> list[str | int]:
        return [p.translate(self._reveal) if isinstance(p, str) else p for p in self._tokenizer.split(text)]

    def _text(self, messages: list[dict[str, Any]], open_turn: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=open_turn, **self._names)
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidRequest(f"This model's chat template refused the messages: {error}", "messages") from error

    def _unfinished(self, earlier: list[dict[str, Any]], last: Message) -> str:
        final = {"role": last.role, "content": self._content(last.parts, ending=_CUT + " ")}
        text, cut, rest = self._text([*earlier, final], open_turn=False).partition(_CUT)
        if not cut:
            raise InvalidRequest("This model's chat template cannot continue a message.", "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()  # The template trims, so we do.

    def _probe(self, content: object) -> list[str | int] | None:
        """One user message, or None unless the template takes content of this form."""
        try:
            text = self._text([{"role": "user", "content": content}], open_turn=True)
        except InvalidRequest:
            return None
        return self._split(text) if _PROBE in text and f"'{_PROBE}'" not in text else None

    def _find_lead(self) -> str:
        """What a past answer has between the generation prompt and its text."""
        question = {"role": "user", "content": self._content(["?"])}
        try:
            opened = self._text([question], open_turn=True)
            answered = self._text([question, {"role": "assistant", "content": self._content([_PROBE])}], False)
        except InvalidRequest:
            return ""
        lead = answered.removeprefix(opened).partition(_PROBE)[0]
        return lead if lead.isspace() else ""

    def _system_length(self, system: dict[str, Any], pieces: list[str | int]) -> int:
        """How many pieces any chat behind this system message shares. They end with an id, so no text is cut."""
        try:
            other = self._split(self._text([system, {"role": "user", "content": self._content([_PROBE])}], True))
        except InvalidRequest:
            return 0
        shared = 0
        for at, (ours, theirs) in enumerate(zip(pieces[:-1], other, strict=False)):
            if ours != theirs:
                break
            if isinstance(ours, int) and any(isinstance(piece, str) for piece in pieces[:at]):
                shared = at + 1
        return shared


def _refuse_what_it_lacks(chat: Chat) -> None:
    if chat.thinking:
        raise InvalidRequest("This model cannot think. Switch thinking off, or serve Gemma 4.", "enable_thinking")
    offered = chat.tools and chat.tool_choice != "none"
    if offered or any(message.tool_calls or message.role == "tool" for message in chat.messages):
        raise InvalidRequest(_NO_TOOLS, "tools")


def _sources(folder: Path, config: dict[str, Any]) -> Iterator[Any]:
    """In transformers' order of precedence."""
    if (path := folder / "chat_template.jinja").exists():
        yield path.read_text(encoding="utf-8-sig")
    if (path := folder / "chat_template.json").exists():
        yield json.loads(path.read_bytes())["chat_template"]
    source = config.get("chat_template")
    yield {entry["name"]: entry["template"] for entry in source}.get("default") if isinstance(source, list) else source


def _compile(folder: Path, config: dict[str, Any]) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    try:
        source = next(_sources(folder, config))
        if not source:
            raise StartupError(f"{folder} has no chat template. Use the model's instruction-tuned version.")
        # The generation tags only mark a span for training.
        source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
        return environment.from_string(re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source))
    except (OSError, ValueError, KeyError, TypeError, jinja2.TemplateError) as error:
        raise StartupError(f"Cannot read the chat template in {folder}: {error}. Download it again.") from error


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
