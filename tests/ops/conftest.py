import contextlib
import logging
import os
import shutil
import socket
import threading
import time

import pytest
import uvicorn

from app import create_app
from app.settings import Settings
from tests.support.paths import POCKET
from tests.support.skips import need


@pytest.fixture
def clean_folder(tmp_path, monkeypatch):
    """An empty working folder, and none of our variables in the environment."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("GEMMA_")] + ["HF_TOKEN", "ACCESS_TOKEN"]:
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def host(pocket):
    """Serves the shared engine with other settings, on a thread, and gives the URL. A process would take seconds."""

    def start(**settings):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(create_app(Settings(**settings), pocket), log_config=None))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(scope="module")
def microphone(tmp_path_factory):
    """A WAV file, which the browser plays over and over to a page that opens the microphone."""
    path = tmp_path_factory.mktemp("microphone") / "sound.wav"
    path.write_bytes((POCKET / "media" / "middle.wav").read_bytes())
    return path


# Not for the session: Playwright keeps an event loop running on this thread, which would break asyncio.run elsewhere.
@pytest.fixture(scope="module")
def browser(microphone):
    names = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
    program = next(filter(None, map(shutil.which, names)), None)
    need(program, "chromium, or Chrome")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=8_000)
    arguments = [
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone}",
        "--no-proxy-server",
        "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Nothing leaves loopback.
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def page(browser):
    """A tab with empty storage. An uncaught error or a breach of the content security policy fails the test."""
    faults = []
    with browser.new_context() as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield context.new_page()
    assert not faults


@pytest.fixture
def logged(caplog, monkeypatch):
    """A function that gives the app's log lines so far."""
    logger = logging.getLogger("app")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "app")
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("app.")]
