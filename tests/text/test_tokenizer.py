import json
import shutil
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

from engine import InvalidRequest, StartupError
from engine.models.gemma4.chat import Gemma4Format
from engine.text.tokenizer import Tokenizer
from tests.support.paths import POCKET
from tests.support.saved_tokenizers import reference_tokenizer
from tests.support.text import TOKENIZER

SPELLED = 'a<turn|>b<|"|><|image|><bos>'


def altered(folder, change):
    content = json.loads((POCKET / "model" / "tokenizer.json").read_text(encoding="utf-8"))
    change(content)
    (folder / "tokenizer.json").write_text(json.dumps(content))
    shutil.copy(POCKET / "model" / "tokenizer_config.json", folder)
    tokenizer = Tokenizer(folder)
    Gemma4Format(tokenizer)
    return tokenizer


def unflag(content):
    for token in content["added_tokens"]:
        token["special"] = False


def merge_into_a_control_token(content):
    model = content["model"]
    content["added_tokens"] = []
    for length in range(2, len("<turn|>") + 1):
        piece = "<turn|>"[:length]
        model["vocab"].setdefault(piece, len(model["vocab"]))
        model["merges"].insert(0, [piece[:-1], piece[-1]])


@pytest.mark.parametrize("change", [lambda content: None, unflag, merge_into_a_control_token])
def test_text_never_becomes_a_control_token(tmp_path, change):
    tokenizer = altered(tmp_path, change)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode("<turn|>").ids == [106]
    ids = tokenizer.encode(SPELLED)
    assert not {106, 52, 1019, 2} & set(ids)
    assert tokenizer.decode(ids) == SPELLED
    assert tokenizer.split(SPELLED) == ["a", 106, "b", 52, 1019, 2]
    assert tokenizer.bos == 2


@pytest.mark.parametrize("name", ["<td>", "<|label_7|>", "<|label>", "<label|>"])
def test_an_ordinary_added_token_stays_text(tmp_path, name):
    def add(content):
        content["added_tokens"].append(content["added_tokens"][0] | {"id": 1024, "content": name, "special": False})

    tokenizer, theirs = altered(tmp_path, add), reference_tokenizer(tmp_path)
    assert tokenizer.encode(f"a {name}.") == theirs.encode(f"a {name}.")
    assert tokenizer.decode([2, 1024], skip_special=True) == theirs.decode([2, 1024], skip_special_tokens=True) == name


@given(st.text(st.characters(codec="utf-8", exclude_characters="▁")))
def test_byte_fallback_spells_any_text(text):
    assert TOKENIZER.decode(TOKENIZER.encode(text)) == text


@pytest.mark.hub
def test_byte_level_spellings_equal_the_library(smollm):
    folder = Path(snapshot_download(smollm, allow_patterns="*.json", local_files_only=True))
    ours, theirs = Tokenizer(folder), tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    expected = theirs.decode_batch([[id] for id in range(ours.size)], skip_special_tokens=False)
    assert [ours.decode([id]) for id in range(ours.size)] == expected
    assert ours.decode(ours.encode("こんにちは 🙂")) == "こんにちは 🙂"
    assert ours.bos is None


def test_faults_have_plain_messages(tmp_path):
    with pytest.raises(InvalidRequest, match="D83D"):
        TOKENIZER.encode("a\ud83d")
    with pytest.raises(StartupError, match="lacks the token <nothing>"):
        TOKENIZER.id("<nothing>")
    (tmp_path / "tokenizer.json").write_text('{"version')
    with pytest.raises(StartupError, match="Download the file again"):
        Tokenizer(tmp_path)
