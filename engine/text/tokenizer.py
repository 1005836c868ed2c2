"""A model's tokenizer.json, with a hard line between text and control tokens."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from engine.errors import InvalidRequest, StartupError
from engine.lru import LRUCache

CHARACTERS_A_TOKEN = 32
"""The most characters that are read for each token of a model's context."""
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# In byte-level BPE, printable bytes stand for themselves, and the others for the characters from U+0100 on, in order.
_HIDDEN_BYTES = dict(enumerate((byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173), 256))
_CHUNK = 16_384
_PARSED = LRUCache[tokenizers.Tokenizer](100 << 20)  # Of their files: three of Gemma's.
_GROUPS = ("additional_special_tokens", "extra_special_tokens", "model_specific_special_tokens")


class Tokenizer:
    """Byte-fallback or byte-level BPE. Once its chat format has been made it never changes, so threads may share it.

    Text never yields a control token. The special ones among them are also left out of replies.
    """

    def __init__(self, folder: Path) -> None:
        self.config = _read_config(folder)
        self._backend = backend = _own_copy(parsed_backend(folder / "tokenizer.json"))
        added = backend.get_added_tokens_decoder()
        self.size: int = max([backend.get_vocab_size(with_added_tokens=False) - 1, *added]) + 1
        self.added = frozenset(token.content for token in added.values())
        self._added_ids = frozenset(added)
        self._strips_left = frozenset(id for id, token in added.items() if token.lstrip)
        self._strips_right = frozenset(id for id, token in added.items() if token.rstrip)
        self._byte_level = backend.decoder is not None and b'"ByteLevel"' in backend.decoder.__getstate__()
        self._later_backend = _for_later_text(backend)

        self.controls: Mapping[str, int] = {}
        self.control_ids = self.special_ids = frozenset[int]()
        self._control_pattern = re.compile("(?!)")
        self.reserve([*(token.content for token in added.values() if token.special), *_special_tokens(self.config)])
        defaults = {"bos_token": "<bos>", "eos_token": "<eos>"}  # Those of Gemma's class in transformers.
        self.named = {key: name for key, name in defaults.items() if name in self.added} | _named_tokens(self.config)
        """Such as `bos_token`, as a template knows them."""
        self.reserve(self.named.values())
        self.bos = self._find_bos()

    def reserve(self, names: Iterable[str], special: bool = True) -> None:
        """Make control tokens of those that the vocabulary has. Only a chat format that is being made may call it."""
        ids = {name: id for name in names if (id := self._backend.token_to_id(name)) is not None}
        if special:
            self.special_ids |= set(ids.values())
        if not (new := ids.keys() - self.controls.keys()):
            return
        self.controls = {**self.controls, **ids}
        self.control_ids = frozenset(self.controls.values())
        longest_first = sorted(self.controls, key=len, reverse=True)
        self._control_pattern = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        for backend in {self._backend, self._later_backend}:
            backend.add_special_tokens(sorted(new & self.added))
            backend.encode_special_tokens = True  # Despite the name: treat their spellings as ordinary text.

    def id(self, token: str) -> int:
        id: int | None = self._backend.token_to_id(token)
        if id is None:
            raise StartupError(f"tokenizer.json lacks the token {token}. Use the file that came with this model.")
        return id

    def encode(self, text: str, first: bool = True) -> list[int]:
        """Plain text: it never yields a control token, and adds nothing. `first` says that no token precedes it."""
        ids = self._encode(text, first)
        if self.control_ids.isdisjoint(ids):
            return ids
        # BPE's own merges reached a control token: spell it letter by letter.
        return [part for id in ids for part in (self._letters(id) if id in self.control_ids else (id,))]

    def encode_pieces(self, pieces: Iterable[str | int]) -> list[int]:
        """The ids for the result of `split`."""
        ids: list[int] = []
        for piece in pieces:
            ids += [piece] if isinstance(piece, int) else self.encode(piece, first=not ids)
        return ids

    def estimate(self, texts: Sequence[str], enough: int) -> int:
        """About how many tokens, in little memory. Once the count passes `enough`, the rest is extrapolated."""
        tokens = characters = 0
        for text in texts:
            for start in range(0, len(text), _CHUNK):
                if tokens > enough:
                    return tokens * sum(map(len, texts)) // characters
                chunk = text[start : start + _CHUNK]
                tokens, characters = tokens + len(self._encode(chunk)), characters + len(chunk)
        return tokens

    def split(self, text: str) -> list[str | int]:
        """A raw prompt: the control tokens that it spells become ids. Some take the whitespace beside them along."""
        parts = self._control_pattern.split(text)
        for at in range(1, len(parts), 2):
            if self.controls[parts[at]] in self._strips_left:
                parts[at - 1] = parts[at - 1].rstrip()
            if self.controls[parts[at]] in self._strips_right:
                parts[at + 1] = parts[at + 1].lstrip()
        return [self.controls[part] if at % 2 else part for at, part in enumerate(parts) if part]

    def decode(self, ids: Iterable[int], skip_special: bool = False) -> str:
        kept = (id for id in ids if not (skip_special and id in self.special_ids))
        return b"".join(map(self.spelling, kept)).decode(errors="replace")

    def spelling(self, id: int) -> bytes:
        """The bytes that a token adds to a text. None past the vocabulary, since a model's logits may be padded."""
        name: str = (self._backend.id_to_token(id) if 0 <= id < self.size else None) or ""
        if id in self.control_ids or (self._byte_level and id in self._added_ids):
            return name.encode()
        if self._byte_level:
            return name.translate(_HIDDEN_BYTES).encode("latin-1", errors="replace")
        return bytes.fromhex(name[3:5]) if _BYTE_TOKEN.fullmatch(name) else name.replace("▁", " ").encode()

    def _encode(self, text: str, first: bool = False) -> list[int]:
        require_unicode(text)
        backend = self._backend if first else self._later_backend
        # Only the batch calls release the GIL.
        ids: list[int] = backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids

    def _letters(self, id: int) -> Iterator[int]:
        for letter in self.spelling(id).decode():
            yield from (part for part in self._encode(letter) if part not in self.control_ids)

    def _find_bos(self) -> int | None:
        """Some models name a BOS token and never use it; Gemma's files leave it to the chat template to add."""
        if "<bos>" in self.controls:
            return self.controls["<bos>"]
        bos = self.controls.get(self.named.get("bos_token", ""))
        added_by_file = self._backend.encode("a").ids[:1] == [bos]
        return bos if added_by_file or self.config.get("add_bos_token") else None


def require_unicode(text: str) -> None:
    """JSON can carry half a surrogate pair, which is no character."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        raise InvalidRequest(f"The text holds half a surrogate pair ({half}). Send valid Unicode.") from error


def check_ids(ids: Iterable[int], vocab_size: int) -> None:
    for id in ids:
        if not 0 <= id < vocab_size:
            raise InvalidRequest(f"The token id {id} is outside the vocabulary. Use 0 to {vocab_size - 1}.")


def read_backend(path: Path) -> tokenizers.Tokenizer:
    try:
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises nothing narrower than Exception, and a panic is not even that.
        raise StartupError(f"Cannot read {path}: {error}. Download the file again.") from error
    backend.no_truncation()
    backend.no_padding()
    return backend


def parsed_backend(path: Path) -> tokenizers.Tokenizer:
    """Shared, so never change it. Parsing Gemma's holds the GIL for a second, which would stop all streams."""
    data = path.read_bytes()
    if (backend := _PARSED.get(key := hashlib.sha256(data).digest())) is None:
        _PARSED.put(key, backend := read_backend(path), len(data))
    return backend


def _own_copy(shared: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """It has added tokens of its own, and shares the vocabulary."""
    copy = tokenizers.Tokenizer(shared.model)
    for part in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(copy, part, getattr(shared, part))
    copy.add_tokens([token for _, token in sorted(shared.get_added_tokens_decoder().items())])
    return copy


def _for_later_text(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """SentencePiece's `first` scheme puts a space before a prompt's start, and none before text behind a token."""
    first, never = '"prepend_scheme":"first"', '"prepend_scheme":"never"'
    if backend.pre_tokenizer is None or first.encode() not in backend.pre_tokenizer.__getstate__():
        return backend
    later: tokenizers.Tokenizer = tokenizers.Tokenizer.from_str(backend.to_str().replace(first, never))
    return later


def _read_config(folder: Path) -> dict[str, Any]:
    """As in transformers, the older special_tokens_map.json counts unless the config lists the added tokens."""
    config = _read_json(folder / "tokenizer_config.json")
    return config if "added_tokens_decoder" in config else config | _read_json(folder / "special_tokens_map.json")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Correct it, or download the file again.") from error


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    entries = {key: value for key, value in config.items() if key.endswith("_token")}
    for key in _GROUPS:
        if isinstance(group := config.get(key), dict):
            entries |= group
    return {key: name for key, entry in entries.items() if (name := _token_name(entry))}


def _special_tokens(config: Mapping[str, Any]) -> Iterator[str]:
    """The special tokens that the config lists without a key such as `bos_token`."""
    entries = [entry for key in _GROUPS if isinstance(config.get(key), list) for entry in config[key]]
    entries += [entry for entry in (config.get("added_tokens_decoder") or {}).values() if entry.get("special")]
    return filter(None, map(_token_name, entries))


def _token_name(entry: object) -> str | None:
    """tokenizer_config.json gives a token as a string or as an object."""
    name = entry.get("content") if isinstance(entry, dict) else entry
    return name if isinstance(name, str) and name else None
