"""The drafter on CUDA's paths, computed in NumPy with CUDA's rounding."""

import contextlib

import pytest

from engine import EngineConfig, Options
from engine.loading.chat_model import load_chat_model
from engine.runner import draft_capture, graph_capture
from tests.runtime import host_gpu
from tests.support.drafters import distance_from_transformers
from tests.support.loading import load, question
from tests.support.paths import POCKET, POCKET_DRAFTER

pytestmark = pytest.mark.slow
FEW = {"max_context": 128, "max_running": 4}


@pytest.fixture
def sessions(faults, monkeypatch):
    monkeypatch.setattr(graph_capture, "_SIZES", (4, 16))
    monkeypatch.setattr(graph_capture, "_REACHES", (40,))
    monkeypatch.setattr(draft_capture, "_SIZES", (1, 4))
    return host_gpu.install(monkeypatch.setattr)


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    """The verdicts on this GPU are shared by these tests alone."""
    return tmp_path_factory.mktemp("cache")


def test_captured_or_not_its_logits_are_transformers(sessions, cache_dir):
    config = EngineConfig(**FEW)
    options = Options(
        str(POCKET / "model"), False, False, cache_dir=cache_dir, config=config, draft_model=str(POCKET_DRAFTER)
    )
    with contextlib.closing(model := load_chat_model(options)), contextlib.closing(model.drafter):
        assert model.info.notes[-1].startswith("Chose the drafter on the GPU (fp32, PagedAttention, graph capture)")
        native = model.drafter.sessions["drafter"]._native
        assert distance_from_transformers(model, "pocket-drafter", exact=False) < 0.005 and not native.replays
        model.runner.capture()
        model.draft_runner.capture()
        assert distance_from_transformers(model, "pocket-drafter", exact=False) < 0.005 and native.replays == 16


def test_its_drafts_are_accepted(sessions, cache_dir, free_drafts):
    with load(cache_dir, config=FEW, draft_model=str(POCKET_DRAFTER)) as engine:
        reply, stats = engine.generate(question("Count to 50.", max_tokens=50)), engine.stats()
    assert " ".join(map(str, range(1, 51))).startswith(reply.text) and stats.steps < 50 / 2
    assert sum(session.replays for session in sessions) > stats.component_runs["drafter"] / 2
