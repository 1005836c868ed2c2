"""From a request's prompt to token ids: format it, expand its media, tokenize its text, and see that it fits."""

from collections import deque
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from typing import get_args

from engine.errors import InvalidRequest
from engine.inputs.chat_format import ChatFormat
from engine.inputs.multimodal import MultiModalProcessor
from engine.inputs.prompt import Mark, MultiModalItem, Piece, PlaceholderRange, Prompt
from engine.inputs.tokenizer import Tokenizer
from engine.media.lease import Lease
from engine.media.limits import PARTS
from engine.request import Chat, Media, MediaOptions, Modality, RawPrompt, Request

_CHARACTERS_A_TOKEN = 32
"""Text longer than this many characters for each position of the context is refused without being tokenized."""


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    format: ChatFormat
    multimodal: MultiModalProcessor | None
    context: int
    vocab_size: int
    thinking: bool
    """For chats that do not say."""

    def resolved(self, prompt: Chat | RawPrompt) -> Chat | RawPrompt:
        if isinstance(prompt, Chat) and prompt.thinking is None:
            return replace(prompt, thinking=self.thinking)
        return prompt

    def process(self, prompt: Chat | RawPrompt, options: MediaOptions, lease: Lease | None = None) -> Prompt:
        prompt = self.resolved(prompt)
        pieces = self.format.render(prompt) if isinstance(prompt, Chat) else self._raw(prompt)
        self.check_text(sum(len(piece) for piece in pieces if isinstance(piece, str)))
        pieces, notices = self._expanded(pieces, options, lease or Lease())
        ids: list[int] = []
        placeholders, marks = [], []
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if is_text:
                ids += self.tokenizer.encode("".join(map(str, run)))
                continue
            for piece in run:
                if isinstance(piece, MultiModalItem):
                    placeholders.append(PlaceholderRange(len(ids), piece))
                    ids += [piece.token] * piece.length
                elif isinstance(piece, Mark):
                    marks.append(len(ids))
                elif isinstance(piece, int):
                    ids.append(piece)
        return Prompt(ids, tuple(placeholders), tuple(marks), notices)

    def fitted(self, request: Request, lease: Lease) -> tuple[Prompt, int]:
        """A request's prompt, and the most tokens that its reply may have."""
        prompt = self.process(request.prompt, request.media, lease)
        return prompt, _reply_limit(len(prompt.ids), request, self.context)

    def check_text(self, characters: int) -> None:
        if characters > (most := _CHARACTERS_A_TOKEN * self.context):
            raise InvalidRequest(
                f"The prompt has {characters} characters. The context of {self.context} tokens takes at most {most}. "
                "Shorten it."
            )

    def check_ids(self, ids: list[int]) -> None:
        if (wrong := next((id for id in ids if not 0 <= id < self.vocab_size), None)) is not None:
            raise InvalidRequest(f"The token id {wrong} is outside the vocabulary. Use 0 to {self.vocab_size - 1}.")

    def _expanded(
        self, pieces: list[Piece], options: MediaOptions, lease: Lease
    ) -> tuple[list[Piece], tuple[str, ...]]:
        media = [piece for piece in pieces if isinstance(piece, Media)]
        if not media:
            return pieces, ()
        if self.multimodal is None:
            raise self._text_only(media[0])
        if len(media) > PARTS:
            raise InvalidRequest(f"The request has {len(media)} media; the limit is {PARTS}. Send fewer.")
        result: list[Piece] = []
        room, notices = self.context, dict[str, None]()
        for piece in pieces:
            if isinstance(piece, Media):
                expansion = self.multimodal.expand(piece, options, room, lease)
                room -= sum(part.length if isinstance(part, MultiModalItem) else 1 for part in expansion.pieces)
                result += expansion.pieces
                notices |= dict.fromkeys(expansion.notices)
            else:
                result.append(piece)
        return result, tuple(notices)

    def _raw(self, prompt: RawPrompt) -> list[Piece]:
        pieces: list[str | int]
        if isinstance(prompt.content, str):
            self.check_text(len(prompt.content))
            pieces = self.tokenizer.split(prompt.content)
        else:
            pieces = list(prompt.content)
        self.check_ids([piece for piece in pieces if isinstance(piece, int)])  # A tokenizer may outgrow its model.
        if (bos := self.tokenizer.bos) is not None:  # Exactly one, however many the caller sent.
            pieces = [bos, *dropwhile(lambda piece: piece == bos, pieces)]
        if prompt.media and self.multimodal is None:
            raise self._text_only(prompt.media[0])
        kinds = self.multimodal.placeholders if self.multimodal else {}
        holes = [kinds.get(piece) if isinstance(piece, int) else None for piece in pieces]
        given = {kind: deque(media for media in prompt.media if media.kind == kind) for kind in get_args(Modality)}
        for kind, media in given.items():
            if len(media) != holes.count(kind):
                names = [self.tokenizer.decode([id]) for id in kinds if kinds[id] == kind]
                mend = f"Write one {names[0]} for each" if names else f"This model's raw prompts cannot hold {kind}"
                raise InvalidRequest(
                    f"The prompt has {holes.count(kind)} {kind} placeholders and {len(media)} {kind} items. {mend}."
                )
        return [given[kind].popleft() if kind else piece for piece, kind in zip(pieces, holes, strict=True)]

    @staticmethod
    def _text_only(media: Media) -> InvalidRequest:
        message = f"{media.where}: this model takes text only, not {media.kind}. Leave it out, or set GEMMA_MODEL."
        return InvalidRequest(message, media.where)


def _reply_limit(prompt_tokens: int, request: Request, context: int) -> int:
    if not prompt_tokens:
        raise InvalidRequest("The prompt is empty. Send some text.")
    room, sampling = context - prompt_tokens, request.sampling
    if room < max(1, sampling.min_tokens):
        raise InvalidRequest(
            f"The prompt has {prompt_tokens} tokens and the reply needs at least {max(1, sampling.min_tokens)}, but "
            f"this server's context holds {context}. Shorten the prompt."
        )
    if (sampling.max_tokens or 0) > room and sampling.max_tokens_must_fit:
        raise InvalidRequest(
            f"The prompt has {prompt_tokens} tokens and max_tokens is {sampling.max_tokens}, but this server's context "
            f"holds {context}. Lower max_tokens to {room} or less, leave it out, or shorten the prompt.",
            "max_tokens",
        )
    return min(room, sampling.max_tokens or room)


def has_media(prompt: Chat | RawPrompt) -> bool:
    if isinstance(prompt, RawPrompt):
        return bool(prompt.media)
    return any(isinstance(part, Media) for message in prompt.messages for part in message.parts)
