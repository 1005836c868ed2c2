"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import asyncio
import contextlib
import zlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from fastapi import Depends, Form, Response
from pydantic import BaseModel, Field

from app.exchange import NOTICE_HEADER, CurrentExchange, Exchange
from app.openai.audio_request import SpeechForm, listed_fields
from app.routing import protocol_router, streams
from app.wire import Omitted, logprob
from engine import Segment, Speech, Token, Transcription

router = protocol_router("OpenAI")

_STREAM = streams("With `stream`, transcript.text.delta events and then transcript.text.done.")


class Logprob(BaseModel):
    token: str
    bytes: list[int]
    logprob: float


class Usage(BaseModel):
    type: Literal["tokens"] = "tokens"
    input_tokens: int
    output_tokens: int
    total_tokens: int


class Transcript(BaseModel):
    text: str
    logprobs: Omitted[list[Logprob]] = None
    usage: Usage


class TimedSegment(BaseModel):
    id: int
    seek: int
    start: float
    end: float
    text: str
    tokens: list[int]
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float = Field(0, description="Always 0: clients require it, and the model has no such estimate.")


class Duration(BaseModel):
    type: Literal["duration"] = "duration"
    seconds: float


class VerboseTranscript(BaseModel):
    task: Literal["transcribe", "translate"]
    language: str
    duration: float
    text: str
    segments: list[TimedSegment]
    usage: Duration


class TextDelta(BaseModel):
    type: Literal["transcript.text.delta"] = "transcript.text.delta"
    delta: str
    logprobs: Omitted[list[Logprob]] = None


class TextDone(Transcript):
    type: Literal["transcript.text.done"] = "transcript.text.done"
    notice: Omitted[str] = None


@dataclass
class _Job:
    """One request's transcription, and what it has given so far."""

    transcription: Transcription
    logprobs: bool
    segments: list[Segment] = field(default_factory=list)

    async def events(self) -> AsyncIterator[BaseModel]:
        unsent: list[Token] = []
        async for event in self.transcription:
            if isinstance(event, Segment):
                self.segments.append(event)
                continue
            unsent += event.tokens
            if event.text:
                yield TextDelta(delta=event.text, logprobs=self._logprobs(unsent))
                unsent = []
        yield TextDone(**dict(self.transcript()), notice=self.notice())

    async def finish(self) -> None:
        self.segments = [event async for event in self.transcription if isinstance(event, Segment)]

    @property
    def text(self) -> str:
        return " ".join(segment.text for segment in self.segments if segment.text)

    def notice(self) -> str | None:
        starts = [segment.start for segment in self.segments if segment.cut_short]
        if not starts:
            return None
        return f"The model reached its token limit in {len(starts)} of the clips, first in that at {starts[0]:.0f} s."

    def transcript(self) -> Transcript:
        tokens = [token for segment in self.segments for token in segment.tokens]
        read = sum(segment.prompt_tokens for segment in self.segments)
        usage = Usage(input_tokens=read, output_tokens=len(tokens), total_tokens=read + len(tokens))
        return Transcript(text=self.text, logprobs=self._logprobs(tokens), usage=usage)

    def verbose(self, speech: Speech) -> VerboseTranscript:
        return VerboseTranscript(
            task="translate" if speech.to_language else "transcribe",
            language=(self.transcription.language or "unknown").lower(),
            duration=self.segments[-1].end,
            text=self.text,
            segments=[_timed(number, segment, speech.temperature) for number, segment in enumerate(self.segments)],
            usage=Duration(seconds=self.segments[-1].end),
        )

    def _logprobs(self, tokens: list[Token]) -> list[Logprob] | None:
        if not self.logprobs:
            return None
        return [Logprob(token=token.text, bytes=list(token.bytes), logprob=logprob(token)) for token in tokens]


def _timed(number: int, segment: Segment, temperature: float) -> TimedSegment:
    text = segment.text.encode()
    return TimedSegment(
        id=number,
        seek=round(segment.start * 100),  # Whisper counts in frames of 10 ms.
        start=segment.start,
        end=segment.end,
        text=segment.text,
        tokens=[token.id for token in segment.tokens],
        temperature=temperature,
        avg_logprob=sum(map(logprob, segment.tokens)) / max(len(segment.tokens), 1),
        compression_ratio=len(text) / len(zlib.compress(text)),
        no_speech_prob=0,
    )


async def _cleanup() -> AsyncIterator[contextlib.ExitStack]:
    with contextlib.ExitStack() as stack:  # It closes once the response has been sent, a streamed one too.
        yield stack


_Form = Annotated[SpeechForm, Form(media_type="multipart/form-data")]
_Cleanup = Annotated[contextlib.ExitStack, Depends(_cleanup)]


@router.post("/v1/audio/transcriptions", response_model=Transcript | VerboseTranscript, responses=_STREAM)
async def transcriptions(form: _Form, exchange: CurrentExchange, cleanup: _Cleanup) -> Response:
    """Speech to text, in the language that is spoken."""
    return await _answer(form, form.to_language, exchange, cleanup)


@router.post("/v1/audio/translations", response_model=Transcript | VerboseTranscript, responses=_STREAM)
async def translations(form: _Form, exchange: CurrentExchange, cleanup: _Cleanup) -> Response:
    """Speech to English text."""
    return await _answer(form, form.to_language or "en", exchange, cleanup)


async def _answer(form: SpeechForm, to_language: str, exchange: Exchange, cleanup: contextlib.ExitStack) -> Response:
    lists = listed_fields(await exchange.http.form())
    speech = form.speech(to_language, lists)
    transcription = cleanup.enter_context(Transcription(exchange.engine, form.file.file, speech, exchange.id))
    await exchange.attend(asyncio.to_thread(transcription.start))
    job = _Job(transcription, "include" in lists)
    if form.stream:
        return exchange.stream(job.events())
    await exchange.attend(job.finish())
    if form.response_format == "text":
        response = Response(job.text, media_type="text/plain")
    else:
        build = job.transcript if form.response_format == "json" else lambda: job.verbose(speech)
        response = Response(await asyncio.to_thread(lambda: build().model_dump_json()), media_type="application/json")
    if notice := job.notice():
        response.headers[NOTICE_HEADER] = notice
    return response
