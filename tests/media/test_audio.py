import io
import struct

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import InvalidRequest
from engine.media.audio import open_sound, split
from engine.media.lease import Lease
from tests.media.decoded import samples
from tests.media.makers import HIGH, LOW, picture, recording, tones, video, wav


def assert_low_then_high(sound):
    assert abs(len(sound) / 16000 - 2) < 0.15
    for part, pitch in ((sound[4000:12000], LOW), (sound[20000:28000], HIGH)):
        assert np.abs(np.fft.rfft(part)).argmax() * 2 == pitch
        assert part.std() == pytest.approx(0.3 / 2**0.5, rel=0.15)


@pytest.mark.parametrize(
    ("format", "codec", "rate", "layout", "pipe"),
    [
        ("wav", "pcm_s16le", 44100, "stereo", True),
        ("wav", "pcm_u8", 8000, "mono", True),
        ("wav", "pcm_s32le", 48000, "7.1", True),
        ("wav", "pcm_mulaw", 8000, "mono", False),
        ("wav", "adpcm_ima_wav", 22050, "stereo", False),
        ("flac", "flac", 96000, "stereo", False),
        ("flac", "flac", 44100, "mono", True),
        ("mp3", "libmp3lame", 44100, "stereo", False),
        ("mp3", "libmp3lame", 22050, "mono", True),
        ("ogg", "libopus", 48000, "stereo", False),
        ("ogg", "libopus", 48000, "mono", True),
        ("webm", "libopus", 48000, "mono", True),
        ("ipod", "aac", 44100, "stereo", False),
        ("ipod", "alac", 48000, "7.1(wide)", False),
        ("adts", "aac", 32000, "mono", True),
        ("aiff", "pcm_s16be", 44100, "mono", False),
    ],
)
def test_every_format_gives_the_same_sound(format, codec, rate, layout, pipe):
    assert_low_then_high(samples(recording(tones(LOW, HIGH, rate=rate), rate, format, codec, layout, pipe)))


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE"])
@pytest.mark.parametrize(("rate", "channels"), [(11025, 1), (192000, 6), (16000, 17)])
def test_wav_at_any_depth_rate_and_width(subtype, rate, channels):
    assert_low_then_high(samples(wav(np.tile(tones(LOW, HIGH, rate=rate)[:, None], channels), rate, subtype)))


def test_vorbis():
    assert_low_then_high(samples(wav(tones(LOW, HIGH, rate=44100), 44100, "VORBIS", "OGG")))


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_whose_sizes_were_never_filled_in(size):
    data = bytearray(wav(tones(LOW, HIGH)))
    data[4:8] = data[40:44] = struct.pack("<I", size)
    assert_low_then_high(samples(bytes(data)))


def test_resampling_in_blocks_equals_resampling_at_once():
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 200_000).astype(np.float32)
    np.testing.assert_allclose(samples(wav(sound, 44100, "FLOAT")), soxr.resample(sound, 44100, 16000), atol=1e-5)


@pytest.mark.parametrize("gains", [(0, 2), (2, 0), (1, -1)])
def test_sound_on_one_side_or_with_one_side_inverted(gains):
    assert_low_then_high(samples(wav(tones(LOW, HIGH)[:, None] * np.array(gains))))


def test_joined_mp3_files_with_tags_and_two_rates():
    first = recording(tones(LOW, rate=44100), 44100, "mp3", "libmp3lame", "stereo", pipe=True)
    second = recording(tones(HIGH, rate=32000), 32000, "mp3", "libmp3lame", pipe=True)
    assert_low_then_high(samples(first + b"TAG" + bytes(125) + second + bytes(2000)))


def test_a_videos_soundtrack_serves_as_audio():
    assert_low_then_high(samples(video([picture()] * 2, sound=tones(LOW, HIGH, rate=48000))))


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (wav(np.zeros(0)), "no samples"),
        (wav(np.array([0, np.nan, 0]), subtype="FLOAT"), "not finite"),
        (wav(np.zeros(100), rate=10), "sample rate"),
        (video([picture()]), "no audio stream"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unusable_audio_is_refused(data, why):
    with pytest.raises(InvalidRequest, match=why):
        samples(data)


def test_too_long_a_recording_is_refused_before_it_is_decoded():
    data = wav(np.zeros(7 * 3600 * 1000, np.int16), 1000, format="FLAC")
    with pytest.raises(InvalidRequest, match="6 hours"), open_sound(io.BytesIO(data), 16000, Lease()):
        pytest.fail("it was opened")


@settings(max_examples=60)
@given(st.integers(1, 130_000) | st.sampled_from([30_000, 30_001, 30_999, 31_000, 60_001]), st.integers(500, 70_000))
def test_clips_add_up_to_the_recording(length, block):
    sound = np.random.default_rng(length).normal(size=length).astype(np.float32)
    clips = list(split((sound[at : at + block] for at in range(0, length, block)), 1000, 30_000))
    assert np.array_equal(np.concatenate(clips), sound)
    assert all(min(length, 1000) <= len(clip) <= 30_000 for clip in clips)
    assert (len(clips) == 1) == (length <= 30_000)


def test_the_cut_falls_in_the_pause():
    sound = tones(LOW, seconds=45)
    sound[round(23.2 * 16000) : round(23.6 * 16000)] *= 0.01
    sound[round(28.0 * 16000) : round(28.04 * 16000)] = 0  # A gap inside a word.
    first, _ = split([sound], 16000, 480_000)
    assert 23.2 < len(first) / 16000 < 23.6
