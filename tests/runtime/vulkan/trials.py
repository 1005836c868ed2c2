"""What test_webgpu.py runs in a process of its own, since the plug-in cannot be unloaded."""

import os
from unittest import mock

import numpy as np

from engine import EngineConfig, Options, compare_devices
from engine.core.batch import Row
from engine.diagnostics import dummy_weights, timing
from engine.kv_cache.config import CacheLimits
from engine.layers import decoder
from engine.layers.attention.standard import layer_input, prepared, scatter
from engine.layers.attention.webgpu import WebGpuAttention
from engine.layers.builder import FLOAT, INT64, MICROSOFT
from engine.layers.model import ModelBuilder
from engine.loading import isolation
from engine.loading.chat_model import load_chat_model
from engine.loading.check import Check
from engine.loading.plan import Plan
from engine.loading.probes import EncoderProbe
from engine.models.registry import open_family
from engine.runner import webgpu_capture
from engine.runner.dummy_run import DummyRun
from engine.runtime.devices.base import Target
from engine.runtime.devices.webgpu import WEBGPU, WebGpu
from engine.text.tokenizer import Tokenizer
from tests.runtime.vulkan.driver import spy_of
from tests.support.decoders import probe_of


def start(environment):
    os.environ.update(environment)
    isolation.run_apart = lambda probe, *_: probe()


def without_the_cpu(device, options, *rest, real=WebGpu.configure):
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return real(device, options, *rest)


def options_for(model, cache_dir, **options):
    return Options(str(model), cache_dir=cache_dir, config=EngineConfig(gpu_backend="webgpu"), **options)


@mock.patch.object(WebGpu, "configure", without_the_cpu)
@mock.patch.object(webgpu_capture, "_MOST_GRAPHS", 1)
def notes(model, cache_dir):
    """Each captured graph gives way to the next."""
    loaded = load_chat_model(options_for(model, cache_dir, precision="fp32"))
    loaded.close()
    return loaded.info.notes


@mock.patch.object(WebGpu, "configure", without_the_cpu)
def decode_at_8k(cache_dir):
    """E2B's layers and heads, but narrow, and with a vocabulary that the shortlist must pad."""
    with mock.patch.dict(dummy_weights._E2B, hidden_size=64, vocab_size=40_000):
        model = dummy_weights.DummyWeights(FLOAT)
        built = model.decoder(Target(WEBGPU, "q4", graph_capture=True), cache_dir)
        sessions = {"decoder": built.open(1), "embed_tokens": model.embedder().open(1)}
    runner = built.runner(sessions, CacheLimits(2**62, 8192, 512, 1))
    runner.capture()
    run, spy = DummyRun(runner), spy_of(os.environ)
    table = run.table()
    for first in range(0, 8000, 500):
        assert run._manager.extend(table, first, first + 500)
    for position in (8000, 8001):
        run.run([Row(table, position, [position % 200], 1)])  # It compares the shortlist with the whole row.
    before = spy.copy()
    run.step([Row(table, 8002, [7], 1)])
    return {name: int(spy[name] - before[name]) for name in ("dispatches", "waits", "copied_bytes")}


def vision_verdict(model, cache_dir, precision):
    family = open_family(options_for(model, cache_dir, precision=precision))

    def probe(reference):
        return EncoderProbe.record(family, Tokenizer(family.tokenizer_folder), "vision_encoder", reference, 1)

    plan = Plan(family)
    return Check(plan, 1, family.build, probe).verdict(plan.candidates["vision_encoder"][0])


def fused_vision_verdicts(model, cache_dir):
    """With the plug-in's MultiHeadAttention."""

    def fused(b, *arguments, real=ModelBuilder.encoder_attention):
        with mock.patch.object(WebGpu, "plain_attention", False):
            return real(b, *arguments)

    with (
        mock.patch.object(ModelBuilder, "encoder_attention", fused),
        mock.patch("engine.models.gemma4.vision._CHEAP_SECONDS", 0),
    ):
        return [vision_verdict(model, cache_dir, precision) for precision in ("fp32", "fp16")]


class FusedAttention(WebGpuAttention):
    """The plug-in's MultiHeadAttention over the same keys and mask, for a model with one KV head."""

    def attend(self, b, layer, cache):
        kind = layer.kind
        q, *new = (b.reshape(prepared(b, layer, n), -1, kind.head_size) for n in range(len(layer.qkv)))
        for n, x in enumerate(new):
            cache[n] = scatter(b, cache[n], b.input(f"slots.{kind.name}", INT64, [f"rows.{kind.name}", 1]), x)
        keys, mask = self._keys_and_mask(b, layer)
        queries = layer_input(b, layer, "queries", INT64, "groups", 1, "rows")
        gathered = (b.op("Gather", *pair) for pair in ((q, queries), (cache[0], keys), (cache[1], keys)))
        qkv = (b.cast(b.reshape(x, 0, -1, kind.head_size), b.dtype, FLOAT) for x in gathered)
        y = b.op("MultiHeadAttention", *qkv, None, None, mask, domain=MICROSOFT, num_heads=1, scale=kind.scale)
        y = b.op("Gather", b.reshape(y, -1, kind.head_size), layer_input(b, layer, "results", INT64, "results"))
        return b.cast(b.reshape(y, 1, -1, kind.heads * kind.head_size), FLOAT, b.dtype)


@mock.patch.object(decoder, "WebGpuAttention", FusedAttention)
def fused_decoder_verdict(model, cache_dir, precision):
    family = open_family(options_for(model, cache_dir, precision=precision, vision=False, audio=False))
    plan = Plan(family)
    return Check(plan, 1, family.build, lambda _: probe_of(family)).verdict(plan.candidates["decoder"][1])


@mock.patch.object(timing, "_STEPS", 4)
def comparison(model, cache_dir, embedding_model):
    return compare_devices(options_for(model, cache_dir, vision=False, embedding_model=str(embedding_model)))


def copied_rows():
    buffer, rows = WEBGPU.allocate((12, 3), FLOAT), np.arange(36, dtype=np.float32).reshape(12, 3)
    buffer.write(rows)
    buffer.copy_rows(8, 2, 4)
    return rows, buffer.read()
