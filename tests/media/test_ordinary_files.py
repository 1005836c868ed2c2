"""Files that bend their formats, and that browsers and players still open whole."""

import functools
import re
import struct

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from engine import InvalidRequest
from tests.media.decoded import frames, pixels, samples
from tests.media.makers import animation, noise, number_of, numbered, picture, recording, saved, tones, video, wav


def shown(data):
    return [(round(frame.seconds, 1), number_of(frame.image)) for frame in frames(data)]


@pytest.mark.parametrize(
    ("kind", "starts"),
    [
        ({"format": "mpegts"}, (0, 0)),
        ({"format": "mpegts"}, (500, 0)),
        ({"format": "mpegts"}, (0, 30_000)),
        ({"format": "mpegts", "codec": "libx265"}, (0, 0)),
        ({"format": "webm", "codec": "libvpx", "pipe": True}, (0, 0)),
        ({"format": "matroska"}, (0, 0)),
    ],
)
def test_recordings_joined_end_to_end_follow_each_other(kind, starts):
    first, second = (
        video(numbered(40)[20 * n : 20 * n + 20], 10, times=start + np.arange(20) / 10, **kind)
        for n, start in enumerate(starts)
    )
    assert shown(first + second) == [(0, 0), (1, 10), (2, 20), (3, 30)]


def test_joined_recordings_may_number_their_streams_differently():
    sound = tones(300, seconds=2, rate=48000)
    joined = b"".join(
        video([picture(color)] * 20, 10, "mpegts", sound=sound, mpegts_start_pid=pid)
        for color, pid in (("red", "256"), ("blue", "300"))
    )
    assert ["rgb"[np.asarray(frame.image)[0, 0].argmax()] for frame in frames(joined)] == list("rrbb")
    assert len(samples(joined)) >= 4 * 16000


@pytest.mark.parametrize(
    ("format", "codec"),
    [("mpegts", "aac"), ("adts", "aac"), ("ogg", "libopus"), ("mp3", "libmp3lame"), ("webm", "libopus")],
)
def test_sounds_joined_end_to_end_are_both_heard(format, codec):
    heard = samples(b"".join(recording(tones(pitch, rate=48000), 48000, format, codec) for pitch in (300, 900)))
    assert [np.abs(np.fft.rfft(part, 16000)).argmax() for part in (heard[:12000], heard[-12000:])] == [300, 900]
    assert 2 <= len(heard) / 16000 + 0.01 < 2.2


@pytest.mark.parametrize(
    ("format", "codec"),
    [
        ("wav", "pcm_s16le"),
        ("wav", "pcm_u8"),
        ("aiff", "pcm_s16be"),
        ("caf", "pcm_s16be"),
        ("w64", "pcm_u8"),
        ("mp4", "aac"),
    ],
)
def test_joined_sounds_of_which_one_would_be_lost_are_refused(format, codec):
    one = recording(tones(300)[:15_999], 16000, format, codec)  # An odd number of bytes is padded.
    assert len(samples(one + bytes(100))) >= 15_999
    with pytest.raises(InvalidRequest, match="joined end to end"):
        samples(one + one)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"format": "mp4"}, {}),
        ({"format": "mp4", "movflags": "frag_keyframe+empty_moov"}, {}),
        ({"format": "flv"}, {}),
        ({"format": "asf", "codec": "msmpeg4v3"}, {}),
        ({"format": "matroska", "times": np.arange(20) * 10}, {"times": None}),
    ],
)
def test_joined_videos_of_which_one_would_be_lost_are_refused(first, second):
    one = video(numbered(20), 10, **first)
    assert shown(one)[0] == (0, 0)
    with pytest.raises(InvalidRequest, match="joined end to end"):
        frames(one + video(numbered(20), 10, **first | second))


SOUNDS = {
    "wav": ("wav", "pcm_s16le"),
    "wav from a pipe": ("wav", "pcm_s16le", "mono", True),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "aac": ("adts", "aac"),
    "ogg": ("ogg", "libopus"),
    "m4a": ("ipod", "aac"),
    "webm": ("webm", "libopus"),
    "mka": ("matroska", "aac"),
    "ts": ("mpegts", "aac"),
}


@functools.cache
def tone_as(name):
    return recording(tones(300, rate=48000), 48000, *SOUNDS[name])


@pytest.mark.parametrize("first", SOUNDS)
def test_a_sound_followed_by_one_in_another_format_is_refused(first):
    for second in SOUNDS.keys() - {first}:
        with pytest.raises(InvalidRequest, match=r"joined end to end|damaged"):
            samples(tone_as(first) + tone_as(second))
            pytest.fail(f"{second} was lost")


@pytest.mark.parametrize("outer", ["ogg", "ts"])
def test_a_sound_between_two_that_are_both_read_is_not_lost(outer):
    with pytest.raises(InvalidRequest, match="joined end to end"):
        samples(tone_as(outer) + tone_as("mp3") + tone_as(outer))


def test_a_sound_that_follows_a_video_under_the_pictures_number_is_not_lost():
    with pytest.raises(InvalidRequest, match="joined end to end"):
        samples(video(numbered(100), 10, "mpegts", sound=tones(300, seconds=10, rate=48000)) + tone_as("ts"))


@pytest.mark.parametrize("first", ["mp4", "matroska", "mpegts", "flv"])
def test_a_video_followed_by_one_in_another_format_is_refused(first):
    for second in {"mp4", "matroska", "mpegts", "flv"} - {first}:
        with pytest.raises(InvalidRequest, match="joined end to end"):
            frames(video(numbered(20), 10, first) + video(numbered(20), 10, second))
            pytest.fail(f"{second} was lost")


@pytest.mark.parametrize("name", ["wav", "m4a", "webm"])
def test_a_trailer_that_holds_no_recording_does_not_matter(name):
    trailer = b"<x:xmpmeta>RIFF ftyp FORM caff OggS</x:xmpmeta>" * 20 + saved(noise(128, 128), "JPEG") + bytes(999)
    assert np.array_equal(samples(tone_as(name) + trailer), samples(tone_as(name)))


@pytest.mark.parametrize("stated", [2_000_000_000, 1_999_999_964, 10**9, 0x3FFFFFFF, 0x7FFFF000, 0xFFFFFFFF, 0])
def test_a_streamed_wav_gives_what_is_there(stated):
    whole = wav(tones(300))
    sizes = [struct.pack("<I", min(stated + extra, 0xFFFFFFFF)) for extra in (36, 0)]
    assert np.array_equal(samples(whole[:4] + sizes[0] + whole[8:40] + sizes[1] + whole[44:]), samples(whole))


def test_the_start_of_a_very_long_wav_is_still_a_cut_one():
    whole = wav(tones(300))
    with pytest.raises(InvalidRequest, match="truncated"):
        samples(whole[:40] + struct.pack("<I", 1_270_080_000) + whole[44:])


def test_a_png_with_megabytes_of_metadata():
    info = PngImagePlugin.PngInfo()
    info.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 400_000, zip=True)
    assert np.array_equal(pixels(saved(picture(), pnginfo=info, icc_profile=bytes(2 << 20))), picture())


def test_a_png_without_its_end_chunk():
    assert np.array_equal(pixels(saved(picture())[:-12]), picture())


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_rows": 1}], ids=str)
def test_a_jpeg_may_lack_its_end_marker_and_no_more(options):
    whole = saved(noise(64, 48), "JPEG", **options)
    for missing in (1, 2):
        assert np.array_equal(pixels(whole[:-missing]), pixels(whole))
    markers = [marker.start() for marker in re.finditer(rb"\xff[\xc4\xda\xd0-\xd7]", whole)]
    for end in (*markers, *(marker + 6 for marker in markers), len(whole) - 8, len(whole) // 2):
        with pytest.raises(InvalidRequest, match="truncated"):
            pixels(whole[:end])
            pytest.fail(f"{end} of {len(whole)} bytes passed")


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "ending",
    [b"!\xfe\x05hello\0;", b";" + bytes(500), b";" + b"made with, love! " * 9, bytes(99) + b";", b""],
    ids=["comment", "padding", "text", "inner padding", "no trailer"],
)
def test_what_follows_a_gifs_last_frame_does_not_matter(count, ending):
    assert shown(animation(numbered(count), "GIF", 1000)[:-1] + ending) == [(n, n) for n in range(count)]


def test_an_apngs_still_picture_is_not_a_frame():
    *moving, still = map(Image.fromarray, numbered(4))
    data = saved(still, save_all=True, append_images=moving, default_image=True, duration=1000)
    assert shown(data) == [(0, 0), (1, 1), (2, 2)]


@pytest.mark.parametrize("order", "<>")
def test_a_twelve_bit_tiff_has_its_full_brightness(order):
    packed = bytes.fromhex("000800fff400")  # Four pixels of three hex digits each.
    tags = {256: 4, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: len(packed)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, value) for tag, value in tags.items())
    head = {"<": b"II", ">": b"MM"}[order] + struct.pack(f"{order}HI", 42, 8 + len(packed))
    data = head + packed + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)
    assert pixels(data)[0, :, 0].tolist() == [0, 128, 255, 64]


def test_twelve_bits_in_sixteen_are_scaled_by_the_stated_maximum():
    data = saved(np.array([[0, 2048, 4095]], np.uint16), "TIFF", tiffinfo={281: 4095})
    assert pixels(data)[0, :, 0].tolist() == [0, 128, 255]
