"""The short requests that `doctor` times and checks."""

import io
import re
import time
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import Literal, NamedTuple

from PIL import Image, ImageDraw

from engine import (
    DEFAULT_MODEL,
    Chat,
    Delta,
    Engine,
    Media,
    Message,
    Modality,
    RawPrompt,
    Reply,
    Request,
    Sampling,
    replies,
)

_QUESTION = "What is 3 plus 4?"
_COUNT = "Count to 50."
_TOKENS = 48
_DRAFTED = {"prose": "Describe the sea.", "code": "Write a binary search in Python.", "counting": _COUNT}
_FEWEST_GUESSES = 10
_WORD = "GARDEN"
_SPEECH = "doctor_speech.flac"
"""'The ferry leaves the harbor at seven.' Piper made it, with its voice from the public-domain LJ Speech dataset."""

# The default model's greedy reply, as the naidan project (nwtgck/naidan on GitHub) recorded it.
RECORDED_MESSAGE = "Template probe user message."
RECORDED_PROMPT = [2, 105, 2364, 107, 15829, 23924, 2430, 3618, 236761, 106, 107, 105, 4368, 107]
RECORDED_REPLY = [9366, 2847, 506, 5213, 6875, 1018, 653, 5213]
_NEAR_TIE = 1.0
"""The record does not state its precision, so a token may lie this far below the likeliest in log-probability."""


class Outcome(NamedTuple):
    result: Literal["ok", "off", "WRONG", "FAILED"]
    speed: str = ""
    reply: str = ""


def probes(engine: Engine) -> dict[str, Callable[[], Outcome]]:
    speech = resources.files(__package__).joinpath(_SPEECH).read_bytes()
    found: dict[str, Callable[[], Outcome]] = {
        "text": partial(_answer, engine, (_QUESTION,), "7|seven"),
        "prefill": partial(_prefill, engine),
        "decode": partial(_decode, engine),
        "4 at once": partial(_batch, engine),
        "color": partial(_sense, engine, "image", _picture((220, 30, 30)), "What color is this?", "red"),
        "word": partial(_sense, engine, "image", _picture((255, 255, 255), _WORD), "What word is this?", _WORD),
        "speech": partial(_sense, engine, "audio", speech, "Transcribe this.", "leaves the harbou?r at (seven|7)"),
    }
    if "drafter" in engine.info.components:  # First, since replies that are forced past their end discourage drafts.
        found = {"acceptance": partial(_acceptance, engine), **found}
    if engine.options.model == DEFAULT_MODEL:
        found["recorded ids"] = partial(_recorded_ids, engine)
    return found


def _request(parts: tuple[str | Media, ...], tokens: int, exactly: bool = False) -> Request:
    sampling = Sampling(temperature=0, max_tokens=tokens, ignore_eos=exactly)
    return Request(Chat((Message("user", parts),), thinking=False), sampling)


def _timed(engine: Engine, request: Request) -> tuple[Reply, int, float, float]:
    """The reply, the prompt tokens that were computed, the seconds to the first token, and from there to the last."""
    started = time.perf_counter()
    with engine.submit(request) as generation:
        events = [(event, time.perf_counter()) for event in generation]
    first = next(at for event, at in events if isinstance(event, Delta) and event.tokens)
    computed = generation.prompt_tokens - generation.cached_tokens
    return replies(event for event, _ in events)[0], computed, first - started, max(events[-1][1] - first, 1e-9)


def _answer(engine: Engine, parts: tuple[str | Media, ...], expected: str) -> Outcome:
    reply, tokens, first, _ = _timed(engine, _request(parts, _TOKENS))
    right = re.search(rf"\b({expected})\b", reply.text, re.IGNORECASE)
    speed = f"first token after {first * 1000:,.0f} ms ({tokens} prompt tokens)"
    return Outcome("ok" if right else "WRONG", speed, ascii(reply.text))


def _sense(engine: Engine, kind: Modality, data: bytes, question: str, expected: str) -> Outcome:
    if kind not in engine.info.modalities:
        return Outcome("off")
    return _answer(engine, (Media(kind, data), question), expected)


def _prefill(engine: Engine) -> Outcome:
    filler = engine.encode(" ".join(map(str, range(600))), special=False)[: min(600, engine.info.context // 2)]
    _, tokens, first, _ = _timed(engine, _request((engine.detokenize(filler),), 1))
    return Outcome("ok", f"{tokens / first:,.0f} tokens/s ({tokens} tokens)")


def _decode(engine: Engine) -> Outcome:
    reply, _, _, rest = _timed(engine, _request((_COUNT,), _TOKENS, exactly=True))
    return Outcome("ok", f"{(len(reply.tokens) - 1) / rest:,.1f} tokens/s", ascii(reply.text[:40]))


def _batch(engine: Engine) -> Outcome:
    prompts = (_COUNT, _QUESTION, "Describe the sea.", "Name three rivers and the countries that they flow through.")
    started = time.perf_counter()
    generations = [engine.submit(_request((prompt,), _TOKENS, exactly=True)) for prompt in prompts]
    results = [generation.result()[0] for generation in generations]
    speed = sum(len(reply.tokens) for reply in results) / (time.perf_counter() - started)
    return Outcome("ok", f"{speed:,.1f} tokens/s in all", ascii(results[0].text[:40]))


def _acceptance(engine: Engine) -> Outcome:
    """A fault in a drafter shows only as few hits."""
    figures = []
    for name, prompt in _DRAFTED.items():
        before = engine.stats()
        tokens = len(engine.generate(_request((prompt,), 2 * _TOKENS)).tokens)
        after = engine.stats()
        right, guesses = after.drafter_hits - before.drafter_hits, after.drafter_guesses - before.drafter_guesses
        accepted = f"{right / guesses:.0%} of {guesses} draft tokens accepted" if guesses else "no guess"
        figures.append(f"{name}: {accepted}, {tokens / (after.steps - before.steps):.2f} tokens a step")
    broken = after.drafter_guesses >= _FEWEST_GUESSES and not after.drafter_hits
    return Outcome("WRONG" if broken else "ok", "; ".join(figures))


def _recorded_ids(engine: Engine) -> Outcome:
    if (prompt := engine.tokenize(_request((RECORDED_MESSAGE,), 1).prompt)) != RECORDED_PROMPT:
        return Outcome("WRONG", reply=f"the prompt's ids are {prompt}")
    sampling = Sampling(max_tokens=1, prompt_logprobs=1, prompt_logprobs_start=len(prompt))
    scored = engine.generate(Request(RawPrompt((*prompt, *RECORDED_REPLY)), sampling)).prompt_logprobs
    gaps = [(token.top[0].logprob or 0) - (token.logprob or 0) for token in scored]
    summary = f"{gaps.count(0)} of {len(gaps)} tokens are the likeliest, and none is over {max(gaps):.2f} below it"
    return Outcome("ok" if max(gaps) <= _NEAR_TIE else "WRONG", reply=summary)


def _picture(color: tuple[int, int, int], word: str = "") -> bytes:
    image, file = Image.new("RGB", (384, 256), color), io.BytesIO()
    ImageDraw.Draw(image).text((192, 128), word, fill="black", anchor="mm", font_size=72)
    image.save(file, "PNG")
    return file.getvalue()
