"""What a person does on the chat page."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
STOP = ({"choices": [{"delta": {}, "finish_reason": "stop"}]}, None)

# Playwright can neither read a body that is a Blob nor answer a little at a time, so the page's fetch does both.
_SPY = """
localStorage["gemma-server.settings"] ??= '{"temperature": 0}';
window.spy ??= { fetch, bodies: [], hold: false };
window.fetch = (path, options) => {
    if (!options?.body) return spy.fetch.call(window, path, options);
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


def visit(page, url):
    """Open the page and wait until it knows the model. Settings are greedy unless a chat brings its own."""
    page.add_init_script(_SPY)
    page.goto(url)
    expect(page.locator("#device")).to_be_visible()


def reload(page):
    page.reload()
    expect(page.locator("#device")).to_be_visible()


def attach(page, name, data, type=""):
    page.locator("#files").set_input_files({"name": name, "mimeType": type, "buffer": data})
    expect(button(page, f"Remove {name}")).to_be_visible()


def say(page, text):
    """Send a message, wait until its reply has ended, and give the last reply's element."""
    field(page).fill(text)
    with page.expect_request("**/web/config"):
        field(page).press("Enter")
    return last_reply(page)


def last_reply(page):
    expect(button(page, "Stop")).to_be_hidden()
    return page.locator(".assistant").last


def sent(page):
    """The body of the last request."""
    return json.loads(page.evaluate("spy.bodies.at(-1).text()"))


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
