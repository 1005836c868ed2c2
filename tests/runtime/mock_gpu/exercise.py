"""Runs on the mock: python -m tests.runtime.mock_gpu.exercise CACHE_DIR [MODEL PRECISION]...

It prints JSON. A precision that ends in "-blind" switches vision off, and the model "E2B" has dummy weights.
A fault in a session ends it with a traceback.
"""

import contextlib
import ctypes
import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
from PIL import Image

from engine import EngineConfig, Options
from engine.core.batch import Row
from engine.diagnostics.dummy_weights import DummyWeights
from engine.layers.builder import FLOAT16
from engine.layers.encoder_attention import plain_attention
from engine.layers.model import ModelBuilder
from engine.layers.split_attention import split_attention
from engine.loading.drafter_probe import DrafterProbe
from engine.loading.kv_cache import make_runner
from engine.loading.plan import Plan
from engine.loading.resources import Loan
from engine.models.gemma4.drafter import Gemma4Drafter
from engine.models.gemma4.vision import Patches, Vision, largest_picture
from engine.models.gemma4.vision_tower import VisionSession, VisionTower
from engine.models.registry import open_family
from engine.runner import dummy_run, graph_capture
from engine.runtime.devices.base import Target
from engine.runtime.devices.cuda import CUDA, Cuda
from engine.runtime.session import Session
from engine.text.tokenizer import Tokenizer
from engine.weights.converted import Converted
from engine.weights.manifest import ModelFiles
from engine.weights.stamps import Contents
from engine.weights.store import Store
from tests.support.decoders import probe_of
from tests.support.paths import POCKET, POCKET_DRAFTER

NAMES = "launches", "copied", "live", "peak", "faults", "graph_launches", "in_graph"
counters = (ctypes.c_long * len(NAMES)).in_dll(ctypes.CDLL("libcuda.so.1"), "mock")


def counted():
    return dict(zip(NAMES, counters, strict=True))


def without_the_cpu(device, options, *rest, real=Cuda.configure):
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return real(device, options, *rest)


def start(family, decoder, embedder):
    sessions = {"decoder": decoder.open(1), "embed_tokens": embedder.open(1)}
    runner = make_runner(family, decoder, sessions, Loan(family.options.config))
    runner.capture()
    return runner


def fill_the_context(runner):
    """Says what its last step took."""
    run, chunk = dummy_run.DummyRun(runner), runner.cache.limits.chunk
    table, last, start = run.table(), runner.cache.context - 1, 0
    while start < last:  # The mock computes nothing, so it is enough to run a chunk at each doubling of the context.
        end = min(start + chunk, last)
        if start & (start - 1) and end < last:
            assert run._manager.extend(table, start, end)
        else:
            run.step([Row(table, start, [1] * (end - start), 0)])
        start = end
    before = counted()
    run.step([Row(table, last, [1], 1)])
    step = {name: counted()[name] - before[name] for name in ("launches", "copied", "graph_launches")}
    step |= {"in_graph": counted()["in_graph"], "context": last + 1}
    for edge in runner.capabilities.edges[:1]:
        run.step([Row(table, last + 1 - edge, [1] * edge, 1)])
        step["in_graph_at_the_edge"] = counted()["in_graph"]
    return step


def draft(drafter_folder, options, decoder):
    """Says what one run of the drafter took, with the decoder's attention."""
    family = Gemma4Drafter(
        ModelFiles(str(drafter_folder), Contents(options.cache_dir), only_weights=True), options, decoder
    )
    counts = []

    def count(session, *rest, real=Session.run_bound):
        before = counted()
        real(session, *rest)
        counts.append({f"drafter_{name}": counted()[name] - before[name] for name in ("launches", "graph_launches")})

    with mock.patch.object(Session, "run_bound", count):
        DrafterProbe().run(family.build(family.candidates("drafter", CUDA)[0]), 1)
    return counts[-1]


class ZeroVision:
    """A checkpoint of Gemma 4's vision encoder, all zeros."""

    def shape(self, name):
        shapes = {"gate_proj": (3072, 768), "up_proj": (3072, 768), "down_proj": (768, 3072), "_table": (2, 10240, 768)}
        shapes |= {"q_norm": (64,), "k_norm": (64,), "norm": (768,), "": (768, 768)}
        return next(shape for part, shape in shapes.items() if part in name)

    def read(self, name, rows=None):
        whole = np.zeros(self.shape(name), np.float32)
        return whole[rows.start : rows.stop] if rows else whole


def unsplit(b, qkv, size, scale, largest):
    """As an export may spell it, with one whole matrix of scores."""
    return plain_attention(b, qkv, None, largest._replace(length=1))


def picture_encoder(options):
    """Two layers take the activations of all sixteen. A buffer stands for the others' weights."""
    tower, target = VisionTower(num_hidden_layers=2), Target(CUDA, "fp16")
    with mock.patch.object(ModelBuilder, "encoder_attention", unsplit):
        b, features = tower.build(Converted(ZeroVision(), target.precision), target)
    b.output("features", features, b.dtype)
    split_attention(b.model, largest_picture(tower.num_attention_heads, tower.pooling_kernel_size), CUDA)
    graph = Store(options.cache_dir, "zero-vision", [], Contents(options.cache_dir)).graph(b.model)
    vision = Vision(VisionSession(tower, Session("vision_encoder", graph, target)))
    vision.weights, patches = CUDA.allocate((150 * 10**6,), FLOAT16), Patches.read({}, 280)
    return lambda budget: len(vision.encode(patches, Image.new("RGB", (48 * 14, 48 * budget // 14)), budget))


def full_size(options):
    options = replace(options, config=EngineConfig(max_running=64))
    best = Target(CUDA, options.precision, symmetric=options.precision == "q8f16")
    model, encode = DummyWeights.of(best), picture_encoder(options)
    decoder = model.decoder(CUDA.decoder_targets(best, False)[0], options.cache_dir)
    family = SimpleNamespace(options=options, text=model.config, longest_item=0)
    encode(280)
    runner = start(family, decoder, model.embedder())
    return {"fused kernels": fill_the_context(runner) | {"picture": encode(1120)}}


@mock.patch.object(graph_capture, "_SIZES", (1, 6))  # `full_size` captures them all.
def every_candidate(options):
    family, found = open_family(options), {}
    plan, probe = Plan(family), probe_of(family)
    best = plan.candidates["decoder"][0].target.plain
    # The published decoder computes shapes on the GPU, which the mock cannot.
    for candidate in plan.candidates["decoder"]:
        if candidate.target.fused and candidate.target.symmetric:
            continue  # Its matmuls refuse these models' 32 inputs. `full_size` runs them.
        if candidate.decoder == "tuned" and candidate.target.plain == best:
            decoder = family.decoder(candidate)
            probe.run(decoder, 1)
            name = "graph capture" if candidate.target.graph_capture else type(decoder.spec.backend).__name__
            name = "fused kernels" if candidate.target.fused else name
            found[name] = fill_the_context(start(family, decoder, probe.embedder))
            if family.files.folder == POCKET / "model":
                found[name] |= draft(POCKET_DRAFTER, options, decoder)
    if not family.has_published_decoder:
        encoders = {
            name: family.build(candidates[0]).open(1)
            for name, candidates in plan.candidates.items()
            if name in family.encoders
        }
        if encoders:
            family.multimodal(Tokenizer(family.files.folder), encoders).warm_up()
    return found


def exercise(model, precision):
    media = not precision.endswith("-blind")
    options = Options(model, media, media, precision=precision.removesuffix("-blind"), cache_dir=Path(sys.argv[1]))
    gpu = CUDA.detect().detail
    return {"backends": (full_size if model == "E2B" else every_candidate)(options), "gpu": gpu} | counted()


if __name__ == "__main__":
    with (
        mock.patch.object(Cuda, "configure", without_the_cpu),
        mock.patch.object(dummy_run, "_verify", id),  # The host reads only zeros.
        contextlib.redirect_stdout(sys.stderr),
    ):
        results = list(map(exercise, sys.argv[2::2], sys.argv[3::2]))
    print(json.dumps(results))
