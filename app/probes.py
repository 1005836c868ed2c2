"""The short requests that `doctor` times. Each gives a result, a speed and what the model said."""

import io
import re
import time
import wave
from collections.abc import Callable
from functools import partial

import numpy as np
from PIL import Image

from engine import Chat, Delta, Engine, Media, Message, Modality, Reply, Request, Sampling, replies

Outcome = tuple[str, str, str]

_QUESTION = "What is 3 plus 4?"
_COUNT = "Count to 50."
_TOKENS = 48


def probes(engine: Engine) -> dict[str, Callable[[], Outcome]]:
    return {
        "text": partial(_answer, engine, (_QUESTION,), "7|seven"),
        "prefill": partial(_prefill, engine),
        "decode": partial(_decode, engine),
        "4 at once": partial(_batch, engine),
        "image": partial(_sense, engine, "image", _red_square(), "What color is this?", "red"),
        # A tone has no one right description, so the reply is left to the reader.
        "audio": partial(_sense, engine, "audio", _tone(), "What do you hear?", r"\w+"),
    }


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
    reply, tokens, first, _ = _timed(engine, _request(parts, 24))
    result = "ok" if re.search(rf"\b({expected})\b", reply.text, re.IGNORECASE) else "unexpected reply"
    return result, f"first token after {first * 1000:,.0f} ms ({tokens} prompt tokens)", ascii(reply.text)


def _sense(engine: Engine, kind: Modality, data: bytes, question: str, expected: str) -> Outcome:
    if kind not in engine.info.modalities:
        return "off", "", ""
    return _answer(engine, (Media(kind, data), question), expected)


def _prefill(engine: Engine) -> Outcome:
    filler = engine.encode(" ".join(map(str, range(600))), special=False)[: min(600, engine.info.context // 2)]
    _, tokens, first, _ = _timed(engine, _request((engine.detokenize(filler),), 1))
    return "ok", f"{tokens / first:,.0f} tokens/s ({tokens} tokens)", ""


def _decode(engine: Engine) -> Outcome:
    reply, _, _, rest = _timed(engine, _request((_COUNT,), _TOKENS, exactly=True))
    return "ok", f"{(len(reply.tokens) - 1) / rest:,.1f} tokens/s", ascii(reply.text[:40])


def _batch(engine: Engine) -> Outcome:
    prompts = (_COUNT, _QUESTION, "Describe the sea.", "Name three rivers and the countries that they flow through.")
    started = time.perf_counter()
    generations = [engine.submit(_request((prompt,), _TOKENS, exactly=True)) for prompt in prompts]
    results = [generation.result()[0] for generation in generations]
    speed = sum(len(reply.tokens) for reply in results) / (time.perf_counter() - started)
    return "ok", f"{speed:,.1f} tokens/s in all", ascii(results[0].text[:40])


def _red_square() -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (256, 256), (220, 30, 30)).save(file, "PNG")
    return file.getvalue()


def _tone(hertz: int = 300, rate: int = 16_000) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes((np.sin(2 * np.pi * hertz * np.arange(rate) / rate) * 12_000).astype("<i2").tobytes())
    return file.getvalue()
