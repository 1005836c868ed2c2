"""Nothing that a person typed or was told is replaced until its replacement has arrived, and no state is a dead end."""

import io
import re
from dataclasses import replace

import av
import numpy as np
from playwright.sync_api import expect

from tests.media.makers import heic
from tests.support.paths import POCKET
from tests.web.chatting import (
    CHAT,
    STOP,
    attach,
    button,
    field,
    hold_reply,
    last_reply,
    reload,
    say,
    script_reply,
    sent,
    talk,
    visit,
)

RED = (POCKET / "media" / "red-top.png").read_bytes()
SUM = ["What is 3 plus 4?", "The sum is 7."]


def test_refused_files_and_failed_replies(page, server):
    visit(page, server.url)
    attach(page, "broken.png", b"These bytes are not a picture of anything at all.")
    say(page, "What color is this?")
    expect(page.locator("#notices")).to_contain_text("broken.png was refused: ")
    expect(field(page)).to_have_value("What color is this?")
    expect(page.locator("#pending")).to_contain_text("broken.pngRefused")
    expect(talk(page)).to_have_count(0)
    say(page, SUM[0])
    expect(talk(page)).to_have_text(SUM)
    assert sent(page)["messages"] == [{"role": "user", "content": SUM[0]}]

    waiting = []
    page.route(CHAT, lambda route: waiting.append(route), times=1)
    with page.expect_request(CHAT):
        page.keyboard.type("First\n")
    page.keyboard.type("Second")
    waiting[0].abort()
    expect(field(page)).to_have_value("First\n\nSecond")
    expect(talk(page)).to_have_text(SUM)

    script_reply(page, "Half", {"error": {"message": "Out of memory."}})
    expect(say(page, "More.").locator(".answer, .failure")).to_have_text(["Half", "Out of memory."])
    script_reply(page, "Half")
    expect(say(page, "More.").locator(".failure")).to_contain_text("connection was lost")


def test_answers_and_edits_are_versions(page, server):
    visit(page, server.url)
    say(page, SUM[0])
    for leave in (button(page, "Stop").click, lambda: reload(page)):
        hold_reply(page, button(page, "Regenerate").click)
        leave()
        expect(talk(page)).to_have_text(SUM)
    hold_reply(page, button(page, "Regenerate").click)("Seven", ", I think")
    expect(talk(page).last).to_have_text("Seven, I think")
    reload(page)
    expect(last_reply(page)).to_have_text(re.compile("Seven, I think.*unfinished.*2/2"))
    button(page, "Previous version").click()
    expect(button(page, "Next version")).to_be_focused()
    script_reply(page, "Later.", *STOP)
    say(page, "And then?")
    whole = [*SUM, "And then?", "Later."]
    assert [message["content"] for message in sent(page)["messages"]] == whole[:3]

    page.route("**/web/config", lambda route: route.abort())
    field(page).fill("A draft")
    button(page, "Edit").first.click()
    say(page, "Say hello in Japanese.")
    expect(page.locator("#notices")).to_contain_text("cannot be reached")
    expect(talk(page)).to_have_text(whole)
    page.unroute("**/web/config")
    page.keyboard.press("Escape")
    reload(page)
    expect(field(page)).to_have_value("Say hello in Japanese.")
    field(page).press("Enter")
    expect(talk(page)).to_have_text(["Say hello in Japanese.", "こんにちは 🙂"])
    expect(field(page)).to_have_value("A draft")
    button(page, "Previous version").click()
    expect(talk(page)).to_have_text(["What is 3 plus 4?", "Seven, I think"])
    page.locator(".assistant").get_by_label("Previous version").click()
    expect(talk(page)).to_have_text(whole)


def test_drafts_replies_and_recordings_stay_with_their_chat(page, server):
    visit(page, server.url)
    field(page).fill("First")
    answer = hold_reply(page, button(page, "Send").dblclick)
    answer("One")
    page.keyboard.type("Too soon\n")
    expect(page.get_by_text("Wait for this reply")).to_be_visible()
    button(page, "Record audio").click()
    expect(button(page, "Record audio")).to_have_text("0:01")

    button(page, "New chat").click()
    expect(button(page, "Record audio")).to_have_attribute("aria-pressed", "false")
    answer(" two", *STOP)
    attach(page, "red.png", RED)
    expect(page.locator("#chats li")).to_have_text(["red.pngDraft", "First"])
    field(page).fill("What color is this?")
    reload(page)
    expect(page.locator("#pending li")).to_have_count(1)
    button(page, "First").click()
    expect(talk(page)).to_have_text(["First", "One two"])
    expect(field(page)).to_have_value("Too soon")
    expect(page.locator("#pending audio")).to_have_count(1)
    button(page, "What color is this?").click()
    expect(page.locator("#pending img")).to_be_visible()
    button(page, "Send").click()
    expect(talk(page)).to_have_text(["What color is this?", "red"])

    button(page, "New chat").click()
    hold_reply(page, lambda: page.keyboard.type("Count to 50.\n"))
    page.keyboard.press("Escape")
    expect(button(page, "Answer")).to_be_visible()
    say(page, SUM[0])
    expect(talk(page)).to_have_text(["Count to 50.", *SUM])
    expect(page.locator(".user").first).to_contain_text("Not answered, so it is left out.")
    assert sent(page)["messages"] == [{"role": "user", "content": SUM[0]}]


def test_only_valid_changes_of_settings_pass_to_new_chats(page, server):
    def configure(label, value):
        button(page, "Settings").click()
        page.get_by_label(label).fill(value)
        button(page, "Save").click()

    def first_request():
        button(page, "New chat").click()
        script_reply(page, "Yes.", *STOP)
        say(page, "New")
        return sent(page)

    visit(page, server.url)
    configure("System prompt", "The old one.")
    say(page, "Old")
    button(page, "New chat").click()
    configure("System prompt", "The default.")
    button(page, "Old").click()
    button(page, "Think").click()
    configure("Seed", "1e30")
    expect(page.get_by_label("Seed")).to_be_focused()  # The form refuses it.
    button(page, "Cancel").click()
    request = first_request()
    assert (request["messages"][0]["content"], request["enable_thinking"], "seed" in request) == (
        "The default.",
        True,
        False,
    )

    page.evaluate("""sessionStorage["gemma-server.settings"] = '{"top_k": 1e12}'""")  # An earlier release let it in.
    button(page, "New chat").click()
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text("top_k")
    button(page, "New chat").click()
    configure("System prompt", "word " * 9000)
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text("The system prompt is in the settings.")
    request = first_request()
    assert (len(request["messages"]), "top_k" in request) == (1, False)


def test_a_chat_goes_on_past_the_body_limit_the_context_and_a_restart(page, host, pocket, monkeypatch):
    visit(page, host(max_body_mb=0.05))
    for name in ("first.png", "second.png"):
        attach(page, name, RED + bytes(25_000))
        reply = say(page, "What color is this?")
    expect(reply.locator(".remark")).to_contain_text("first.png was left out")
    assert [type(message["content"]) for message in sent(page)["messages"]] == [str, str, list]

    monkeypatch.setattr(pocket, "info", replace(pocket.info, name="org/another", modalities=frozenset()))
    script_reply(page, "word " * 5000, *STOP)
    expect(say(page, "Say a lot.").locator(".remark")).to_contain_text("second.png was left out: this server takes no")
    expect(page.locator("#model")).to_have_text("another")
    script_reply(page, "Hello, Ada.", *STOP)
    say(page, "My name is Ada.")
    for question, answer in [("What is my name?", "Your name is Ada."), SUM]:
        before = page.evaluate("spy.bodies.length")
        reply = say(page, question)
        expect(reply.locator(".answer")).to_have_text(answer)
        expect(reply.locator(".remark")).to_contain_text("first 6 messages were left out")
    assert page.evaluate("spy.bodies.length") == before + 1  # It starts where the last request did.
    expect(talk(page)).to_have_count(12)

    say(page, "word " * 5000)
    expect(page.locator("#notices")).to_contain_text("context")
    expect(field(page)).to_have_value("word " * 5000)


def test_large_videos_are_written_once_and_never_become_strings(page, server):
    visit(page, server.url)
    # Long strings freeze a page and repeated writes fill a disk, so those are measured, not time.
    page.evaluate("""() => {
        const [put, stringify] = [IDBObjectStore.prototype.put, JSON.stringify];
        Object.assign(spy, { written: 0, longest: 0 });
        IDBObjectStore.prototype.put = function (value, key) {
            stringify(value, (_, item) => ((spy.written += item?.size ?? item?.length ?? 0), item));
            return put.call(this, value, key);
        };
        JSON.stringify = (...given) => {
            const text = stringify(...given);
            spy.longest = Math.max(spy.longest, text?.length ?? 0);
            return text;
        };
    }""")
    drop = """(name) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([new Uint8Array(60 << 20)], name));
        document.body.dispatchEvent(new DragEvent("drop", { bubbles: true, dataTransfer }));
    }"""
    for name in ("first.mp4", "second.mp4"):
        page.evaluate(drop, name)
        hold_reply(page, lambda: page.keyboard.type("Look.\n"))("Seen", ".", *STOP)
        last_reply(page)
    expect(last_reply(page)).to_contain_text("first.mp4 was left out")
    written, longest, body = page.evaluate("[spy.written, spy.longest, spy.bodies.at(-1).size]")
    assert (written >> 20, longest >> 20, body >> 20) == (120, 0, 80)
    reload(page)
    expect(page.locator(".user [data-src]")).to_have_text(["first.mp4", "second.mp4"])


def test_files_that_the_browser_cannot_show_or_tell_apart(page, server):
    visit(page, server.url)
    attach(page, "photo.heic", heic(np.full((96, 96, 3), (220, 30, 30), np.uint8)), "image/heic")
    expect(say(page, "What color is this?").locator(".answer")).to_have_text("red")
    expect(page.locator(".user .attachments")).to_have_text("photo.heic")
    expect(page.locator(".user img")).to_have_count(0)

    for format, codec in [("webm", "libopus"), ("mp4", "aac")]:
        file = io.BytesIO()
        with av.open(file, "w", format) as container:
            stream = container.add_stream(codec, rate=48_000, layout="mono")
            tone = 0.3 * np.sin(2 * np.pi * 900 * np.arange(48_000, dtype=np.float32) / 48_000)
            frame = av.AudioFrame.from_ndarray(tone[None], "flt", "mono")
            frame.sample_rate = 48_000
            container.mux([*stream.encode(frame), *stream.encode()])
        button(page, "New chat").click()
        attach(page, f"memo.{format}", file.getvalue(), f"video/{format}")
        expect(say(page, "What is this?").locator(".answer")).to_have_text("middle")
        expect(page.locator(".user audio")).to_have_count(1)
