import contextlib
import json
import shutil

import pytest

from tests.media.makers import MIDDLE, tones, wav
from tests.support.skips import need
from tests.web.chatting import SPY, stored, visit
from tests.web.microphone import RIG

_VIEWPORT = {"width": 900, "height": 600}
_RESET = """() => {
    localStorage["gemma-server.settings"] = '{"temperature": 0}';
    for (const dialog of document.querySelectorAll("dialog")) dialog.close();
    document.getElementById("new-chat").click();
    const ask = confirm;
    window.confirm = () => true;
    for (const button of document.querySelectorAll("[title=Delete], [title=Dismiss]")) button.click();
    window.confirm = ask;
    Object.assign(spy, { bodies: [], hold: false });
    Object.assign(rig, { voices: [], heard: [], tracks: [], on: false });
}"""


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


@contextlib.contextmanager
def _new_page(browser, faults):
    with browser.new_context(viewport=_VIEWPORT) as context:
        context.on("weberror", lambda fault: faults.append(fault.error))
        context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        context.add_init_script(f"if (location.pathname === '/') {{ {SPY} if (isSecureContext) {{ {RIG} }} }}")
        yield context.new_page()


@pytest.fixture
def fresh(browser):
    """An empty tab with empty storage. An uncaught error or a breach of the content security policy fails the test."""
    faults = []
    with _new_page(browser, faults) as page:
        yield page
    assert not faults


@pytest.fixture(scope="module")
def shared(browser, server):
    faults = []
    with _new_page(browser, faults) as page:
        visit(page, server.url)
        yield page, faults


@pytest.fixture
def page(shared):
    """The page, at a new chat and with no other. Loading it takes as long as most tests, so a module's share a tab."""
    page, faults = shared
    yield page
    page.unroute_all()
    page.set_viewport_size(_VIEWPORT)
    for other in page.context.pages[1:]:
        other.close()
    page.evaluate(_RESET)
    page.wait_for_function("() => !document.querySelector('#chats li')", polling=20)
    seen = faults.copy()
    faults.clear()
    assert not seen


@pytest.fixture
def open_with(fresh, server):
    """Opens the page in the `fresh` tab, once its browser holds these records and this tab's values."""

    def start(*records, **values):
        fresh.goto(f"{server.url}/static/icon.svg")
        stored(fresh, *records)
        texts = {f"gemma-server.{name}": json.dumps(value) for name, value in values.items()}
        fresh.evaluate("(texts) => void Object.assign(sessionStorage, texts)", texts)
        visit(fresh, server.url)

    return start
