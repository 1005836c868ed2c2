"""Truncation, and the bounds on the work that a long prompt may cause."""

import itertools
from dataclasses import replace

import pytest

from engine import Chat, Message, RawPrompt, Request, Sampling, ToolCall
from engine.errors import ContextExceeded
from engine.inputs.documents.reader import DocumentReader
from engine.inputs.processor import InputProcessor
from engine.media.lease import Lease
from engine.media.sources import Sources
from tests.support.text import FORMAT, TOKENIZER

PROCESSOR = InputProcessor(
    TOKENIZER, FORMAT, None, 1024, TOKENIZER.size, False, DocumentReader(Sources(None, False), False)
)
SYSTEM = Message("system", "Be brief.")


def fitted(*messages, **sampling):
    return PROCESSOR.fitted(Request(Chat(messages, truncate=True), Sampling(**sampling)), Lease())


def round_of(number):
    call = Message("assistant", tool_calls=(ToolCall("f", {"n": number}, f"c{number}"),))
    return [call, Message("tool", f"result {number}.", tool_call_id=f"c{number}")]


def test_a_chat_that_fits_is_left_whole():
    messages = [SYSTEM, Message("user", "One."), Message("assistant", "Two."), Message("user", "Three.")]
    assert fitted(*messages)[0] == PROCESSOR.process(Chat(messages), Request("").media)


def test_a_growing_chat_keeps_its_start_for_many_turns():
    messages, prompts = [SYSTEM], []
    for number in range(150):
        messages.append(Message("user", f"Question {number}?"))
        prompt, reply_limit = fitted(*messages)
        prompts.append(prompt.ids)
        text = TOKENIZER.decode(prompt.ids)
        assert text.startswith("<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\nQuestion") and f" {number}?" in text
        assert reply_limit >= 128 and bool(prompt.notices) == ("Question 0?" not in text)
        assert len(prompt.ids) > 400 or not prompt.notices
        messages.append(Message("assistant", f"Answer {number}."))
    restarts = sum(after[: len(before)] != before for before, after in itertools.pairwise(prompts))
    assert 0 < restarts <= 16


def test_a_long_tool_loop_keeps_its_task_and_whole_rounds():
    rounds = [message for number in range(100) for message in round_of(number)]
    text = TOKENIZER.decode(fitted(SYSTEM, Message("user", "The task."), *rounds)[0].ids)
    assert "The task." in text and "result 99." in text and "result 0." not in text
    assert text.count("<|tool_call>") == text.count("<|tool_response>") > 5


def test_a_cut_never_falls_between_a_call_and_its_result():
    call, result = round_of(0)
    messages = [Message("user", "7 " * 600), call, Message("user", "Go on."), result, Message("user", "Well?")]
    text = TOKENIZER.decode(fitted(*messages)[0].ids)
    assert "Go on." in text and "<|tool_response>" not in text


def test_the_last_turn_is_never_cut():
    with pytest.raises(ContextExceeded):
        fitted(Message("user", "One."), Message("assistant", "Two."), Message("user", "7 " * 600))


@pytest.mark.parametrize("prompt", [Chat("🙂" * 4_000_000), RawPrompt("🙂" * 4_000_000)], ids=["chat", "raw"])
def test_text_far_past_the_context_is_not_tokenized_whole(prompt, monkeypatch):
    sizes, encode = [], TOKENIZER._encode
    monkeypatch.setattr(TOKENIZER, "_encode", lambda text: sizes.append(len(text)) or encode(text))
    with pytest.raises(ContextExceeded) as caught:
        replace(PROCESSOR, context=131_072).fitted(Request(prompt), Lease())
    assert sum(sizes) < 300_000 and caught.value.tokens == pytest.approx(16_000_000, rel=0.01)


def test_results_find_their_calls_in_linear_time():
    class Id(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Id.comparisons += 1
            return str.__eq__(self, other)

    calls = tuple(ToolCall("f", {}, Id(number)) for number in range(500))
    results = [Message("tool", "", tool_call_id=Id(number)) for number in range(500)]
    FORMAT.render(Chat([Message("assistant", tool_calls=calls), *results]))
    assert Id.comparisons < 5000
