"""Speech to text for a recording of any length: each clip is a request of its own, and a few run at once."""

import asyncio
import contextlib
import sys
import threading
import time
import unicodedata
import uuid
from collections import deque
from collections.abc import AsyncIterator, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Protocol

import numpy as np

from engine.config import Options
from engine.errors import GenerationFailed, InvalidRequest, Overloaded
from engine.events import Delta, Event, Finished, Token
from engine.generation import Generation
from engine.media.audio import Samples, check_samples, open_sound, split
from engine.media.faults import blaming
from engine.media.languages import Language, read_language
from engine.media.lease import Abandoned, MediaBudget
from engine.media.sources import check_file
from engine.request import Chat, Media, Message, Request, Sampling
from engine.speech.voice_activity import RATE, Utterance, VoiceDetection, is_silence, utterances
from engine.status import ModelInfo

_CLIP_SECONDS = 30
_LEAST_SKIPPED_SECONDS = 5
_IN_FLIGHT = 8
_TOKENS_A_SECOND = 32  # Several times the fastest speech. It only stops a model that has begun to repeat itself.
_RETRY_TEMPERATURES = (0.5, 1.0)  # For a clip on which it did.
_PATIENCE_SECONDS = 20  # How long a recording that is under way waits for a place in a full queue.
_LONGEST_HINT = 8000
_DECODERS = MediaBudget(sys.maxsize)  # For its places alone: a recording holds only its clips, which are requests.
# Gemma 4 was tuned on these words.
_RULES = (
    "Follow these specific instructions for formatting the answer:\n"
    "* Only output the {}, with no newlines.\n"
    "* When transcribing numbers, write the digits, i.e. write 1.7 and not one point seven, and write 3 instead of "
    "three."
)


class _Engine(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    @property
    def options(self) -> Options: ...

    def submit(self, request: Request) -> Generation: ...


@dataclass(frozen=True)
class Speech:
    """What to make of a recording. A language is an ISO 639-1 code or an English name."""

    language: str | None = None
    to_language: str | None = None
    """Translate into this."""
    prompt: str = ""
    """Names, spellings or the text that came before."""
    temperature: float = 0.0
    seed: int | None = None
    logprobs: bool = False
    pauses: VoiceDetection | None = None
    """Cut at pauses, as for subtitles. None makes clips of up to 30 s, which give the model more context."""
    stream: bool = False
    """Give a clip's text as it is written. A clip on which the model repeats itself cannot then be tried again."""
    cache_salt: str = ""
    """As in Request."""

    def check(self) -> tuple[Language | None, Language | None]:
        """Raises InvalidRequest, or gives the two languages."""
        if len(self.prompt) > _LONGEST_HINT:
            raise InvalidRequest(f"prompt is over {_LONGEST_HINT} characters. Shorten it.", "prompt")
        return read_language(self.language, "language"), read_language(self.to_language, "to_language")


@dataclass(frozen=True)
class Segment:
    """One clip, after its deltas. Times are seconds."""

    start: float
    end: float
    text: str
    tokens: tuple[Token, ...]
    prompt_tokens: int
    temperature: float
    separator: str = ""
    """What stands between the earlier text and this: a space, or nothing."""


@dataclass
class _Clip:
    utterance: Utterance
    temperature: float
    generation: Generation
    text: str = ""
    separator: str = ""
    spaces: str = ""  # Held back until text follows them.
    deltas: list[Delta] = field(default_factory=list)


class Transcription:
    """Iterate over it, with `for` or `async for`. The deltas' texts add up to the transcript.

    Whoever stops reading early calls `close`; `with` does so on leaving. `file` is a seekable file, or mono
    samples at 16 kHz.
    """

    def __init__(
        self, engine: _Engine, file: IO[bytes] | Samples, speech: Speech | None = None, id: str | None = None
    ) -> None:
        speech = speech or Speech()
        if "audio" not in engine.info.modalities:
            raise InvalidRequest(
                f"{engine.info.name} takes no audio: it has no audio encoder, or Options.audio is false.", "file"
            )
        spoken, written = speech.check()
        language = written or spoken
        self.language = language.name if language else None
        """The transcript's language in English, if it was given."""
        self._engine, self._speech, self._id = engine, speech, id or uuid.uuid4().hex
        self._instruction = _instruction(spoken, written, speech.prompt.strip())
        self.seconds = 0.0
        """How much of the recording has been read: in the end, its length."""
        self._lease = _DECODERS.lease()
        self._thread = ThreadPoolExecutor(1, "engine-transcribe")  # It ends when this is dropped.
        self._decodes = not isinstance(file, np.ndarray)  # A live session's turn must not wait for uploads.
        self._clips = self._read(file, spoken)
        self._next: Utterance | None = None
        self._retry: tuple[Utterance, float] | None = None  # With its temperature. It comes before all that run.
        self._running: deque[_Clip] = deque()
        self._count = 0
        self._last_character = ""
        self._busy, self._closed = threading.Lock(), threading.Event()

    def start(self) -> None:
        """Blocks while it decodes and admits the first clips, so that a bad file or a full queue is known early."""
        self._fill()

    async def astart(self) -> None:
        """`start`, off the event loop."""
        await asyncio.wrap_future(self._thread.submit(self._fill))

    def close(self) -> None:
        """Any thread may call it, at any time."""
        self._closed.set()
        self._lease.release()
        for clip in self._running.copy():
            clip.generation.cancel()
        if self._busy.acquire(blocking=False):  # Otherwise `_fill` is decoding, and closes again when it is done.
            self._clips.close()
            self._busy.release()

    def __enter__(self) -> "Transcription":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Delta | Segment]:
        with self:
            while clip := self._fill():
                for event in clip.generation:
                    yield from self._translate(clip, event)

    async def __aiter__(self) -> AsyncIterator[Delta | Segment]:
        with self:
            while clip := await asyncio.wrap_future(self._thread.submit(self._fill)):
                async for event in clip.generation:
                    for translated in self._translate(clip, event):
                        yield translated

    def _read(self, file: IO[bytes] | Samples, language: Language | None) -> Generator[Utterance]:
        with blaming("file"):
            if isinstance(file, np.ndarray):
                check_samples(file)
                yield from self._cut([file])
                return
            check_file(file)
            with open_sound(file, RATE, self._lease, language, timed=True) as sound:
                yield from self._cut(sound)

    def _cut(self, blocks: Iterable[Samples]) -> Iterator[Utterance]:
        """Silence is left out, since the model would invent words for it."""
        if pauses := self._speech.pauses:
            yield from utterances(self._counted(blocks), pauses)
            return
        for samples in self._counted(split(blocks, RATE, _CLIP_SECONDS * RATE)):
            if len(samples) < _LEAST_SKIPPED_SECONDS * RATE or not is_silence(samples):
                yield Utterance((round(self.seconds * RATE) - len(samples)) / RATE, self.seconds, samples)

    def _counted(self, blocks: Iterable[Samples]) -> Iterator[Samples]:
        count = 0
        for samples in blocks:
            count += len(samples)
            self.seconds = count / RATE
            yield samples

    def _fill(self) -> _Clip | None:
        """Tops the running clips up, and returns the earliest. Half of max_running stays free for others."""
        most = min(_IN_FLIGHT, max(1, self._engine.options.config.max_running // 2))
        deadline = time.monotonic() + _PATIENCE_SECONDS
        try:
            with self._busy:
                while len(self._running) < most and not self._closed.is_set():
                    try:
                        if not self._submit():
                            break
                    except Overloaded:
                        if self._running and not self._retry:
                            break
                        if not self._count or time.monotonic() > deadline:
                            raise
                        self._closed.wait(0.1)
        except Abandoned:
            pass  # It was closed.
        except BaseException:
            self._closed.set()
            raise
        finally:
            if self._closed.is_set():
                self.close()
        if self._closed.is_set():
            raise GenerationFailed("The transcription was closed before it ended.")
        return self._running[0] if self._running else None

    def _submit(self) -> bool:
        if self._retry:
            self._running.appendleft(self._start(*self._retry))
            self._retry = None
            return True
        if self._next is None:
            with self._lease.turn("audio") if self._decodes else contextlib.nullcontext():
                self._next = next(self._clips, None)
        if self._next is None:
            return False
        self._running.append(self._start(self._next, self._speech.temperature))
        self._next = None
        return True

    def _start(self, utterance: Utterance, temperature: float) -> _Clip:
        speech, samples = self._speech, utterance.samples
        chat = Chat((Message("user", (self._instruction, Media("audio", samples, "file"))),), thinking=False)
        sampling = Sampling(
            max_tokens=64 + _TOKENS_A_SECOND * len(samples) // RATE,
            temperature=temperature,
            seed=speech.seed,
            logprobs=0 if speech.logprobs else None,
        )
        request = Request(chat, sampling, id=f"{self._id}-{self._count}", cache_salt=speech.cache_salt)
        generation = self._engine.submit(request)
        self._count += 1
        return _Clip(utterance, temperature, generation)

    def _translate(self, clip: _Clip, event: Event) -> list[Delta | Segment]:
        if not isinstance(event, Finished):
            self._extend(clip, event)
            return [clip.deltas[-1]] if self._speech.stream else []
        self._running.popleft()
        if event.reason == "abort":
            raise GenerationFailed("The transcription was aborted before it ended.")
        if event.reason == "length":
            self._retry = clip.utterance, self._hotter(clip)
            return []
        self._last_character = clip.text[-1:] or self._last_character
        start, end, read = clip.utterance.start, clip.utterance.end, clip.generation.prompt_tokens
        tokens = tuple(token for delta in clip.deltas for token in delta.tokens)
        segment = Segment(start, end, clip.text, tokens, read, clip.temperature, clip.separator)
        return [segment] if self._speech.stream else [*clip.deltas, segment]

    def _extend(self, clip: _Clip, delta: Delta) -> None:
        pending = clip.spaces + delta.text if clip.text else delta.text.lstrip()
        text = shown = pending.rstrip()
        if text and not clip.text and self._last_character:
            clip.separator = "" if _is_unspaced(self._last_character) or _is_unspaced(text[0]) else " "
            shown = clip.separator + text
        clip.text, clip.spaces = clip.text + text, pending[len(text) :]
        clip.deltas.append(Delta(0, shown, tokens=delta.tokens))

    def _hotter(self, clip: _Clip) -> float:
        """The temperature at which to try a clip again whose text did not end."""
        untried = [temperature for temperature in _RETRY_TEMPERATURES if temperature > clip.temperature]
        if untried and not self._speech.stream:
            return untried[0]
        fix = "Upload it without stream, so that the server can retry that part" if untried else "Cut that part out"
        raise InvalidRequest(
            f"file: the model's text for {clip.utterance.start:.0f} s to {clip.utterance.end:.0f} s did not end within "
            f"its token limit, as happens on music or noise. {fix}, or set language or prompt.",
            "file",
        )


def _is_unspaced(character: str) -> bool:
    """Whether it is Chinese or Japanese. Korean is as wide, but has spaces."""
    is_wide = unicodedata.east_asian_width(character) in ("W", "F", "H")
    return is_wide and unicodedata.category(character)[0] in "LP" and "HANGUL" not in unicodedata.name(character, "")


def _instruction(spoken: Language | None, written: Language | None, hint: str) -> str:
    if written:
        # Asked for both a transcript and its translation, the small models stop after the transcript.
        source = f" in {spoken.name}" if spoken else ""
        task = f"Translate the following speech segment{source} into {written.written} text."
    elif spoken:
        task = f"Transcribe the following speech segment in {spoken.name} into {spoken.written} text."
    else:
        task = "Transcribe the following speech segment in its original language."
    rules = _RULES.format("translation" if written else "transcription")
    if hint:
        rules += f"\n* Take spellings and style from this context, but do not output it: {hint}"
    return f"{task}\n\n{rules}"
