"""Texts, and pairs of them, to the ids that a pooling model takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tokenizers
from numpy.typing import NDArray

from engine.errors import InvalidRequest
from engine.pooling.files import PoolingFiles, TextSettings
from engine.text.tokenizer import CHARACTERS_A_TOKEN, check_ids, read_backend, require_unicode

MAX_COUNTED_CHARACTERS = 1 << 20
"""Of a text that is only tokenized, which may pass the model's length."""
_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 16  # About 20 ms of work, which cannot be interrupted.
_SAME_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}


@dataclass(frozen=True)
class Input:
    ids: NDArray[np.int32]
    types: NDArray[np.int32]
    """Which text of a pair each token belongs to."""
    cut: bool
    prompt: int = 0
    """How many of the first tokens come before the caller's own text."""

    def __len__(self) -> int:
        return len(self.ids)


class _Frame:
    """The control tokens that the model wants around one text or two."""

    def __init__(self, example: tokenizers.Encoding) -> None:
        self._steps: list[tuple[int | None, int, int]] = []
        for text, id, kind in zip(example.sequence_ids, example.ids, example.type_ids, strict=True):
            if text is None or text not in (step[0] for step in self._steps):
                self._steps.append((text, id, kind))
        self.size = example.sequence_ids.count(None)
        self.opening = example.sequence_ids.index(0)

    def around(self, *texts: list[int], cut: bool, prompt: int = 0) -> Input:
        parts = [[id] if text is None else texts[text] for text, id, _ in self._steps]
        types = np.repeat(np.array([kind for *_, kind in self._steps], np.int32), [len(part) for part in parts])
        return Input(np.array([id for part in parts for id in part], np.int32), types, cut, prompt)


class PoolingTokenizer:
    """It never changes once built, so threads may share it."""

    def __init__(self, files: PoolingFiles) -> None:
        self.settings = TextSettings.read(files)
        self._backend = backend = read_backend(files.folder / "tokenizer.json")
        backend.encode_special_tokens = True  # Despite the name: a text that spells [SEP] stays text.
        self._single, self._pair = _Frame(backend.encode("a")), _Frame(backend.encode("a", "a"))

    def tokenize(self, text: str, framed: bool = True) -> list[int]:
        """A text's ids, uncut. `framed` adds what `texts` does: the default prompt and the control tokens."""
        if len(text) > MAX_COUNTED_CHARACTERS:
            raise InvalidRequest(
                f"The text has {len(text):,} characters; the limit is {MAX_COUNTED_CHARACTERS:,}. Count it in parts."
            )
        ids, _ = next(self._encode([text], self._prompt(None) if framed else "", MAX_COUNTED_CHARACTERS))
        return self._single.around(ids, cut=False).ids.tolist() if framed else ids

    def detokenize(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        check_ids(ids, self._backend.get_vocab_size())
        return self._backend.decode(list(ids), skip_special_tokens)

    def texts(self, texts: Sequence[str], prompt_name: str | None, truncate: bool) -> Iterator[Input]:
        prompt, room = self._prompt(prompt_name), self.settings.max_tokens - self._single.size
        before = self._single.opening + len(next(self._encode([prompt]))[0]) if prompt else 0
        for index, (ids, unread) in enumerate(self._encode(texts, prompt)):
            if (cut := unread or len(ids) > room) and not truncate:
                raise self._too_long(f"input[{index}]", len(ids) + self._single.size, unread, paired=False)
            length = min(len(ids), room) + self._single.size
            if not length:
                raise InvalidRequest(f"input[{index}] is empty. Leave it out.", f"input[{index}]")
            yield self._single.around(ids[:room], cut=cut, prompt=min(before, length - 1))

    def pairs(
        self, query: str, documents: Sequence[str], truncate: bool, document_tokens: int | None
    ) -> Iterator[Input]:
        """The longer of a pair is cut first. `document_tokens` cuts the documents whatever `truncate` says."""
        room = self.settings.max_tokens - self._pair.size
        asked, query_unread = next(self._encode([query], self._prompt(None)))
        for index, (whole, unread) in enumerate(self._encode(documents)):
            ids = whole[:document_tokens]
            lost = query_unread or (unread and len(ids) == len(whole))
            if (over := lost or len(asked) + len(ids) > room) and not truncate:
                size = len(asked) + len(ids) + self._pair.size
                raise self._too_long(f"documents[{index}]", size, lost, paired=True)
            half = (room + (len(asked) > len(ids))) // 2
            kept = asked[: max(half, room - len(ids))]
            yield self._pair.around(kept, ids[: room - len(kept)], cut=over or len(ids) < len(whole))

    def _prompt(self, name: str | None) -> str:
        """Any model may be told that a text is a query or a document, though not all have a prompt for it."""
        prompts = self.settings.prompts
        if name is None:
            return prompts.get(self.settings.default_prompt or "", "")
        if name not in prompts and name not in _SAME_PROMPTS:
            known = ", ".join(_SAME_PROMPTS | dict(prompts))
            raise InvalidRequest(f"prompt_name is {name[:64]!r}. This model's prompts are {known}.", "prompt_name")
        found = [prompts[same] for same in _SAME_PROMPTS.get(name, (name,)) if same in prompts]
        return next(filter(None, found), "") if found else self._prompt(None)

    def _encode(self, texts: Sequence[str], prompt: str = "", limit: int = 0) -> Iterator[tuple[list[int], bool]]:
        """Each text's ids, and whether its end was left unread."""
        limit = limit or CHARACTERS_A_TOKEN * self.settings.max_tokens
        for some in _batches(texts):
            read = [prompt + text[:limit] for text in some]
            require_unicode("".join(read))
            read = [text.lower() for text in read] if self.settings.lowercase else read
            encodings = self._backend.encode_batch_fast(read, add_special_tokens=False)
            yield from ((encoding.ids, len(text) > limit) for encoding, text in zip(encodings, some, strict=True))

    def _too_long(self, where: str, tokens: int, unread: bool, paired: bool) -> InvalidRequest:
        most = self.settings.max_tokens
        size = f"over {CHARACTERS_A_TOKEN * most:,} characters" if unread else f"{tokens:,} tokens"
        problem = f"has {size}, and the model takes {most:,} tokens"
        if paired:
            return InvalidRequest(f"{where} with the query {problem}. Split it, or set truncate to true.", where)
        return InvalidRequest(
            f"{where} {problem}. Split it into chunks of about {most // 3:,} words or {most * 2:,} characters of "
            "English. To truncate it instead, send truncate: true, or make that the default: set "
            "Options.embedding_truncate to true.",
            where,
        )


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for text in texts:
        batch.append(text)
        characters += len(text)
        if len(batch) == _TEXTS_AT_ONCE or characters >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
