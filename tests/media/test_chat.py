"""Media through the running server. The pocket model's answer changes with a wrong rotation, rate or channel."""

import base64
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, HTTPServer

import av
import numpy as np
import pytest

from engine import Chat, Media, Message
from engine.media import limits
from tests.media import makers
from tests.media.makers import HIGH, LOW, MIDDLE, STORED, picture, recording, saved, tones, uri, video, wav
from tests.support.paths import MEDIA_FILES, POCKET
from tests.support.server import free_port, serve

pytestmark = pytest.mark.slow
COLOR, BAND, COLORS = "What color is this?", "Where is the black band?", "What colors are these?"
HEAR = "What do you hear?"
OMIT = "Set use_audio_in_video to false"
RED_THEN_BLUE = [picture("red")] * 2 + [picture("blue")] * 2


def part(kind, source):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": uri(source) if isinstance(source, bytes) else source}}


def turn(question, *parts):
    return {"role": "user", "content": [*parts, {"type": "text", "text": question}]}


def post(server, *messages, **fields):
    body = {"messages": messages, "temperature": 0, "max_tokens": 8} | fields
    return server.http.post("/v1/chat/completions", json=body)


def ask(server, question, *parts, **fields):
    response = post(server, turn(question, *parts), **fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["message"]["content"]


def prompt(server, *messages, **fields):
    """The prompt's text, with each run of placeholders as it is."""
    response = server.http.post("/tokenize", json={"messages": messages} | fields)
    assert response.status_code == 200, response.text
    return server.http.post("/detokenize", json={"tokens": response.json()["tokens"]}).json()["prompt"]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    return response.json()["error"]["message"]


@pytest.fixture(scope="module")
def local(tmp_path_factory, cache_dir):
    """A server that may read a folder and loopback URLs, and that does not hear."""
    folder = tmp_path_factory.mktemp("media")
    settings = {"GEMMA_ALLOW_PRIVATE_URLS": "true", "GEMMA_ENABLE_AUDIO": "false"}
    with serve(GEMMA_MEDIA_DIR=folder, GEMMA_CACHE_DIR=cache_dir, **settings) as running:
        running.folder = folder
        yield running


@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_in_any_orientation(server, orientation):
    for side in ("top", "left"):
        photo = makers.oriented(picture("green", side), orientation, "JPEG")
        assert ask(server, BAND, part("image", photo), visual_token_budget=70) == side


def test_transparency_is_white(server):
    ink = np.zeros((96, 128, 4), np.uint8)
    ink[:24, :, 3] = 255
    assert [ask(server, question, part("image", saved(ink))) for question in (COLOR, BAND)] == ["white", "top"]


@pytest.mark.parametrize("format", ["HEIC", "AVIF", "WEBP", "TIFF", "GIF", "BMP"])
def test_formats_are_told_from_the_bytes(server, format):
    assert ask(server, COLOR, part("image", uri(saved(picture("blue"), format), "image/png"))) == "blue"


def test_all_five_budgets(server):
    image = part("image", saved(picture(size=(64, 64))))
    counts = [
        prompt(server, turn(COLOR, image), mm_processor_kwargs={"max_soft_tokens": budget}).count("<|image|>")
        for budget in (70, 140, 280, 560, 1120)
    ]
    assert counts == [8**2, 11**2, 16**2, 23**2, 33**2]
    assert post(server, turn(COLOR, image), visual_token_budget=1120, max_tokens=1).status_code == 200
    assert "70, 140, 280, 560 or 1120" in refusal(post(server, turn(COLOR, image), visual_token_budget=100))


def test_every_spelling_of_a_part(server):
    files = {
        "image": (saved(picture(), "JPEG"), COLOR, "red"),
        "audio": (wav(tones(HIGH)), HEAR, "high"),
        "video": (video(RED_THEN_BLUE), COLORS, "red then blue"),
    }
    for kind, (data, question, answer) in files.items():
        bare = base64.b64encode(data).decode()
        spellings = [{"type": f"{kind}_url", f"{kind}_url": bare}, {"type": kind, kind: bare}]
        spellings += [{"type": kind, "url": uri(data)}, {"type": kind, f"{kind}_url": uri(data)}]
        if kind != "image":
            payloads = {"data": bare, "format": "mp3"}, {"url": uri(data)}
            spellings += [{"type": f"input_{kind}", f"input_{kind}": payload} for payload in payloads]
        assert [ask(server, question, spelling) for spelling in spellings] == [answer] * len(spellings)


def test_mixed_media_in_any_turn_and_in_a_tools_result(server):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        turn(HEAR, part("audio", wav(tones(LOW))), part("image", saved(picture()))),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [part("video", video([picture()] * 2))]},
        {"role": "assistant", "content": "Done."},
        turn(HEAR, part("audio", wav(tones(HIGH, seconds=2)))),
    ]
    text = prompt(server, *messages)
    assert [text.count(f"<|{kind}|>") for kind in ("audio", "image", "video")] == [25 + 50, 266, 2 * 63]
    assert post(server, *messages).status_code == 200


def test_a_url_whose_content_changes(local):
    colors = iter(["red", "blue", "red"])

    class Camera(BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + saved(picture(next(colors))))

    with HTTPServer(("127.0.0.1", 0), Camera) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/latest.png"
        answers = [ask(local, COLOR, part("image", url)) for _ in range(3)]
        site.shutdown()
    assert answers == ["red", "blue", "red"]


def test_paths_and_private_urls_need_their_settings(server, local):
    path = local.folder / "photo.png"
    path.write_bytes(saved(picture("green")))
    assert [ask(local, COLOR, part("image", name)) for name in ("photo.png", path.as_uri())] == ["green"] * 2
    assert "GEMMA_MEDIA_DIR" in refusal(post(server, turn(COLOR, part("image", str(path)))))
    dead = turn(COLOR, part("image", f"http://127.0.0.1:{free_port()}/photo.png"))
    assert "GEMMA_ALLOW_PRIVATE_URLS" in refusal(post(server, dead))
    assert "content[0]: cannot fetch" in refusal(post(local, dead))


@pytest.mark.parametrize(
    ("format", "codec", "rate", "layout", "pipe"),
    [
        ("mp3", "libmp3lame", 44100, "stereo", False),
        ("webm", "libopus", 48000, "mono", True),
        ("ipod", "aac", 44100, "stereo", False),  # Its index comes last.
        ("wav", "pcm_s24le", 48000, "stereo", False),
        ("flac", "flac", 8000, "mono", False),
        ("ogg", "libopus", 48000, "stereo", False),
    ],
)
def test_any_recording_gives_the_same_words(server, format, codec, rate, layout, pipe):
    data = recording(tones(LOW, HIGH, rate=rate), rate, format, codec, layout, pipe)
    assert ask(server, HEAR, part("audio", uri(data, "audio/wav"))) == "low high"


def test_long_audio_is_split_and_none_of_it_is_lost(server):
    def heard(pitch):
        sound = tones(0, seconds=45)
        sound[40 * 16000 : 42 * 16000] = tones(pitch, seconds=2)
        return turn(HEAR, part("audio", wav(sound)))

    text = prompt(server, heard(LOW))
    assert text.count("<|audio>") == 2 and text.count("<|audio|>") in (45 * 25, 45 * 25 + 1)
    low, high = (post(server, heard(pitch), logprobs=True).json()["choices"][0]["logprobs"] for pitch in (LOW, HIGH))
    assert low != high


def test_clips_of_any_lengths_together_and_a_bad_one_beside_them(server):
    def send(seconds):
        other = wav(tones(HIGH, seconds=4.3)) if seconds else b"no sound here"
        clips = part("audio", wav(tones(MIDDLE, seconds=seconds or 1))), part("audio", other)
        return post(server, turn(HEAR, *clips), max_tokens=1).status_code

    lengths = [1.01, 0.005, 0.011, 0, 1.0, 1.02, 1.03, 1.04, 1.05, 29.99, 30.01]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send, lengths)) == [200 if seconds else 400 for seconds in lengths]


def test_the_reference_video_id_for_id(server, pocket, reference):
    case = reference["video, a frame a second"]
    names = case["messages"][0]["content"][0]["frames"]
    # The pictures differ in shape, so the PNG files themselves become the frames of a video that changes size.
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream = container.add_stream("png", 1, pix_fmt="rgb24")
        for second, name in enumerate(names):
            packet = av.Packet((POCKET / "media" / name).read_bytes())
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1), True
            packet.pts, packet.dts, packet.duration = second, second, 1
            container.mux(packet)
    data = file.getvalue()
    assert pocket.tokenize(Chat((Message("user", (Media("video", data), COLORS)),))) == case["prompt_ids"]
    reply = post(server, turn(COLORS, part("video", data)), logprobs=True).json()
    assert reply["usage"]["prompt_tokens"] == len(case["prompt_ids"])
    assert reply["usage"]["completion_tokens"] == len(case["reply_ids"])
    assert reply["choices"][0]["message"]["content"] + "<turn|>" == case["reply"]


@pytest.mark.parametrize("kind", ["video", "image"])
def test_videos_in_either_kind_of_part(server, kind):
    files = [
        video(RED_THEN_BLUE, 1, "mov"),
        video(RED_THEN_BLUE, 1, "matroska"),
        video(RED_THEN_BLUE, 1, "webm", "libvpx", pipe=True),
        makers.animation(RED_THEN_BLUE, "GIF", 1000),
    ]
    assert [ask(server, COLORS, part(kind, data)) for data in files] == ["red then blue"] * 4


def test_labels_are_the_frames_own_times(server):
    def labels(data, **fields):
        text = prompt(server, turn(COLORS, part("video", data)), **fields)
        return [piece[-6:-1] for piece in text.split("<|image>")[:-1]]

    steady = video([picture("blue")] * 75 + [picture("red")] * 25, 5)
    assert labels(steady) == [f"00:{second:02d}" for second in range(20)]
    assert labels(steady, video_fps=0.25) == ["00:00", "00:04", "00:08", "00:12", "00:16"]
    assert labels(steady, video_max_frames=2) == ["00:00", "00:19"]
    assert ask(server, COLORS, part("video", steady), video_max_frames=4) == "blue then red"
    varying = video([picture("blue")] * 2 + [picture("red")] * 2, 5, times=[0, 2, 15, 79])
    assert labels(varying) == ["00:00", "00:02", "00:15", "01:19"]
    for field, value in (("video_fps", 0), ("video_fps", 1000), ("video_max_frames", 0), ("video_max_frames", 999)):
        assert field in refusal(post(server, turn(COLORS, part("video", steady)), **{field: value}))


def test_a_rate_that_is_asked_for_is_kept_or_refused(server):
    message = turn(COLORS, part("video", video([picture()] * 50, 5)))
    assert prompt(server, message, video_fps=4).count("<|image>") == 40
    assert prompt(server, message, video_fps=4, video_max_frames=6).count("<|image>") == 6
    assert "300 frames; the limit is 256. Lower video_fps" in refusal(post(server, message, video_fps=30))


def test_hdr_red_is_red(server):
    assert ask(server, COLOR, part("video", (MEDIA_FILES / "hdr-red.mp4").read_bytes())) == "red"


@pytest.mark.parametrize(("wanted", "tokens"), [(None, 61 * 25), (True, 61 * 25), (False, 0)])
def test_a_soundtrack_that_fits_is_heard(server, wanted, tokens):
    message = turn(HEAR, part("video", (MEDIA_FILES / "61-seconds.mp4").read_bytes()))
    assert prompt(server, message, use_audio_in_video=wanted).count("<|audio|>") == pytest.approx(tokens, abs=2)


@pytest.mark.parametrize(("seconds", "words"), [(200, 0), (140, 700)], ids=["alone", "beside the text"])
def test_a_soundtrack_that_does_not_fit_is_refused_with_the_field_that_leaves_it_out(server, seconds, words):
    data = video([picture()], format="matroska", sound=tones(LOW, seconds=seconds, rate=8000), rate=8000)
    message = turn(" red" * words, part("video", data))
    assert OMIT in refusal(post(server, message))
    assert "<|audio" not in prompt(server, message, use_audio_in_video=False)


@pytest.mark.parametrize("seconds", [0, 1])
def test_an_empty_or_silent_soundtrack_costs_nothing(server, local, seconds):
    muted = video(RED_THEN_BLUE, 1, "webm", "libvpx", sound=np.zeros(seconds * 48000, np.float32), pipe=True)
    assert "<|audio" not in prompt(server, turn(COLORS, part("video", muted)))
    assert ask(local, COLORS, part("video", muted)) == "red then blue"


def test_a_soundtrack_in_an_unknown_codec(server):
    data = video(RED_THEN_BLUE, format="matroska", sound=tones(LOW, rate=48000)).replace(b"A_AAC", b"A_XYZ")
    message = refusal(post(server, turn(COLORS, part("video", data))))
    assert "codec is not supported" in message and OMIT in message
    assert ask(server, COLORS, part("video", data), use_audio_in_video=False) == "red then blue"


def test_a_soundtrack_when_audio_is_off(local):
    clip = part("video", video(RED_THEN_BLUE, sound=tones(LOW, rate=48000)))
    message = refusal(post(local, turn(COLORS, clip)))
    assert "GEMMA_ENABLE_AUDIO" in message and OMIT in message
    assert ask(local, COLORS, clip, use_audio_in_video=False) == "red then blue"
    upload = local.http.post("/v1/audio/transcriptions", files={"file": wav(tones(LOW))})
    assert "GEMMA_ENABLE_AUDIO" in refusal(upload)


@pytest.mark.parametrize(
    ("kind", "data", "why"),
    [
        ("image", b"<html>Not found</html>", "not an image or a video"),
        ("image", saved(makers.noise(64, 64), "JPEG")[:-900], "truncated"),
        ("image", wav(tones(LOW)), "send it as audio"),
        ("video", b"", "empty"),
        ("audio", b"plain words, " * 50, "not audio"),
        ("audio", video([picture()]), "no audio stream"),
        ("audio", wav(tones(LOW))[:9000], "truncated"),
        ("audio", wav(np.zeros(200 * 8000, np.int16), 8000, format="FLAC"), "/v1/audio/transcriptions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_names_its_part_and_why(server, kind, data, why):
    message = refusal(post(server, turn(COLOR, part("image", saved(picture())), part(kind, data)), stream=True))
    assert message.startswith("messages[0].content[1]") and why in message


def test_too_many_parts_are_refused_before_any_is_read(server):
    message = refusal(post(server, turn(COLOR, *[part("image", b"junk")] * (limits.PARTS + 1))))
    assert str(limits.PARTS) in message


@pytest.mark.parametrize(("format", "codec"), [("webm", "libopus"), ("mp4", "aac")])
def test_a_video_that_holds_only_sound_is_heard(server, format, codec):
    memo = recording(tones(LOW, HIGH, rate=48000), 48000, format, codec)
    assert ask(server, HEAR, part("video", memo)) == "low high"
