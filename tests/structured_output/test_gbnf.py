"""A GBNF grammar matches the texts that it spells. Python's regular expressions are the judge."""

import itertools
import re

import pytest

from engine import Guide, InvalidRequest
from tests.support.text import permits, start


def fits(grammar, text):
    return permits(text + "<turn|>", guide=Guide("grammar", grammar))


@pytest.mark.parametrize(
    ("grammar", "pattern", "letters"),
    [
        ('root ::= text "."\ntext ::= [^\\n]+', r"[^\n]+\.", "a.\n"),
        ('root ::= "(" root | text "."\ntext ::= [^\\n]+', r"[^\n]+\.", "(a."),
        ('root ::= "a" | "abc" | "a" "b" "b" | "c" root', "c*(a|abc|abb)", "abc"),
        ('root ::= word word | "-" root\nword ::= [a-b]+', "-*[ab]{2,}", "ab-"),
        ('root ::= "é"+ "è" | "a" root', "a*é+è", "aéè"),
        ('root ::= "a"{2} "b"{0} | "b"{1,2} "a"? | "c"{2,}', "aa|b{1,2}a?|cc+", "abc"),
        ('root\xa0::=\xa0"a"', "a", "a "),
        ("root ::= . .", r"(?s)..", "a\n🙂"),
        (r"root ::= [\u0400-\u04FF]+", "[\u0400-\u04ff]+", "Жu0"),
        (r"root ::= [\x41\U0001F642\]\-/]", r"[A🙂\]/-]", "A🙂]-/x"),
        (r"root ::= [^\[a-]", r"[^\[a-]", "[a-b"),
        ("root ::= [&&~^]", "[&~^]", "&~^a"),
        ('root ::= | a-b A_b\na-b ::= "a"\nA_b ::= "b"', "|ab", "ab"),
        ('root ::= start\nstart ::= "#" | "/"  # start: here', "[#/]", "#/a"),
    ],
)
def test_a_grammar_matches_what_its_pattern_does(grammar, pattern, letters):
    texts = ["".join(text) for length in range(4) for text in itertools.product(letters, repeat=length)]
    assert [text for text in texts if fits(grammar, text)] == [text for text in texts if re.fullmatch(pattern, text)]


def test_an_escape_takes_only_its_own_digits():
    assert fits(r'root ::= "d\u00e9cade" "\x41B\t\"\\"', 'décadeAB\t"\\')


@pytest.mark.parametrize("grammar", ['# Yes or no.\nroot ::= "a" |\n  b\nb ::= "b"\n', 'start: "a" | b\nb: "b"\n'])
def test_a_grammar_may_be_saved_on_windows(grammar):
    saved = "\ufeff" + grammar.replace("\n", "\r\n")
    assert [text for text in ("a", "b", "ab") if fits(saved, text)] == ["a", "b"]


def test_json_in_a_lark_grammar_cannot_be_padded():
    grammar = 'start: "%json" %json {"type": "array"} // %json'
    assert fits(grammar, "%json[ 1]") and not fits(grammar, "%json[\t1]")


@pytest.mark.parametrize(
    ("grammar", "complaint"),
    [
        ('root ::= "a"\nb ::= "\\d"', "line 2.*no such escape"),
        ('root ::= "a', "not closed"),
        ('root ::= ("a"', r"\) is missing"),
        ("root ::= [z-a]", "runs backward"),
        (r'root ::= "\ud83d\ude42"', "eight digits"),
        ('root ::= "a"{3,2}', "larger count first"),
        ("root ::= <think>", "tokens such as"),
        ('answer ::= "a"', "'root' is missing"),
        ('A grammar\nroot ::= "a"', "Remove the text before"),
        ("root ::= " + "(" * 5000, "nested too deeply"),
        ('{"type": "object"}', "it is JSON"),
        ("start: x\nx[temperature=0.1]: /a/", "own temperature"),
        ('start: %json {"enum": [1234567890123456789]}', "too many digits"),
        ('start: %json {"uniqueItems": true}', "no grammar can enforce uniqueItems"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_grammar_is_told_its_fault(grammar, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        start(guide=Guide("grammar", grammar))
