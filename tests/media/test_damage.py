"""Whatever is wrong with a file, the error is the caller's."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import InvalidRequest
from tests.media import decoded
from tests.media.makers import animation, noise, recording, saved, tones, uri, video, wav

SCENE, SOUND = noise(64, 48), tones(300, 900, seconds=0.4, rate=48000)
SCENES = [noise(32, 32, seed) for seed in range(6)]
FILES = {
    **{
        name: ("image", functools.partial(saved, SCENE, name))
        for name in ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC")
    },
    "wav": ("audio", lambda: wav(SOUND, 48000)),
    "flac": ("audio", lambda: wav(SOUND, 48000, format="FLAC")),
    "mp3": ("audio", lambda: recording(SOUND, 48000, "mp3", "libmp3lame")),
    "ogg": ("audio", lambda: recording(SOUND, 48000, "ogg", "libopus")),
    "m4a": ("audio", lambda: recording(SOUND, 48000, "ipod", "aac")),
    "weba": ("audio", lambda: recording(SOUND, 48000, "webm", "libopus")),
    "mp4": ("video", lambda: video(SCENES, 2, sound=SOUND)),
    "mkv": ("video", lambda: video(SCENES, 2, "matroska")),
    "webm": ("video", lambda: video(SCENES, 2, "webm", "libvpx", sound=SOUND)),
    "animated GIF": ("video", lambda: animation(SCENES, "GIF", 500)),
    "animated WebP": ("video", lambda: animation(SCENES, "WEBP", 500)),
}
READERS = {"image": decoded.pixels, "audio": decoded.samples, "video": decoded.frames}


@functools.cache
def whole(name):
    return FILES[name][1]()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", FILES)
def test_a_truncated_file_is_never_taken_for_a_whole_one(name):
    read, data = READERS[FILES[name][0]], whole(name)
    assert len(read(data))
    for share in np.linspace(0.03, 0.95, 24):
        with pytest.raises(InvalidRequest):
            read(data[: int(len(data) * share)])
            pytest.fail(f"{share:.0%} of it passed")


def test_an_mp3_that_lacks_a_hundredth_is_cut():
    data = recording(tones(300, seconds=60, rate=8000), 8000, "mp3", "libmp3lame")
    assert len(decoded.samples(data)) == 60 * 16000
    with pytest.raises(InvalidRequest, match="truncated"):
        decoded.samples(data[: len(data) * 99 // 100])


def test_an_mp3_cut_anywhere_in_its_first_frames():
    data = whole("mp3")
    for end in range(1, data.index(b"Info") + 400):
        with pytest.raises(InvalidRequest):
            decoded.samples(data[:end])
            pytest.fail(f"{end} bytes passed")


@pytest.mark.parametrize(
    ("format", "codec", "options"),
    [
        ("wav", "pcm_s16le", {"rf64": "always"}),
        ("w64", "pcm_s16le", {}),
        ("caf", "pcm_s16be", {}),
        ("au", "pcm_s16be", {}),
        ("flv", "aac", {}),
        ("asf", "pcm_s16le", {}),
    ],
)
def test_rarer_formats_that_state_a_length(format, codec, options):
    data = recording(tones(300, seconds=10), 16000, format, codec, options=options)
    assert len(decoded.samples(data)) >= 10 * 16000
    with pytest.raises(InvalidRequest, match="truncated"):
        decoded.samples(data[: len(data) * 3 // 4])


@st.composite
def damaged(draw):
    name = draw(st.sampled_from(list(FILES)))
    data = bytearray(whole(name))
    places = st.integers(0, 200) | st.integers(0, len(data) - 1) | st.integers(max(0, len(data) - 900), len(data) - 1)
    for at in draw(st.lists(places, min_size=1, max_size=5)):
        patch = draw(st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 4, bytes(4), b"\x7f\xff\xff\xff"]))
        data[at : at + draw(st.sampled_from([len(patch), len(patch), 0, 50]))] = patch
    return FILES[name][0], bytes(data)


@settings(max_examples=120)
@given(damaged())
@pytest.mark.slow
def test_a_damaged_file_is_answered_or_refused_by_name(server, file):
    kind, data = file
    content = [{"type": "text", "text": "What is this?"}, {"type": kind, kind: uri(data)}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "visual_token_budget": 70}
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code in (200, 400), response.text
    if response.status_code == 400:
        assert "messages[0].content[1]" in response.json()["error"]["message"]


@pytest.mark.parametrize("kind", ["audio", "video"])
@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile 'clip.ts'\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\nfile:clip.ts\n#EXT-X-ENDLIST\n",
    ],
    ids=["concat", "hls"],
)
def test_a_playlist_cannot_name_another_file(kind, playlist, tmp_path, monkeypatch):
    (tmp_path / "clip.ts").write_bytes(clip := video(SCENES, 2, "mpegts", sound=SOUND))
    monkeypatch.chdir(tmp_path)
    assert len(READERS[kind](clip))
    with pytest.raises(InvalidRequest, match="in a known format"):
        READERS[kind](playlist.encode())
