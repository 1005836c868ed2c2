"""Many chats, long chats, the keyboard and phones."""

import re

from playwright.sync_api import expect

from tests.support.waiting import eventually
from tests.web.chatting import (
    CHAT,
    STOP,
    SUM,
    attach,
    button,
    field,
    hold_reply,
    listed,
    notices,
    open_chat,
    reload,
    saved_chat,
    stored,
    talk,
    visit,
)
from tests.web.microphone import turn_on

PHONE = {"width": 360, "height": 640}
NOON, DAY = 1_700_049_600_000, 86_400_000  # November 15, 2023.


def test_fifty_chats_can_be_told_apart_searched_renamed_and_skipped(fresh, open_with):
    page = fresh
    chats = [saved_chat("Hello", "Hello", f"Reply {n}.", id=str(n), updated=NOON + n * DAY) for n in range(50)]
    open_with(*chats, chat="0")
    expect(page.locator("#chats [aria-current]")).to_be_in_viewport()
    assert len(set(page.locator("#chats time").all_text_contents())) == 50
    expect(page.locator("#chats time").last).to_have_text(re.compile(r"Nov 1\d, 2023"))

    page.get_by_label("Search chats").focus()
    for _ in range(5):  # The open chat and its three buttons.
        page.keyboard.press("Tab")
    expect(button(page, "Import a chat")).to_be_focused()
    button(page, "Skip to the message box").press("Enter")
    expect(field(page)).to_be_focused()
    page.locator("#chats [aria-current]").press("ArrowUp")
    page.keyboard.press("Enter")
    expect(talk(page)).to_have_text(["Hello", "Reply 1."])

    page.get_by_label("Search chats").fill("42. REPLY")
    expect(listed(page)).to_have_count(1)
    name = "<b>हिन्दी में नमस्ते</b>"
    page.once("dialog", lambda dialog: dialog.accept(name))
    button(page, "Rename Hello").click()
    with page.expect_download() as download:
        button(page, f"Download {name}").click()
    assert download.value.suggested_filename == "b हिन्दी में नमस्ते b.json"
    reload(page)
    expect(listed(page).nth(7)).to_have_text(name)

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, f"Delete {name}").press("Enter")
    expect(listed(page)).to_have_count(49)
    expect(page.locator("#chats .open").nth(7)).to_be_focused()


def test_typing_and_saving_leave_a_long_chats_messages_alone(page):
    open_chat(page, "Long", *SUM * 200)
    expect(page.locator(".message")).to_have_count(400)
    page.evaluate("""() => {
        spy.changes = 0;
        const observer = new MutationObserver((changes) => (spy.changes += changes.length));
        const all = { subtree: true, attributes: true, childList: true, characterData: true };
        observer.observe(document.getElementById("messages"), all);
    }""")
    page.keyboard.type("Hello")
    page.evaluate("dispatchEvent(new Event('blur'))")
    eventually(lambda: stored(page)["Long"]["draft"]["text"] == "Hello", 20)
    assert page.evaluate("new Promise(requestAnimationFrame).then(() => spy.changes)") == 0


def test_a_reply_in_another_chat_keeps_the_focus_and_marks_its_failure(page):
    open_chat(page, "Old", *SUM)
    answer = hold_reply(page, lambda: page.keyboard.type("Go\n"))
    answer("Half")
    button(page, "New chat").click()
    button(page, "Old").focus()
    answer({"error": {"message": "Out of memory."}})
    expect(page.locator("#chats .trouble")).to_have_text("Reply failed")
    expect(button(page, "Old")).to_be_focused()

    waiting = []
    page.route(CHAT, lambda route: waiting.append(route), times=1)
    with page.expect_request(CHAT):
        field(page).press_sequentially("New\n")
    button(page, "Old").click()
    waiting[0].fulfill(status=502, body="Bad gateway")
    expect(page.locator("#chats .trouble")).to_have_text(["No reply", "Reply failed"])
    answer = hold_reply(page, button(page, "Regenerate").click)
    button(page, "Stop").focus()
    answer("Whole", *STOP)
    expect(field(page)).to_be_focused()
    expect(notices(page)).to_be_empty()
    button(page, "New").click()
    expect(notices(page)).to_contain_text("failed with status 502")


def test_a_hung_server_and_a_denied_microphone_are_explained(fresh, server):
    page = fresh
    page.clock.install()
    visit(page, server.url)
    answer = hold_reply(page, lambda: page.keyboard.type("Go\n"))
    page.clock.fast_forward(31_000)
    expect(page.locator(".assistant")).to_contain_text("It may be busy or stuck.")
    answer("Here.", *STOP)
    expect(page.locator(".assistant .remark")).to_be_hidden()

    turn_on(page, "Talk hands-free")
    expect(page.locator("#voice-state")).to_contain_text("Listening")
    page.evaluate("rig.socket.addEventListener('message', () => (rig.answers = (rig.answers ?? 0) + 1))")
    for count in (1, 2):  # A quiet room is no hung server.
        page.clock.fast_forward(21_000)
        page.wait_for_function("(count) => rig.answers >= count", arg=count, polling=20)
    expect(notices(page)).to_be_empty()
    page.evaluate("rig.hung = rig.denied = true")
    for _ in range(2):
        page.clock.fast_forward(21_000)
    expect(notices(page)).to_contain_text("Hands-free mode has ended. The server does not answer.")
    button(page, "Record audio").click()
    expect(notices(page)).to_contain_text("Allow it in the site's settings")

    page.route("**/web/config", lambda route: None)
    with page.expect_request("**/web/config"):
        field(page).press_sequentially("Again\n")
    page.clock.fast_forward(21_000)
    expect(notices(page)).to_have_text(re.compile("^No reply came.*The server does not answer"))
    expect(field(page)).to_have_value("Again")


def test_a_phone_without_the_key_can_read_its_chats(fresh, host):
    page = fresh
    url = host(api_key="hunter2")
    page.set_viewport_size(PHONE)
    page.goto(f"{url}/static/icon.svg")
    stored(page, saved_chat("Old", *SUM))
    page.goto(url)
    button(page, "Cancel").click()
    expect(notices(page)).to_contain_text("Whoever runs the server has it.")
    button(page, "Chats").click()
    button(page, "Old").click()
    expect(talk(page)).to_have_text(SUM)

    button(page, "Chats").click()
    page.locator("#import-file").set_input_files({"name": "a.json", "mimeType": "text/plain", "buffer": b"?"})
    expect(notices(page)).to_contain_text("a.json was not imported")
    expect(page.locator("#sidebar")).to_be_hidden()  # It would cover that.

    button(page, "Enter the key").click()
    page.get_by_label("API key", exact=True).fill("hunter2")
    page.keyboard.press("Enter")
    expect(page.locator("#device")).to_be_visible()
    for number in range(6):
        attach(page, f"<i>{number} {'minutes_of_the_meeting_' * 6}.txt", b"Text")
    for chip in page.locator("#pending .file").all():
        expect(chip).to_be_in_viewport(ratio=0.99)
        assert chip.evaluate("(chip) => chip.scrollWidth <= chip.clientWidth && !chip.querySelector('i')")
