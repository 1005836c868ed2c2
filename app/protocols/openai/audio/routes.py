"""POST /v1/audio/transcriptions and /v1/audio/translations."""

import zlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from fastapi import Form, Response
from pydantic import BaseModel, Field

from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.logprobs import Logprob, logprobs
from app.protocols.common.memory import off_loop
from app.protocols.common.router import protocol_router, streams
from app.protocols.common.wire import Omitted, logprob
from app.protocols.openai.audio.request import SpeechForm
from app.protocols.openai.audio.subtitles import VTT_HEADER, srt, vtt
from app.server.logs import TokenCounts
from engine import Segment, Speech, Token, Transcription

router = protocol_router()

_STREAM = streams("With `stream`, transcript.text.delta events and then transcript.text.done.")
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_SEGMENT_BYTES = 4096  # Roughly, with its tokens.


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


class Progress(BaseModel):
    type: Literal["transcript.progress"] = "transcript.progress"
    seconds: float
    delta: str = Field("", description="What the segment adds to the file's content, in text, srt and vtt.")


class File(BaseModel):
    type: Literal["transcript.file"] = "transcript.file"
    content: str
    notice: Omitted[str] = None


def transcript(segments: Sequence[Segment], scored: bool) -> Transcript:
    tokens = [token for segment in segments for token in segment.tokens]
    read = sum(segment.prompt_tokens for segment in segments)
    return Transcript(
        text="".join(segment.separator + segment.text for segment in segments),
        logprobs=logprobs(tokens) if scored else None,
        usage=Usage(input_tokens=read, output_tokens=len(tokens), total_tokens=read + len(tokens)),
    )


@dataclass
class _Job:
    """One request's transcription, and what it has given so far."""

    transcription: Transcription
    speech: Speech
    format: str
    token_counts: TokenCounts
    segments: list[Segment] = field(default_factory=list)

    async def events(self) -> AsyncIterator[BaseModel]:
        unsent: list[Token] = []
        async for event in self.transcription:
            if isinstance(event, Segment):
                self._keep(event)
                continue
            unsent += event.tokens
            if event.text:
                yield TextDelta(delta=event.text, logprobs=logprobs(unsent) if self.speech.logprobs else None)
                unsent = []
        yield TextDone(**dict(transcript(self.segments, self.speech.logprobs)), notice=self.notice())

    async def progress(self) -> AsyncIterator[Progress | File]:
        cues = 0
        async for event in self.transcription:
            if isinstance(event, Segment):
                self._keep(event)
                delta = self._delta(event, cues + 1)
                cues += bool(delta)  # A segment with no words has no cue.
                yield Progress(seconds=event.end, delta=delta)
        yield File(content=await off_loop(len(self.segments) * _SEGMENT_BYTES, self._content), notice=self.notice())

    async def file(self) -> File:
        (file,) = [event async for event in self.progress() if isinstance(event, File)]
        return file

    def notice(self) -> str | None:
        return None if self.segments else "No speech was found in the recording."

    def _keep(self, segment: Segment) -> None:
        self.segments.append(segment)
        self.token_counts.add(segment.prompt_tokens, 0, len(segment.tokens))

    def _delta(self, segment: Segment, cue_number: int) -> str:
        if self.format == "srt":
            return srt([segment], cue_number)
        if self.format == "vtt":
            return vtt([segment]) if cue_number == 1 else vtt([segment]).removeprefix(VTT_HEADER)
        return segment.separator + segment.text if self.format == "text" else ""

    def _content(self) -> str:
        if self.format == "srt":
            return srt(self.segments)
        if self.format == "vtt":
            return vtt(self.segments)
        if self.format == "json":
            return transcript(self.segments, self.speech.logprobs).model_dump_json()
        whole = transcript(self.segments, scored=False)
        if self.format == "text":
            return whole.text
        return VerboseTranscript(
            task="translate" if self.speech.to_language else "transcribe",
            language=(self.transcription.language or "unknown").lower(),
            duration=self.transcription.seconds,
            text=whole.text,
            segments=[_timed(number, segment) for number, segment in enumerate(self.segments)],
            usage=Duration(seconds=self.transcription.seconds),
        ).model_dump_json()


def _timed(number: int, segment: Segment) -> TimedSegment:
    text = segment.text.encode()
    return TimedSegment(
        id=number,
        seek=round(segment.start * 100),  # Whisper counts in frames of 10 ms.
        start=segment.start,
        end=segment.end,
        text=segment.text,
        tokens=[token.id for token in segment.tokens],
        temperature=segment.temperature,
        avg_logprob=sum(map(logprob, segment.tokens)) / max(len(segment.tokens), 1),
        compression_ratio=len(text) / len(zlib.compress(text)),
        no_speech_prob=0,
    )


_Form = Annotated[SpeechForm, Form(media_type="multipart/form-data")]


@router.post("/v1/audio/transcriptions", response_model=Transcript | VerboseTranscript, responses=_STREAM)
async def transcriptions(form: _Form, exchange: CurrentExchange) -> Response:
    """Speech to text, in the language that is spoken."""
    return await _answer(form, form.to_language, exchange)


@router.post("/v1/audio/translations", response_model=Transcript | VerboseTranscript, responses=_STREAM)
async def translations(form: _Form, exchange: CurrentExchange) -> Response:
    """Speech to English text."""
    return await _answer(form, form.to_language or "en", exchange)


async def _answer(form: SpeechForm, to_language: str, exchange: Exchange) -> Response:
    speech = form.speech(to_language, await exchange.http.form())
    transcription = Transcription(await exchange.use(form.model), form.file.file, speech, exchange.id)
    exchange.cleanup.enter_context(transcription)
    await exchange.while_connected(transcription.astart())
    job = _Job(transcription, speech, form.response_format, exchange.http.state.token_counts)
    if form.stream or form.progress:
        return exchange.stream(job.events() if form.stream else job.progress())
    file = await exchange.while_connected(job.file())
    if file.notice:
        exchange.notices.append(file.notice)
    return exchange.respond(file.content, _MEDIA_TYPES.get(job.format, "application/json"))
