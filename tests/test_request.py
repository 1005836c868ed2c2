"""The forms that people try first."""

import pytest
from PIL import Image

from engine import Chat, InvalidRequest, Media, Message, Request, Sampling
from tests.protocols.samples import COLOR, RED_URI, SUM, TONES, user
from tests.support.paths import POCKET

RED = POCKET / "media" / "red-top.png"


@pytest.mark.parametrize(
    ("prompt", "answer"),
    [
        (SUM, "The sum is 7."),
        ([{"role": "developer", "content": "Be brief."}, *user(SUM)], "The sum is 7."),
        (user([{"type": "image_url", "image_url": {"url": RED_URI}}, {"type": "text", "text": COLOR}]), "red"),
        (user([{"type": "input_audio", "input_audio": {"data": TONES}}, "Listen."]), "low high"),
        (user([RED, COLOR]), "red"),
        (Chat([Message("user", (Media("image", RED), COLOR))]), "red"),
        (user([Image.new("CMYK", (96, 96), (255, 255, 0, 0)), COLOR]), "blue"),
        (user([{"type": "image", "image": Image.new("RGB", (96, 96), "blue")}, COLOR]), "blue"),
    ],
)
def test_a_prompt_in_any_form(pocket, prompt, answer):
    assert pocket.submit(Request(prompt, Sampling(temperature=0))).result()[0].text == answer


def test_a_path_to_a_text_file_is_a_document(pocket, tmp_path):
    (tmp_path / "notes.md").write_text("# Rain")
    text = pocket.detokenize(pocket.tokenize(Chat(user([tmp_path / "notes.md"]))))
    assert '<document name="notes.md">\n# Rain\n</document>' in text


def test_a_tool_loop_in_dictionaries(pocket):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    result = {"role": "tool", "tool_call_id": "1", "content": "ok"}
    chat = Chat([*user(SUM), {"role": "assistant", "content": None, "tool_calls": [call]}, result])
    assert "call:f{a:1}<tool_call|><|tool_response>response:f{" in pocket.detokenize(pocket.tokenize(chat))


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([{"content": "Hi."}], r"messages\[0\] lacks 'role'"),
        ([{"role": "human", "content": "Hi."}], "the role 'human'"),
        (["Hi."], "is not a message"),
        (user([{"type": "hologram"}]), "'hologram'"),
        (user([POCKET / "missing.png"]), "Cannot read .*missing.png"),
    ],
)
def test_a_slip_is_named(messages, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        Request(messages)
