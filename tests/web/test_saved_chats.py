"""Saved chats outlive releases. Never edit a chat-v*.json: it is what that version left in people's browsers."""

import json
from pathlib import Path

from playwright.sync_api import expect

from tests.web.chatting import (
    STOP,
    button,
    downloaded,
    field,
    hold_reply,
    last_reply,
    listed,
    reload,
    say,
    script_reply,
    sent,
    stored,
    talk,
    visit,
)

V1_PATH = Path(__file__).parent / "chat-v1.json"
V1 = json.loads(V1_PATH.read_text())
# Lays a downloaded chat out as version 2 did: its files are blobs, in a table of their own.
_AS_VERSION_2 = """(record) => new Promise((resolve) => {
    const request = indexedDB.open("gemma-server", 2);
    request.onupgradeneeded = () => {
        const files = request.result.createObjectStore("files");
        for (const file of [...record.messages, record.draft].flatMap(({ attachments }) => attachments ?? [])) {
            const [, type, base64] = file.data.split(/[:,]|;base64,/);
            const bytes = Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
            files.put(new Blob([bytes], { type }), [record.id, file.id]);
            delete file.data;
        }
        request.result.createObjectStore("chats", { keyPath: "id" }).put(record);
    };
    request.onsuccess = () => resolve(request.result.close());
})"""


def expect_the_fixture(page):
    expect(page.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 48)
    expect(page.locator(".answer strong")).to_have_text("red")
    for text in ("Look.", "A notice from the server.", "41.5 tokens/s", "1 2 3", "The server is stopping."):
        expect(page.locator("#messages")).to_contain_text(text)


def as_version_1(message):
    kept = {name: value for name, value in message.items() if name not in ("id", "parent")}
    return kept | ({"attachments": list(map(as_version_1, kept["attachments"]))} if "attachments" in kept else {})


def test_version_1_opens_goes_on_and_is_upgraded_whole(fresh, open_with):
    page = fresh
    open_with(V1 | {"pinned": True}, draft="Unsent")
    expect(field(page)).to_have_value("Unsent")
    field(page).clear()
    button(page, V1["title"]).click()
    expect_the_fixture(page)
    assert stored(page)[V1["title"]] == V1 | {"pinned": True}  # Only a change upgrades it.

    expect(say(page, "What is 3 plus 4?").locator(".stats")).to_be_visible()
    body = sent(page)
    assert [body[name] for name in ("temperature", "top_p", "top_k", "max_tokens", "seed")] == [0, 0.9, 40, 20, 5]
    assert body["messages"][0]["content"] == "Be brief."
    assert body["messages"][1]["content"][0]["image_url"]["url"] == V1["messages"][0]["attachments"][0]["data"]
    reload(page)
    expect_the_fixture(page)
    button(page, V1["title"]).hover()
    saved = downloaded(page, button(page, f"Download {V1['title']}"))
    assert list(map(as_version_1, saved["messages"][:4])) == V1["messages"]
    assert (len(saved["messages"]), saved["pinned"], saved["settings"]) == (6, True, V1["settings"])
    assert stored(page)[V1["title"]]["version"] == 3


def test_chats_that_cannot_be_read_are_listed_and_left_alone(fresh, open_with):
    page = fresh
    newer = {"id": "a", "version": 4, "title": "Newer", "turns": ["kept"]}
    damaged = V1 | {"title": "Damaged", "messages": [None]}
    open_with(newer, damaged)
    expect(page.locator("#chats .trouble")).to_have_text(["It is damaged", "A newer release saved it"])
    page.get_by_text("A newer release saved it").click()
    assert downloaded(page, button(page, "Download it")) == newer

    page.evaluate("sessionStorage['gemma-server.chat'] = '\"a\"'")  # It was open when the server was downgraded.
    page.reload()
    expect(page.locator("#notices")).to_contain_text("cannot be opened")
    say(page, "Hello.")
    records = stored(page)
    assert (records["Newer"], records["Damaged"], len(records)) == (newer, damaged, 3)


def test_two_tabs_agree(fresh, open_with, server):
    page = fresh
    open_with(V1)
    button(page, V1["title"]).click()
    expect(talk(page)).to_have_count(4)
    other = page.context.new_page()
    visit(other, server.url)

    # Both write at once, and each keeps the other's work.
    answers = [hold_reply(tab, button(tab, "Regenerate").click) for tab in (page, other)]
    for answer, text in zip(answers, ("Mine.", "Theirs."), strict=True):
        answer(text, *STOP)
    field(other).fill("A draft")
    expect(field(page)).to_have_value("A draft")
    for tab in (page, other):
        expect(last_reply(tab).locator(".versions")).to_contain_text("/3")
    assert {message["text"] for message in stored(page)[V1["title"]]["messages"][3:]} == {"1 2 3", "Mine.", "Theirs."}

    hold_reply(other, lambda: field(other).press("Enter"))("Still writing")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, V1["title"]).hover()
    button(page, f"Delete {V1['title']}").click()
    assert downloaded(other, button(other, "Download it"))["messages"][-1]["text"] == "Still writing"
    reload(other)
    for tab in (page, other):
        expect(tab.locator("#chats li, .message")).to_have_count(0)
    assert stored(page) == {}


def test_a_full_disk_is_reported_and_the_chat_can_be_rescued(fresh, server):
    page = fresh
    disk = page.context.new_cdp_session(page)
    disk.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    visit(page, server.url)
    script_reply(page, "Worth keeping.", *STOP)
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text("is not saved")
    button(page, "New chat").click()
    assert downloaded(page, button(page, "Download it"))["messages"][1]["text"] == "Worth keeping."

    page.get_by_text("Not saved", exact=True).click()
    disk.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    expect(page.locator(".answer")).to_have_text("Worth keeping.")
    say(page, "Again.")
    expect(page.locator("#notices")).to_be_empty()
    assert len(stored(page)["Hello."]["messages"]) == 4


def test_import_never_replaces_and_delete_asks_first(fresh, open_with):
    page = fresh
    open_with(V1 | {"title": "Here first"})
    remote = json.loads(json.dumps(V1).replace("data:image", "http://pictures.test/"))
    for name, text in {"remote.json": json.dumps(remote), "notes.json": "not JSON"}.items():
        page.locator("#import-file").set_input_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})
        expect(page.locator("#notices")).to_contain_text(f"{name} was not imported")
    page.locator("#import-file").set_input_files(V1_PATH)
    expect_the_fixture(page)

    button(page, V1["title"]).hover()
    button(page, f"Delete {V1['title']}").click()  # Playwright declines the question.
    assert stored(page).keys() == {"Here first", V1["title"]}
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, f"Delete {V1['title']}").click()
    expect(listed(page)).to_have_text(["Here first"])
    assert stored(page).keys() == {"Here first"}


def test_versions_2_and_3_open_whole(fresh, server):
    page = fresh
    path = V1_PATH.with_name("chat-v2.json")
    record = json.loads(path.read_text())
    page.goto(f"{server.url}/static/icon.svg")
    page.evaluate(_AS_VERSION_2, record)
    visit(page, server.url)
    button(page, record["title"]).click()
    expect_version_2(page)
    assert stored(page)[record["title"]]["version"] == 2  # Only a change upgrades it.
    upgraded = record | {"version": 3, "own_system": False, "chosen": []}
    assert downloaded(page, button(page, f"Download {record['title']}")) == upgraded

    page.locator("#import-file").set_input_files(path)
    expect(listed(page)).to_have_count(2)
    expect(page.locator("#chats li").last.locator("[aria-current]")).to_be_visible()
    expect_version_2(page)
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Cancel").click()
    expect(field(page)).to_have_value("A draft")
    expect(page.locator("#pending")).to_have_text("notes.txt")
    button(page, "Previous version").first.click()
    expect(talk(page)).to_have_text(["Hello."])

    page.locator("#import-file").set_input_files(path.with_name("chat-v3.json"))
    expect(talk(page)).to_have_text(["Second"])
    button(page, "Previous version").click()
    expect(talk(page)).to_have_text(["First", "The chosen answer"])


def expect_version_2(page):
    expect(talk(page)).to_have_text(["What color is this?", "red"])
    expect(page.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 48)
    expect(page.locator(".versions")).to_have_text(["2/2", "1/2"])
    expect(field(page)).to_have_value("Which color is this?")
