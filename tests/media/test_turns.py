"""Large pictures are decoded one at a time, so that many at once cost about the memory of one."""

import io
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from engine import InvalidRequest
from engine.media import Pace, limits, open_visual
from tests.media.decoded import frames
from tests.media.makers import animation, noise, picture, saved, video

SMALL, LARGE = (64, 48), (128, 96)
KINDS = {
    "still": lambda size: saved(picture(size=size)),
    "animation": lambda size: animation([picture(size=size), picture("blue", size=size)], "PNG", 1000),
    "video": lambda size: video([picture(size=size)] * 2),
}


@pytest.fixture
def other(monkeypatch):
    """Another request's thread."""
    monkeypatch.setattr(limits, "SIDE_BY_SIDE_PIXELS", SMALL[0] * SMALL[1])
    with ThreadPoolExecutor(1) as pool:
        yield pool


def opened(kind):
    return open_visual(io.BytesIO(KINDS[kind](LARGE)), Pace(None, 32))


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_file_waits_for_another_and_a_small_one_does_not(other, kind):
    with opened(kind):
        assert other.submit(frames, KINDS[kind](SMALL)).result(30)[0].image.size == SMALL
        waiting = other.submit(frames, KINDS[kind](LARGE))
        assert not wait([waiting], 0.3).done
    assert waiting.result(30)[0].image.size == LARGE


def test_a_large_still_does_not_wait_for_a_video(other):
    with opened("video"):
        assert other.submit(frames, KINDS["still"](LARGE)).result(30)[0].image.size == LARGE


def test_a_damaged_file_gives_up_its_turn(other):
    whole = saved(noise(*LARGE))
    with pytest.raises(InvalidRequest, match="truncated"):
        frames(whole[: len(whole) // 2])
    assert other.submit(frames, whole).result(30)[0].image.size == LARGE
