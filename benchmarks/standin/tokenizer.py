"""A tokenizer of Gemma 4's kind (BPE with byte fallback) and of any size, with the control tokens at their real ids."""

import itertools
import string
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

_SPACE = "\u2581"
_NEWLINE_ID = 107
_CONTROL_RUNS = (
    (0, ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>")),
    (46, ("<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')),
    (98, ("<|think|>",)),
    (100, ("<|channel>", "<channel|>")),
    (105, ("<|turn>", "<turn|>")),
)
_MEDIA_KEYS = (
    ("boi_token_id", "<|image>"),
    ("image_token_id", "<|image|>"),
    ("eoi_token_id", "<image|>"),
    ("boa_token_id", "<|audio>"),
    ("audio_token_id", "<|audio|>"),
    ("eoa_token_id", "<audio|>"),
    ("video_token_id", "<|video|>"),
)


def make_tokenizer(config: Mapping[str, Any]) -> Tokenizer:
    control = {token: first + n for first, run in _CONTROL_RUNS for n, token in enumerate(run)}
    control |= {token: config[key] for key, token in _MEDIA_KEYS}
    vocabulary = control | {"\n": _NEWLINE_ID}
    taken = set(vocabulary.values())
    free = (index for index in range(config["text_config"]["vocab_size"]) if index not in taken)

    singles = [f"<0x{byte:02X}>" for byte in range(256)] + [_SPACE, *map(chr, range(33, 127))]
    vocabulary |= dict(zip(singles, free, strict=False))
    if singles[-1] not in vocabulary:
        raise ValueError(f"A vocabulary needs at least {len(singles) + len(taken)} entries.")
    words = dict(zip(_words(), free, strict=False))
    merges = [(word[:-1], word[-1]) for word in words]

    tokenizer = Tokenizer(models.BPE(vocabulary | words, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", _SPACE)
    tokenizer.decoder = decoders.Sequence([decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens([AddedToken(token, normalized=False, special=True) for token in control])
    return tokenizer


def _words() -> Iterator[str]:
    """Every lowercase word, shortest first, so that each is an earlier entry and one more letter."""
    for length in itertools.count(1):
        for letters in itertools.product(string.ascii_lowercase, repeat=length):
            yield _SPACE + "".join(letters)
