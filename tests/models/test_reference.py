"""Tiny random checkpoints against what transformers computed from them."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine import MediaOptions
from engine.inputs.vision import VisionEncoder
from engine.loading.chat_model import load_chat_model
from engine.loading.probes import distance
from tests.models.cases import CHATS, RECORDED, sample
from tests.models.driving import changed, chat, engine_on, first_logprobs, options, recorded, tail_logits

TEXT_MODELS = ["llama-tied", "llama-sharded", "gemma3-text", "gemma3", "gemma3-older"]


def logits_for(name, case, cache_dir, config=None, root=RECORDED, **more):
    model = load_chat_model(options(root / name, cache_dir, config, **more))
    prompt = model.input_processor.process(chat(CHATS[case]), MediaOptions())
    assert prompt.ids == recorded(name)[f"{case}.ids"].tolist()
    return tail_logits(model, prompt)


@pytest.mark.parametrize("name", TEXT_MODELS)
@pytest.mark.slow
def test_text(name, cache_dir):
    logits = logits_for(name, "text", cache_dir, {"prefill_chunk_size": 20})
    np.testing.assert_allclose(logits, recorded(name)["text.logits"], atol=1e-4)


def test_text_with_vision_switched_off(cache_dir):
    logits = logits_for("gemma3", "text", cache_dir, vision=False)
    np.testing.assert_allclose(logits, recorded("gemma3")["text.logits"], atol=1e-4)


@pytest.mark.parametrize(("name", "chunk"), [("gemma3", 1), ("gemma3", 256), ("gemma3-older", 20)])
def test_images(name, chunk, cache_dir, monkeypatch):
    """An image is 36 tokens, so it is longer than the window of 24 and than most of these chunks."""
    seen, pixels = [], VisionEncoder.pixels
    monkeypatch.setattr(VisionEncoder, "pixels", lambda *arguments: seen.append(pixels(*arguments)) or seen[-1])
    logits = logits_for(name, "images", cache_dir, {"prefill_chunk_size": chunk})
    np.testing.assert_allclose(sample(seen[-2:]), recorded(name)["images.pixels"], atol=1e-6)
    np.testing.assert_allclose(logits, recorded(name)["images.logits"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "case", "precision", "limit"),
    [("gemma3", "images", "quantized", 0.05), ("llama-tied", "text", "fp16", 0.01)],
)
@pytest.mark.slow
def test_lower_precisions_stay_near(name, case, precision, limit, cache_dir):
    assert distance(logits_for(name, case, cache_dir, precision=precision), recorded(name)[f"{case}.logits"]) < limit


@pytest.mark.slow
def test_four_bits_stay_near_when_the_weights_lie_on_their_grid(cache_dir, tmp_path):
    """Rounding random weights moves the logits further than swapping two of them does, so here nothing is rounded."""
    folder = changed("gemma3", tmp_path)
    for file in folder.glob("*.safetensors"):
        tensors = load_file(file)
        for name, weight in tensors.items():
            if weight.ndim == 2:
                step = 2.0 ** np.ceil(np.log2(float(np.abs(weight).max()) / 7))
                tensors[name] = (np.rint(weight.astype(np.float32) / step) * step).astype(weight.dtype)
        save_file(tensors, file)
    exact, four_bits = (logits_for("gemma3", "images", cache_dir, root=tmp_path, precision=x) for x in ("fp32", "q4"))
    assert 0 < distance(four_bits, exact) < 0.05


def test_a_cached_prefix_never_ends_inside_an_image(cache_dir):
    ((role, items),) = CHATS["images"]
    other_picture, other_question = [(role, [*items[:2], (90, 33), items[3]])], [(role, [*items[:3], "Contrast."])]
    expected = recorded("gemma3")["images.logits"][-1]
    expected -= np.log(np.exp(expected).sum())
    second_image = np.flatnonzero(recorded("gemma3")["images.ids"] == 7)[36]
    with engine_on(RECORDED / "gemma3", cache_dir, {"prefill_chunk_size": 8}) as engine:
        # The second of these finds where two prompts part, and saves its caches there.
        for turns in (other_picture, [(role, [*items[:2], (60, 60), items[3]])]):
            first_logprobs(engine, chat(turns))
        cached = []
        for earlier in ([], [other_question]):
            for turns in earlier:
                first_logprobs(engine, chat(turns))
            top, count = first_logprobs(engine, chat(CHATS["images"]))
            np.testing.assert_allclose(list(top.values()), expected[list(top)], atol=1e-4)
            cached.append(count)
    assert cached[0] == second_image
    assert cached[1] >= second_image + 36
