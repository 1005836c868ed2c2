"""Closing a model gives everything back."""

import gc
import shutil
import subprocess
import sys

import onnxruntime
import pytest

from engine import Engine, EngineConfig, Memo, Options, Overloaded, RawPrompt, Sampling
from engine.loading.resources import lent
from engine.runner.draft_runner import DraftRunner
from engine.runner.model_runner import ModelRunner
from engine.runtime.devices.cpu import CPU
from engine.weights.store import Store
from tests.pooling.cases import RECORDED
from tests.support.loading import answer, load
from tests.support.paths import POCKET_DRAFTER, ROOT

CYCLES = """
import gc, sys, psutil
from pathlib import Path
from tests.support.loading import answer, load

gc.freeze()
kept = []
for _ in range(20):
    with load(Path(sys.argv[1]), media=True, embedding_model=sys.argv[2]) as engine:
        answer(engine, "Count to 50.")
        engine.embed("a text")
        loaded = psutil.Process().memory_info().rss
    kept.append(engine)
    print(loaded, psutil.Process().memory_info().rss, psutil.Process().num_threads())
"""


def alive():
    gc.collect()
    return sum(type(each) in (onnxruntime.InferenceSession, ModelRunner, DraftRunner) for each in gc.get_objects())


@pytest.mark.slow
def test_a_closed_engine_holds_no_session_and_no_cache(cache_dir):
    before = alive(), lent(CPU)
    models = {"embedding_model": str(RECORDED / "bert"), "draft_model": str(POCKET_DRAFTER)}
    with load(cache_dir, media=True, **models) as engine:
        answer(engine)
        assert alive() == before[0] + 8
        assert lent(CPU) > before[1] + sum(placed.bytes for placed in engine.info.components.values())
    assert (alive(), lent(CPU)) == before
    assert engine.stats().component_runs["decoder"] > 0
    with pytest.raises(Overloaded):
        engine.tokenize("Hello")


@pytest.mark.slow
def test_loading_and_closing_twenty_times_leaves_memory_flat(cache_dir):
    command = [sys.executable, "-c", CYCLES, cache_dir, RECORDED / "bert"]
    cycles = [list(map(int, line.split())) for line in subprocess.check_output(command, cwd=ROOT).splitlines()]
    (loaded, closed, threads), (_, last_closed, last_threads) = cycles[4], cycles[-1]
    assert last_closed - closed < loaded - closed, "fifteen more cycles keep less than one loaded model takes"
    assert last_threads <= threads


def test_a_memo_spares_building_until_the_weights_change(tmp_path, monkeypatch):
    def builds():
        built.clear()
        with Engine.load(Options(str(folder), cache_dir=tmp_path / "cache", config=config), memo) as engine:
            return len(built), engine.generate(RawPrompt((5, 6)), Sampling(max_tokens=1, logprobs=1)).tokens[0].top

    folder = shutil.copytree(ROOT / "tests" / "models" / "recorded" / "llama-tied", tmp_path / "model")
    config, memo, built, graph = EngineConfig(precision={"decoder": "fp32"}), Memo(), [], Store.graph
    monkeypatch.setattr(Store, "graph", lambda *arguments: built.append(1) or graph(*arguments))
    first, top = builds()
    assert first == 2 and builds() == (0, top)
    shutil.rmtree(tmp_path / "cache" / "weights")
    assert builds() == (2, top)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-4096, 2)
        file.write(bytes(2048))
    count, changed = builds()
    assert count == 2 and changed != top
