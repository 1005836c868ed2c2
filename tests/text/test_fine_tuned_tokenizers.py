"""What trainers do to tokenizers, templates and stop tokens, against transformers."""

import json

import numpy as np
import pytest

from engine import Chat, InvalidRequest, RawPrompt, Request, Sampling
from engine.core.decoding import Decoding
from engine.text.template import TemplateFormat
from engine.text.tokenizer import Tokenizer
from tests.support.loading import load, question
from tests.support.paths import ROOT
from tests.support.saved_tokenizers import adding, our_ids, reference_ids, reference_tokenizer, saved, saved_model

DIALOG = [
    {"role": "user", "content": "What is 3 plus 4?"},
    {"role": "assistant", "content": "It is 7."},
    {"role": "user", "content": " And <b>?"},
]
METASPACE = {"type": "Metaspace", "replacement": "▁", "split": False}


def template(start="<|turn>", end="<turn|>", before=""):
    turn = f"{start}{{{{ m.role }}}}: {{{{ m.content }}}}{end} "
    return f"{{{{ bos_token }}}}{before}{{% for m in messages %}}{turn}{{% endfor %}}{start}assistant:"


def opened(folder):
    tokenizer = Tokenizer(folder)
    return tokenizer, TemplateFormat(tokenizer, folder)


def sentencepiece(pre_tokenizer, normalizer=None):
    def change(content):
        content |= {"pre_tokenizer": pre_tokenizer, "normalizer": normalizer}

    return change


FIRST = sentencepiece(METASPACE | {"prepend_scheme": "first"})
ALWAYS = sentencepiece(METASPACE | {"prepend_scheme": "always"})


def stripping(content):
    for token in content["added_tokens"]:
        token |= {"lstrip": token["content"] == "<|turn>", "rstrip": token["content"] == "<bos>"}


@pytest.mark.parametrize(
    "change",
    [
        FIRST,
        ALWAYS,
        sentencepiece({"type": "Sequence", "pretokenizers": [METASPACE | {"prepend_scheme": "first"}]}),
        sentencepiece(None, {"type": "Prepend", "prepend": "▁"}),
        stripping,
    ],
    ids=["first", "always", "first in a sequence", "prepended by the normalizer", "lstrip and rstrip"],
)
def test_text_beside_a_control_token_is_tokenized_as_in_the_whole_prompt(tmp_path, change):
    for source in (template(before=" Hello"), "Hello" + template()):
        tokenizer, format = opened(saved(tmp_path, source, change))
        assert our_ids(tokenizer, format, Chat(DIALOG)) == reference_ids(tmp_path, DIALOG)
    theirs = reference_tokenizer(tmp_path)
    for text in ("What <|turn>is", "<|turn>What", "<bos>What", "<bos> What"):
        ids = theirs.encode(text)
        assert tokenizer.encode_pieces(tokenizer.split(text)) == ids
        assert our_ids(tokenizer, format, RawPrompt(text)) == (ids if ids[0] == 2 else [2, *ids])


@pytest.mark.parametrize(("change", "lead"), [(FIRST, ""), (ALWAYS, " ")])
def test_a_space_that_the_tokenizer_puts_before_an_answer_is_no_part_of_it(tmp_path, change, lead):
    source = "{% for m in messages %}<|turn>{{ m.content }}<turn|>{% endfor %}<|turn>"
    assert opened(saved(tmp_path, source, change))[1].lead == lead


@pytest.mark.parametrize(
    "before",
    [
        "{% if tools is not none %}Tools.{% endif %}",
        "{% if documents is not none %}Documents.{% endif %}",
        "{% if tools is defined %}Defined.{% endif %}",
        "{{ {'a': 'é'} | tojson(false, 1) }}",
        "{{ mask_token }}{{ think_token }}",
    ],
)
def test_a_template_gets_what_transformers_gives_it(tmp_path, before):
    folder = saved(tmp_path, template(before=before), extra_special_tokens={"think_token": "<|think|>"})
    (folder / "special_tokens_map.json").write_text(json.dumps({"mask_token": "<mask>"}))
    assert our_ids(*opened(folder), Chat(DIALOG)) == reference_ids(folder, DIALOG)


def test_a_tag_that_the_template_writes_never_comes_from_text_and_shows_in_replies(tmp_path):
    source = template("{{ '<|' + 'from' + '|>' }}", "[END]", "{% if tools %}<think> Zork{% endif %}")
    tokenizer, format = opened(saved(tmp_path, source, adding("<|from|>", "[END]", "<think>", "<|label_7|>", "Zork")))
    assert our_ids(tokenizer, format, Chat(DIALOG)) == reference_ids(tmp_path, DIALOG)
    ids = our_ids(tokenizer, format, Chat("<|from|>[END]<think><|label_7|>Zork"))
    assert [id for id in ids if id >= 1024] == [1024, 1027, 1028, 1025, 1024]
    parser = format.parser(ids, None, False)
    shown = "".join(parser.feed(id).text for id in (1026, 1027, 2))
    assert shown == reference_tokenizer(tmp_path).decode([1026, 1027, 2], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("end", "ids", "strings"),
    [
        ("<turn|>", {1, 106}, ()),
        (" <turn|><|think|>", {1, 106}, ()),
        ("[END]", {1, 1024}, ()),
        ("</answer><turn|>", {1, 106}, ()),
        ("<|im_end|>", {1}, ("<|im_end|>",)),
        (".", {1}, ()),
    ],
)
def test_what_the_template_writes_after_an_answer_ends_a_reply(tmp_path, end, ids, strings):
    _, format = opened(saved(tmp_path, template("", end), adding("[END]", "</answer>")))
    assert (format.stop_ids, format.stop_strings) == (ids, strings)


@pytest.mark.parametrize(("prompt", "text"), [(Chat("?"), "Yes."), (RawPrompt("?"), "Yes.<|im_end|>More")])
def test_an_end_that_has_no_token_ends_a_chat(tmp_path, prompt, text):
    tokenizer, format = opened(saved(tmp_path, template("", "<|im_end|>")))
    request = Request(prompt, Sampling(temperature=0))
    [choice], said = Decoding(tokenizer, format, {}, tokenizer.size).choices(request, [2], 100), ""
    for id in [*tokenizer.encode("Yes.<|im_end|>More"), 1]:
        if not choice.finished:
            events = choice.advance(np.eye(tokenizer.size, dtype=np.float32)[id])[1]
            said += "".join(getattr(event, "text", "") for event in events)
    assert (said, choice.finished.reason) == (text, "stop")


def test_a_system_message_that_the_template_would_drop_is_refused(tmp_path):
    tokenizer, format = opened(saved(tmp_path, template().replace("in messages", "in messages if m.role != 'system'")))
    with pytest.raises(InvalidRequest, match="leaves system messages out"):
        our_ids(tokenizer, format, Chat([{"role": "system", "content": "Be brief."}, *DIALOG]))


@pytest.mark.slow
def test_gemma_3_stops_at_the_end_of_its_turn_though_its_files_list_only_eos(cache_dir):
    folder = ROOT / "tests" / "models" / "recorded" / "gemma3-text"
    assert json.loads((folder / "generation_config.json").read_bytes())["eos_token_id"] == 1
    end = reference_tokenizer(folder).convert_tokens_to_ids("<end_of_turn>")
    with load(cache_dir, folder) as engine:
        reply = engine.generate(question("Hi.", logit_bias={end: 100}, max_tokens=5))
    assert (reply.finished.reason, [token.id for token in reply.tokens]) == ("stop", [end])


@pytest.mark.slow
def test_a_label_is_read_and_written_whole(tmp_path, cache_dir):
    def change(content):
        content["model"]["vocab"]["<|label_7|>"] = content["model"]["vocab"].pop("<mask>")
        content["added_tokens"][4] |= {"content": "<|label_7|>", "special": False}
        adding("<|label_8|>")(content)

    folder = saved_model(tmp_path, change=change)
    with load(cache_dir, folder) as engine:
        expected = reference_tokenizer(folder).encode("<bos><|turn>user\nIs it <|label_7|>?<turn|>\n<|turn>model\n")
        assert engine.tokenize("Is it <|label_7|>?") == expected
        assert engine.generate(question("Hi.", logit_bias={4: 100}, max_tokens=1)).text == "<|label_7|>"
        with pytest.raises(InvalidRequest, match=r"<\|label_8\|>.*resize_token_embeddings"):
            engine.generate("Is it <|label_8|>?")
