"""Saved chats outlive releases. Never edit chat-v1.json: it is what version 1 left in people's browsers."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.ops.chatting import CHAT, STOP, button, say, script_reply, visit

V1_PATH = Path(__file__).parent / "chat-v1.json"
V1 = json.loads(V1_PATH.read_text())


def stored(page, *records):
    """Put these in the database as version 1 lays it out, and give all that it then holds, by title."""
    script = """(records) => new Promise((resolve) => {
        const request = indexedDB.open("gemma-server");
        request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
        request.onsuccess = () => {
            const table = request.result.transaction("chats", "readwrite").objectStore("chats");
            records.forEach((record) => table.put(record));
            const all = table.getAll();
            table.transaction.oncomplete = () => resolve(all.result);
            request.result.close();
        };
    })"""
    return {record["title"]: record for record in page.evaluate(script, list(records))}


@pytest.fixture
def open_with(page, server):
    def start(*records):
        page.goto(f"{server.url}/static/icon.svg")
        stored(page, *records)
        visit(page, server.url)

    return start


def downloaded(page, click):
    with page.expect_download() as download:
        click.click()
    return json.loads(download.value.path().read_text(encoding="utf-8"))


def test_version_1_opens_goes_on_and_keeps_unknown_fields(page, open_with):
    open_with(V1 | {"pinned": True})
    button(page, V1["title"]).click()
    expect(page.get_by_alt_text("red.png")).to_have_js_property("naturalWidth", 48)
    expect(page.locator(".answer strong")).to_have_text("red")
    for text in ("Look.", "A notice from the server.", "41.5 tokens/s", "1 2 3", "The server is stopping."):
        expect(page.locator("#messages")).to_contain_text(text)

    with page.expect_request(CHAT) as request:
        expect(say(page, "What is 3 plus 4?").locator(".stats")).to_be_visible()
    sent = request.value.post_data_json
    assert [sent[name] for name in ("temperature", "top_p", "top_k", "max_tokens", "seed")] == [0, 0.9, 40, 20, 5]
    assert sent["messages"][0]["content"] == "Be brief."
    assert sent["messages"][1]["content"][0]["image_url"]["url"] == V1["messages"][0]["attachments"][0]["data"]
    (saved,) = stored(page).values()
    assert (saved["messages"][:4], len(saved["messages"]), saved["pinned"]) == (V1["messages"], 6, True)


def test_chats_that_cannot_be_read_are_listed_and_left_alone(page, open_with):
    newer = {"id": "a", "version": 2, "title": "Newer", "turns": ["kept"]}
    damaged = V1 | {"title": "Damaged", "messages": [None]}
    open_with(newer, damaged)
    expect(page.locator("#chats small")).to_have_text(["It is damaged", "A newer release saved it"])
    page.get_by_text("A newer release saved it").click()
    assert downloaded(page, button(page, "Download it")) == newer

    page.evaluate("sessionStorage['gemma-server.chat'] = '\"a\"'")  # It was open when the server was downgraded.
    page.reload()
    expect(page.locator("#notices")).to_contain_text("cannot be opened")
    say(page, "Hello.")
    records = stored(page)
    assert (records["Newer"], records["Damaged"], len(records)) == (newer, damaged, 3)


def test_what_another_tab_saved_is_not_overwritten(page, open_with):
    open_with(V1)
    button(page, V1["title"]).click()
    expect(page.locator(".answer")).to_have_count(2)
    theirs = V1 | {"revision": 8, "messages": V1["messages"][:2]}
    stored(page, theirs)
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text("another tab")
    records = stored(page)
    assert (records[V1["title"]], len(records[f"{V1['title']} (copy)"]["messages"]), len(records)) == (theirs, 6, 2)


def test_a_full_disk_is_reported_and_the_chat_can_be_rescued(page, server):
    disk = page.context.new_cdp_session(page)
    disk.send("Storage.overrideQuotaForOrigin", {"origin": server.url, "quotaSize": 1})
    visit(page, server.url)
    script_reply(page, "Worth keeping.", *STOP)
    say(page, "Hello.")
    expect(page.locator("#notices")).to_contain_text("is not saved")
    button(page, "New chat").click()
    assert downloaded(page, button(page, "Download it"))["messages"][1]["text"] == "Worth keeping."

    disk.send("Storage.overrideQuotaForOrigin", {"origin": server.url})
    page.get_by_text("Not saved", exact=True).click()
    expect(page.locator(".answer")).to_have_text("Worth keeping.")
    say(page, "Again.")
    expect(page.locator("#notices")).to_be_empty()
    assert len(stored(page)["Hello."]["messages"]) == 4


def test_import_never_replaces_and_delete_asks_first(page, open_with):
    open_with(V1 | {"title": "Here first"})
    remote = json.loads(json.dumps(V1).replace("data:image", "http://pictures.test/"))
    for name, text in {"remote.json": json.dumps(remote), "notes.json": "not JSON"}.items():
        page.locator("#import-file").set_input_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})
        expect(page.locator("#notices")).to_contain_text(f"{name} was not imported")
    page.locator("#import-file").set_input_files(V1_PATH)
    expect(page.locator(".answer")).to_have_count(2)

    button(page, V1["title"]).hover()
    assert downloaded(page, button(page, f"Download {V1['title']}"))["messages"] == V1["messages"]
    button(page, f"Delete {V1['title']}").click()  # Playwright declines the question.
    assert stored(page).keys() == {"Here first", V1["title"]}
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, f"Delete {V1['title']}").click()
    expect(page.locator("#chats li")).to_have_text(["Here first"])
    assert stored(page).keys() == {"Here first"}
