import shutil

import pytest

from tests.support.paths import POCKET
from tests.support.skips import need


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
