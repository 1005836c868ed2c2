"""From a request's prompt to token ids: format it, expand its media, tokenize its text, and see that it fits."""

import contextlib
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import dropwhile, groupby
from typing import get_args

from engine.errors import ContextExceeded, InvalidRequest, Overflow
from engine.inputs.documents import figures
from engine.inputs.documents.figures import LEFT_OUT, Figure
from engine.inputs.documents.reader import Contents, DocumentReader
from engine.inputs.multimodal import MultiModalProcessor
from engine.inputs.overflow import find_overflow
from engine.inputs.vision import OMIT_SOUNDTRACK, length
from engine.media.lease import Lease
from engine.media.limits import PARTS
from engine.request import Chat, Document, Media, MediaOptions, Message, Modality, RawPrompt, Request, Sampling
from engine.text.chat_format import ChatFormat, with_results
from engine.text.history import Truncation
from engine.text.prompt import Breakpoint, Expansion, MultiModalItem, Piece, PlaceholderRange, TokenizedPrompt
from engine.text.tokenizer import CHARACTERS_A_TOKEN, Tokenizer, check_ids

MAX_COUNTED = 1 << 20
"""Tokens of a text that is only tokenized, which may pass the context."""
_UNCHECKED_BYTES = 1 << 19
"""How far a text's bytes may pass the token limit before it is estimated first. Tokenizing takes 200 bytes a token."""
_TOKENS_A_MESSAGE = 5
_TOO_LONG = "The prompt is too long"  # LangChain and LiteLLM know the error by these words.


@dataclass
class _Work:
    """One request's decoded parts, which truncation looks at more than once."""

    options: MediaOptions
    lease: Lease
    cache_salt: str
    media: dict[Media, Expansion] = field(default_factory=dict)
    documents: dict[Document, Contents] = field(default_factory=dict)
    identified: dict[Media, Media] = field(default_factory=dict)


@dataclass(frozen=True)
class InputProcessor:
    tokenizer: Tokenizer
    format: ChatFormat
    multimodal: MultiModalProcessor | None
    context: int
    vocab_size: int
    thinking: bool
    """The default, for chats that leave `thinking` unset."""
    documents: DocumentReader
    longer_context: str = ""
    """How to get one, if a setting is the limit."""

    def resolved(self, prompt: Chat | RawPrompt) -> Chat | RawPrompt:
        if isinstance(prompt, Chat) and prompt.thinking in (None, "auto"):
            return replace(prompt, thinking=self.format.thinking if prompt.thinking else self.thinking)
        return prompt

    def process(
        self, prompt: Chat | RawPrompt, options: MediaOptions, lease: Lease | None = None, cache_salt: str = ""
    ) -> TokenizedPrompt:
        """The whole prompt, whether or not it fits."""
        work, most = _Work(options, lease or Lease(), cache_salt), max(self.context, MAX_COUNTED)
        return self._illustrated(prompt, self._process(prompt, work, most), Sampling(), work)

    def fitted(self, request: Request, lease: Lease) -> tuple[TokenizedPrompt, int]:
        """A request's prompt, and the most tokens that its reply may have."""
        work = _Work(request.media, lease, request.cache_salt)
        try:
            return self._fitted(request, work)
        except ContextExceeded as error:
            if isinstance(request.prompt, Chat) and not request.prompt.truncate:
                error.overflow = self._overflow(request.prompt, work, error.param)
            if any(expansion.soundtrack for expansion in work.media.values()):
                error.args = (f"{error} {OMIT_SOUNDTRACK}.",)
            if error.tokens and self.longer_context:
                error.args, error.longer_context = (f"{error} {self.longer_context}",), self.longer_context
            raise

    def _overflow(self, chat: Chat, work: _Work, too_large: str | None) -> Overflow | None:
        """From what has been decoded so far. Decoding stopped at the part that is `too_large`, if one is."""

        def cost(item: str | Media) -> int:
            if isinstance(item, str):
                return self.tokenizer.estimate([item], self.context)
            if item in work.media:
                return self._picture_cost(item, work)
            return self.context if item.where == too_large else 0

        room = self.context - _TOKENS_A_MESSAGE * (len(chat.messages) + 1)
        return find_overflow(chat, work.documents, room, cost)

    def _fitted(self, request: Request, work: _Work) -> tuple[TokenizedPrompt, int]:
        given = request.prompt
        notices = []
        if isinstance(given, Chat) and given.truncate:
            kept, prompt = self._truncated(given, request.sampling, work)
            if dropped := len(given.messages) - len(kept.messages):
                notices.append(
                    f"The oldest messages, {dropped} in all, were left out to fit the context of {self.context} tokens."
                )
            given = kept
        else:
            prompt = self._process(given, work, self.context)
        prompt = self._illustrated(given, prompt, request.sampling, work)
        prompt = replace(prompt, notices=(*notices, *prompt.notices))
        return prompt, _reply_limit(len(prompt.ids), request, self.context, self.longer_context)

    def encode(self, text: str, special: bool) -> list[int]:
        """A text's ids, with nothing added. With `special`, the control tokens that it spells count."""
        self._check_size([text], max(self.context, MAX_COUNTED))
        return self.tokenizer.encode_pieces(self.tokenizer.split(text) if special else [text])

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool) -> str:
        check_ids(ids, self.vocab_size)
        return self.tokenizer.decode(ids, skip_special_tokens)

    def _process(
        self, prompt: Chat | RawPrompt, work: _Work, most: int, shown: Collection[Figure] = (), gap: str = ""
    ) -> TokenizedPrompt:
        """Text that is sure to pass `most` tokens is refused without being tokenized whole.

        `gap` stands for each of the documents' figures that is not `shown`.
        """
        prompt = self.resolved(prompt)
        notices: list[str] = []
        added: list[int] = []
        if isinstance(prompt, Chat):
            messages = [self._read(message, work, shown, gap) for message in prompt.messages]
            pieces = self.format.render(replace(prompt, messages=messages))
        else:
            pieces = self._raw(replace(prompt, media=tuple(self._identified(each, work) for each in prompt.media)))
            if prompt.add_bos and (bos := self.tokenizer.bos) is not None and pieces[:1] != [bos]:
                added = [bos]
        self._check_size([piece for piece in pieces if isinstance(piece, str)], most)
        pieces = self._expanded(pieces, work, notices)
        ids = [*added]
        placeholders, breakpoints = [], []
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str)):
            if is_text:
                ids += self._embeddable(self.tokenizer.encode("".join(map(str, run)), first=len(ids) == len(added)))
                continue
            for piece in run:
                if isinstance(piece, MultiModalItem):
                    placeholders.append(PlaceholderRange(len(ids), piece))
                    ids += [piece.token] * piece.length
                elif isinstance(piece, Breakpoint):
                    breakpoints.append(len(ids))
                elif isinstance(piece, int):
                    ids += self._embeddable([piece])
        return TokenizedPrompt(ids, tuple(placeholders), tuple(breakpoints), tuple(dict.fromkeys(notices)))

    def _embeddable(self, ids: list[int]) -> list[int]:
        """A fine-tune may add tokens to its tokenizer and none to its model."""
        if (last := max(ids, default=0)) >= self.vocab_size:
            raise InvalidRequest(
                f"The prompt has the token {self.tokenizer.decode([last])}, which the tokenizer knows and the model "
                "does not. Leave it out, or save the model after resize_token_embeddings."
            )
        return ids

    def _illustrated(
        self, chat: Chat | RawPrompt, bare: TokenizedPrompt, sampling: Sampling, work: _Work
    ) -> TokenizedPrompt:
        """The prompt with as many of its documents' figures as leave the reply room. `bare` has none of them."""
        documents = [[part for part in work.documents[each] if isinstance(part, Figure)] for each in _documents(chat)]
        if not (found := [figure for document in documents for figure in document]):
            return bare
        needed = max(1, sampling.min_tokens, (sampling.max_tokens or 0) if sampling.max_tokens_must_fit else 0)
        gap = len(self.tokenizer.encode(LEFT_OUT)) + 1
        room = min(self._prompt_limit(sampling), self.context - needed) - len(bare.ids) - gap * len(found)
        places = PARTS - len(bare.placeholders)
        shown: set[Figure] = set()
        # The latest document is the likeliest to be asked about.
        for figure in (figure for document in reversed(documents) for figure in document):
            if len(shown) >= places and figure.media:
                figure.why_left_out = f"the limit is {PARTS} media files for each request"
            elif figure.media and room > 0:
                room -= self._picture_cost(figure.media, work)
                if room >= 0:
                    shown.add(figure)
        prompt = bare
        try:
            prompt = self._process(chat, work, self.context, shown, LEFT_OUT)
        except InvalidRequest as error:  # Some templates have no place for a picture in a system message.
            for figure in shown:
                figure.why_left_out = str(error).rstrip(".")
        if prompt is bare or len(prompt.ids) > self.context - needed:
            prompt, shown = bare, set()
        return replace(prompt, notices=(*prompt.notices, *figures.notices(found, shown)))

    def _picture_cost(self, media: Media, work: _Work) -> int:
        try:
            pieces = self._expand(media, work, self.context).pieces
        except ContextExceeded:
            return self.context
        return length(pieces) + sum(len(self.tokenizer.encode(piece)) for piece in pieces if isinstance(piece, str))

    def _prompt_limit(self, sampling: Sampling) -> int:
        """How far a prompt is filled where there is a choice. The reply keeps up to 1/8 of the context."""
        return self.context - max(sampling.min_tokens, min(sampling.max_tokens or self.context, self.context // 8))

    def _truncated(self, chat: Chat, sampling: Sampling, work: _Work) -> tuple[Chat, TokenizedPrompt]:
        truncation = Truncation([item for first, results in with_results(chat.messages) for item in (first, *results)])

        def after(cut: int) -> tuple[Chat, TokenizedPrompt]:
            kept = replace(chat, messages=truncation.kept(cut))
            return kept, self._process(kept, work, self.context)

        least, shortest = after(truncation.most)
        limit = self._prompt_limit(sampling)
        room = limit - len(shortest.ids)
        while room > 0 and (cut := truncation.cut(room, lambda message: self._cost(message, work))) < truncation.most:
            with contextlib.suppress(ContextExceeded):
                kept, prompt = after(cut)
                if len(prompt.ids) <= limit:
                    return kept, prompt
            room = room * 3 // 4  # The costs are estimates.
        return least, shortest

    def _cost(self, message: Message, work: _Work) -> int:
        try:
            parts = self._read(message, work).parts
            media = sum(length(self._expand(p, work, self.context).pieces) for p in parts if isinstance(p, Media))
        except ContextExceeded:
            return self.context
        texts = [part for part in parts if isinstance(part, str)]
        texts += [f"call:{call.name}{call.unparsed or call.arguments}" for call in message.tool_calls]
        return _TOKENS_A_MESSAGE + media + self.tokenizer.estimate(texts, self.context)

    def _check_characters(self, texts: Sequence[str]) -> None:
        characters, allowed = sum(map(len, texts)), CHARACTERS_A_TOKEN * self.context
        if characters > allowed:
            raise ContextExceeded(
                f"{_TOO_LONG}: it has {characters} characters. The context of {self.context} tokens takes at most "
                f"{allowed}. Shorten it.",
                tokens=max(self.context, self.tokenizer.estimate(texts, self.context)),
                most=self.context - 1,
            )

    def _check_size(self, texts: Sequence[str], most: int) -> None:
        self._check_characters(texts)
        if sum(len(text.encode(errors="replace")) for text in texts) <= most + _UNCHECKED_BYTES:
            return
        surely_over = most + most // 16  # The estimate cuts the text up, which adds a few tokens.
        if (tokens := self.tokenizer.estimate(texts, surely_over)) > surely_over:
            message = f"{_TOO_LONG}: it has about {tokens} tokens, but this server's context holds {self.context}."
            raise ContextExceeded(f"{message} Shorten it.", tokens=tokens, most=self.context - 1)

    def _read(self, message: Message, work: _Work, shown: Collection[Figure] = (), gap: str = "") -> Message:
        """With each document's contents in its place, and any recording that was sent as an image at the end."""
        if all(isinstance(part, str) for part in message.parts):
            return message
        parts: list[str | Media] = []
        recordings: list[str | Media] = []
        for part in message.parts:
            if isinstance(part, str):
                parts.append(part)
                continue
            if isinstance(part, Media):
                media = self._identified(part, work)
                (parts if media.kind == part.kind else recordings).append(media)
                continue
            if part not in work.documents:
                if len(work.documents) >= PARTS:
                    raise ContextExceeded(f"The request has over {PARTS} documents, which is the limit. Send fewer.")
                most = CHARACTERS_A_TOKEN * self.context
                work.documents[part] = self.documents.read(part, most, work.lease, work.cache_salt)
                read = [text for each in work.documents.values() for text in each if isinstance(text, str)]
                self._check_characters(read)
            for item in work.documents[part]:
                if not isinstance(item, Figure):
                    parts.append(item)
                else:
                    parts.append(item.media if item.media and item in shown else gap)
        return replace(message, content=[*parts, *recordings])

    def _identified(self, media: Media, work: _Work) -> Media:
        # A request with more media than the limit is refused, so the rest are not fetched.
        if media.may_be_audio and self.multimodal and media not in work.identified and len(work.identified) <= PARTS:
            work.identified[media] = self.documents.identified(media, work.lease)
        return work.identified.get(media, media)

    def _expanded(self, pieces: list[Piece], work: _Work, notices: list[str]) -> list[Piece]:
        if (count := sum(isinstance(piece, Media) for piece in pieces)) > PARTS:
            raise ContextExceeded(f"The request has {count} media files; the limit is {PARTS}. Send fewer.")
        result: list[Piece] = []
        room = self.context
        for piece in pieces:
            if isinstance(piece, Media):
                expansion = self._expand(piece, work, room)
                room -= length(expansion.pieces)
                result += expansion.pieces
                notices += expansion.notices
            else:
                result.append(piece)
        return result

    def _expand(self, media: Media, work: _Work, room: int) -> Expansion:
        if self.multimodal is None:
            raise self._text_only(media)
        if media not in work.media:
            try:
                with work.lease.turn(media.kind):
                    work.media[media] = self.multimodal.expand(media, work.options, room, work.lease)
            except ContextExceeded as error:  # Decoding stopped early, so all that is known is that it is over.
                raise ContextExceeded(f"{error} {_TOO_LONG}.", error.param, self.context, self.context - 1) from error
        return work.media[media]

    def _raw(self, prompt: RawPrompt) -> list[Piece]:
        pieces: list[str | int]
        if isinstance(prompt.content, str):
            self._check_size([prompt.content], max(self.context, MAX_COUNTED))
            pieces = self.tokenizer.split(prompt.content)
        else:
            pieces = list(prompt.content)
        # A tokenizer may have more tokens than its model.
        check_ids((piece for piece in pieces if isinstance(piece, int)), self.vocab_size)
        if prompt.add_bos and (bos := self.tokenizer.bos) is not None and pieces[:1] == [bos]:
            pieces = [bos, *dropwhile(lambda piece: piece == bos, pieces)]  # One, however many the caller sent.
        if prompt.media and self.multimodal is None:
            raise self._text_only(prompt.media[0])
        kinds = self.multimodal.placeholders if self.multimodal else {}
        holes = [kinds.get(piece) if isinstance(piece, int) else None for piece in pieces]
        given = {kind: deque(media for media in prompt.media if media.kind == kind) for kind in get_args(Modality)}
        for kind, media in given.items():
            if len(media) != holes.count(kind):
                names = [self.tokenizer.decode([id]) for id in kinds if kinds[id] == kind]
                fix = f"Write one {names[0]} for each" if names else f"This model's raw prompts cannot hold {kind}"
                raise InvalidRequest(
                    f"The prompt has {holes.count(kind)} {kind} placeholders and {len(media)} {kind} items. {fix}."
                )
        return [given[kind].popleft() if kind else piece for piece, kind in zip(pieces, holes, strict=True)]

    @staticmethod
    def _text_only(media: Media) -> InvalidRequest:
        message = f"{media.where}: this model takes text only, not {media.kind}. Leave it out, or set Options.model."
        return InvalidRequest(message, media.where)


def _reply_limit(prompt_tokens: int, request: Request, context: int, longer_context: str) -> int:
    if not prompt_tokens:
        raise InvalidRequest("The prompt is empty. Send some text.")
    room, sampling = context - prompt_tokens, request.sampling
    if room < (least := max(int(sampling.max_tokens != 0), sampling.min_tokens)):
        raise ContextExceeded(
            f"The prompt has {prompt_tokens} tokens and the reply needs at least {least}, but this server's context "
            f"holds {context}. {_TOO_LONG}: shorten it.",
            tokens=prompt_tokens,
            most=context - least,
        )
    if (sampling.max_tokens or 0) > room and sampling.max_tokens_must_fit:
        raise InvalidRequest(
            f"The prompt has {prompt_tokens} tokens and max_tokens is {sampling.max_tokens}, but this server's context "
            f"holds {context}. Lower max_tokens to {room} or less, leave it out, or shorten the prompt. "
            f"{longer_context}".rstrip(),
            "max_tokens",
        )
    return room if sampling.max_tokens is None else min(room, sampling.max_tokens)


def _documents(prompt: Chat | RawPrompt) -> list[Document]:
    messages = prompt.messages if isinstance(prompt, Chat) else ()
    return [part for message in messages for part in message.parts if isinstance(part, Document)]
