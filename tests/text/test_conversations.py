"""What a conversation says reaches the model: whose result is whose, where a message ends, and who spoke."""

import itertools

import pytest

from engine import Chat, InvalidRequest, Media, Message, ToolCall
from engine.text.template import TemplateFormat
from engine.text.tokenizer import Tokenizer
from tests.models.gemma4.prompts import ALPACA, CALL, LOOP, RESULT, START, USER, WITH_A_RULE, chosen, render
from tests.support.saved_tokenizers import our_ids, reference_ids, saved
from tests.support.text import spelled

# Like Gemma 3's, it puts a first system message into the first question, and insists that the rest alternate.
ALTERNATING = """{{ bos_token }}
{%- set rules = messages[0].content ~ '\n\n' if messages[0].role == 'system' else '' %}
{%- for m in (messages[1:] if rules else messages) %}
    {%- if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns.') }}{% endif %}
    {{- '<|turn>' ~ m.role ~ '\n' ~ (rules if loop.first else '') ~ m.content | trim ~ '<turn|>' }}
{%- endfor %}"""
IMAGE = Media("image", b"")


def calling(*calls):
    return Message("assistant", tool_calls=tuple(ToolCall(name, {}, id) for name, id in calls))


def results(text):
    return [
        part.partition("}")[0].replace("{value:", "").replace("`", " ").strip() for part in text.split("response:")[1:]
    ]


def templated(folder, template):
    tokenizer = Tokenizer(saved(folder, template))
    return tokenizer, TemplateFormat(tokenizer, folder)


def said(*turns):
    return [{"role": role, "content": text} for role, text in turns]


@pytest.mark.parametrize("order", list(itertools.permutations("abc")))
def test_results_follow_the_order_of_their_calls(order):
    answers = [Message("tool", id, tool_call_id=id) for id in order]
    assert results(render(USER, calling(("f", "a"), ("f", "b"), ("g", "c")), *answers)) == ["f a", "f b", "g c"]


@pytest.mark.parametrize(
    ("calls", "answers", "expected"),
    [
        ([("f", ""), ("g", ""), ("f", "")], [{"name": "g"}, {"name": "f"}, {"name": "f"}], ["f 1", "g 0", "f 2"]),
        ([("f", "a"), ("g", "b")], [{}, {}], ["f 0", "g 1"]),
        ([("f", "a"), ("g", "b")], [{}, {"tool_call_id": "a"}], ["f 1", "g 0"]),
        ([("f", "a"), ("g", "a")], [{"tool_call_id": "a"}] * 2, ["f 0", "g 1"]),
        ([("f", "a"), ("f", "b")], [{"tool_call_id": "b"}], ["f No result was given.", "f 0"]),
        ([("f", "a"), ("f", "b")], [{"tool_call_id": id} for id in "aba"], ["f 0\n\n2", "f 1"]),
        ([("f", "a")], [{"name": "h"}, {"name": "f"}], ["f 1", "h 0"]),
    ],
    ids=["names", "order", "mixed", "one id", "missing", "repeated", "other tool"],
)
def test_no_result_stands_in_another_calls_place(calls, answers, expected):
    messages = [Message("tool", str(at), **fields) for at, fields in enumerate(answers)]
    assert results(render(USER, calling(*calls), *messages)) == expected


def test_a_template_gets_the_results_in_order(tmp_path):
    tokenizer, format = chosen(tmp_path, WITH_A_RULE)
    late, early = Message("tool", "2", tool_call_id="b"), Message("tool", "1", tool_call_id="a")
    text = spelled(format.render(Chat([USER, calling(("f", "a"), ("g", "b")), late, early])), tokenizer)
    assert results(text.replace('<|"|>', "`")) == ["f 1", "g 2"]


def test_a_break_stands_between_an_assistants_texts_and_nowhere_else():
    one, two, empty = Message("assistant", "12"), Message("assistant", "5"), Message("assistant", "")
    assert render(USER, one, empty, two, USER).startswith(START + "12\n\n5<turn|>")
    assert render(USER, one, two, continue_final_message=True) == START + "12\n\n5"
    assert render(USER, one, CALL, RESULT, two, USER).startswith(START + "12" + LOOP + "5<turn|>")


def test_names_are_told_for_every_role_and_do_not_hide_the_switch():
    system, seen = Message("system", "<|think|>Rule.", name="Host"), Message("user", (IMAGE, "Look."), name="Ada")
    assert render(system, seen, Message("assistant", "Yes.", name="Bot"), USER).startswith(
        "<bos><|turn>system\n<|think|>\nHost: Rule.<turn|>\n<|turn>user\nAda:<|image|>Look.<turn|>\n"
        "<|turn>model\nBot: Yes.<turn|>"
    )


@pytest.mark.parametrize(
    "text",
    [
        "It opens with <|channel> and goes on.",
        "Write <|channel>thought\nthis<channel|> first.",
        "<|channel> opens it, and <channel|> closes it.",
    ],
)
def test_history_that_quotes_the_thoughts_markers_stays_whole(tmp_path, text):
    messages = USER, Message("assistant", text), USER
    tokenizer, format = chosen(tmp_path, ALPACA)
    assert text in render(*messages) and text in spelled(format.render(Chat(messages)), tokenizer)


def test_preserve_thinking_keeps_the_thoughts_before_calls():
    call = Message("assistant", reasoning="Hm.", tool_calls=CALL.tool_calls)
    messages = USER, call, RESULT, Message("assistant", "Done.", reasoning="So."), USER
    kept = render(*messages, template_variables={"preserve_thinking": True})
    assert kept == render(*messages).replace(LOOP, "<|channel>thought\nHm.\n<channel|>" + LOOP)


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ([("user", "a"), ("user", "b")], [("user", "a\n\nb")]),
        ([("system", "a"), ("system", "b"), ("user", "c")], [("system", "a\n\nb"), ("user", "c")]),
        (
            [("user", "a"), ("assistant", "b"), ("assistant", "c"), ("system", "d"), ("user", "e")],
            [("user", "a"), ("assistant", "b\n\nc"), ("user", "d\n\ne")],
        ),
    ],
)
def test_neighbors_are_merged_only_for_a_template_that_needs_it(tmp_path, sent, meant):
    for template, expected in ((ALTERNATING, meant), (ALPACA, sent)):
        assert our_ids(*templated(tmp_path, template), Chat(said(*sent))) == reference_ids(tmp_path, said(*expected))


def test_merged_messages_keep_their_names(tmp_path):
    chat = Chat([Message("user", "Tea.", name="Ada"), Message("user", "Rum.", name="Boris")])
    expected = said(("user", "Ada: Tea.\n\nBoris: Rum."))
    assert our_ids(*templated(tmp_path, ALTERNATING), chat) == reference_ids(tmp_path, expected)


def test_what_a_template_would_drop_or_run_together_is_kept_or_refused(tmp_path):
    tokenizer, format = templated(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}")
    assert spelled(format.render(Chat(said(("user", "12"), ("user", "5")))), tokenizer) == "12\n\n5"
    tokenizer, format = chosen(tmp_path, WITH_A_RULE)  # It passes over a later system message.
    assert "Hurry." in spelled(format.render(Chat([USER, Message("system", "Hurry.")])), tokenizer)
    with pytest.raises(InvalidRequest, match="needs a user message"):
        templated(tmp_path, ALTERNATING)[1].render(Chat(said(("system", "Write a poem."))))


def test_a_template_gets_its_variables_as_text(tmp_path):
    tokenizer, format = templated(tmp_path, "{{ today }}" + ALPACA)
    messages = said(("user", "a"))
    chat = Chat(messages, template_variables={"today": "Friday"})
    assert our_ids(tokenizer, format, chat) == reference_ids(tmp_path, messages, today="Friday")
    assert format.render(Chat(messages, template_variables={"today": "<turn|>", "self": 1}))[0] == "<turn|>"
    with pytest.raises(InvalidRequest, match="sets the template's variable bos_token"):
        format.render(Chat(messages, template_variables={"bos_token": "a"}))


def test_a_dictionary_with_images_beside_its_content_is_refused():
    with pytest.raises(InvalidRequest, match="has images"):
        Chat([{"role": "user", "content": "What?", "images": ["a.png"]}])
