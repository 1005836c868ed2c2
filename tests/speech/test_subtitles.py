"""Segments at pauses, and the files made of them."""

import io
import json
import shutil
import subprocess

import av
import numpy as np
import pytest

from app.protocols.openai.audio.subtitles import srt, vtt
from engine import Segment, Speech, Transcription
from engine.speech.voice_activity import Listener, Utterance, VoiceDetection, is_silence
from tests.media.decoded import samples
from tests.media.makers import HIGH, LOW, MIDDLE, recording, tones, wav
from tests.support.paths import MEDIA_FILES
from tests.support.skips import need

SENTENCES = ["Good morning.", "The train to the coast leaves at half past six.", "Yes.", "Could you turn the heat off?"]
RECORDING = wav(tones(0, LOW, 0, 0, HIGH, *[0] * 60, MIDDLE))


@pytest.fixture(scope="module")
def spoken():
    """Each sentence from its first sound to its last, at a level of 1."""
    need(shutil.which("espeak-ng"), "espeak-ng")
    return [trimmed(samples(subprocess.check_output(["espeak-ng", "--stdout", text]))) for text in SENTENCES]


def trimmed(sound):
    loud = np.flatnonzero(np.abs(sound) > np.abs(sound).max() / 30)
    return sound[loud[0] : loud[-1]] / sound[loud[0] : loud[-1]].std()


def scene(sentences, gap, level, noise):
    """The samples, and when each sentence starts and ends. Levels are decibels."""
    parts = [part for sentence in sentences for part in (np.zeros(round(gap * 16000)), sentence * 10 ** (level / 20))]
    sound = np.concatenate([*parts, np.zeros(10 * 16000)])
    sound += np.random.default_rng(0).normal(0, 10 ** (noise / 20), len(sound))
    return sound.astype(np.float32), np.cumsum([len(part) / 16000 for part in parts]).reshape(-1, 2)


def utterances(sound, size=10**9):
    listener = Listener(VoiceDetection())
    heard = [each for at in range(0, len(sound), size) for each in listener.hear(sound[at : at + size])]
    return [each for each in heard if isinstance(each, Utterance)]


def times(found):
    return np.array([(each.start, each.end) for each in found])


@pytest.mark.parametrize(("level", "noise"), [(-26, -200), (-60, -200), (-55, -75), (-20, -32)])
def test_cues_lie_within_a_third_of_a_second_of_loud_quiet_and_noisy_speech(spoken, level, noise):
    sound, truth = scene(spoken, 1.5, level, noise)
    np.testing.assert_allclose(times(utterances(sound)), truth, atol=0.3)
    assert np.array_equal(times(utterances(sound, 777)), times(utterances(sound)))
    assert not is_silence(sound) and is_silence(sound[-9 * 16000 :])


def room(seconds, slope):
    """Noise at -50 dB. A slope of 0 is hiss, and one of 1 the rumble of a fan or a street."""
    hertz = np.fft.rfftfreq(round(seconds * 16000), 1 / 16000)
    noise = np.fft.irfft(
        np.fft.rfft(np.random.default_rng(1).normal(size=2 * len(hertz) - 2)) / hertz.clip(60) ** slope
    )
    return (noise / noise.std() * 10 ** (-50 / 20)).astype(np.float32)


@pytest.mark.parametrize("slope", [0, 0.5, 1])
@pytest.mark.parametrize("muted", [-1.5, 0, 2], ids=["speech at once", "noise first", "muted first"])
def test_a_rooms_noise_is_not_speech_however_the_sound_begins(spoken, slope, muted):
    sound, truth = scene(spoken, 1.5, -26, -200)
    sound = np.pad(sound + room(30, slope)[: len(sound)], (32000, 0))[round((2 - muted) * 16000) :]
    np.testing.assert_allclose(times(utterances(sound)), truth + muted, atol=0.3)


@pytest.mark.parametrize("before", [np.linspace(0, 1, 16000), np.full(16000, 0.03)], ids=["fades in", "sets in"])
def test_noise_that_grows_in_a_recording_gets_no_cue(spoken, pocket, before):
    sound, truth = scene(spoken, 1.5, -26, -200)
    sound = np.pad(sound, (16000, 0)) + room(30, 1)[: 16000 + len(sound)] * np.r_[before, np.ones(len(sound))]
    events = Transcription(pocket, io.BytesIO(wav(sound)), Speech(pauses=VoiceDetection()))
    np.testing.assert_allclose(times(each for each in events if isinstance(each, Segment)), truth + 1, atol=0.3)


@pytest.fixture(scope="module")
def voices():
    """Eighteen sentences by Piper, each at a level of 1."""
    slots = samples((MEDIA_FILES / "sentences.opus").read_bytes())[: 18 * 80_000].reshape(18, -1)
    return [trimmed(slot) for slot in slots]


@pytest.mark.parametrize("slope", [0, 0.5, 1])
@pytest.mark.parametrize("level", [-20, -38, -55])
def test_every_sentence_is_found_5_db_above_the_noise(voices, slope, level):
    sound, truth = scene(voices, 1.5, -45, -200)
    cues = times(utterances((sound + room(80, slope)[: len(sound)]) * 10 ** ((level + 45) / 20)))
    overlaps = (cues[:, :1] < truth[:, 1]) & (cues[:, 1:] > truth[:, 0])
    assert overlaps.any(axis=0).all() and overlaps.any(axis=1).all()


@pytest.mark.parametrize("slope", [0, 0.5, 1])
def test_a_clip_with_quiet_speech_is_not_skipped_and_one_of_noise_is(voices, slope):
    noise = room(15, slope) * 10 ** (7 / 20)
    assert is_silence(noise)
    for sentence in voices:
        assert not is_silence(noise + np.pad(sentence, (48000, len(noise) - 48000 - len(sentence))) * 10 ** (-38 / 20))


def test_a_click_is_not_speech():
    sound = room(20, 0)
    for at in range(16000, len(sound), 16037):
        sound[at : at + 80] += tones(MIDDLE, seconds=0.005)
    assert utterances(sound) == []


def test_speech_with_only_short_pauses_is_cut_in_them_and_none_is_lost(spoken):
    sound, truth = scene(spoken * 5, 0.25, -26, -60)
    found = utterances(sound)
    cues = times(found)
    assert (cues[:, 1] - cues[:, 0]).max() <= 7.3 and (cues[1:, 0] == cues[:-1, 1]).all()
    assert all(np.abs(truth[:, 1] + 0.125 - cut).min() < 0.15 for cut in cues[:-1, 1])
    heard = np.concatenate([each.samples for each in found])
    assert len(heard) > truth[-1, 1] * 16000 and np.array_equal(heard, sound[: len(heard)])


def test_sound_without_any_pause_still_comes_in_clips():
    found = utterances(tones(*[LOW, HIGH] * 140, 0, 0, 0, 0, seconds=0.25))
    assert max(len(each.samples) for each in found) <= 30 * 16000 and found[-1].end >= 70


def played(text):
    """As FFmpeg reads the cues."""
    with av.open(io.BytesIO(text.encode())) as file:
        packets = [packet for packet in file.demux() if packet.size]
        return [
            (
                float(p.pts * p.time_base),
                float((p.pts + p.duration) * p.time_base),
                p.decode()[0].ass.decode().split(",", 8)[8],
            )
            for p in packets
        ]


@pytest.mark.parametrize("write", [srt, vtt])
def test_text_cannot_break_a_cue(write):
    text = "a\r\n\n2\n00:00:09,000 --> 00:00:10,000\0<i>b</i> &"
    segments = [Segment(0, 1.5, text, (), 0, 0), Segment(2, 3, " ", (), 0, 0)]
    cues = played(write([*segments, Segment(3599.9996, 3601, "c", (), 0, 0)]))
    words = cues[0][2].replace("\u2060", "").replace("\\N", " ")
    assert (*cues[0][:2], words) == (0, 1.5, "a 2 00:00:09,000 --> 00:00:10,000 <i>b</i> &")
    assert cues[1:] == [(3600, 3601, "c")]


def transcribed(server, file=RECORDING, **fields):
    response = server.http.post("/v1/audio/transcriptions", files={"file": file}, data=fields)
    assert response.status_code == 200, response.text
    return response


@pytest.mark.parametrize("format", ["srt", "vtt"])
def test_subtitles_through_the_route(server, format):
    cues = played(transcribed(server, response_format=format).text)
    assert [text for *_, text in cues] == ["low", "high", "middle"]
    np.testing.assert_allclose([cue[:2] for cue in cues], [(1, 2), (4, 5), (65, 66)], atol=0.3)


def starts(server, file):
    return [start for start, *_ in played(transcribed(server, file, response_format="srt").text)]


def test_cues_follow_the_clock_of_a_track_that_begins_late(server):
    assert starts(server, (MEDIA_FILES / "late-sound.mkv").read_bytes()) == pytest.approx([6, 13], abs=0.1)


def test_cues_follow_the_clock_across_a_gap_in_the_track(server):
    whole = recording(tones(0, LOW, 0, 0, 0, 0, 0, HIGH, 0, rate=48000), 48000, "webm", "libopus")
    with av.open(io.BytesIO(whole)) as source, av.open(file := io.BytesIO(), "w", "webm") as copy:
        stream = copy.add_stream_from_template(source.streams[0])
        for packet in source.demux():
            if packet.size and not 3 < packet.pts * packet.time_base < 6:
                packet.stream = stream
                copy.mux(packet)
    assert starts(server, file.getvalue()) == pytest.approx([1, 7], abs=0.1)


@pytest.mark.parametrize(("format", "codec"), [("mpegts", "aac"), ("ogg", "libopus"), ("webm", "libopus")])
def test_cues_of_joined_recordings_follow_each_other(server, format, codec):
    one = recording(tones(0, LOW, 0, rate=48000), 48000, format, codec)
    assert starts(server, one + one) == pytest.approx([1, 4], abs=0.15)


def test_server_vad_takes_its_settings_in_either_spelling(server):
    fields = {"chunking_strategy[type]": "server_vad", "chunking_strategy[silence_duration_ms]": "2500"}
    whole = {"chunking_strategy": json.dumps({"type": "server_vad", "silence_duration_ms": 2500})}
    for spelling in (fields, whole):
        reply = transcribed(server, response_format="verbose_json", **spelling).json()
        assert [round(segment["end"]) for segment in reply["segments"]] == [5, 66] and reply["duration"] == 66
    reply = transcribed(server, chunking_strategy="server_vad").json()
    assert reply["text"] == "low high middle"


@pytest.mark.parametrize(("format", "expected"), [("text", ""), ("vtt", "WEBVTT\n\n")])
def test_silence_is_not_sent_to_the_model(server, format, expected):
    response = transcribed(server, wav(tones(0, seconds=40)), response_format=format)
    assert response.text == expected and "No speech" in response.headers["x-gemma-notice"]


def test_progress_ends_with_the_whole_file(server):
    lines = transcribed(server, response_format="srt", progress="true").text.splitlines()
    *steps, last = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
    assert [round(step["seconds"]) for step in steps] == [2, 5, 66]
    assert last == {"type": "transcript.file", "content": transcribed(server, response_format="srt").text}
    assert "".join(step["delta"] for step in steps) == last["content"]
