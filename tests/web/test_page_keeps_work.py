"""Nothing that a person typed or was told is replaced until its replacement has arrived, and no state is a dead end."""

import io
import re
from dataclasses import replace

import av
import numpy as np
from playwright.sync_api import expect

from tests.media.makers import heic
from tests.support.waiting import eventually
from tests.web.chatting import (
    CHAT,
    RED,
    STOP,
    SUM,
    attach,
    button,
    configure,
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
    stored,
    talk,
    visit,
)
from tests.web.microphone import play, turn_on


def test_refused_files_and_failed_replies(page):
    attach(page, "broken.png", RED[:60])
    say(page, "What color is this?")
    expect(page.locator("#notices")).to_contain_text("broken.png was refused: ")
    expect(field(page)).to_have_value("What color is this?")
    expect(page.locator("#pending")).to_contain_text("Refused")
    expect(talk(page)).to_have_count(0)
    button(page, "Remove broken.png").click()
    say(page, SUM[0])
    expect(talk(page)).to_have_text(SUM)
    expect(notices(page)).to_be_empty()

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


def test_answers_and_edits_are_versions(page):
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
    expect(talk(page)).to_have_text(whole)  # The branch that was left, not the newest.
    button(page, "Next version").first.click()
    reload(page)
    button(page, "Previous version").click()
    expect(talk(page)).to_have_text(whole)


def test_drafts_replies_and_recordings_stay_with_their_chat(page):
    field(page).fill("First")
    answer = hold_reply(page, button(page, "Send").dblclick)
    answer("One")
    page.keyboard.type("Too soon\n")
    expect(page.get_by_text("Wait for this reply")).to_be_visible()
    turn_on(page, "Record audio")
    play(page, 900)

    button(page, "New chat").click()
    expect(button(page, "Record audio")).to_have_attribute("aria-pressed", "false")
    answer(" two", *STOP)
    attach(page, "red.png", RED)
    expect(page.locator("#chats li")).to_contain_text(["red.pngDraft", "First"])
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


def test_only_valid_changes_of_settings_pass_to_new_chats(page):
    def first_request():
        button(page, "New chat").click()
        script_reply(page, "Yes.", *STOP)
        say(page, "New")
        return sent(page)

    configure(page, "System prompt", "The old one.")
    say(page, "Old")
    button(page, "New chat").click()
    configure(page, "System prompt", "The default.")
    button(page, "Old").click()
    button(page, "Think").click()
    button(page, "Settings").click()
    page.get_by_label("Seed").press_sequentially("1e30\n")
    expect(page.get_by_label("Seed")).to_be_focused()  # The form refuses it.
    page.keyboard.press("Escape")
    request = first_request()
    assert (request["messages"][0]["content"], request["enable_thinking"], "seed" in request) == (
        "The default.",
        True,
        False,
    )

    page.evaluate("""localStorage["gemma-server.settings"] = '{"top_k": 1e12}'""")  # An earlier release let it in.
    button(page, "New chat").click()
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text(re.compile("Top k.*Change it in the settings"))
    button(page, "New chat").click()
    configure(page, "System prompt", "word " * 9000)
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text("The system prompt is too long")
    request = first_request()
    assert (len(request["messages"]), "top_k" in request) == (1, False)


def test_a_chat_goes_on_past_the_body_limit_the_context_and_a_restart(fresh, host, pocket, monkeypatch):
    page = fresh
    visit(page, host(max_body_mb=0.05))
    for name in ("first.png", "second.png"):
        attach(page, name, RED + bytes(25_000))
        reply = say(page, "What color is this?")
    expect(reply.locator(".remark")).to_contain_text("first.png was left out")
    expect(page.locator(".user small:visible")).to_have_text(
        ["Left out: the chat's files are too large to send together."]
    )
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
    expect(page.locator(".message", has_text="Left out: the chat is too long")).to_have_count(6)

    say(page, "word " * 5000)
    expect(page.locator("#notices")).to_contain_text("This message is too long for the model")
    expect(field(page)).to_have_value("word " * 5000)


def test_large_videos_are_written_once_and_never_become_strings(fresh, host):
    page = fresh
    visit(page, host(max_body_mb=10))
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
        dataTransfer.items.add(new File([new Uint8Array(6 << 20)], name, { type: 'video/mp4' }));
        document.body.dispatchEvent(new DragEvent("drop", { bubbles: true, dataTransfer }));
    }"""
    for name in ("first.mp4", "second.mp4"):
        page.evaluate(drop, name)
        hold_reply(page, lambda: page.keyboard.type("Look.\n"))("Seen", ".", *STOP)
        last_reply(page)
    expect(last_reply(page)).to_contain_text("first.mp4 was left out")
    written, longest, body = page.evaluate("[spy.written, spy.longest, spy.bodies.at(-1).size]")
    assert (written >> 20, longest >> 20, body >> 20) == (12, 0, 8)
    reload(page)
    expect(page.locator(".user [data-src]")).to_have_text(["first.mp4", "second.mp4"])


def test_files_that_the_browser_cannot_show_or_tell_apart(page):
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


def test_a_system_prompt_is_kept_as_it_is_typed(page):
    open_chat(page, "Old", *SUM)
    button(page, "New chat").click()
    configure(page, "System prompt", "Left by Esc.")
    button(page, "Old").click()
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Left by a reload.")
    reload(page)
    for title, system in [("Old", "Left by a reload."), ("Left by Esc.", "Left by Esc.")]:
        button(page, title).click()
        expect(button(page, title)).to_have_attribute("aria-current", "true")
        button(page, "Settings").click()
        expect(page.get_by_label("System prompt")).to_have_value(system)
        page.keyboard.press("Escape")
    button(page, "New chat").click()  # It only inherits one, so there is nothing to keep.
    expect(listed(page)).to_have_text(["Left by Esc.", "Old"])


def test_a_recording_outlasts_a_reload_and_an_edit(page):
    warnings = []

    def accept(dialog):
        warnings.append(dialog.type)
        dialog.accept()

    open_chat(page, "Old", *SUM)
    turn_on(page, "Record audio")
    play(page, 900, 900)
    expect(button(page, "Record audio")).to_have_text("0:02")
    eventually(lambda: stored(page)["Old"].get("draft", {}).get("attachments"), 20)
    page.once("dialog", accept)
    # A save that the reload cuts off must not take the place of the last whole one.
    page.evaluate("IDBDatabase.prototype.transaction = null")
    play(page, 900)
    reload(page)
    assert warnings == ["beforeunload"]
    expect(page.locator("#pending audio")).to_have_js_property("duration", 2)

    turn_on(page, "Record audio")
    play(page, 900)
    button(page, "Edit").click()
    expect(button(page, "Record audio")).to_have_attribute("aria-pressed", "false")
    expect(page.locator("#pending li")).to_have_count(0)
    button(page, "Cancel").click()
    expect(page.locator("#pending audio")).to_have_count(2)
    expect(field(page)).to_be_focused()

    button(page, "Edit").click()
    field(page).fill("Changed")
    page.once("dialog", accept)
    button(page, "Cancel").click()
    assert warnings == ["beforeunload", "confirm"]


def test_settings_and_the_key_are_shared_by_tabs(fresh, host):
    page = fresh
    url = host(api_key="hunter2")
    other = page.context.new_page()
    for tab in (page, other):
        tab.goto(f"{url}/static/icon.svg")
        tab.evaluate("""sessionStorage["gemma-server.key"] = '"hunter2"'""")
        visit(tab, url)
    configure(other, "Max tokens", "9")
    button(other, "Settings").click()
    configure(page, "System prompt", "From the first tab.")
    expect(other.get_by_label("System prompt")).to_have_value("From the first tab.")
    other.get_by_label("Top k").fill("3")
    other.keyboard.press("Escape")
    eventually(lambda: "top_k" in page.evaluate("localStorage['gemma-server.settings']"), 20)
    button(page, "New chat").click()
    script_reply(page, "Yes.", *STOP)
    say(page, "Hello.")
    body = sent(page)
    assert (body["messages"][0]["content"], body["max_tokens"], body["top_k"]) == ("From the first tab.", 9, 3)

    # Two changes to one chat, each made before its tab has heard of the other.
    button(other, "Hello.").click()
    expect(talk(other)).to_have_count(2)
    other.evaluate("void (BroadcastChannel.prototype.postMessage = () => {})")
    configure(other, "Seed", "5")
    configure(page, "Top p", "0.5")
    eventually(lambda: {"seed", "top_p"} <= stored(page)["Hello."]["settings"].keys(), 20)

    button(page, "Settings").click()
    button(page, "Forget the API key").click()
    other.wait_for_function("() => !JSON.stringify(sessionStorage).includes('hunter2')", polling=20)
    button(other, "Regenerate").click()
    expect(other.get_by_text("This server needs a key")).to_be_visible()
