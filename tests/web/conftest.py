import json
import shutil

import pytest

from tests.media.makers import MIDDLE, tones, wav
from tests.support.skips import need
from tests.web.chatting import stored, visit
from tests.web.microphone import RIG


# Not for the session: Playwright keeps an event loop running on this thread, which would break asyncio.run elsewhere.
@pytest.fixture(scope="module")
def playwright():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=20_000)
    with sync_playwright() as running:
        yield running


@pytest.fixture(scope="module")
def browser(playwright, tmp_path_factory):
    # The first opens a tab in a third of the time.
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
    program = next(filter(None, map(shutil.which, names)), None)
    need(program, "chromium-headless-shell, chromium or Chrome")
    sound = tmp_path_factory.mktemp("microphone") / "sound.wav"
    sound.write_bytes(wav(tones(0, MIDDLE, MIDDLE, 0, seconds=0.48, rate=48_000), 48_000))
    arguments = [
        "--disable-gpu",
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={sound}%noloop",
        "--no-proxy-server",
        "--host-resolver-rules=MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",  # Nothing leaves loopback.
    ]
    return playwright.chromium.launch(executable_path=program, args=arguments)


@pytest.fixture
def page(browser):
    """A tab with empty storage. An uncaught error or a breach of the content security policy fails the test."""
    faults = []
    with browser.new_context(viewport={"width": 900, "height": 600}, reduced_motion="reduce") as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        yield context.new_page()
    assert not faults


@pytest.fixture
def rigged(page):
    """A tab with the microphone and the voices of microphone.py."""
    page.add_init_script(RIG)
    return page


@pytest.fixture
def open_with(page, server):
    """Opens the page in a browser that holds these records, at the first if it is `opened`."""

    def start(*records, draft="", opened=False):
        page.goto(f"{server.url}/static/icon.svg")
        stored(page, *records)
        values = {"draft": draft, "chat": records[0]["id"] if opened else None}
        for name, value in values.items():
            page.evaluate(
                "([name, text]) => (sessionStorage[`gemma-server.${name}`] = text)", [name, json.dumps(value)]
            )
        visit(page, server.url)

    return start
