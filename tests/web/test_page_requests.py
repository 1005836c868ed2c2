"""The page sends what it shows, and names what it leaves out."""

import io
import re
from dataclasses import replace

from PIL import Image
from playwright.sync_api import expect

from tests.media import makers
from tests.web.chatting import (
    CHAT,
    RED,
    STOP,
    SUM,
    attach,
    button,
    configure,
    contents,
    field,
    hold_reply,
    last_reply,
    notices,
    open_chat,
    say,
    script_reply,
    talk,
    visit,
)

THOUGHT = {"choices": [{"delta": {"reasoning_content": "Hm."}}]}
LENGTH = {"choices": [{"delta": {}, "finish_reason": "length"}]}


def scan(pages):
    first, *rest = [Image.new("RGB", (60, 60), "blue")] * pages
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=rest)
    return file.getvalue()


def test_a_question_whose_reply_ended_in_its_thought_is_marked(page):
    open_chat(page, "Old", *SUM)
    hold_reply(page, lambda: page.keyboard.type("A\n"))(THOUGHT)
    expect(page.get_by_text("Thinking…")).to_be_visible()
    expect(page.locator(".left-out")).to_have_count(0)
    page.keyboard.press("Escape")
    for question, events in {"B": [THOUGHT, LENGTH, None], "C": [THOUGHT], "D": ["Yes.", *STOP]}.items():
        script_reply(page, *events)
        say(page, question)
    expect(page.locator(".user", has_text="Not answered, so it is left out.").locator(".bubble")).to_have_text([*"ABC"])
    assert contents(page) == [*SUM, "D"]


def test_old_messages_come_back_once_there_is_room(page):
    long = "7 " * 1000
    open_chat(page, "Old", "Hi", long)
    configure(page, "System prompt", long + long[:400])
    configure(page, "Max tokens", "1")
    say(page, "One")
    assert contents(page)[1:] == ["One"]
    expect(page.locator(".left-out")).to_have_count(2)
    configure(page, "System prompt", "")
    expect(page.locator(".left-out")).to_have_count(0)
    say(page, "Two")
    assert contents(page)[:3] == ["Hi", long, "One"]

    attach(page, "long.txt", long.encode())
    attach(page, "short.txt", long[:400].encode())
    say(page, "Three")
    expect(page.locator(".left-out")).to_have_count(2)
    reply = say(page, long)
    expect(reply).to_contain_text("messages were left out, with long.txt and short.txt.")
    button(page, "Edit").nth(3).click()
    button(page, "Remove long.txt").click()
    say(page, "Three")
    assert contents(page)[:2] == ["Hi", long]


def test_a_file_that_overflows_is_named_and_the_rest_can_go(page):
    configure(page, "Max tokens", "1")
    attach(page, "large.pdf", scan(14))
    attach(page, "small.pdf", scan(3))
    say(page, "What is this?")
    expect(notices(page)).to_contain_text(
        "small.pdf is too long for the model, together with the other files. Only 1 of its 3 pages fits."
    )
    button(page, "Remove large.pdf").click()
    expect(page.locator("#pending")).to_have_text("small.pdf")
    expect(say(page, "What is this?").locator(".stats")).to_be_visible()
    assert contents(page) == [["file", "What is this?"]]


def test_an_earlier_file_that_the_server_refuses_or_trims_is_named(page):
    attach(page, "report.pdf", b"%PDF-1.4 Cut short.")
    notice = {"x-gemma-notice": "messages[0].content[0]: pictures were left out (page 3): they do not fit."}
    body = 'data: {"choices": [{"delta": {"content": "Read."}}]}\n\ndata: [DONE]\n\n'
    page.route(CHAT, lambda route: route.fulfill(body=body, headers=notice), times=1)
    expect(say(page, "Hi")).to_contain_text("report.pdf: pictures were left out (page 3)")
    expect(say(page, SUM[0])).to_contain_text("report.pdf was left out: the file is truncated or damaged")
    expect(page.locator(".user small")).to_contain_text("Left out: the file is truncated or damaged")
    assert contents(page) == ["Hi", "Read.", SUM[0]]


def test_refusals_give_advice_that_anyone_can_follow(fresh, host, pocket, monkeypatch):
    page = fresh
    visit(page, host())
    long = makers.wav(makers.tones(makers.LOW, seconds=200, rate=8000), 8000)
    video = makers.video([makers.picture()], sound=makers.tones(makers.LOW))
    for name, data, advice in [
        ("long.wav", long, "is too long for the model. Send a part of it."),
        ("a.bin", bytes(9), "was refused: it is not an image, a sound, a video, a PDF, a Word (DOCX) file or text."),
        ("menu.txt", b"caf\xe9 au lait", "was refused: its letters cannot be read for certain. Open it, choose"),
        ("clip.mp4", video, "was refused: its sound cannot be used. To send only the pictures, choose “Send videos"),
    ]:
        if name == "clip.mp4":
            monkeypatch.setattr(pocket._model.input_processor.multimodal, "_audio", None)
            monkeypatch.setattr(pocket, "info", replace(pocket.info, modalities=frozenset({"image", "video"})))
        attach(page, name, data)
        say(page, "Hi")
        expect(notices(page)).to_contain_text(f"{name} {advice}")
        expect(notices(page)).not_to_contain_text(re.compile(r"/v1|_|base64|messages\["))
        expect(page.locator("#pending audio")).to_have_count(int(name == "long.wav"))  # It can still be played.
        button(page, f"Remove {name}").click()


def test_enter_waits_for_files_and_sends_nothing_if_one_is_refused(page):
    page.evaluate("""() => {
        const { stream } = File.prototype;
        const held = new Promise((resolve) => (spy.finishReading = resolve));
        File.prototype.stream = function () {
            File.prototype.stream = stream;
            return stream.call(this).pipeThrough(new TransformStream({ flush: () => held }));
        };
    }""")
    field(page).fill("What color is this?")
    files = {"red.png": RED, "empty.png": b""}
    page.locator("#files").set_input_files(
        [{"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()]
    )
    page.keyboard.press("Enter")
    expect(page.get_by_label("Reading red.png")).to_have_js_property("value", len(RED))
    expect(page.locator("#hint")).to_contain_text("as soon as its files have been read")
    page.evaluate("spy.finishReading()")
    expect(page.locator("#hint")).to_contain_text("Nothing was sent")
    expect(notices(page)).to_contain_text("empty.png was not attached")
    assert page.evaluate("spy.bodies.length") == 0

    answer = hold_reply(page, lambda: page.keyboard.press("Enter"))
    answer("red", *STOP)
    assert contents(page) == [["image_url", "What color is this?"]]
    last_reply(page)
    expect(notices(page)).to_contain_text("empty.png was not attached")
    say(page, SUM[0])
    expect(notices(page)).to_be_empty()
    page.keyboard.press("Enter")
    expect(page.locator("#hint")).to_contain_text("There is nothing to send")


def test_the_server_tells_a_files_kind(page):
    for name, data, question, answer in [
        ("photo", makers.saved(makers.picture(), "JPEG"), "What color is this?", "red"),
        ("00001.MTS", makers.video([makers.picture("blue")] * 2, format="mpegts"), "What colors are these?", "blue"),
        ("memo.caf", makers.wav(makers.tones(makers.HIGH), format="CAF"), "What is this?", "high"),
    ]:
        button(page, "New chat").click()
        attach(page, name, data, "application/octet-stream")
        expect(say(page, question).locator(".answer")).to_contain_text(answer)


def test_an_edit_goes_to_the_branch_that_is_shown(page):
    open_chat(page, "Old", "A1", "a1", "A2", "a2")
    button(page, "Edit").first.click()
    for question in ("B1", "B2", "B3"):
        script_reply(page, question.lower(), *STOP)
        say(page, question)
    for at, marked, expected in [(1, ["A2"], ["A1", "a1"]), (2, [], ["A1", "a1", "New", "new"])]:
        button(page, "Edit").nth(at).click()
        expect(page.locator(".edited")).to_have_text(re.compile(f"B{at + 1}You are editing this message."))
        button(page, "Previous version").first.click()
        expect(page.locator(".edited .bubble")).to_have_text(marked)
        script_reply(page, "new", *STOP)
        say(page, "New")
        assert contents(page) == [*expected, "New"]
        expect(talk(page)).to_have_text([*expected, "New", "new"])
        button(page, "Next version").first.click()
