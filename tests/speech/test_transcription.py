import io
import re
import time
import tracemalloc
from types import SimpleNamespace

import numpy as np
import openai
import pytest

from app.protocols.openai.audio.routes import transcript
from engine import (
    Delta,
    Engine,
    Finished,
    Generation,
    GenerationFailed,
    InvalidRequest,
    Options,
    Overloaded,
    Segment,
    Speech,
    Transcription,
)
from engine.speech import transcription
from tests.media.makers import HIGH, LOW, MIDDLE, picture, recording, tones, tracks, video, wav
from tests.support.paths import MEDIA_FILES, POCKET

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The client says so of translations.

LOW_HIGH = ("speech.bin", recording(tones(LOW, HIGH, rate=48000), 48000, "webm", "libopus", pipe=True))


@pytest.fixture(scope="module")
def audio(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio


def ending_in_a_word():
    """32 s whose only pause comes just before the last two."""
    return wav(np.concatenate([tones(MIDDLE, seconds=29.6), tones(0, seconds=0.3), tones(HIGH, seconds=2)]))


def din(seconds):
    """No two clips of it are alike."""
    return io.BytesIO(wav(np.random.default_rng(0).integers(-9999, 9999, seconds * 1000, np.int16), 1000))


def test_json_and_text(audio):
    reply = audio.transcriptions.create(model="whisper-1", file=LOW_HIGH, language="en", prompt="tones")
    assert reply.text == "low high"
    assert reply.usage.input_tokens > 50 and reply.usage.output_tokens == 3
    assert audio.transcriptions.create(model="any", file=LOW_HIGH, response_format="text") == "low high"
    assert audio.translations.create(model="any", file=LOW_HIGH).text == "low high"


def test_verbose_segments_of_speech_that_runs_to_the_end(audio):
    reply = audio.transcriptions.create(
        model="any",
        file=wav(tones(MIDDLE, 0, HIGH)),
        response_format="verbose_json",
        timestamp_granularities=["segment"],
        language="de",
    )
    type(reply).model_validate(reply.to_dict())
    first, last = reply.segments
    assert (reply.language, reply.duration) == ("german", 3)
    assert first.start == 0 and 1 <= first.end < 1.3 and (last.start, last.end) == (2, 3)
    assert last.text == "high" and -1 < last.avg_logprob < 0
    assert reply.text == "middle high"
    assert audio.translations.create(model="any", file=LOW_HIGH, response_format="verbose_json").language == "english"


def test_a_stream_adds_up_to_the_whole_reply(audio):
    arguments = {"model": "any", "file": ending_in_a_word(), "include": ["logprobs"]}
    *deltas, done = audio.transcriptions.create(stream=True, **arguments)
    whole = audio.transcriptions.create(**arguments)
    assert {delta.type for delta in deltas} == {"transcript.text.delta"} and done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text == whole.text
    assert [entry.token for entry in done.logprobs] == [entry.token for entry in whole.logprobs] != []


def test_a_stream_goes_on_reading_the_upload_after_it_has_begun(audio):
    sound = np.concatenate([tones(LOW, seconds=299, rate=8000), tones(HIGH, seconds=2, rate=8000)])
    *_, done = audio.transcriptions.create(model="any", file=wav(sound, 8000), stream=True)
    assert done.text.endswith("high") and done.usage.input_tokens > 301 * 25


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"response_format": "srt", "stream": True}, "cannot be streamed"),
        ({"response_format": "xml"}, "verbose_json, srt or vtt"),
        ({"timestamp_granularities": ["word"]}, "no word times"),
        ({"known_speaker_names": ["A"]}, "speakers"),
        ({"chunking_strategy": {"type": "server_vad", "threshold": 2}}, "chunking_strategy.threshold"),
        ({"language": "xx"}, "ISO 639-1"),
        ({"language": "ru-Glag"}, "script Glag"),
        ({"extra_body": {"word_timestamps": True}}, "no word times"),
        ({"extra_body": {"task": "translate"}}, "to_language"),
        ({"file": tracks(("eng", tones(LOW)), ("ger", tones(HIGH))), "language": "fr"}, "one of English, German"),
        ({"temperature": -1}, "temperature"),
        ({"file": b"some words", "stream": True}, "file: it is not audio"),
        ({"file": b""}, "file: it is empty"),
        ({"file": video([picture()])}, "file: the file has no audio stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(audio, fields, why):
    with pytest.raises(openai.BadRequestError, match=why):
        audio.transcriptions.create(**{"model": "any", "file": LOW_HIGH} | fields)


@pytest.mark.parametrize(
    ("pitches", "language", "text"),
    [
        ({"eng": LOW, "ger": HIGH}, "", "low"),
        ({"eng": LOW, "ger": HIGH}, "de", "high"),
        ({"eng": LOW, "deu": HIGH}, "German", "high"),
        ({"eng": LOW, "und": MIDDLE, "chi": HIGH}, "zh-TW", "high"),
        ({"eng": LOW, "und": MIDDLE}, "fr", "middle"),
        ({"eng": LOW}, "fr", "low"),
        ({"eng": 0, "ger": 0, "fre": HIGH}, "", "high"),
    ],
    ids=str,
)
def test_the_track_that_is_heard(audio, pitches, language, text):
    file = tracks(*((tag, tones(pitch)) for tag, pitch in pitches.items()))
    assert audio.transcriptions.create(model="any", file=file, language=language).text == text


def test_a_silent_default_track_is_passed_over(audio):
    file = (MEDIA_FILES / "two-tracks.mka").read_bytes()  # The second is 2,700 Hz.
    assert set(audio.transcriptions.create(model="any", file=file).text.split()) == {"high"}


def test_a_name_in_place_of_a_file(server):
    response = server.http.post("/v1/audio/transcriptions", files={"file": (None, "speech.wav")})
    assert (response.status_code, "file=@" in response.text) == (400, True)


def test_a_request_without_a_file(server):
    for sent in ({"data": {"model": "any"}}, {"json": {"file": "a.wav"}}, {"data": {"file": "a.wav"}}):
        response = server.http.post("/v1/audio/transcriptions", **sent)
        assert response.status_code == 400 and "file" in response.json()["error"]["message"]


def test_a_client_that_leaves_stops_the_work(server):
    def clips_heard():
        metrics = server.http.get("/metrics").text
        return float(re.search(r'gemma_component_runs_total{component="audio_encoder"} (.+)', metrics)[1])

    before, files = clips_heard(), {"file": din(3600)}
    with server.http.stream("POST", "/v1/audio/transcriptions", files=files, data={"stream": "true"}) as response:
        next(response.iter_lines())
    idle = 0
    while idle < 5:
        health = server.http.get("/health").json()
        idle = 0 if health["running"] or health["waiting"] else idle + 1
        time.sleep(0.05)
    assert 0 < clips_heard() - before < 60  # An hour is over 120.


def test_only_the_words_come_back_when_thinking_is_the_default(cache_dir):
    with Engine.load(Options(str(POCKET / "model"), vision=False, thinking=True, cache_dir=cache_dir)) as engine:
        *deltas, segment = Transcription(engine, io.BytesIO(LOW_HIGH[1]))
    assert "".join(delta.text for delta in deltas) == segment.text == "low high"
    assert len(segment.tokens) == 3  # Two words and the end of the turn.


class Scripted:
    """An engine that gives every clip the same pieces of text, and counts the clips that it holds unread."""

    info = SimpleNamespace(name="scripted", modalities={"audio"})
    options = Options(thinking=True)

    def __init__(self, pieces=("word",), reason="stop", full=lambda call: False, script=None):
        self.pieces, self.reason, self.full, self.script = pieces, reason, full, script
        self.generations, self.last, self.calls, self.most_unread = [], None, 0, 0

    def submit(self, request):
        self.calls += 1
        if self.full(self.calls):
            raise Overloaded("full")
        generation = Generation(request.id, 10, (), lambda: None)
        pieces, reason = self.script(self.calls) if self.script else (self.pieces, self.reason)
        generation.put([*(Delta(0, piece) for piece in pieces), Finished(0, reason, 1)], last=True)
        self.generations.append(generation)
        self.last, self.most_unread = request, max(self.most_unread, sum(bool(g.backlog) for g in self.generations))
        return generation


def segments(engine, file, speech=None):
    return [event for event in Transcription(engine, file, speech) if isinstance(event, Segment)]


def test_an_hour_runs_eight_clips_at_a_time_in_bounded_memory():
    engine, file = Scripted(), din(3600)
    tracemalloc.start()
    try:
        clips = segments(engine, file)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert [clip.start for clip in clips] == [0, *(clip.end for clip in clips[:-1])] and clips[-1].end == 3600
    assert engine.most_unread == 8
    assert peak < 3600 * 16000 * 4 / 8  # An eighth of its samples.


def test_the_request_for_a_clip():
    engine = Scripted()
    segments(engine, din(1))
    assert engine.last.prompt.thinking is False and engine.last.sampling.temperature == 0
    assert "in its original language." in engine.last.prompt.messages[0].parts[0]
    segments(engine, din(1), Speech(language="pt-BR", prompt="Ipanema"))
    instruction = engine.last.prompt.messages[0].parts[0]
    assert instruction.startswith("Transcribe the following speech segment in Portuguese into Portuguese text.")
    assert "Ipanema" in instruction
    segments(engine, din(1), Speech(to_language="en"))
    assert engine.last.prompt.messages[0].parts[0].startswith("Translate the following speech segment into English")


def test_long_clips_leave_silence_out():
    sound = np.concatenate([tones(LOW, seconds=25), np.zeros(90 * 16000), tones(HIGH) / 300])
    clips = segments(Scripted(), sound.astype(np.float32))
    assert len(clips) == 2 and (clips[0].start, clips[1].end) == (0, 116)


def test_clips_are_joined_by_one_space():
    events = list(Transcription(Scripted([" ", " one ", "two", "\n"]), din(40)))
    assert "".join(event.text for event in events if isinstance(event, Delta)) == "one two one two"


@pytest.mark.parametrize(
    "whole",
    ["你好。|再见", "これは|テストです", "共有|3个", "它叫|iPhone", "안녕하세요| 여러분", "สวัสดี| ครับ", "да| нет"],
)
@pytest.mark.parametrize("stream", [False, True])
def test_chinese_and_japanese_clips_are_joined_with_no_space(whole, stream):
    engine = Scripted(script=lambda call: ([whole.split("|")[call - 1].strip()], "stop"))
    events = list(Transcription(engine, din(40), Speech(stream=stream)))
    assert "".join(event.text for event in events if isinstance(event, Delta)) == whole.replace("|", "")
    assert transcript([event for event in events if isinstance(event, Segment)], False).text == whole.replace("|", "")


@pytest.mark.parametrize(
    ("code", "name", "written"),
    [
        ("zh-TW", "Chinese", "Traditional Chinese"),
        ("zh_HK", "Chinese", "Traditional Chinese"),
        ("zh-Hant", "Chinese", "Traditional Chinese"),
        ("zh-Hans-TW", "Chinese", "Simplified Chinese"),
        ("zh-CN", "Chinese", "Simplified Chinese"),
        ("traditional chinese", "Chinese", "Traditional Chinese"),
        ("zh", "Chinese", "Chinese"),
        ("sr-Latn", "Serbian", "Serbian (Latin script)"),
        ("sr-Cyrl-RS", "Serbian", "Serbian (Cyrillic script)"),
        ("pa-PK", "Punjabi", "Punjabi (Arabic script)"),
        ("ja-Jpan-JP", "Japanese", "Japanese"),
        ("en_US.UTF-8", "English", "English"),
        ("deu", "German", "German"),
        ("tl", "Tagalog", "Tagalog"),
    ],
)
def test_a_script_is_named_to_the_model(code, name, written):
    engine = Scripted()
    segments(engine, din(1), Speech(language=code))
    assert f" in {name} into {written} text." in engine.last.prompt.messages[0].parts[0]
    segments(engine, din(1), Speech(to_language=code))
    assert f" into {written} text." in engine.last.prompt.messages[0].parts[0]


@pytest.mark.parametrize("full", [(), (3, 4)], ids=["at once", "after a full queue"])
def test_a_clip_on_which_the_model_repeats_itself_is_tried_again(full):
    replies = {1: (["la"] * 9, "length"), 2: (["two"], "stop")}
    engine = Scripted(script=lambda call: replies.get(call, (["one"], "stop")), full=lambda call: call in full)
    events = list(Transcription(engine, din(40)))
    assert "".join(event.text for event in events if isinstance(event, Delta)) == "one two"
    assert [event.temperature for event in events if isinstance(event, Segment)] == [0.5, 0]


def test_a_clip_that_does_not_end_by_itself_is_an_error():
    with pytest.raises(InvalidRequest, match=r"0 s to 1 s did not end.*Cut that part out"):
        segments(Scripted(reason="length"), din(1))
    with pytest.raises(InvalidRequest, match="without stream"):
        segments(Scripted(reason="length"), din(1), Speech(stream=True))
    with pytest.raises(GenerationFailed, match="aborted"):
        segments(Scripted(reason="abort"), din(1))


def test_a_full_queue_refuses_a_new_recording_and_only_delays_one_under_way(monkeypatch):
    with pytest.raises(Overloaded):
        segments(Scripted(full=lambda call: call == 1), din(100))
    assert segments(Scripted(full=lambda call: call in (2, 3, 4)), din(100))[-1].end == 100
    monkeypatch.setattr(transcription, "_PATIENCE_SECONDS", 0)
    with pytest.raises(Overloaded):
        segments(Scripted(full=lambda call: call > 1), din(100))


def test_closing_cancels_the_clips_in_flight():
    engine = Scripted()
    with Transcription(engine, din(600)) as running:
        running.start()
    assert [generation.cancelled for generation in engine.generations] == [True] * 8
