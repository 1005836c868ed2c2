"""The tuned decoder against the published one, on random models of shapes and precisions that the pocket lacks."""

import numpy as np
import pytest

from engine.core.batch import Row
from engine.kv_cache.config import CacheLimits
from engine.loading.probes import distance
from engine.runner import model_runner
from engine.runner.dummy_run import DummyRun
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Session
from tests.models.gemma4.layouts import LIKE_E4B, write
from tests.support.decoders import decoder_of, probe_of
from tests.support.loading import load, question

SLIDING, FULL = "sliding_attention", "full_attention"
UNSHARED = {"num_hidden_layers": 3, "layer_types": [SLIDING, SLIDING, FULL], "num_kv_shared_layers": 0}


@pytest.mark.parametrize(
    ("changes", "precision", "limit"),
    [
        (LIKE_E4B, "q4", 1e-4),
        (LIKE_E4B, "q4f16", 0.01),
        (LIKE_E4B, "quantized", 1e-4),
        (UNSHARED, "fp16", 0.01),
        (UNSHARED, "q4", 1e-4),
        ({"num_key_value_heads": 2}, "fp32", 1e-4),
    ],
)
@pytest.mark.slow
def test_the_tuned_graph_gives_the_published_logits(tmp_path, changes, precision, limit):
    family, target = write(tmp_path, changes, precision), Target(CPU, precision)
    assert len(family.sources("decoder", target)) > 2, "the weights should span several files"
    probe = probe_of(family)
    tuned, published = (probe.run(decoder_of(family, target, kind), 1) for kind in ("tuned", "published"))
    assert distance(tuned, published) < limit


@pytest.mark.parametrize("precision", ["quantized", "fp16", "fp32"])
@pytest.mark.slow
def test_each_precision_is_served_on_the_tuned_decoder(tmp_path, precision):
    write(tmp_path, {}, precision)
    with load(tmp_path / "cache", tmp_path, precision=precision) as engine:
        assert (engine.info.decoder, engine.info.components["decoder"].precision) == ("tuned", precision)
        (reply,) = engine.submit(question("Hello", max_tokens=5, ignore_eos=True)).result()
        assert len(reply.tokens) == 5


def test_several_positions_and_their_rollback_are_exact_at_every_length(tmp_path):
    """What checking a draft does, on both sides of the window and of each point where it slides."""
    family, target = write(tmp_path, {"num_key_value_heads": 2}, "q4"), Target(CPU, "q4")
    embedder = Session("embed_tokens", family.graph("embed_tokens", target))
    ids = np.random.default_rng(0).integers(200, 1000, 130).tolist()

    def dummy_run(kind):
        decoder = decoder_of(family, target, kind)
        sessions = {"decoder": decoder.open(1), "embed_tokens": embedder}
        return DummyRun(decoder.runner(sessions, CacheLimits(10**9, 256, 8, 1)))

    tuned, published = dummy_run("tuned"), dummy_run("published")
    expected, table = published.run([Row(published.table(), 0, ids, len(ids))]), tuned.table()
    for start in range(0, 120, 3):
        logits = tuned.run([Row(table, start, [*ids[start : start + 3], 7, 8, 9], 6)])
        np.testing.assert_allclose(logits[:3], expected[start : start + 3], atol=1e-4)


def test_a_batch_that_the_fallback_attention_must_run_in_parts_gives_the_same_logits(tmp_path, monkeypatch):
    family, target, runs = write(tmp_path, {}, "q4"), Target(CPU, "q4"), []
    probe = probe_of(family)
    whole = probe.run(decoder := decoder_of(family, target), 1)
    monkeypatch.setattr(model_runner, "MOST_SCRATCH", 100_000)
    monkeypatch.setattr(Session, "run_bound", lambda *given, real=Session.run_bound: runs.append(real(*given)))
    np.testing.assert_allclose(probe.run(decoder, 1), whole, atol=1e-4)
    assert len(runs) > 20
