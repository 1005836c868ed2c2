"""What the model reads of a schema, and JSON that a continued message has begun."""

import json

import pytest

from engine import Guide, InvalidRequest, Message, RawPrompt, Request
from tests.support.text import DECODING, FORMAT, ask, permits, spelled

PLAIN = {"title": "Place", "properties": {"city": {"type": "string"}, "n": {"const": 1}}, "required": ["city", "n"]}
DESCRIBED = {"properties": {"city": {"description": "Its name in Español. <turn|>"}}}


def prompt(schema, chat, strict=True):
    return FORMAT.render(DECODING.prompt(Request(chat, guide=Guide("json", schema, strict=strict))))


@pytest.mark.parametrize(
    "schema",
    [DESCRIBED, {"items": {"examples": [1]}}, {"oneOf": [{"const": 1, "title": "Low"}]}, {"uniqueItems": True}],
)
@pytest.mark.parametrize("question", ["Where?", ["Where?"]])
def test_the_model_reads_what_a_grammar_cannot_tell_it(schema, question):
    chat = ask(Message("user", "Hi."), Message("assistant", "Hello."), Message("user", question))
    pieces = prompt(schema, chat, strict=False)
    before, _, after = spelled(pieces).partition(json.dumps(schema, ensure_ascii=False))
    assert "Where?\n" in before and after == "<turn|>\n<|turn>model\n"
    assert [piece for piece in pieces if type(piece) is int] == [p for p in FORMAT.render(chat) if type(p) is int]


def test_a_chat_without_a_question_is_shown_the_schema_too():
    assert "Español" in spelled(prompt(DESCRIBED, ask(Message("system", "Name a city."))))


def test_other_prompts_stay_as_they_are():
    assert spelled(prompt(PLAIN, ask())) == spelled(FORMAT.render(ask()))
    assert DECODING.prompt(Request(RawPrompt("Hi."), guide=Guide("json", DESCRIBED))) == RawPrompt("Hi.")


def continued(text):
    return ask(Message("user", "Where?"), Message("assistant", text), continue_final_message=True)


@pytest.mark.parametrize(
    ("begun", "rest"),
    [("{", '"city":"","n":1}'), ('{\n  "city": "São  \\"P', 'aulo","n":1}'), ('{"city":"","n":1}\n', "")],
)
def test_json_that_a_message_has_begun_is_finished(begun, rest):
    assert permits(rest + "<turn|>", continued(begun), Guide("json", PLAIN))
    assert not permits('{"city":"",', continued(begun), Guide("json", PLAIN))


def test_after_other_text_the_json_starts():
    assert permits('{"city":"","n":1}<turn|>', continued("Here it is:"), Guide("json", PLAIN))


def test_json_that_was_begun_wrongly_is_refused():
    with pytest.raises(InvalidRequest, match="does not fit the_field"):
        permits("1", continued('{"town":'), Guide("json", PLAIN, "the_field"))
