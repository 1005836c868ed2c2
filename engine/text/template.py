"""The chat format of a model that brings its own Jinja template. What a template can do is learned by trying it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from engine.errors import InvalidRequest, StartupError
from engine.request import Chat, Media, Message, Modality, Part, Role, Tool
from engine.text.chat_format import Markers, attributed, final_message, merged
from engine.text.jinja import Template, find_template
from engine.text.prompt import Breakpoint, Piece
from engine.text.reply_parser import ReplyParser
from engine.text.tokenizer import Tokenizer, require_unicode

Json = dict[str, Any]

# Valid text holds no surrogates, so they can carry our own signals through a template.
CUT = "\ud800"
_FIRST_DISGUISE = 0xD801
PROBE = "gemma-server-probe"
_ANSWER = "gemma-server-answer"
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_OWN_VARIABLES = {"messages", "add_generation_prompt", "tools"}
_TWICE: Mapping[Role, tuple[Role, ...]] = {
    "system": ("system", "system", "user"),
    "user": ("user", "user"),
    "assistant": ("user", "assistant", "assistant", "user"),
}
_NO_TOOLS = "This model cannot call tools. Leave tools, tool calls and tool results out, or serve Gemma 4."


class TemplateFormat:
    """Text and images. No thoughts and no tools, since each model has its own syntax for those."""

    tools = False
    thinking = False
    markers: Markers | None = None
    _fix = "Correct the template."

    def __init__(self, tokenizer: Tokenizer, *folders: Path) -> None:
        """The template is that of the first folder that has one."""
        if (source := find_template(folders)) is None:
            raise StartupError(f"{folders[0]} has no chat template. Use the model's instruction-tuned version.")
        self._tokenizer, self._template = tokenizer, Template(source)
        self._takes_strings = self._shows(PROBE)
        if not (self._takes_strings or self._shows([{"type": "text", "text": PROBE}])):
            raise StartupError(f"The chat template in {source.path} cannot render one user message. {self._fix}")

        question, answer = self._sample("user", PROBE), self._sample("assistant", _ANSWER)
        dialog = self._try([question, answer, question]) or self._try([question, answer])
        briefed = self._try([self._sample("system", _ANSWER), question])
        self._drops_system = bool(briefed) and _ANSWER not in briefed
        self._needs_user = _ANSWER in briefed and not self._keeps_apart(["system"])
        late_system = self._keeps_apart(["user", "assistant", "system", "user"])
        self._system_only_first = _ANSWER in briefed and not late_system
        self._merged_roles = {role for role, roles in _TWICE.items() if not self._keeps_apart(roles)}
        # A tag that the template writes is a control token, whether or not the tokenizer calls it special.
        written = {tag for text in (dialog, briefed, *self._template.literals) for tag in _TAG.findall(text)}
        tokenizer.reserve(written & tokenizer.added, special=False)

        # Messages pass through the template with every character that can start a control token disguised.
        starts = sorted({ord(name[0]) for name in tokenizer.controls})
        self._disguise = {start: _FIRST_DISGUISE + at for at, start in enumerate(starts)}
        self._reveal = {disguise: start for start, disguise in self._disguise.items()}

        self._placeholders = self._find_placeholders()
        self.stop_ids, self.stop_strings = self._find_stops(dialog.partition(_ANSWER)[2].partition(PROBE)[0])
        self.lead = self._find_lead(self._try([question]), dialog)

    def render(self, chat: Chat) -> list[Piece]:
        final_message(chat)
        self._refuse_what_it_lacks(chat)
        chat = replace(chat, messages=self._alternating([attributed(message) for message in chat.messages]))
        messages, variables = self._messages(chat), self._variables(chat)
        if chat.continue_final_message:
            pieces = self._split(self._unfinished(messages, variables))
        else:
            pieces = self._split(self._opened(messages, variables))
        shared = self._shared_length(messages, variables, pieces)
        marked: list[Piece] = [*pieces[:shared], Breakpoint(), *pieces[shared:]] if shared else [*pieces]

        media = [part for message in chat.messages for part in message.parts if isinstance(part, Media)]
        places = [at for at, piece in enumerate(marked) if piece in self._placeholders.values()]
        if len(places) != len(media):
            raise InvalidRequest(
                f"This model's chat template has a place for {len(places)} of the {len(media)} media parts. "
                "Put media in user messages, on a model with vision.",
                "messages",
            )
        for at, part in zip(places, media, strict=True):
            marked[at] = part
        return marked

    def parser(self, prompt_ids: Sequence[int], tools: Sequence[Tool] | None, spell_controls: bool) -> ReplyParser:
        return ReplyParser(self._tokenizer, spell_controls)

    def call_grammar(self, tools: Sequence[Tool]) -> str:
        raise InvalidRequest(_NO_TOOLS, "tools")

    def _refuse_what_it_lacks(self, chat: Chat) -> None:
        if chat.thinking and not self.thinking:
            raise InvalidRequest("This model cannot think. Switch thinking off, or serve Gemma 4.", "enable_thinking")
        if uses_tools(chat) and not self.tools:
            raise InvalidRequest(_NO_TOOLS, "tools")
        if self._drops_system and any(message.role == "system" and any(message.parts) for message in chat.messages):
            raise InvalidRequest(
                "This model's chat template leaves system messages out. Put the text in a user message.", "messages"
            )
        if self._needs_user and all(message.role == "system" for message in chat.messages):
            raise InvalidRequest("This model's chat template needs a user message. Add one.", "messages")

    def _alternating(self, messages: list[Message]) -> list[Message]:
        """Neighbors of one role become one message, where the template would refuse, drop or run them together.

        If it takes a system message only at the start, a later one is the user's.
        """
        if self._system_only_first:
            start = next((at for at, message in enumerate(messages) if message.role != "system"), len(messages))
            messages[start:] = [replace(m, role="user") if m.role == "system" else m for m in messages[start:]]
        result: list[Message] = []
        for role, run in groupby(messages, lambda message: None if message.tool_calls else message.role):
            neighbors = list(run)
            result += [Message.joined(neighbors)] if role in self._merged_roles else neighbors
        return result

    def _messages(self, chat: Chat) -> list[Json]:
        """As the template takes them. One that is to be continued ends with CUT and a space."""
        *earlier, last = chat.messages
        return [*map(self._message, earlier), self._message(last, CUT + " " if chat.continue_final_message else "")]

    def _message(self, message: Message, ending: str = "") -> Json:
        return {"role": message.role, "content": self._content(message.parts, ending)}

    def _variables(self, chat: Chat) -> Json:
        if taken := chat.template_variables.keys() & {*_OWN_VARIABLES, *self._tokenizer.named}:
            message = f"The server sets the template's variable {min(taken)} itself. Leave it out."
            raise InvalidRequest(message, "chat_template_kwargs")
        return {name: self._plain(value) for name, value in chat.template_variables.items()}

    def _plain(self, value: Any) -> Any:
        """With every string disguised, keys too."""
        if isinstance(value, str):
            return self._disguised(value)
        if isinstance(value, Mapping):
            return {self._plain(key): self._plain(item) for key, item in value.items()}
        return [self._plain(item) for item in value] if isinstance(value, list | tuple) else value

    def _content(self, parts: Sequence[Part], ending: str = "") -> str | list[Json]:
        items = [self._media_part(part) if isinstance(part, Media) else self._disguised(part) for part in merged(parts)]
        if not items or (ending and not isinstance(items[-1], str)):
            items.append("")
        if isinstance(items[-1], str):
            items[-1] += ending
        if self._takes_strings and all(isinstance(item, str) for item in items):
            return "".join(map(str, items))
        return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]

    def _media_part(self, media: Media) -> str | Json:
        """A video takes an image's place too: the family's MultiModalProcessor turns it into frames."""
        if not self._placeholders or media.kind == "audio":
            raise InvalidRequest(f"{media.where}: this model takes no {media.kind}. Leave it out.", media.where)
        return {"type": "image"}

    def _disguised(self, text: str) -> str:
        require_unicode(text)
        return text.translate(self._disguise)

    def _split(self, text: str) -> list[str | int]:
        return [p.translate(self._reveal) if isinstance(p, str) else p for p in self._tokenizer.split(text)]

    def _text(self, messages: list[Json], variables: Json, open_turn: bool) -> str:
        return self._template.render(
            **self._tokenizer.named, **variables, messages=messages, add_generation_prompt=open_turn
        )

    def _opened(self, messages: list[Json], variables: Json) -> str:
        return self._text(messages, variables, open_turn=True)

    def _unfinished(self, messages: list[Json], variables: Json) -> str:
        text, cut, rest = self._text(messages, variables, open_turn=False).partition(CUT)
        if not cut:
            raise InvalidRequest("This model's chat template cannot continue a message.", "continue_final_message")
        return text if rest.startswith(" ") else text.rstrip()  # The template trims, so we do.

    def _shared_length(self, messages: list[Json], variables: Json, pieces: list[str | int]) -> int:
        """How many pieces any chat with this system message and these tools shares. They end with an id."""
        system = messages[:1] if messages[0]["role"] == "system" else []
        if not (system or variables.get("tools")):
            return 0
        other = self._split(self._try([*system, self._sample("user", PROBE)], **variables))
        shared = 0
        for at, (ours, theirs) in enumerate(zip(pieces[:-1], other, strict=False)):
            if ours != theirs:
                break
            if isinstance(ours, int) and any(isinstance(piece, str) for piece in pieces[:at]):
                shared = at + 1
        return shared

    def _sample(self, role: str, text: str) -> Json:
        return {"role": role, "content": text if self._takes_strings else [{"type": "text", "text": text}]}

    def _try(self, messages: list[Json], /, **variables: object) -> str:
        """Empty if the template refuses."""
        try:
            return self._text(messages, variables, open_turn=True)
        except InvalidRequest:
            return ""

    def _keeps_apart(self, roles: Sequence[Role]) -> bool:
        """Whether the template shows a message of each of these roles, with something between them."""
        between = self._try([self._sample(role, PROBE) for role in roles]).split(PROBE)[1:]
        return len(between) >= len(roles) and all(between[:-1])

    def _shows(self, content: object) -> bool:
        """Whether the template takes content of this form, and does not just print the list."""
        text = self._try([{"role": "user", "content": content}])
        return PROBE in text and f"'{PROBE}'" not in text

    def _placeholder(self, kind: Modality) -> int | None:
        """The token that the template writes for such a part."""
        content = [{"type": kind}, {"type": "text", "text": PROBE}]
        if not self._shows(content):
            return None
        plain = self._split(self._try([self._sample("user", PROBE)]))
        pieces = self._split(self._try([{"role": "user", "content": content}]))
        return next((piece for piece in pieces if isinstance(piece, int) and piece not in plain), None)

    def _find_placeholders(self) -> dict[Modality, int]:
        return {} if (image := self._placeholder("image")) is None else {"image": image}

    def _find_stops(self, between: str) -> tuple[frozenset[int], tuple[str, ...]]:
        """A model learns to end with what the template writes after an answer, which a save often fails to list.

        `between` runs from an answer to the next question.
        """
        tokenizer = self._tokenizer
        eos = tokenizer.controls.get(tokenizer.named.get("eos_token", ""))
        stop_ids = frozenset(() if eos is None else (eos,))
        ids = [piece for piece in self._split(between) if isinstance(piece, int)]
        if not ids and (tag := _TAG.match(between.lstrip())):  # The tokenizer has no token for it.
            return stop_ids, (tag[0],)
        # A closing tag that replies show, such as </answer>, is part of the answer.
        ends = [id for id in ids if id in tokenizer.special_ids or not tokenizer.spelling(id).startswith(b"</")]
        return stop_ids.union(ends[:1]), ()

    def _find_lead(self, opened: str, dialog: str) -> str:
        """What a past answer has between the generation prompt and its text. The tokenizer may add a space too."""
        tokenizer = self._tokenizer
        opened, dialog = (tokenizer.decode(tokenizer.encode_pieces(self._split(text))) for text in (opened, dialog))
        lead = dialog.removeprefix(opened).partition(_ANSWER)[0]
        return lead if lead.isspace() else ""


def uses_tools(chat: Chat) -> bool:
    if chat.tools and chat.tool_choice != "none":
        return True
    return any(message.tool_calls or message.role == "tool" for message in chat.messages)
