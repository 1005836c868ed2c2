"""Talking to the page, with a file as the microphone. It plays a low tone and a high one, in turn."""

import asyncio
import base64
import io
import re

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from engine import Delta, Document, Media, Overloaded
from tests.media.makers import HIGH, LOW, tones, wav
from tests.support.paths import POCKET
from tests.web.chatting import STOP, attach, button, downloaded, field, reload, say, script_reply, sent, talk, visit

# The microphone plays in real time, so its next tone waits at the socket until the test asks for it.
# Headless Chromium has no voices, so these stand in: they note what they are told.
_RIG = """
const rig = (window.rig = { turns: 0, queue: [], quiet: Infinity, voices: [], heard: [], written: [], tracks: [] });
const [send, open] = [WebSocket.prototype.send, navigator.mediaDevices.getUserMedia];
WebSocket.prototype.send = function (text) {
    const note = ({ data }) => JSON.parse(data).transcript && rig.written.push(JSON.parse(data).transcript);
    if (rig.socket !== this) (rig.socket = this).addEventListener("message", note);
    if (!JSON.parse(text).audio) return send.call(this, text);
    for (rig.queue.push(text); rig.queue.length; send.call(this, rig.queue.shift())) {
        const bytes = Uint8Array.from(atob(JSON.parse(rig.queue[0]).audio), (letter) => letter.charCodeAt(0));
        const loud = new Int16Array(bytes.buffer).some((sample) => sample > 500);
        if (loud && rig.quiet > 18 && !rig.turns) return;
        if (loud && rig.quiet > 18) rig.turns--;
        if (!loud && rig.endless && !rig.turns) return;
        rig.quiet = loud ? 0 : rig.quiet + 1;
    }
};
navigator.mediaDevices.getUserMedia = async (wanted) => {
    const stream = await open.call(navigator.mediaDevices, wanted);
    rig.tracks.push(...stream.getTracks());
    return stream;
};
window.SpeechSynthesisUtterance = function (text) { this.text = text; };
Object.assign(speechSynthesis, {
    getVoices: () => rig.voices,
    speak: ({ text, voice }) => rig.heard.push(`${voice?.name}: ${text}`),
    cancel: () => rig.heard.length && rig.heard.at(-1) !== "hush" && rig.heard.push("hush"),
});
"""
REMOTE = {"name": "Cloud", "voiceURI": "cloud", "lang": "en-US", "default": True, "localService": False}
LOCAL = [
    {"name": "Anna", "voiceURI": "anna", "lang": "de-DE", "default": False, "localService": True},
    {"name": "Sam", "voiceURI": "sam", "lang": "en-GB", "default": False, "localService": True},
]


@pytest.fixture
def tab(page, microphone):
    microphone.write_bytes(wav(tones(0, LOW, LOW, 0, 0, HIGH, HIGH, 0, seconds=0.48, rate=48_000), 48_000))
    page.add_init_script(_RIG)
    return page


@pytest.fixture
def model(pocket, monkeypatch):
    """Notes each spoken turn's `chats`. The next reply can be made to `stall` after some text, or to `fail`."""

    class Model:
        chats, stall, fail = [], None, False

    class Stalled:
        prompt_tokens = cached_tokens = 0
        notices = ()

        def __init__(self, text):
            self.text = text

        async def __aiter__(self):
            yield Delta(0, text=self.text)
            await asyncio.Event().wait()

        def cancel(self):
            pass

    async def asubmit(request, *more, submit=pocket.asubmit, **named):
        if not (request.id or "").startswith("resp_"):
            return await submit(request, *more, **named)
        Model.chats.append(request.prompt)
        stall, fail, Model.stall, Model.fail = Model.stall, Model.fail, None, False
        if fail:
            raise Overloaded("The queue is full.")
        return await submit(request) if stall is None else Stalled(stall)

    monkeypatch.setattr(pocket, "asubmit", asubmit)
    return Model


def speak(page):
    """Let the next tone through, and give what the model wrote down for it."""
    turn = page.evaluate("(rig.turns++, rig.written.length)")
    return page.wait_for_function("(turn) => rig.written[turn]", arg=turn).json_value()


def pitch(samples, rate):
    return round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), -1)


def outline(chat):
    def shown(part):
        if isinstance(part, Media):
            return f"<{pitch(part.source, 16_000):g} Hz>" if part.kind == "audio" else f"<{part.kind}>"
        return f"<{part.name}>" if isinstance(part, Document) else part

    return [" ".join([f"{message.role}:", *map(shown, message.parts)]) for message in chat.messages]


def test_a_spoken_chat_has_the_key_and_the_history_and_is_saved(tab, host, model):
    tab.add_init_script("""sessionStorage["gemma-server.key"] = '"a key, with ??? and >>>"'""")
    tab.add_init_script("""localStorage["gemma-server.settings"] = '{"temperature": 0, "system": "Be brief."}'""")
    visit(tab, host(api_key="a key, with ??? and >>>"))
    attach(tab, "red.png", (POCKET / "media" / "red-top.png").read_bytes())
    attach(tab, "notes.txt", b"Ada")
    attach(tab, "broken.png", b"These bytes are not a picture of anything at all.")
    script_reply(tab, "red", *STOP)
    say(tab, "What color is this?")
    tab.evaluate("(voices) => (rig.voices = voices)", [REMOTE, *LOCAL])

    button(tab, "Talk hands-free").click()
    expect(tab.get_by_label("Voice").locator("option")).to_have_text(["Anna", "Sam"])
    first = speak(tab)
    expect(tab.locator("#voice-state")).to_contain_text("Listening")
    expect(talk(tab)).to_have_text(["What color is this?", "red", first, re.compile(r"^\w+( \w+)?$")])
    answer = talk(tab).last.text_content()
    expect(tab.locator(".assistant").last).to_contain_text("broken.png was left out.")
    history = ["system: Be brief.", "user: <image> <notes.txt> What color is this?", "assistant: red"]
    assert outline(model.chats[0]) == [*history, "user: <300 Hz>"]

    tab.get_by_label("Voice").select_option("Anna")
    button(tab, "Think").click()
    model.stall = "**First** of all.\n    * Run\n```\nrm it. Now\n```\nand see. Then"
    second = speak(tab)
    assert outline(model.chats[1])[3:] == ["user: <300 Hz>", f"assistant: {answer}", "user: <2700 Hz>"]
    assert (model.chats[0].thinking, model.chats[1].thinking) == (False, "auto")
    model.stall = "Yes?"
    third = speak(tab)  # It interrupts.
    expect(tab.locator(".assistant").nth(2)).to_have_text(re.compile("and see. Then.*Stopped.", re.DOTALL))
    assert tab.evaluate("rig.heard") == [f"Sam: {answer}", "hush", "Anna: First of all. Run and see.", "hush"]

    button(tab, "Talk hands-free").click()
    assert tab.evaluate("rig.tracks.map((track) => track.readyState)") == ["ended"]
    expect(tab.locator("[aria-busy=true] .answer")).to_have_text("Yes?")  # The reply goes on.
    button(tab, "Stop").click()
    tab.wait_for_function("() => rig.socket.readyState === WebSocket.CLOSED")
    reload(tab)
    expect(tab.locator(".user audio")).to_have_count(3)
    script_reply(tab, "Typed.", *STOP)
    say(tab, "And now?")
    assert [message["content"] for message in sent(tab)["messages"][3::2]] == [first, second, third, "And now?"]

    button(tab, "What color is this?").hover()
    (speech,) = downloaded(tab, button(tab, "Download What color is this?"))["messages"][4]["attachments"]
    samples, rate = soundfile.read(io.BytesIO(base64.b64decode(speech["data"].split(",")[1])))
    assert pitch(samples, rate) == HIGH
    assert np.abs(samples[: rate // 10]).max() < 0.01 and np.abs(samples[-rate // 10 :]).max() < 0.01  # It is whole.
    assert abs(np.abs(samples).max() - 0.3) < 0.05  # The browser's gain control would have the server hear noise.


def test_turns_without_an_answer_and_ways_out(tab, host, model):
    visit(tab, host())
    tab.evaluate("(voices) => (rig.voices = voices)", [REMOTE])
    button(tab, "Talk hands-free").click()
    expect(tab.get_by_text("no on-device voice")).to_be_visible()
    model.fail = True
    first = speak(tab)
    expect(tab.locator("#notices")).to_contain_text("The queue is full.")
    expect(tab.locator("#chats li")).to_have_text(first)

    model.stall = ""  # Speech that resumes before the first word belongs to the same question.
    joined = speak(tab)
    model.stall = "Both. "
    joined += f" {speak(tab)}"
    expect(talk(tab)).to_have_text([first, joined, "Both."])
    assert outline(model.chats[2]) == ["user: <2700 Hz>", "user: <300 Hz>"]
    assert tab.evaluate("rig.heard") == []

    tab.evaluate("rig.socket.close()")
    expect(tab.locator("#notices")).to_contain_text("Hands-free mode has ended. The connection was lost.")
    expect(tab.locator(".assistant")).to_have_text(re.compile("Both.*connection was lost"))
    button(tab, "Edit").last.click()
    expect(field(tab)).to_have_value(joined)
    button(tab, "Cancel").click()

    tab.evaluate("Object.assign(rig, { queue: [], quiet: Infinity, turns: 1, endless: true })")
    button(tab, "Talk hands-free").click()
    expect(tab.locator("#voice-state")).to_contain_text("Hearing you")
    button(tab, "New chat").click()
    expect(button(tab, "Talk hands-free")).to_have_attribute("aria-pressed", "false")
    expect(tab.locator(".message")).to_have_count(0)
    button(tab, first).click()
    expect(tab.locator(".user").nth(2).locator("audio")).to_have_count(1)
    expect(button(tab, "Answer")).to_be_visible()
