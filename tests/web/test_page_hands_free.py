"""Talking to the page. A spoken turn is sent as a typed one is."""

import base64
import io
import re

import numpy as np
import soundfile
from playwright.sync_api import expect

from tests.media.makers import HIGH, LOW, MIDDLE
from tests.web.chatting import (
    CHAT,
    RED,
    STOP,
    SUM,
    attach,
    button,
    contents,
    field,
    hold_reply,
    last_reply,
    listed,
    notices,
    open_chat,
    reload,
    say,
    script_reply,
    sent,
    talk,
    visit,
)
from tests.web.microphone import play, speak, transcript, turn_on

REMOTE = {"name": "Cloud", "voiceURI": "cloud", "lang": "en-US", "default": True, "localService": False}
LOCAL = [
    {"name": "Anna", "voiceURI": "anna", "lang": "de-DE", "default": False, "localService": True},
    {"name": "Sam", "voiceURI": "sam", "lang": "en-GB", "default": False, "localService": True},
]


def sounds(page):
    """The samples and the rate of each sound in the last question."""
    urls = [part["audio_url"]["url"] for part in sent(page)["messages"][-1]["content"] if "audio_url" in part]
    return [soundfile.read(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]


def pitch(samples, rate):
    return round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), -2)


def test_the_microphones_sound_arrives_whole_and_with_the_key(fresh, host):
    page = fresh
    page.add_init_script("""sessionStorage["gemma-server.key"] = '"a key, with ??? and >>>"'""")
    visit(page, host(api_key="a key, with ??? and >>>"))
    button(page, "Talk hands-free").click()
    page.wait_for_function("() => spy.bodies.length", polling=20)
    expect(listed(page)).to_have_text([transcript(page)])
    samples, rate = sounds(page)[0]
    assert pitch(samples, rate) == MIDDLE
    assert np.abs(samples[: rate // 10]).max() < 0.01 and np.abs(samples[-rate // 10 :]).max() < 0.01
    assert abs(np.abs(samples).max() - 0.3) < 0.05  # The browser's gain control would have the server hear noise.


def test_a_spoken_chat_has_the_history_and_the_files_and_is_read_aloud(page):
    open_chat(page, "Old", *SUM, settings={"system": "Be brief.", "temperature": 0, "top_k": 3})
    page.evaluate("(voices) => (rig.voices = voices)", [REMOTE, *LOCAL])
    attach(page, "red.png", RED)
    turn_on(page, "Talk hands-free")
    expect(page.get_by_label("Voice").locator("option")).to_have_text(["Anna", "Sam"])
    expect(page.get_by_text("What is in this box goes with")).to_be_visible()
    script_reply(page, "Red.", *STOP)
    speak(page, LOW)
    assert (contents(page), sent(page)["top_k"]) == (["Be brief.", *SUM, ["image_url", "audio_url"]], 3)
    first = transcript(page)
    expect(page.locator("#voice-state")).to_contain_text("Listening")
    expect(page.locator("#pending li")).to_have_count(0)

    page.get_by_label("Voice").select_option("Anna")
    hold_reply(page, lambda: speak(page))("**First** of all.\n    * Run\n```\nrm it. Now\n```\nand see. Then")
    assert contents(page)[3:] == [["image_url", first], "Red.", ["audio_url"]]
    second = transcript(page)
    hold_reply(page, lambda: speak(page, HIGH))("Yes?")  # It interrupts.
    third = transcript(page)
    expect(page.locator(".assistant").nth(2)).to_have_text(re.compile("and see. Then.*Stopped.", re.DOTALL))
    assert page.evaluate("rig.heard") == ["Sam: Red.", "hush", "Anna: First of all. Run and see.", "hush"]

    button(page, "Talk hands-free").click()
    assert page.evaluate("[rig.tracks[0].readyState, rig.socket.readyState > WebSocket.OPEN]") == ["ended", True]
    expect(page.locator("[aria-busy=true] .answer")).to_have_text("Yes?")  # The reply goes on.
    button(page, "Stop").click()
    reload(page)
    expect(page.locator(".user audio")).to_have_count(3)
    script_reply(page, "Typed.", *STOP)
    say(page, "And now?")
    assert contents(page)[5::2] == [second, third, "And now?"]


def test_turns_without_an_answer_and_ways_out(page):
    page.evaluate("(voices) => (rig.voices = voices)", [REMOTE])
    turn_on(page, "Talk hands-free")
    expect(page.get_by_text("no on-device voice")).to_be_visible()
    # Speech that resumes before the first word belongs to the same question.
    hold_reply(page, lambda: speak(page, HIGH))({"choices": [{"delta": {"reasoning_content": "Hm."}}]})
    expect(page.get_by_text("Thinking…")).to_be_visible()
    script_reply(page, "Both.", *STOP)
    speak(page, LOW)
    assert [pitch(*sound) for sound in sounds(page)] == [HIGH, LOW]
    expect(last_reply(page).locator(".answer")).to_have_text("Both.")
    expect(page.locator(".message")).to_have_count(2)
    expect(page.locator(".versions:visible")).to_have_count(0)
    assert page.evaluate("rig.heard") == []

    page.route(CHAT, lambda route: route.fulfill(status=503, json={"error": {"message": "It is full."}}), times=1)
    speak(page)
    expect(notices(page)).to_contain_text("It is full.")
    expect(page.locator("#hands-free")).to_be_hidden()
    button(page, "Remove Speech").click()

    turn_on(page, "Talk hands-free")
    play(page, 0, MIDDLE)
    expect(page.locator("#voice-state")).to_contain_text("Hearing you")
    page.evaluate("rig.socket.close()")
    expect(notices(page)).to_contain_text("Hands-free mode has ended. The connection was lost.")
    expect(page.locator("#pending audio")).to_have_count(1)  # What was cut short is kept.

    # One of the two has the microphone at a time.
    for on, off in [("Talk hands-free", "Record audio"), ("Record audio", "Talk hands-free")] * 2:
        turn_on(page, on)
        expect(button(page, off)).to_have_attribute("aria-pressed", "false")
        assert page.evaluate("rig.tracks.filter((track) => track.readyState === 'live').length") == 1


def test_a_spoken_turn_follows_another_tab_and_fills_the_context_as_a_typed_one_does(page, server):
    open_chat(page, "Old", *SUM)
    turn_on(page, "Talk hands-free")
    other = page.context.new_page()
    visit(other, server.url)
    attach(other, "long.txt", b"7 " * 1850)  # It fills over 7/8 of the context.
    script_reply(other, "Read.", *STOP)
    say(other, "Typed")
    expect(talk(page)).to_have_text([*SUM, "Typed", "Read."])
    field(page).fill("What is this?")
    speak(page)
    assert contents(page) == [*SUM, ["file", "Typed"], "Read.", ["What is this?", "audio_url"]]
    expect(last_reply(page).locator(".stats")).to_be_visible()
    expect(page.locator(".message")).to_have_count(6)
    expect(page.locator(".left-out, .versions:visible")).to_have_count(0)
