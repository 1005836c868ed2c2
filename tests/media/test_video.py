import io
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest

from engine import InvalidRequest
from engine.media import limits
from engine.media.lease import Lease
from engine.media.timeline import Pace
from engine.media.visuals import open_visual
from tests.media.decoded import SAME_SIZE, frames
from tests.media.makers import STORED, animation, number_of, numbered, picture, recording, tones, video
from tests.support.paths import MEDIA_FILES
from tests.support.waiting import eventually


def state_five_minutes(stream):
    """As ffmpeg does when it converts to a pipe: the length is its input's, and no index is written."""
    stream.container.metadata["DURATION"] = "00:05:00"
    stream.codec_context.gop_size = 12


KINDS = {
    "mp4": {},
    "mov with HEVC": {"format": "mov", "codec": "libx265"},
    "mkv": {"format": "matroska"},
    "webm": {"format": "webm", "codec": "libvpx-vp9"},
    "webm from a pipe": {"format": "webm", "codec": "libvpx", "pipe": True},
    "mkv from a pipe": {"format": "matroska", "pipe": True},
    "mkv with a duration and no index": {"format": "matroska", "pipe": True, "tune": state_five_minutes},
    "mp4 from a pipe": {"pipe": True, "movflags": "frag_keyframe+empty_moov"},
    "mpegts": {"format": "mpegts"},
    "avi": {"format": "avi", "codec": "mpeg4"},
}


def keyframes_every(count):
    return lambda stream: setattr(stream.codec_context, "gop_size", count)


def shown(taken):
    return [(round(frame.seconds, 2), number_of(frame.image)) for frame in taken]


@pytest.mark.parametrize("kind", KINDS)
def test_a_short_video_gives_a_frame_a_second(kind):
    data = video(numbered(50), 10, **{"tune": keyframes_every(16)} | KINDS[kind])
    assert shown(frames(data)) == [(second, 10 * second) for second in range(5)]


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_video_is_covered_from_end_to_end_with_true_times(kind):
    taken = frames(video(numbered(600), 2, **{"tune": keyframes_every(12)} | KINDS[kind]))
    times = [frame.seconds for frame in taken]
    assert len(taken) == 32 and times[0] == 0 and times[-1] >= 298
    assert min(np.diff(times)) > 0 and max(np.diff(times)) < 2 * 300 / 31
    assert [number_of(frame.image) for frame in taken] == [round(2 * time) for time in times]


@pytest.mark.parametrize("kind", ["mp4", "mkv", "webm from a pipe"])
def test_a_long_video_with_one_keyframe(kind, monkeypatch):
    def tune(stream):
        stream.codec_context.gop_size = 1000
        stream.codec_context.options["sc_threshold"] = "0"

    data = video(numbered(400), 2, tune=tune, **KINDS[kind])
    taken = frames(data)
    assert len(taken) == 32 and all(number_of(frame.image) == round(2 * frame.seconds) for frame in taken)
    monkeypatch.setattr(limits, "DECODED_PIXELS", 64 * 32 * 100)
    with pytest.raises(InvalidRequest, match="keyframes are so far apart"):
        frames(data)


def test_a_thread_that_has_decoded_a_video_keeps_no_threads_of_ffmpegs():
    data = video(numbered(10), 10)

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(threads).result()
        assert pool.submit(frames, data).result()
        eventually(lambda: threads() <= before, 10)


def test_most_of_a_long_file_is_never_read():
    class Counted(io.BytesIO):
        count = 0

        def read(self, size=-1):
            data = super().read(size)
            self.count += len(data)
            return data

    rng = np.random.default_rng(0)
    data = video([rng.integers(0, 256, (64, 64, 3), np.uint8)] * 4000, 1, codec="mpeg4", tune=keyframes_every(1))
    file = Counted(data)
    with open_visual(file, Pace(None, 4), Lease()) as seen:
        assert len(list(seen.video.frames(SAME_SIZE))) == 4
    assert file.count < len(data) / 3


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_screen_capture_shows_the_frame_that_stayed_on_screen(format):
    times = [0, 0.1, 0.2, 0.3, 15, 15.1, 19.2]
    taken = frames(video(numbered(7), 10, format, times=times))
    assert shown(taken) == [(0, 0), (0.3, 3), (15, 4), (15.1, 5), (19.2, 6)]


def test_times_count_from_the_first_frame():
    assert shown(frames(video(numbered(3), 1, "matroska", times=[7, 8, 9]))) == [(0, 0), (1, 1), (2, 2)]


def test_ntsc_frames_fall_just_after_each_second():
    taken = frames(video(numbered(100), Fraction(30000, 1001)))
    assert [(int(frame.seconds), number_of(frame.image)) for frame in taken] == [(0, 0), (1, 30), (2, 60), (3, 90)]


@pytest.mark.parametrize(
    ("fps", "most", "numbers"),
    [(2, 32, list(range(0, 40, 5))), (0.5, 32, [0, 20]), (None, 2, [0, 30]), (60, 256, list(range(40))), (1, 1, [0])],
)
def test_the_rate_and_the_limit(fps, most, numbers):
    assert [number for _, number in shown(frames(video(numbered(40), 10), fps, most))] == numbers


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "AVIF"])
def test_animations_are_videos(format):
    data = animation(numbered(4), format, [500, 500, 2000, 1000])
    assert shown(frames(data)) == [(0, 0), (1, 2), (3, 3)]


def test_a_brief_animation_still_shows_a_change():
    assert shown(frames(animation(numbered(2), "GIF", 200))) == [(0, 0), (0.2, 1)]


def test_a_transparent_gif_is_on_white():
    ink = np.zeros((2, 16, 16, 4), np.uint8)
    ink[0, :4, :, 3] = ink[1, :8, :, 3] = 255
    first, second = (np.asarray(frame.image) for frame in frames(animation(ink, "GIF", 1000)))
    assert (first[:4] == 0).all() and (first[4:] == 255).all()
    assert (second[:8] == 0).all() and (second[8:] == 255).all()


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirror", [False, True])
def test_frames_are_upright(degrees, mirror):
    scene = picture("red", "top")
    scene[:, :32] = 255
    # A player turns the stored frame counterclockwise by `degrees`, and then mirrors it.
    stored = np.rot90(STORED[2](scene) if mirror else scene, -degrees // 90)
    data = video([stored], tune=lambda stream: stream.set_display_rotation(degrees, hflip=mirror))
    assert np.abs(np.asarray(frames(data)[0].image, int) - scene).mean() < 4


@pytest.mark.parametrize(("luma", "span"), [(63, 1), (54, 2)])
def test_the_stated_color_matrix_and_range_are_used(luma, span):
    """Pure red according to BT.709, in video range and in full range."""
    planes = np.concatenate(
        [np.full((32, 32), luma), *(np.full((8, 32), c) for c in [(102, 240), (99, 255)][span - 1])]
    )
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 1, {"qp": "0"}, width=32, height=32)
        frame = av.VideoFrame.from_ndarray(planes.astype(np.uint8), "yuv420p")
        frame.colorspace = stream.codec_context.colorspace = 1
        frame.color_range = stream.codec_context.color_range = span
        container.mux(stream.encode(frame) + stream.encode(None))
    assert np.abs(np.asarray(frames(file.getvalue())[0].image, int) - (255, 0, 0)).max() <= 3


def test_pq_gives_back_the_color_that_it_was_made_from():
    (frame,) = frames((MEDIA_FILES / "pq-blue.mp4").read_bytes())
    assert np.abs(np.asarray(frame.image, int) - (60, 140, 200)).max() <= 3


@pytest.mark.parametrize(("transfer", "gray", "white"), [(16, 0.38, 0.58), (18, 0.38, 0.75)], ids=["PQ", "HLG"])
def test_hdr_levels(transfer, gray, white):
    """ITU-R BT.2408 gives the signals of a gray card, at 26 nits, and of white, at 203."""
    luma = np.repeat(64 + 876 * np.array([0, gray, white, 1]), 16)
    planes = np.concatenate([np.tile(luma, (32, 1)), np.full((16, 64), 512)]).round().astype(np.uint16)
    with av.open(file := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream("libx264", 1, {"qp": "0"}, width=64, height=32, pix_fmt="yuv420p10le")
        frame = av.VideoFrame(64, 32, "yuv420p10le")
        for plane, values in zip(frame.planes, (planes[:32], planes[32:40], planes[40:]), strict=True):
            plane.update(values)
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9
        stream.set_display_rotation(-90)
        container.mux(stream.encode(frame) + stream.encode(None))
    black, card, paper, sun = np.asarray(frames(file.getvalue())[0].image, int)[8::16, 16]
    assert black.max() == 0 and np.abs(card - 255 * (26 / 203) ** (1 / 2.4)).max() <= 3
    assert 240 <= paper.min() <= paper.max() < sun.min()


def test_wide_pixels_are_made_square():
    data = video([picture()], tune=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", Fraction(2)))
    assert frames(data)[0].image.size == (256, 96)


def test_a_trimmed_video_starts_at_its_trim():
    """Cutting without re-encoding keeps the frames back to a keyframe, and an edit list hides them."""
    file = io.BytesIO()
    with av.open(io.BytesIO(video(numbered(40), 10))) as source, av.open(file, "w", "mp4") as trimmed:
        stream = trimmed.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                shift = round(Fraction(15, 10) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts - shift, packet.dts - shift, stream
                trimmed.mux(packet)
    assert shown(frames(file.getvalue())) == [(0, 15), (1, 25), (2, 35)]


def test_a_recording_is_not_a_video():
    with pytest.raises(InvalidRequest, match="send it as audio"):
        frames(recording(tones(300), 16000, "ipod", "aac"))


def test_too_long_a_video_is_refused():
    with pytest.raises(InvalidRequest, match="6 hours"):
        frames(video(numbered(2), 1, "matroska", times=[0, 7 * 3600]))
