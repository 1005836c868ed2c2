"""The chat page in headless Chromium, against the pocket model."""

import base64
import io
import re
from dataclasses import replace

import av
import numpy as np
from PIL import Image
from playwright.sync_api import expect

from engine import EngineConfig
from tests.media import makers
from tests.support.documents import SAMPLES, docx, paragraph
from tests.support.paths import POCKET
from tests.web.chatting import (
    STOP,
    attach,
    button,
    field,
    hand_over,
    hold_reply,
    last_reply,
    say,
    script_reply,
    sent,
    visit,
)

MEDIA = POCKET / "media"


def test_a_chat_with_settings_a_thought_and_a_reload(page, server):
    requests = []
    page.on("request", lambda request: requests.append(request))
    expect(say(page, "My name is Ada.").locator(".answer")).to_have_text("Hello, Ada.")
    field(page).fill("A draft")
    page.reload()
    expect(page.locator(".answer")).to_have_text("Hello, Ada.")
    expect(field(page)).to_have_value("A draft")
    expect(say(page, "What is my name?").locator(".answer")).to_have_text("Your name is Ada.")

    button(page, "New chat").click()
    button(page, "Think").click()
    reply = say(page, "What is 3 plus 4?")
    expect(reply.locator(".answer")).to_have_text("The sum is 7.")
    expect(reply.locator(".stats")).to_have_text(re.compile(r"[\d.]+ tokens/s · \d+ tokens"))
    expect(reply.get_by_text("Add 3 and 4.")).to_be_hidden()
    reply.get_by_text("Thought").click()
    expect(reply.get_by_text("Add 3 and 4.")).to_be_visible()

    button(page, "Settings").click()
    for label, value in {"System prompt": "Be brief.", "Top k": "3", "Top p": "0.5", "Max tokens": "2"}.items():
        page.get_by_label(label).fill(value)
    page.get_by_label("Theme").select_option("dark")
    button(page, "Done").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(23, 24, 28)")
    expect(say(page, "Count to 50.")).to_contain_text("Cut off at the token limit.")
    body = sent(page)
    assert (body["messages"][0], body["top_k"], body["top_p"]) == ({"role": "system", "content": "Be brief."}, 3, 0.5)

    button(page, "My name is Ada.").click()
    expect(page.locator(".answer")).to_have_text(["Hello, Ada.", "Your name is Ada."])
    assert all(request.url.startswith(server.url) for request in requests)


def test_stop_regenerate_and_edit_by_keyboard(page):
    hold_reply(page, lambda: page.keyboard.type("Count to 50.\n"))("1 2 3")
    expect(page.locator("[aria-busy=true] .answer")).to_contain_text("1 2 3")
    page.keyboard.press("Escape")
    expect(last_reply(page)).to_contain_text("Stopped.")

    button(page, "Regenerate").press("Enter")
    expect(page.locator(".answer")).to_have_text(" ".join(map(str, range(1, 51))))
    last_reply(page)
    button(page, "Edit").press("Enter")
    expect(field(page)).to_be_focused()
    say(page, "Say hello in Japanese.")
    expect(page.locator(".bubble, .answer")).to_have_text(["Say hello in Japanese.", "こんにちは 🙂"])

    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    field(page).dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(field(page)).to_have_value("one\n")


def test_media_by_button_paste_drop_and_microphone(page, tmp_path):
    with av.open(tmp_path / "clip.webm", "w") as clip:
        stream = clip.add_stream("libvpx", rate=1, width=96, height=96)
        for color in ((220, 30, 30), (30, 30, 220)):
            clip.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((96, 96, 3), color, np.uint8))))
        clip.mux(stream.encode())

    with page.expect_file_chooser() as chooser:
        button(page, "Attach a file").click()
    chooser.value.set_files([MEDIA / "blue-left.png", MEDIA / "red-top.png"])
    button(page, "Remove blue-left.png").click()
    expect(say(page, "What color is this?").locator(".answer")).to_have_text("red")

    button(page, "New chat").click()
    hand_over(page, "paste", "middle.wav", "audio/wav", (MEDIA / "middle.wav").read_bytes())
    expect(say(page, "What is this?").locator(".answer")).to_have_text("middle")

    button(page, "New chat").click()
    hand_over(page, "drop", "clip.webm", "video/webm", (tmp_path / "clip.webm").read_bytes())
    expect(say(page, "What colors are these?").locator(".answer")).to_have_text("red then blue")
    expect(page.locator(".user video")).to_have_js_property("videoWidth", 96)

    button(page, "New chat").click()
    button(page, "Record audio").click()
    expect(button(page, "Record audio")).to_have_text("0:01")
    expect(say(page, "What is this?").locator(".answer")).not_to_be_empty()
    assert sent(page)["messages"][0]["content"][1]["audio_url"]["url"].startswith("data:audio/wav;base64,UklGR")
    expect(page.locator(".user audio")).to_have_count(1)


def test_only_modalities_that_are_on_are_offered(fresh, host, pocket, monkeypatch):
    page = fresh
    monkeypatch.setattr(pocket, "info", replace(pocket.info, modalities=frozenset({"image"}), thinking=False))
    visit(page, host(max_body_mb=0.01))
    for name in ("Record audio", "Talk hands-free", "Think"):
        expect(button(page, name)).to_be_hidden()
    for name, size, reason in [("a.wav", 9, "takes no audio"), ("b.wav", 0, "empty"), ("c.wav", 9000, "MB")]:
        hand_over(page, "drop", name, "audio/wav", bytes(size))
        expect(page.locator("#notices")).to_have_text(re.compile(f"{name} was not attached.*{reason}"))
    expect(page.locator("#pending li")).to_have_count(0)


def test_documents(page):
    pdf = io.BytesIO()
    Image.open(MEDIA / "red-top.png").save(pdf, "PDF")
    files = {"scan.pdf": pdf.getvalue(), "sum.ts": b"let sum = 7;\r\n", "Makefile": "all: café".encode("utf-16")}
    files |= {"a.docx": docx(paragraph("Moored")), "stock.csv": (SAMPLES / "from-excel.csv").read_bytes()}
    for name, data in files.items():
        attach(page, name, data, "video/mp2t" if name == "sum.ts" else "")
    expect(say(page, "What is this?").locator(".stats")).to_be_visible()
    *parts, _ = sent(page)["messages"][0]["content"]
    assert {
        part["file"]["filename"]: base64.b64decode(part["file"]["file_data"].split(",")[1]) for part in parts
    } == files
    expect(page.locator(".user .file")).to_have_text(list(files))

    attach(page, "cut.pdf", pdf.getvalue()[:100])
    say(page, "And this?")
    expect(page.locator("#notices")).to_contain_text("cut.pdf was refused")


def test_the_page_asks_for_the_key(fresh, host):
    page = fresh
    page.goto(host(api_key="hunter2"))
    page.get_by_label("API key", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That key is wrong.")).to_be_visible()
    page.get_by_label("API key", exact=True).fill("hunter2")
    page.keyboard.press("Enter")
    expect(page.locator("#device")).to_be_visible()
    page.reload()
    expect(say(page, "What is 3 plus 4?").locator(".stats")).to_be_visible()
    assert "hunter2" not in page.evaluate("JSON.stringify(localStorage)")


def test_a_real_browser_meets_the_origin_guard(fresh, host, logged):
    page = fresh
    url = host(allowed_hosts="box.test")
    page.goto(url.replace("127.0.0.1", "rebound.test"))
    expect(page.locator("#notices")).to_contain_text("GEMMA_ALLOWED_HOSTS")

    page.goto(url.replace("127.0.0.1", "rebound.test") + "/missing")  # A document without our page's policy.
    blind_post = "(url) => fetch(url, {method: 'POST', mode: 'no-cors', body: '{}'}).catch(() => {}).then(() => {})"
    for target in (url, url.replace("127.0.0.1", "box.test"), ""):
        page.evaluate(blind_post, f"{target}/v1/chat/completions")

    visit(page, url.replace("127.0.0.1", "box.test"))  # Plain HTTP, where browsers withhold several APIs.
    assert [line.split()[2] for line in logged() if line.startswith("POST")] == ["403"] * 3
    expect(say(page, "What is 3 plus 4?").locator(".answer")).to_have_text("The sum is 7.")
    button(page, "Record audio").click()
    expect(page.locator("#notices")).to_contain_text("microphone only on localhost or over HTTPS")
    button(page, "Talk hands-free").click()
    expect(page.locator("#notices")).to_contain_text(re.compile("Hands-free mode has ended.*over HTTPS"))


def test_replies_stay_text_and_fit_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 640})
    markup = "<img src=x onerror=alert(1)><script>alert(1)</script>"
    links = "![picture](http://pictures.test/a.png) [run](javascript:alert(1)) [see](data:text/html,x)"
    wide = f"{'w' * 300}\n\n```\n{'x' * 300}\n```\n\n{'|column' * 30}|\n{'|-' * 30}|"
    script_reply(page, markup, "\n\n", links, "\n\n", wide, *STOP)
    reply = say(page, markup)
    expect(reply).to_contain_text(markup)
    expect(page.locator("#messages :is(img, script), #chats :is(img, script)")).to_have_count(0)
    assert reply.locator("a").evaluate_all("(all) => all.map((a) => a.href)") == ["http://pictures.test/a.png"]
    assert page.locator("html, #scroller").evaluate_all("(all) => all.every((e) => e.scrollWidth <= e.clientWidth)")
    expect(button(page, "Send")).to_be_in_viewport()
    button(page, "Chats").click()
    expect(button(page, "New chat")).to_be_focused()


MARKDOWN = {
    "**b *c*** *d* `**e**` ~~f~~": "<p><strong>b <em>c</em></strong> <em>d</em> <code>**e**</code> <s>f</s></p>",
    "snake_case_name, 2*3*4 and 2 * 3 * 4": "<p>snake_case_name, 2*3*4 and 2 * 3 * 4</p>",
    r"$a_1 *b* c_2$ and \*x\*": "<p>$a_1 *b* c_2$ and *x*</p>",
    "$5 or **$6**": "<p>$5 or <strong>$6</strong></p>",
    "## Title\none\ntwo\n\n---\n> quoted": "<h2>Title</h2><p>one<br>two</p><hr><blockquote><p>quoted</p></blockquote>",
    "3. a\n   * b\n\n4. c\n\nend": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li>'
    "<li><p>c</p></li></ol><p>end</p>",
    "See http://a.test/b_(c).": '<p>See <a href="http://a.test/b_(c)">http://a.test/b_(c)</a>.</p>',
    "a|b\n-|-\n1|`x\\|y`": "<div><table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td>1</td><td><code>x|y</code></td></tr></tbody></table></div>",
    "* a\n  ```py\n  # b\n\n  \t<c>": "<ul><li><p>a</p><div><pre><code># b\n\n\t&lt;c&gt;</code></pre></div></li></ul>",
    "a\n\n    if b:\n        *c*\n\nd": "<p>a</p><div><pre><code>if b:\n    *c*</code></pre></div><p>d</p>",
    "\t# a": "<div><pre><code># a</code></pre></div>",
    "1. a\n\n       b": '<ol start="1"><li><p>a</p><div><pre><code>b</code></pre></div></li></ol>',
    "__init__ in main.py<br>**注意、**这": "<p>__init__ in main.py<br><strong>注意、</strong>这</p>",
    "\\(a_1\\)\n=\nb": r"<p>\(a_1\)<br>=<br>b</p>",
    "[1]: http://a.test": '<p>[1]: <a href="http://a.test">http://a.test</a></p>',
    "![](http://a.test) [b](/c) <ftp://d.test>": '<p><a href="http://a.test">http://a.test</a> '
    "[b](/c) &lt;ftp://d.test&gt;</p>",
}


def test_markdown_comes_out_the_same_whole_and_letter_by_letter(page):
    render = """async (pieces) => {
        const { renderMarkdown } = await import("./static/markdown.js");
        const box = document.createElement("div");
        pieces.forEach((_, at) => renderMarkdown(box, pieces.slice(0, at + 1).join("")));
        return box.innerHTML.replace(/<header>.*?<.header>| (dir|class|title|target|rel)=".*?"/g, "");
    }"""
    for text, html in MARKDOWN.items():
        assert page.evaluate(render, [text]) == page.evaluate(render, list(text)) == html
        assert page.evaluate(render, [text.replace("\n", "\r\n")]) == html
    for endless in ("> ", "- ", "*a ", "**a ", "[", "[a](", "`a``", "_a ", "$a ", " "):  # A model stuck in a loop.
        assert page.evaluate(render, [endless * 5000 + "end"]).count("end") == 1
    assert page.evaluate(render, ["**" * 5000 + "end" + "**" * 5000]).count("<strong>") < 100


def test_code_is_copied_as_written_and_columns_are_aligned(page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    script_reply(page, "Run:\n\n    if a:\n", "        b()\n\n```py\nc = 1\n```\n\n", "d|e\n:-:|-:\n1|2", *STOP)
    reply = say(page, "Hi")
    expect(reply.locator(".code header")).to_have_text(["", "py"])
    for block, code in zip(reply.locator(".code").all(), ["if a:\n    b()", "c = 1"], strict=True):
        button(block, "Copy the code").click()
        assert page.evaluate("navigator.clipboard.readText()") == code
    expect(reply.locator("td").first).to_have_css("text-align", "center")
    expect(reply.locator("td").last).to_have_css("text-align", "end")


def test_a_video_whose_sound_does_not_fit_can_be_sent_without_it(page):
    sound = makers.tones(makers.LOW, seconds=200, rate=8000)
    attach(page, "long.mp4", makers.video([makers.picture()], sound=sound, rate=8000), "video/mp4")
    say(page, "What color is this?")
    advice = "Send a part of it, or choose “Send videos without sound” in the settings."
    expect(page.locator("#notices")).to_contain_text(f"long.mp4 is too long for the model. {advice}")
    button(page, "Settings").click()
    page.get_by_label("Send videos without sound").check()
    button(page, "Done").click()
    expect(say(page, "What color is this?").locator(".answer")).to_have_text("red")


def test_the_picked_model_answers_and_is_named(fresh, host, pocket, monkeypatch, tmp_path):
    blind = {"model": str(POCKET / "model"), "vision": False, "audio": False}
    config = EngineConfig(models={"blind": blind, "broken": {"model": str(tmp_path)}})
    monkeypatch.setattr(pocket, "options", replace(pocket.options, config=config))
    visit(fresh, host())
    picker = fresh.get_by_role("combobox", name="Model")
    expect(picker.locator("option")).to_have_text(["model", "blind", "broken"])
    picker.select_option("blind")
    expect(fresh.locator("#record")).to_be_hidden()
    fresh.reload()
    expect(picker).to_have_value("blind")
    expect(say(fresh, "Say hello in Japanese.").locator(".stats")).to_contain_text("blind · ")
    assert sent(fresh)["model"] == "blind"
    picker.select_option("broken")
    expect(fresh.locator("#notices")).to_contain_text("The model broken cannot be loaded")
    expect(picker).to_have_value("model")
