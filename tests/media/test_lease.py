"""What requests may spend on media: memory, turns, and nothing once the caller has left."""

import asyncio
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from engine import Chat, InvalidRequest, Media, MediaOptions, Message, Request, Sampling
from engine.media import limits
from engine.media import video as video_module
from engine.media.audio import open_sound
from engine.media.containers import open_container
from engine.media.coverage import Coverage
from engine.media.lease import Abandoned, Lease, MediaBudget
from engine.media.timeline import Pace
from engine.media.visuals import open_visual
from engine.models.gemma4.vision import Vision
from tests.media.decoded import SAME_SIZE, frames
from tests.media.makers import animation, noise, numbered, picture, saved, tones, video, wav
from tests.support.waiting import eventually

SMALL, LARGE = (64, 48), (128, 96)
KINDS = {
    "still": lambda size: saved(picture(size=size)),
    "animation": lambda size: animation([picture(size=size), picture("blue", size=size)], "PNG", 1000),
    "video": lambda size: video([picture(size=size)] * 2),
}


@pytest.fixture
def other(monkeypatch):
    """Other requests' threads."""
    monkeypatch.setattr(limits, "SIDE_BY_SIDE_PIXELS", SMALL[0] * SMALL[1])
    pool = ThreadPoolExecutor(4)
    yield pool
    pool.shutdown(wait=False)


def waits(future):
    return not wait([future], 0.2).done


@pytest.mark.parametrize("kind", KINDS)
def test_a_large_file_waits_for_another_of_its_kind_only(other, kind):
    budget = MediaBudget(1)
    own, foreign = ("large image", "large video") if kind == "still" else ("large video", "large image")

    def decode(size):
        return other.submit(frames, KINDS[kind](size), lease=budget.lease())

    with budget.lease().turn(own):
        assert decode(SMALL).result(30)[0].image.size == SMALL
        waiting = decode(LARGE)
        assert waits(waiting)
    with budget.lease().turn(foreign):
        assert waiting.result(30)[0].image.size == LARGE


def test_a_large_picture_is_closed_before_the_next_one_is_decoded(other):
    budget = MediaBudget(1)
    with open_visual(io.BytesIO(KINDS["still"](LARGE)), Pace(None, 1), budget.lease()) as first:
        first.render(SAME_SIZE)
        assert waits(second := other.submit(frames, KINDS["still"](LARGE), lease=budget.lease()))
    assert second.result(30)
    with pytest.raises(ValueError, match="closed"):
        first.image.load()


def test_a_damaged_file_gives_up_its_turn(other):
    whole, budget = saved(noise(*LARGE)), MediaBudget(1)
    with pytest.raises(InvalidRequest, match="truncated"):
        frames(whole[: len(whole) // 2], lease=budget.lease())
    assert other.submit(frames, whole, lease=budget.lease()).result(30)[0].image.size == LARGE


def test_one_request_goes_past_the_budget_and_the_others_wait_in_order(other):
    budget = MediaBudget(100)
    first, second, third, fourth = (budget.lease() for _ in range(4))
    first.take(50)
    second.take(50)
    first.take(500)  # Were it to wait, so would the second, and neither would end.
    second_more = other.submit(second.take, 60)
    assert waits(second_more)
    third_more = other.submit(third.take, 200)
    assert waits(third_more)
    fourth.take(50)  # A small one still fits.
    with second.turn("large video"), first.turn("large video"):
        pass
    first.release()
    second_more.result(30)
    assert waits(third_more)
    third.release()
    assert isinstance(third_more.exception(30), Abandoned)
    assert budget.used == 160


@pytest.mark.parametrize("kind", [*KINDS, "WAV", "FLAC"])
def test_no_decoder_goes_on_once_its_caller_has_left(kind):
    lease = Lease()
    with pytest.raises(Abandoned):
        if kind in KINDS:
            with open_visual(io.BytesIO(KINDS[kind](SMALL)), Pace(None, 32), lease) as seen:
                lease.release()
                seen.render(SAME_SIZE) if kind == "still" else list(seen.video.frames(SAME_SIZE))
        else:
            with open_sound(io.BytesIO(wav(tones(300), format=kind)), 16000, lease) as sound:
                lease.release()
                list(sound)


def test_the_search_for_a_second_file_stops_once_its_caller_has_left():
    data, lease = video(numbered(2), format="flv"), Lease()
    lease.release()
    with open_container(file := io.BytesIO(data), len(data), "a video") as container, pytest.raises(Abandoned):
        Coverage(file, len(data), container, lease).check_joins()


def watching(data, **options):
    chat = Chat((Message("user", (Media("video", data), "What colors are these?")),))
    return Request(chat, Sampling(temperature=0, max_tokens=4), media=MediaOptions(**options))


def test_the_real_engine_stops_decoding_for_a_caller_that_leaves(pocket, monkeypatch):
    begun, left, rendered = threading.Event(), threading.Event(), []
    render = video_module._render

    def held_up(*arguments):
        rendered.append(1)
        begun.set()
        left.wait(30)
        return render(*arguments)

    async def leave():
        submitting = asyncio.ensure_future(pocket.asubmit(watching(video(numbered(20)))))
        await asyncio.to_thread(begun.wait, 30)
        submitting.cancel()
        await asyncio.wait([submitting])
        left.set()

    monkeypatch.setattr(video_module, "_render", held_up)
    monkeypatch.setattr("engine.media.lease.Lease.take", lambda *_: None)  # The decoder itself must notice.
    monkeypatch.setattr("engine.media.lease.Lease.on_release", lambda *_: None)
    asyncio.run(leave())
    eventually(lambda: not pocket.stats().waiting)
    assert len(rendered) < 5


def test_requests_that_each_outweigh_the_budget_all_end_and_free_each_frame_once_encoded(pocket, monkeypatch):
    budget, pictures, most_alive, encode = pocket._media_budget, [], [], Vision.encode

    def counting(self, patches, image, tokens):
        assert not any(picture() for picture in pictures)
        pictures.append(weakref.ref(image))
        most_alive.append(budget.used / (image.width * image.height * 4))
        return encode(self, patches, image, tokens)

    monkeypatch.setattr(budget, "limit", 1_500_000)  # Two frames.
    monkeypatch.setattr(Vision, "encode", counting)
    requests = [watching(video([noise(32, 32, 100 + 4 * n + k) for k in range(4)])) for n in range(5)]
    with ThreadPoolExecutor(5) as pool:
        replies = list(pool.map(lambda request: pocket.submit(request).result(), requests))
    assert len(replies) == 5 and len(pictures) == 20
    assert 4 <= max(most_alive) < 4 + 3
    eventually(lambda: budget.used == 0)
