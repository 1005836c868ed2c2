"""What a person does on the chat page."""

import base64
import json
import mimetypes

from playwright.sync_api import expect

from tests.support.paths import POCKET

RED = (POCKET / "media" / "red-top.png").read_bytes()
SUM = ["What is 3 plus 4?", "The sum is 7."]
CHAT = "**/v1/chat/completions"
STOP = ({"choices": [{"delta": {}, "finish_reason": "stop"}]}, None)

# Playwright can neither read a body that is a Blob nor answer a little at a time, so the page's fetch does both.
SPY = """
localStorage["gemma-server.settings"] ??= '{"temperature": 0}';
window.spy ??= { fetch, bodies: [], hold: false };
window.fetch = async (path, options) => {
    if (!(options?.body instanceof Blob)) return spy.fetch.call(window, path, options);
    spy.bodies.push(options.body);
    if (!spy.hold) return spy.fetch.call(window, path, options);
    spy.hold = false;
    const stream = new ReadableStream({ start: (controller) => (spy.held = controller) });
    options.signal.onabort = () => spy.held.error(options.signal.reason);
    return new Response(stream.pipeThrough(new TextEncoderStream()));
};
"""


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def field(page):
    return page.get_by_label("Message", exact=True)


def talk(page):
    """The text of each message on the screen."""
    return page.locator(".bubble, .answer")


def listed(page):
    """The title of each chat in the list."""
    return page.locator("#chats .title")


def notices(page):
    return page.locator("#notices")


def visit(page, url):
    """Open the page and wait until it knows the model. Settings are greedy unless a chat brings its own."""
    page.goto(url)
    expect(page.locator("#device")).to_be_visible()


def reload(page):
    page.reload()
    expect(page.locator("#device")).to_be_visible()


def attach(page, name, data, type=""):
    """Without a `type`, it has the one that goes with its name."""
    type = type or mimetypes.guess_type(name)[0] or ""
    page.locator("#files").set_input_files({"name": name, "mimeType": type, "buffer": data})
    expect(button(page, f"Remove {name}")).to_be_visible()


def hand_over(page, how, name, type, data):
    """Paste or drop a file."""
    script = """([how, name, type, data]) => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], name, { type }));
        const event = new Event(how, { bubbles: true, cancelable: true });
        event.clipboardData = event.dataTransfer = transfer;
        document.activeElement.dispatchEvent(event);
    }"""
    page.evaluate(script, [how, name, type, base64.b64encode(data).decode()])


def configure(page, label, value):
    button(page, "Settings").click()
    page.get_by_label(label).fill(value)
    page.keyboard.press("Escape")


def say(page, text):
    """Send a message, wait until its reply has ended, and give the last reply's element."""
    field(page).fill(text)
    with page.expect_request("**/web/config*"):
        page.keyboard.press("Enter")
    return last_reply(page)


def last_reply(page):
    # An `expect` would look less and less often, and so wait long after the reply has ended.
    page.wait_for_function("() => document.getElementById('stop').hidden", polling=20)
    return page.locator(".assistant").last


def sent(page):
    """The body of the last request."""
    return json.loads(page.evaluate("spy.bodies.at(-1).text()"))


def contents(page):
    """What the last request holds, message by message: text, or a list of texts and parts' types."""
    return [
        content if isinstance(content, str) else [part.get("text", part["type"]) for part in content]
        for content in (message["content"] for message in sent(page)["messages"])
    ]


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


def saved_chat(title, *texts, **fields):
    """A record for `stored`, whose messages take turns."""
    messages = [
        {"role": ("user", "assistant")[at % 2], "text": text, "ending": "stop"} for at, text in enumerate(texts)
    ]
    record = {"version": 1, "id": title, "title": title, "updated": 1, "settings": {"temperature": 0}}
    return record | {"messages": messages} | fields


def open_chat(page, title, *texts, **fields):
    """Import a chat with these messages."""
    data = json.dumps(saved_chat(title, *texts, **fields)).encode()
    page.locator("#import-file").set_input_files({"name": "chat.json", "mimeType": "text/plain", "buffer": data})
    expect(page.locator(".message")).to_have_count(len(texts))


def downloaded(page, click):
    with page.expect_download() as download:
        click.click()
    return json.loads(download.value.path().read_text(encoding="utf-8"))


def script_reply(page, *events):
    """Answer the next request with these events: text for a chunk of content, None for [DONE], or a whole chunk."""
    page.route(CHAT, lambda route: route.fulfill(body=_stream(events), content_type="text/event-stream"), times=1)


def hold_reply(page, ask):
    """Call `ask`, and keep the request that it causes waiting. Gives a function that sends events in answer."""
    page.evaluate("spy.hold = true")
    ask()
    page.wait_for_function("() => !spy.hold")
    return lambda *events: page.evaluate("(text) => spy.held.enqueue(text)", _stream(events))


def _stream(events):
    chunks = [{"choices": [{"delta": {"content": event}}]} if isinstance(event, str) else event for event in events]
    return "".join(f"data: {json.dumps(chunk) if chunk else '[DONE]'}\n\n" for chunk in chunks)
