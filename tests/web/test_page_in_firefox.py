"""The page's main tests again, in Firefox, which Playwright drives over WebDriver BiDi."""

import shutil

import pytest

from tests.support.skips import need
from tests.web.test_page import (  # noqa: F401
    test_a_chat_with_settings_a_thought_and_a_reload,
    test_media_by_button_paste_drop_and_microphone,
)
from tests.web.test_page_hands_free import test_turns_without_an_answer_and_ways_out  # noqa: F401
from tests.web.test_page_keeps_work import test_a_recording_outlasts_a_reload_and_an_edit  # noqa: F401


@pytest.fixture(scope="module")
def browser(playwright):
    program = shutil.which("firefox-esr") or shutil.which("firefox")
    need(program, "firefox-esr")
    preferences = {
        "media.navigator.streams.fake": True,
        "media.navigator.permission.disabled": True,
        "media.cubeb.force_mock_context": True,  # Without a loudspeaker, no AudioContext would start.
        "network.proxy.type": 0,
        "network.dns.forceResolve": "127.0.0.1",  # Nothing leaves loopback.
        "dom.ipc.processPrelaunch.enabled": False,
    }
    return playwright.firefox.launch(channel="moz-firefox", executable_path=program, firefox_user_prefs=preferences)
