import json

import numpy as np
import pytest
from tokenizers import Tokenizer

from benchmarks.standin import write_model
from benchmarks.standin.writer import FORMATS
from engine.runtime.graph import Graph
from engine.runtime.session import Session
from tests.support.paths import POCKET

pytestmark = pytest.mark.slow
COMPONENTS = ("embed_tokens", "decoder_model_merged")
IDS = np.arange(110, 990, 11)[None]  # 80 tokens: longer than the sliding window.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = json.loads((POCKET / "model" / "config.json").read_text())
    config["text_config"]["num_key_value_heads"] = 2
    path = tmp_path_factory.mktemp("standin")
    write_model(path, config, list(FORMATS), seed=3, max_file_bytes=400_000)
    return path


def last_logits(folder, precision):
    """In two chunks, so that the caches are used."""
    paths = [folder / "onnx" / f"{name}{FORMATS[precision].suffix}.onnx" for name in COMPONENTS]
    embed, decoder = (Session(path.name, Graph(path.read_bytes(), path.parent)) for path in paths)
    past = {name: np.zeros((1, 2, 0, port.shape[3])) for name, port in decoder.inputs.items() if "past" in name}
    for start, end in ((0, 50), (50, 80)):
        feed = embed.run_all({"input_ids": IDS[:, start:end]}) | {
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            "num_logits_to_keep": np.array(1),
        }
        logits, *present = decoder.run_all(feed | past).values()
        past = dict(zip(past, present, strict=True))
    return logits[0, 0]


@pytest.mark.parametrize("precision", FORMATS)
def test_every_precision_gives_the_logits_of_transformers(folder, precision):
    # Gemma4ForCausalLM in float32, its state filled from RandomWeights(3) by name.
    expected = [0.72662, 0.39489, -0.58979, -0.8465, -1.90022, -0.16492, -0.19591, 1.73888]
    np.testing.assert_allclose(last_logits(folder, precision)[:8], expected, atol=0.02 if "16" in precision else 1e-4)


def test_config_counts_the_data_files(folder):
    counts = json.loads((folder / "config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    named = {f"{graph}_data{f'_{n}' if n else ''}" for graph, count in counts.items() for n in range(count)}
    assert named == {path.name for path in (folder / "onnx").glob("*_data*")}
    assert counts["decoder_model_merged_q4.onnx"] > 1


def test_the_tokenizer_fills_the_vocabulary_and_loses_no_text(folder):
    tokenizer, text = Tokenizer.from_file(str(folder / "tokenizer.json")), "Snow at 5 o'clock:\n雪 🙂"
    assert sorted(tokenizer.get_vocab().values()) == list(range(1024))
    assert tokenizer.decode(tokenizer.encode(text).ids) == text
    assert tokenizer.encode("<bos><|turn>\n<turn|>").ids == [2, 105, 107, 106]
