"""The guards, the limits and interruptions, on an app in this process."""

import asyncio
import base64
import contextlib
import gc
import weakref
from dataclasses import replace
from itertools import takewhile

import pytest
from fastapi.testclient import TestClient
from starlette.testclient import WebSocketDenialResponse
from starlette.websockets import WebSocketDisconnect

from app import create_app
from app.protocols.openai.realtime import conversation, routes, session
from app.settings import Settings
from tests.media.makers import HIGH, LOW
from tests.protocols.openai.realtime.talking import MANUAL, pcm, typed
from tests.support.waiting import eventually

PATH = "/v1/realtime"


@pytest.fixture(scope="module")
def client(pocket):
    with contextlib.ExitStack() as stack:
        yield lambda **settings: stack.enter_context(TestClient(create_app(Settings(**settings), pocket)))


@pytest.fixture(scope="module")
def keyless(client):
    return client(cors_origins=("http://ui.test",), max_body_mb=1)


def status(client, url=PATH, **options):
    try:
        with client.websocket_connect(url, **options) as socket:
            assert socket.receive_json()["type"] == "session.created"
            assert socket.accepted_subprotocol == ("realtime" if "subprotocols" in options else None)
    except WebSocketDenialResponse as refusal:
        assert refusal.json()["error"]["message"]
        return refusal.status_code
    return 101


def until(socket, type):
    while (event := socket.receive_json())["type"] != type:
        assert event["type"] != "error", event
    return event


def append(socket, data):
    socket.send_json({"type": "input_audio_buffer.append", "audio": base64.b64encode(data).decode()})


def test_the_key_comes_in_a_header_or_a_subprotocol(client):
    keyed, spelled = client(api_key="plum.1"), base64.urlsafe_b64encode(b"plum.1").decode()
    assert status(keyed) == status(keyed, "/health") == status(keyed, "/") == 401
    assert status(keyed, headers={"authorization": "Bearer pear"}) == 401
    assert status(keyed, subprotocols=["realtime", "openai-insecure-api-key.pear", "api-key-base64url.A"]) == 401
    assert status(keyed, headers={"authorization": "Bearer plum.1"}) == 101
    assert status(keyed, subprotocols=["openai-insecure-api-key.plum.1", "realtime"]) == 101
    assert status(keyed, subprotocols=["realtime", f"api-key-base64url.{spelled}"]) == 101


@pytest.mark.parametrize(
    ("host", "origin", "expected"),
    [
        ("localhost:8000", "http://localhost:8000", 101),
        ("localhost:8000", "http://ui.test", 101),
        ("localhost:8000", "http://localhost:3000", 403),
        ("localhost:8000", "https://other.test", 403),
        ("localhost:8000", "null", 403),
        ("rebound.test:8000", "http://rebound.test:8000", 403),
    ],
)
def test_a_foreign_page_gets_no_socket(keyless, host, origin, expected):
    assert status(keyless, f"ws://{host}{PATH}", headers={"origin": origin}) == expected


def test_sessions_are_counted(keyless, monkeypatch):
    monkeypatch.setattr(routes, "MAX_SESSIONS", 1)
    with keyless.websocket_connect(PATH):
        assert status(keyless) == 503
    assert status(keyless) == 101


def test_an_idle_session_is_told_and_closed(keyless, monkeypatch):
    monkeypatch.setattr(routes, "IDLE_SECONDS", 0.05)
    with keyless.websocket_connect(PATH) as socket:
        assert until(socket, "error")["error"]["code"] == "session_expired"
        with pytest.raises(WebSocketDisconnect):
            socket.receive_json()


def test_events_the_buffer_and_the_conversation_are_bounded(keyless, monkeypatch):
    monkeypatch.setattr(session, "MAX_AUDIO_SECONDS", 1.5)
    monkeypatch.setattr(conversation, "MAX_BYTES", 100_000)
    with keyless.websocket_connect(PATH) as socket:
        socket.send_json({"type": "session.update", "session": {"audio": MANUAL}})
        append(socket, bytes(1 << 20))
        assert "the limit is 1,048,576" in until(socket, "error")["error"]["message"]
        append(socket, pcm(LOW))
        append(socket, pcm(LOW))
        assert "at most 1.5 s" in until(socket, "error")["error"]["message"]
        socket.send_json({"type": "input_audio_buffer.commit"})
        first = until(socket, "input_audio_buffer.committed")["item_id"]
        append(socket, pcm(HIGH))
        socket.send_json({"type": "input_audio_buffer.commit"})
        assert until(socket, "conversation.item.deleted")["item_id"] == first


def test_a_full_conversation_makes_room_for_several_turns_at_once(keyless, monkeypatch):
    monkeypatch.setattr(conversation, "MAX_ITEMS", 10)
    with keyless.websocket_connect(PATH) as socket:
        for number in range(13):
            item = typed("a", "user" if number else "system", id=str(number))
            socket.send_json({"type": "conversation.item.create", "item": item})
        socket.send_json({"type": "input_audio_buffer.clear"})
        events = iter(socket.receive_json, None)
        seen = takewhile(lambda event: event["type"] != "input_audio_buffer.cleared", events)
        assert [event["item_id"] for event in seen if "item_id" in event] == ["1", "2", "3", "4"]


@pytest.mark.parametrize(
    "fields",
    [
        {"role": "user", "content": [{"type": "input_text", "text": "a", "transcript": "b" * 400_000}]},
        {"role": "user", "content": [{"type": "input_text", "text": "a"}], "name": "b" * 400_000},
        {"role": "user", "content": [{"type": "input_text", "text": ""}] * 2000},
        {"type": "function_call", "name": "b" * 400_000},
    ],
    ids=["transcript", "name", "empty parts", "a call's name"],
)
def test_an_item_counts_for_all_that_it_holds(keyless, monkeypatch, fields):
    monkeypatch.setattr(conversation, "MAX_BYTES", 1 << 20)
    with keyless.websocket_connect(PATH) as socket:
        for id in "123":
            socket.send_json({"type": "conversation.item.create", "item": {"type": "message", "id": id} | fields})
        socket.send_json({"type": "input_audio_buffer.clear"})
        seen = takewhile(lambda event: event["type"] != "input_audio_buffer.cleared", iter(socket.receive_json, None))
        assert "1" in [event.get("item_id") for event in seen]
        monkeypatch.setattr(conversation, "MAX_BYTES", 300_000)
        socket.send_json({"type": "conversation.item.create", "item": {"type": "message"} | fields})
        assert "larger than a whole conversation" in until(socket, "error")["error"]["message"]


def test_a_closed_session_is_freed_without_the_garbage_collector(keyless, monkeypatch):
    alive, measure = weakref.WeakSet(), conversation.Item.measure
    monkeypatch.setattr(conversation.Item, "measure", lambda item: alive.add(item) or measure(item))
    gc.disable()
    try:
        with keyless.websocket_connect(PATH) as socket:
            socket.send_json({"type": "session.update", "session": {"audio": {"input": {"transcription": {}}}}})
            socket.send_json({"type": "conversation.item.create", "item": typed("a", id="1")})
            socket.send_json({"type": "conversation.item.create", "item": typed("a", id="1")})
            until(socket, "error")
            append(socket, pcm(0, LOW, 0))
            until(socket, "response.done")
            socket.send_json({"type": "response.create", "response": {"max_output_tokens": 999}})
            assert len(alive) >= 3
            socket.close()
            eventually(lambda: not alive, 30)
    finally:
        gc.enable()


@pytest.mark.parametrize(("event", "answer"), [("commit", "committed"), ("clear", "cleared")])
def test_the_silence_after_a_turn_that_the_client_ended_is_no_turn(keyless, event, answer):
    with keyless.websocket_connect(PATH) as socket:
        append(socket, pcm(0, LOW))
        socket.send_json({"type": f"input_audio_buffer.{event}"})
        until(socket, f"input_audio_buffer.{answer}")
        append(socket, pcm(0))
        socket.send_json({"type": "session.update", "session": {}})
        seen = takewhile(lambda event: event["type"] != "session.updated", iter(socket.receive_json, None))
        assert not [event for event in seen if event["type"].startswith("input_audio_buffer")]


def test_a_client_that_does_not_read_is_closed(keyless, monkeypatch):
    monkeypatch.setattr(routes, "MAX_UNSENT_BYTES", 3000)
    monkeypatch.setattr(routes, "_write", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(routes, "IDLE_SECONDS", 10)
    with keyless.websocket_connect(PATH) as socket:
        socket.send_json({"type": "session.update", "session": {"instructions": "a" * 3000}})
        assert until(socket, "error")["error"]["code"] == "client_too_slow"


def test_responses_outside_the_conversation_are_counted(keyless, pocket, monkeypatch):
    monkeypatch.setattr(pocket, "asubmit", lambda _: asyncio.Event().wait())
    with keyless.websocket_connect(PATH) as socket:
        for where in ("auto", *["none"] * 5):
            socket.send_json({"type": "response.create", "response": {"conversation": where}})
        types = [socket.receive_json()["type"] for _ in range(7)]
        assert types == ["session.created", *["response.created"] * 5, "error"]


@pytest.fixture
def rambling(keyless, pocket, monkeypatch):
    """A socket whose first reply is under way and will not end by itself, and the engine's generations."""
    generations, submit = [], pocket.asubmit

    async def endless(request):
        sampling = request.sampling if generations else replace(request.sampling, ignore_eos=True)
        generations.append(await submit(replace(request, sampling=sampling)))
        return generations[-1]

    monkeypatch.setattr(pocket, "asubmit", endless)
    with keyless.websocket_connect(PATH) as socket:
        socket.send_json({"type": "session.update", "session": {"temperature": 0}})
        socket.send_json({"type": "conversation.item.create", "item": typed("Count to 50.")})
        socket.send_json({"type": "response.create"})
        until(socket, "response.output_text.delta")
        yield socket, generations


def test_a_reply_can_be_cancelled_and_keeps_what_was_said(rambling):
    socket, generations = rambling
    socket.send_json({"type": "response.create"})
    assert until(socket, "error")["error"]["code"] == "conversation_already_has_active_response"
    socket.send_json({"type": "response.cancel"})
    response = until(socket, "response.done")["response"]
    assert response["status_details"] == {"type": "cancelled", "reason": "client_cancelled"}
    (item,) = response["output"]
    assert item["status"] == "incomplete" and item["content"][0]["text"].startswith("1") and generations[0].cancelled


def test_speech_interrupts_a_reply_and_is_answered(rambling):
    socket, generations = rambling
    append(socket, pcm(HIGH))
    until(socket, "input_audio_buffer.speech_started")
    assert until(socket, "response.done")["response"]["status_details"]["reason"] == "turn_detected"
    assert generations[0].cancelled
    append(socket, pcm(0))
    until(socket, "response.output_text.delta")
    assert generations[1].prompt_tokens > generations[0].prompt_tokens + 25


def test_speech_that_may_not_interrupt_is_answered_afterwards(rambling):
    socket, generations = rambling
    patient = {"input": {"turn_detection": {"type": "server_vad", "interrupt_response": False}}}
    socket.send_json({"type": "session.update", "session": {"audio": patient}})
    append(socket, pcm(HIGH, 0))
    until(socket, "input_audio_buffer.committed")
    assert not generations[0].cancelled
    socket.send_json({"type": "response.cancel"})
    until(socket, "response.created")


def test_a_client_that_leaves_stops_its_reply(rambling, pocket):
    (socket, generations), reports = rambling, []
    pocket.observe(reports.append)
    socket.close()
    (report,) = eventually(lambda: [report for report in reports if report.id == generations[0].id])
    assert report.outcome == "abort"
