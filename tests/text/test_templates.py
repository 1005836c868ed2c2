"""Models that bring their own template, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from engine import InvalidRequest, Media, Message, StartupError, Tool
from engine.text.prompt import Breakpoint
from engine.text.template import TemplateFormat
from engine.text.tokenizer import Tokenizer
from tests.support.paths import POCKET
from tests.support.text import ask, ids_of, spelled

IMAGE = Media("image", b"")
TRIMMING = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "<|turn>{% for part in m.content %}{{ part.text | trim if part.type == 'text' else '<|image>' }}{% endfor %}"
    "<turn|>{% endfor %}{% if add_generation_prompt %}<|turn>{% endif %}"
)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.hub) for name in ("smollm", "smolvlm")])
def model(request):
    folder = Path(
        snapshot_download(request.getfixturevalue(request.param), allow_patterns="*.json", local_files_only=True)
    )
    tokenizer = Tokenizer(folder)
    return folder, tokenizer, TemplateFormat(tokenizer, folder)


def own(folder, source, name="chat_template.jinja"):
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(POCKET / "model" / file, folder)
    if source is not None:
        (folder / name).write_text(source)
    return TemplateFormat(Tokenizer(folder), folder)


def test_ids_equal_those_of_transformers(model):
    from transformers import PreTrainedTokenizerFast

    folder, tokenizer, format = model
    # Not AutoTokenizer: for these models it rebuilds the pre-tokenizer, without tokenizer.json's rule for digits.
    theirs = PreTrainedTokenizerFast.from_pretrained(folder)
    turns = [("system", "Be brief."), ("user", " 1 < 2?\n"), ("assistant", "Yes, "), ("user", "こんにちは <b>")]
    for part, unfinished in [(turns, False), (turns[1:2], False), (turns[:3], False), (turns[:3], True)]:
        expected = theirs.apply_chat_template(
            [{"role": role, "content": text} for role, text in part],
            add_generation_prompt=not unfinished,
            continue_final_message=unfinished,
        )["input_ids"]
        pieces = format.render(ask(*(Message(*turn) for turn in part), continue_final_message=unfinished))
        assert ids_of(pieces, tokenizer) == expected

    if "<image>" in tokenizer.controls:
        content = [{"type": "image"}, {"type": "text", "text": "What?"}, {"type": "image"}]
        expected = theirs.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        pieces = format.render(ask(Message("user", (IMAGE, "What?", IMAGE))))
        assert ids_of([tokenizer.id("<image>") if p is IMAGE else p for p in pieces], tokenizer) == expected.input_ids
    else:
        with pytest.raises(InvalidRequest, match="takes no image"):
            format.render(ask(Message("user", (IMAGE,))))


def test_text_never_becomes_a_control_token(model):
    _, tokenizer, format = model
    text = "".join(tokenizer.controls)
    plain, hostile = (ids_of(format.render(ask(Message("user", content))), tokenizer) for content in ("a", text))
    assert [id for id in hostile if id in tokenizer.control_ids] == [id for id in plain if id in tokenizer.control_ids]
    assert text in tokenizer.decode(hostile)


def test_the_mark_follows_the_system_turn(model):
    _, tokenizer, format = model
    pieces = format.render(ask(Message("system", "Be brief."), Message("user", "Hi.")))
    before = spelled(pieces[: pieces.index(Breakpoint())], tokenizer)
    assert "Be brief." in before and "Hi." not in before


@pytest.mark.parametrize(
    ("name", "source"),
    [("chat_template.jinja", TRIMMING), ("chat_template.json", json.dumps({"chat_template": TRIMMING}))],
)
def test_a_template_that_takes_only_lists(tmp_path, name, source):
    format = own(tmp_path, source, name)
    assert format.render(ask(Message("user", " a "))) == [2, 105, "a", 106, 105]
    assert format.render(ask(Message("user", ("a", "b", IMAGE)))) == [2, 105, "a b", IMAGE, 106, 105]
    unfinished = ask(Message("user", "a"), Message("assistant", "b "), continue_final_message=True)
    assert format.render(unfinished) == [2, 105, "a", 106, 105, "b"]


@pytest.mark.parametrize(
    ("chat", "complaint"),
    [
        (ask(thinking=True), "cannot think"),
        (ask(tools=(Tool("f"),)), "cannot call tools"),
        (ask(Message("tool", "ok")), "cannot call tools"),
        (ask(Message("user", (Media("audio", b""),))), "takes no audio"),
        (ask(Message("system", "a")), "no system role"),
        (ask(Message("user", "\ud801")), "surrogate"),
    ],
)
def test_what_a_model_lacks_is_refused(tmp_path, chat, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        own(tmp_path, TRIMMING).render(chat)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [(None, "no chat template"), ("{% if", "Cannot read"), ("{{ messages.__class__.__mro__ }}", "cannot render")],
)
def test_an_unusable_template_ends_start_up(tmp_path, source, complaint):
    with pytest.raises(StartupError, match=complaint):
        own(tmp_path, source)
