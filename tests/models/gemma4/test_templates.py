"""Gemma 4 with a chat template in its folder or its adapter's, against transformers."""

import json
import shutil

import pytest

from engine import Chat, ContextExceeded, InvalidRequest, Media, Message, Options, StartupError, Tool, ToolCall
from engine.models.gemma4.chat import Gemma4Format
from engine.models.gemma4.template import MAX_MESSAGES
from engine.models.registry import open_family
from engine.text.prompt import Breakpoint
from engine.text.tokenizer import Tokenizer
from tests.models.gemma4.prompts import ALPACA, FULL, TEXT_ONLY, WITH_A_RULE, chosen
from tests.support.loading import load, question
from tests.support.paths import POCKET, ROOT
from tests.support.saved_tokenizers import our_ids, reference_ids, saved, saved_model
from tests.support.text import ids_of, spelled

USER = {"role": "user", "content": "Weather in <Lima>? "}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "C."}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "W.", "parameters": PARAMETERS}
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": {"city": "Lima"}}}
LOOP = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": "1", "content": "Sunny."},
]


@pytest.mark.parametrize("template", [None, FULL, "{# A later revision. #}" + FULL, TEXT_ONLY])
def test_a_template_that_writes_what_googles_does_keeps_our_format(tmp_path, template):
    assert isinstance(chosen(tmp_path, template)[1], Gemma4Format)


@pytest.mark.parametrize(
    ("template", "messages", "thinking"),
    [
        (ALPACA, [USER], False),
        (WITH_A_RULE, [USER], False),
        (WITH_A_RULE, [USER], True),
        (WITH_A_RULE, LOOP, False),
        (
            FULL.replace("~ system }}", "~ system ~ ('!' if system else '') }}"),
            [USER | {"role": "system"}, USER],
            False,
        ),
        (FULL.replace(r"<|think|>\n", "<|think|>"), [USER], True),
        (FULL.replace("<|tool>declaration", "Use: <|tool>declaration"), LOOP, False),
        (FULL.replace("{value:", "{result:"), LOOP, False),
        (FULL.replace("for m in messages if", "for m in messages[-5:] if"), [USER] * 7, False),
        (TEXT_ONLY.replace("model\n{% endif", "model\n<|channel>thought\n<channel|>{% endif"), [USER], False),
    ],
    ids=["alpaca", "rule", "rule and thought", "rule and tools", "system", "switch", "tools", "result", "cut", "end"],
)
def test_any_other_template_writes_the_prompt(tmp_path, template, messages, thinking):
    tokenizer, format = chosen(tmp_path, template)
    tools = [TOOL] if messages is LOOP else []
    chat = Chat(messages, tuple(Tool(**tool) for tool in tools), thinking=thinking)
    declared = [{"type": "function", "function": tool} for tool in tools] or None
    expected = reference_ids(tmp_path, messages, tools=declared, enable_thinking=thinking)
    assert our_ids(tokenizer, format, chat) == expected != our_ids(tokenizer, Gemma4Format(tokenizer), chat)


@pytest.mark.parametrize("field", ["content", "reasoning_content"])
def test_an_answer_or_a_thought_is_continued(tmp_path, field):
    messages = [USER, {"role": "assistant", "content": "", field: "It is"}]
    tokenizer, format = chosen(tmp_path, WITH_A_RULE)
    expected = reference_ids(tmp_path, messages, continue_final_message=field)
    assert our_ids(tokenizer, format, Chat(messages, continue_final_message=True)) == expected


@pytest.mark.parametrize("template", [WITH_A_RULE, ALPACA])
def test_media_keep_their_places_even_in_a_template_for_text(tmp_path, template):
    media = [Media(kind, b"") for kind in ("video", "image", "audio")]
    tokenizer, format = chosen(tmp_path, template)
    pieces = format.render(Chat([Message("user", (media[0], "a", media[1], "b", media[2]))]))
    assert [piece for piece in pieces if isinstance(piece, Media)] == media
    assert "<|video|>a<|image|>b<|audio|>" in spelled(pieces, tokenizer)


def test_no_text_becomes_a_control_token(tmp_path):
    tokenizer, format = chosen(tmp_path, WITH_A_RULE)

    def controls(text):
        tool = Tool("f", text, {"properties": {text: {"description": text}}, "required": [text]})
        call = Message("assistant", "", text, (ToolCall(text, {text: text}, text),))
        last = Message("assistant", reasoning=text)
        messages = Message("system", text), Message("user", (text, text)), call, Message("tool", text), last
        pieces = format.render(Chat(messages, (tool,)))
        assert Breakpoint() in pieces and spelled(pieces, tokenizer).count(text) == 13
        return [id for id in ids_of(pieces, tokenizer) if id in tokenizer.control_ids]

    assert controls(":" + "".join(tokenizer.controls)) == controls(":plain")


@pytest.mark.parametrize("ending", ["", "<|channel>thought\n"])
def test_a_turn_that_is_closed_after_a_result_is_opened_again(tmp_path, ending):
    template = FULL + "{% if messages[-1].role == 'tool' %}{{ " + json.dumps(f"<turn|>\n{ending}") + " }}{% endif %}"
    tokenizer, format = chosen(tmp_path, template)
    assert spelled(format.render(Chat(LOOP)), tokenizer).endswith(f"<tool_response|><turn|>\n<|turn>model\n{ending}")


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (ALPACA, {"thinking": True}),
        (ALPACA, {"tools": (Tool(**TOOL),)}),
        ("{{ tools | tojson if tools else '' }}" + TEXT_ONLY, {"tools": (Tool(**TOOL),)}),
        (TEXT_ONLY + "{{ '<think>' if enable_thinking else '' }}", {"thinking": True}),
    ],
)
def test_what_the_template_does_not_write_in_gemmas_way_is_refused(tmp_path, template, options):
    with pytest.raises(InvalidRequest, match=r"template of its own.*delete the template"):
        chosen(tmp_path, template)[1].render(Chat([USER], **options))


def test_a_template_gets_only_so_many_messages(tmp_path):
    with pytest.raises(ContextExceeded, match=f"takes {MAX_MESSAGES}"):
        chosen(tmp_path, ALPACA)[1].render(Chat([USER] * (MAX_MESSAGES + 1)))


@pytest.mark.parametrize(("template", "complaint"), [("a\n{% if", "line 2"), ("{{ prompt }}", "or delete it")])
def test_an_unusable_template_ends_start_up(tmp_path, template, complaint):
    with pytest.raises(StartupError, match=complaint):
        chosen(tmp_path, template)


@pytest.mark.parametrize(("in_base", "in_adapter"), [(FULL, ALPACA), (ALPACA, None)])
@pytest.mark.parametrize("with_tokenizer", [False, True])
def test_an_adapters_template_comes_before_its_bases(tmp_path, in_base, in_adapter, with_tokenizer):
    recorded = ROOT / "tests" / "models" / "recorded"
    base = saved(shutil.copytree(recorded / "gemma4-text", tmp_path / "base"), in_base)
    adapter = saved(shutil.copytree(recorded / "adapter-tokens", tmp_path / "adapter"), in_adapter)
    if not with_tokenizer:
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (adapter / name).unlink()
    family = open_family(Options(str(base), adapter=str(adapter), cache_dir=tmp_path))
    tokenizer = Tokenizer(family.tokenizer_folder)
    expected = reference_ids(saved(tmp_path / "reference", ALPACA), [USER])
    assert our_ids(tokenizer, family.chat_format(tokenizer), Chat([USER])) == expected


@pytest.mark.slow
def test_the_engine_answers_through_the_template(tmp_path, cache_dir):
    folder = saved_model(tmp_path, ALPACA)
    with load(cache_dir, folder, media=True) as engine:
        assert engine.tokenize([USER]) == reference_ids(folder, [USER])
        assert engine.tokenize([Message("user", (POCKET / "media" / "red-top.png", "What?"))]).count(1019) > 1
        word = engine.encode(" is")
        assert engine.generate(question("Hi.", logit_bias={word[0]: 100}, max_tokens=2)).text == "is is"
