"""A microphone that plays tones when it is told to, all at once, and voices that note what they are to say."""

from playwright.sync_api import expect

from tests.media.makers import MIDDLE
from tests.web.chatting import button

# Headless browsers have no voices.
RIG = """
const rig = (window.rig = { voices: [], heard: [], tracks: [] });
const [send, open, Worklet] = [WebSocket.prototype.send, navigator.mediaDevices.getUserMedia, AudioWorkletNode];
WebSocket.prototype.send = function (text) {
    rig.socket = this;
    if (!rig.hung) send.call(this, text);
};
navigator.mediaDevices.getUserMedia = async (wanted) => {
    if (rig.denied) throw new DOMException("Permission denied", "NotAllowedError");
    const stream = await open.call(navigator.mediaDevices, wanted);
    rig.tracks.push(...stream.getTracks());
    return stream;
};
window.AudioWorkletNode = function (context, ...more) {
    if (!rig.on) return new Worklet(context, ...more);
    return Object.assign(new GainNode(context), { port: (rig.port = {}) });
};
rig.play = (pitch, seconds) => {
    const sample = (_, at) => 10000 * Math.sin((2 * Math.PI * pitch * at) / 24000);
    for (let piece = 0; piece < 25 * seconds; piece++) {
        rig.port.onmessage({ data: Int16Array.from({ length: 960 }, sample) });
    }
};
window.SpeechSynthesisUtterance = function (text) { this.text = text; };
Object.assign(speechSynthesis, {
    getVoices: () => rig.voices,
    speak: ({ text, voice }) => rig.heard.push(`${voice?.name}: ${text}`),
    cancel: () => rig.heard.length && rig.heard.at(-1) !== "hush" && rig.heard.push("hush"),
});
"""


def play(page, *pitches):
    """A second of each. 0 is silence."""
    page.evaluate("(pitches) => pitches.forEach((pitch) => rig.play(pitch, 1))", list(pitches))


def turn_on(page, name):
    """Press the button with this name, and wait until it has this microphone in place of the browser's."""
    page.evaluate("Object.assign(rig, { on: true, port: null })")
    button(page, name).click()
    page.wait_for_function("() => rig.port", polling=20)


def speak(page, pitch=MIDDLE):
    """Say one turn hands-free, and wait until it has been sent."""
    count = page.evaluate("spy.bodies.length")
    play(page, 0, pitch, 0)
    page.wait_for_function("(count) => spy.bodies.length > count", arg=count, polling=20)


def transcript(page):
    """What the model wrote down for the last question."""
    bubble = page.locator(".user").last.locator(".bubble")
    expect(bubble).to_be_visible()
    return bubble.text_content()
