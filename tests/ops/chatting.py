"""What a person does on the chat page."""

import json

from playwright.sync_api import expect

CHAT = "**/v1/chat/completions"
STOP = ({"choices": [{"delta": {}, "finish_reason": "stop"}]}, None)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def visit(page, url):
    """Open the page and wait until it knows the model. Settings are greedy unless a chat brings its own."""
    page.context.add_init_script("localStorage['gemma-server.settings'] ??= '{\"temperature\": 0}'")
    page.goto(url)
    expect(page.locator("#device")).to_be_visible()


def say(page, text):
    """Send a message, wait until its reply has ended and been saved, and give the reply's element."""
    page.get_by_label("Message").fill(text)
    with page.expect_request(CHAT):
        page.get_by_label("Message").press("Enter")
    return last_reply(page)


def last_reply(page):
    expect(button(page, "Send")).to_be_visible()
    return page.locator(".assistant").last


def script_reply(page, *events):
    """Answer the next request with these events: text for a chunk of content, None for [DONE], or a whole chunk."""
    chunks = [{"choices": [{"delta": {"content": event}}]} if isinstance(event, str) else event for event in events]
    body = "".join(f"data: {json.dumps(chunk) if chunk else '[DONE]'}\n\n" for chunk in chunks)
    page.route(CHAT, lambda route: route.fulfill(body=body, content_type="text/event-stream"), times=1)
