"""Slow work of one kind delays no other kind, is done once, and ends with its client."""

import asyncio
import base64
import subprocess
import sys
import threading

import psutil
import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.settings import Settings
from engine import Document, Guide, Media, Message, Request, child_process
from engine.inputs.documents import reader
from engine.media.lease import PLACES
from tests.media.makers import numbered, tones, video, wav
from tests.protocols.samples import RED
from tests.support.documents import PROSE, pdf, uri, written
from tests.support.paths import ROOT
from tests.support.waiting import eventually


def asking(part, **fields):
    return Request([Message("user", [part])], **fields)


def long_choice(number):
    return Guide("regex", f"{number}" + "a" * 2000)


# For each kind: the function that is made to hang, and a request that calls it.
SLOW = {
    "document": ("engine.child_process.run", lambda n: asking(Document(pdf(written(f"slow {n}"))))),
    "grammar": ("engine.child_process.run", lambda n: asking("Hi", guide=long_choice(n))),
    "download": ("engine.media.fetch.Fetcher.fetch", lambda n: asking(Media("image", f"http://media.test/{n}"))),
    "video": ("engine.models.gemma4.multimodal.watch", lambda n: asking(Media("video", video(numbered(2))))),
}


@pytest.mark.parametrize("kind", SLOW)
def test_slow_requests_hold_up_no_other_kind(pocket, monkeypatch, kind):
    (hanging, request), begun, go_on = SLOW[kind], [], threading.Event()
    others = ["Hi", Media("image", RED), Media("audio", wav(tones(300))), Document(RED), Document(b"A note.")]

    def hang(*_, **__):
        begun.append(1)
        go_on.wait(60)
        raise TimeoutError

    async def others_meanwhile():
        slow = [asyncio.create_task(pocket.atokenize(request(n))) for n in range(PLACES[kind] + 10)]
        await asyncio.to_thread(eventually, lambda: len(begun) >= PLACES[kind])
        for part in others:
            assert await pocket.atokenize(asking(part))
        assert len(begun) == PLACES[kind] and not any(task.done() for task in slow)
        for task in slow:
            task.cancel()
        await asyncio.to_thread(eventually, lambda: pocket.stats().waiting == PLACES[kind])  # Those in line have left.

    monkeypatch.setattr(hanging, hang)
    try:
        asyncio.run(others_meanwhile())
    finally:
        go_on.set()
    eventually(lambda: not pocket.stats().waiting)
    assert len(begun) == PLACES[kind] and not any(pocket._media_budget.queues.values())


def test_a_document_is_read_once_for_each_salt_until_the_cache_is_flushed(pocket, monkeypatch):
    runs, data = [], pdf(written("once"))

    def read(script, arguments, data, **_):
        runs.append(arguments)
        flags = '"figure": false, "essential": false, "scanned": false'
        return child_process.Exit(0, f'{{"text": "Run {len(runs)}", {flags}}}\n'.encode(), "")

    def prompt(document, **fields):
        return pocket.detokenize(pocket.tokenize(asking(document, **fields)))

    monkeypatch.setattr(child_process, "run", read)
    assert "Run 1" in prompt(Document(data, "a.pdf"))
    assert 'name="b.pdf">\nRun 1' in prompt(Document(base64.b64encode(data).decode(), "b.pdf"))
    assert "Run 2" in prompt(Document(data), cache_salt="mine")
    assert "Run 3" in prompt(Document(data, pictures=True))
    assert "Run 4" in prompt(Document(pdf(written("ONCE"))))
    pocket.flush_cache()
    assert "Run 5" in prompt(Document(data))
    pocket.flush_cache()


@pytest.fixture
def sleeper(tmp_path):
    """A script that hangs, and a function that gives its process once it does."""
    script, pid = tmp_path / "sleeper.py", tmp_path / "pid"
    script.write_text(f"import os, time\nopen({str(pid)!r}, 'w').write(str(os.getpid()))\ntime.sleep(60)")
    return script, lambda: psutil.Process(int(eventually(lambda: pid.exists() and pid.read_text())))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_reader_ends_when_its_client_leaves_the_socket(pocket, monkeypatch, sleeper):
    script, started = sleeper
    monkeypatch.setattr(reader, "_PDF_SCRIPT", script)
    monkeypatch.setattr(reader, "PAGE_SECONDS", 60)
    file = {"type": "input_file", "file_data": uri(pdf(written(PROSE)))}
    item = {"type": "message", "role": "user", "content": [file]}
    with TestClient(create_app(Settings(), pocket)) as client, client.websocket_connect("/v1/realtime") as socket:
        socket.send_json({"type": "conversation.item.create", "item": item})
        socket.send_json({"type": "response.create"})
        child = started()
        socket.close()
        eventually(lambda: has_ended(child), 30)


@pytest.mark.slow
def test_a_child_ends_when_the_server_is_killed(sleeper):
    script, started = sleeper
    program = f"import child_process; child_process.run({str(script)!r}, seconds=60)"
    with subprocess.Popen([sys.executable, "-c", program], cwd=ROOT / "engine") as server:
        child = started()
        server.kill()
    eventually(lambda: has_ended(child), 30)
