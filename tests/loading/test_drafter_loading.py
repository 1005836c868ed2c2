"""Which drafter is loaded, and that one that cannot be costs only itself."""

import json
import logging
import shutil

import ml_dtypes  # noqa: F401  It lets safetensors read bfloat16.
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine import DEFAULT_MODEL, Engine, Options
from engine.loading import drafter, isolation
from engine.weights.manifest import _REVISIONS
from tests.models.cases import RECORDED
from tests.support.hub import files_of, running_hub
from tests.support.loading import answer, load
from tests.support.paths import POCKET, POCKET_DRAFTER

pytestmark = pytest.mark.slow
ASSISTANT = "google/gemma-4-E2B-it-assistant"
TEXT_ONLY = {"vision": False, "audio": False}
STOCK = {"text": "cpu", "kernels": "stock"}
"""These are checked in this process, which is quicker."""


@pytest.fixture
def hub(tmp_path):
    """It has the pocket model under the default model's name."""
    with running_hub(tmp_path / "hub") as hub:
        hub.push(DEFAULT_MODEL, files_of(POCKET / "model"), commit=_REVISIONS[DEFAULT_MODEL])
        yield hub


def push_assistant(hub):
    hub.push(ASSISTANT, files_of(POCKET_DRAFTER) | {"tokenizer.json": b"{}"}, commit=_REVISIONS[ASSISTANT])


def asked(hub):
    return [path.rpartition("/")[2] for _, path in hub.requests if ASSISTANT in path]


@pytest.fixture
def without_drafter(caplog):
    """Starts an engine that must answer without its drafter, and gives the one warning about that."""

    def start(*arguments, failed=True, **options):
        caplog.clear()
        with load(*arguments, **{"config": STOCK} | options) as engine:
            assert answer(engine) == "The sum is 7."
            assert "drafter" not in engine.info.components and ("drafter" in engine.info.failed) == failed
        warnings = [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
        (line,) = [line for line in warnings if "without the draft model" in line]
        assert "\n" not in line
        return line

    return start


def test_download_fetches_the_default_models_drafter_and_a_start_then_needs_no_hub(hub, tmp_path):
    push_assistant(hub)
    Engine.download(Options(**TEXT_ONLY))
    assert set(asked(hub)) == {"config.json", "model.safetensors"}
    hub.requests.clear()
    with load(tmp_path, DEFAULT_MODEL, config=STOCK) as engine:
        assert engine.info.draft_model == ASSISTANT and not engine.info.failed
        assert engine.info.notes[-1].startswith("Chose the drafter on the CPU (quantized, int8 activations): its")
    assert hub.requests == []


def test_a_start_fetches_it_unless_it_is_switched_off(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(drafter, "_HUB_SECONDS", 60)
    push_assistant(hub)
    for options in ({"draft_model": "None", "config": STOCK}, {"config": STOCK | {"draft_tokens": 0}}):
        with load(tmp_path, DEFAULT_MODEL, **options) as engine:
            assert engine.info.draft_model is None and not engine.info.failed and not asked(hub)
    with load(tmp_path, DEFAULT_MODEL, config=STOCK) as engine:
        assert engine.info.draft_model == ASSISTANT


@pytest.mark.parametrize(("answer", "words"), [(None, "HTTP 401"), ((503, {}), "HTTP 503"), ("silence", "in time")])
def test_a_hub_that_does_not_serve_it_is_asked_once(hub, tmp_path, without_drafter, monkeypatch, caplog, answer, words):
    Engine.download(Options(**TEXT_ONLY))
    assert f"Continuing without the draft model {ASSISTANT}" in caplog.text
    hub.requests.clear()
    hub.interfere = lambda method, path: answer
    # A start that waited for the silent hub's time limit would report other words.
    monkeypatch.setattr(drafter, "_HUB_SECONDS", 0 if answer == "silence" else 60)
    line = without_drafter(tmp_path, DEFAULT_MODEL)
    assert words in line and "cannot be reached" not in line and len(hub.requests) == 1


def test_another_kind_of_model_is_not_downloaded(hub, cache_dir, without_drafter, monkeypatch):
    monkeypatch.setattr(drafter, "_HUB_SECONDS", 60)
    hub.push("some/llama", files_of(RECORDED / "llama-tied"))
    assert "Its architecture is 'llama'" in without_drafter(cache_dir, draft_model="some/llama")
    assert not any("safetensors" in path for _, path in hub.requests)


def with_tensor(name, change):
    def damage(folder):
        tensors = load_file(folder / "model.safetensors")
        tensors[name] = change(tensors[name])
        save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")

    return damage


def with_config(**changes):
    def damage(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return damage


FAULTS = {
    "neither a folder nor a hub id": shutil.rmtree,
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "truncated or damaged": lambda folder: (folder / "model.safetensors").write_bytes(b"0" * 100),
    "hidden size is 32, not 96": lambda folder: shutil.copytree(
        RECORDED / "gemma4-e4b-drafter", folder, dirs_exist_ok=True
    ),
    "vocabulary is 2048, not 1024": with_tensor("model.embed_tokens.weight", lambda x: np.tile(x, (2, 1))),
    "head size is 16, not 32": with_tensor("model.layers.1.self_attn.q_norm.weight", lambda x: x[:16]),
    "ids outside the vocabulary": with_tensor("masked_embedding.token_ordering", lambda x: x + 1),
    "has no tensor model.norm.weight": with_tensor("model.norm.weight", lambda x: None),
    "not finite": with_tensor("model.layers.3.layer_scalar", lambda x: np.full_like(x, np.nan)),
    "ONNX Runtime failed": with_tensor("pre_projection.weight", lambda x: x[:, :64].copy()),
    "use_ordered_embeddings = False": with_config(use_ordered_embeddings=False),
}


@pytest.mark.parametrize("words", FAULTS)
def test_a_drafter_that_is_broken_or_does_not_fit(cache_dir, tmp_path, without_drafter, words):
    FAULTS[words](folder := shutil.copytree(POCKET_DRAFTER, tmp_path / "drafter"))
    assert words in without_drafter(cache_dir, draft_model=str(folder))


def test_a_drafter_that_fails_its_check_falls_back_to_float32(cache_dir, tmp_path, monkeypatch):
    def try_out(probe, executable, real=isolation.try_out):
        results = real(probe, executable)
        return results[::-1] if (executable.name, executable.target.precision) == ("drafter", "quantized") else results

    monkeypatch.setattr(isolation, "try_out", try_out)
    with load(cache_dir, config=STOCK, draft_model=str(shutil.copytree(POCKET_DRAFTER, tmp_path / "it"))) as engine:
        assert "its results differ from the reference" in engine.info.notes[-2]
        assert engine.info.components["drafter"].precision == "fp32"


def test_the_published_decoder_says_that_it_cannot_use_one(cache_dir, without_drafter):
    line = without_drafter(cache_dir, decoder="published", draft_model=str(POCKET_DRAFTER), failed=False)
    assert "needs Gemma 4 on the tuned decoder" in line
