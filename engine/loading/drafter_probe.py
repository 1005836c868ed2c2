"""The drafter's probe: rounds of drafts over a cache of random keys and values, which needs no decoder."""

from dataclasses import replace
from itertools import islice

import numpy as np
import onnx_ir as ir

from engine.arrays import Floats
from engine.core.batch import Row
from engine.core.runner import Runner
from engine.errors import GenerationFailed
from engine.kv_cache.config import CacheLimits
from engine.layers.builder import FLOAT, INT64, Builder
from engine.layers.decoder import DecoderBuilder
from engine.loading import attention_probe
from engine.loading.probes import Probe
from engine.runner.draft_runner import BuiltDrafter, DraftRunner
from engine.runner.dummy_run import DummyRun
from engine.runner.model_runner import ModelRunner
from engine.runtime.session import Session
from engine.spec_decode.proposer import Stream

_SHORT = 19, 41
_PAST_THE_WINDOW = 50
_CHUNK = 128


class DrafterProbe(Probe[BuiltDrafter]):
    """Its results have a row for each draft: the new state, and the candidates' logits in order of size.

    Rounding may change which tokens are candidates, so their ids are left out, and all tokens have one embedding.
    """

    def run(self, executable: BuiltDrafter, threads: int) -> Floats:
        return self._run(executable, executable.open(threads), threads, capture=True)

    def warm_up(self, drafter: BuiltDrafter, session: Session, threads: int) -> None:
        """Raises GenerationFailed."""
        if not np.isfinite(self._run(drafter, session, threads, capture=False)).all():
            raise GenerationFailed("its results contain NaN or infinity")

    def _run(self, drafter: BuiltDrafter, session: Session, threads: int, capture: bool) -> Floats:
        spec, random = drafter.spec, np.random.default_rng(0)
        lengths = max(kind.window for kind in spec.kinds) + _PAST_THE_WINDOW, *_SHORT
        writer = _cache_writer(drafter, threads, CacheLimits(2**62, max(lengths), _CHUNK, len(lengths)))
        runner = DraftRunner(session, spec, _one_embedding(spec.hidden_size, threads), writer)
        if capture:
            runner.capture()
        dummy_run, streams = DummyRun(writer), []
        for length in lengths:
            table, ids = dummy_run.table(), random.integers(attention_probe.ROWS, size=length + 1).tolist()
            for start in range(0, length, _CHUNK):
                dummy_run.step([Row(table, start, ids[start : min(start + _CHUNK, length)], 1)])
            streams.append(Stream(None, ids, 2, table.blocks, random.standard_normal(spec.hidden_size, np.float32)))
        results = []
        for batch in (streams, streams[:1], streams[1:2], streams[2:]):
            for _, outputs in islice(runner.steps(batch), 2):
                results.append(np.concatenate([outputs["state"][0], np.sort(outputs["logits"])], axis=1))
        return np.concatenate(results)


def _cache_writer(drafter: BuiltDrafter, threads: int, limits: CacheLimits) -> Runner:
    """A decoder with one layer of attention of each kind. Its keys are small, since attention may have no scale."""
    kinds, target = drafter.spec.kinds, replace(drafter.target, graph_capture=False)
    b = DecoderBuilder(target, attention_probe.NoWeights(FLOAT), "", 0, kinds, backend=drafter.spec.backend)
    x, results = b.activations("inputs_embeds", attention_probe.total_width(kinds)), []
    for kind in kinds:
        q_end, kv_width = kind.heads * kind.head_size, kind.kv_heads * kind.head_size
        k, v = (b.slice(x, range(start, start + kv_width), 2) for start in (q_end, q_end + kv_width))
        results.append(b.attend(kind, [b.slice(x, range(q_end), 2), b.mul(k, kind.head_size**-0.5), v]))
    width = sum(kind.heads * kind.head_size for kind in kinds)
    b.output_logits(b.op("Concat", *b.narrow(*results), axis=2), width)
    session = Session("the drafter's probe", replace(b.finish(), kernels=target.kernels), target, threads)
    return ModelRunner(session, b.spec, attention_probe.embedder(kinds).open(threads), width, limits)


def _one_embedding(width: int, threads: int) -> Session:
    b = Builder()
    row = b.weight(ir.tensor(np.random.default_rng(1).standard_normal((1, width), np.float32)))
    zeros = b.op("Mul", b.input("input_ids", INT64, [1, "tokens"]), b.constant(0))
    b.output("inputs_embeds", b.op("Gather", row, zeros), FLOAT)
    return Session("embed_tokens", b.finish(), threads=threads)
