"""Gemma 3's graphs for CUDA. The CPU has no bf16 kernels, so they are type-checked, and then run widened to float32."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from engine import MediaOptions, StartupError
from engine.loading import isolation
from engine.loading.chat_model import load_chat_model
from engine.loading.check import Check
from engine.loading.decoder_probe import DecoderProbe
from engine.loading.plan import Plan
from engine.loading.probes import distance
from engine.loading.verdicts import Outcome, Verdict, VerdictFile
from engine.models.family import Candidate
from engine.models.gemma3.family import Gemma3
from engine.models.registry import open_family
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU_FP32
from engine.runtime.devices.cuda import CUDA
from engine.runtime.graph import Graph
from tests.models.cases import CHATS, RECORDED
from tests.models.driving import chat, options, recorded, tail_logits
from tests.support.decoders import decoder_of, probe_of

BF16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
ON_CUDA = Target(CUDA, "bf16")
# Each has a bf16 kernel, or one for all types, in onnxruntime-gpu 1.32's CUDA library.
CUDA_KERNELS = {
    *("Add", "Cast", "FastGelu", "LayerNormalization", "MatMul", "Mul", "MultiHeadAttention"),
    *("RotaryEmbedding", "SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization"),
    *("Gather", "Identity", "ScatterND", "Reshape", "Slice", "Transpose"),
}


@pytest.fixture(scope="module")
def family(cache_dir):
    return open_family(options(RECORDED / "gemma3", cache_dir, precision="auto"))


def parsed(graph):
    model = ir.from_proto(onnx.load_from_string(graph.model))
    ir.external_data.set_base_dir(model.graph, graph.folder or "")
    return model


def widened(graph):
    model = parsed(graph)
    for part in model.graphs():
        for value in (*part.inputs, *part.outputs, *part.initializers.values()):
            if value.const_value is not None and value.const_value.dtype == BF16:
                value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
            if value.dtype == BF16:
                value.dtype = FLOAT
        for node in part:
            if node.op_type == "Cast" and node.attributes["to"].value == BF16:
                node.attributes["to"] = ir.AttrInt64("to", FLOAT)
    return Graph.of(model)


def test_every_bf16_operand_meets_a_cuda_kernel_and_no_other_float(family):
    for graph in (decoder_of(family, ON_CUDA).graph, family.graph("vision_encoder", ON_CUDA)):
        model, used = parsed(graph), set()
        for node in model.graph.all_nodes():  # In order, so each operand's type is known by then.
            floats = {value.dtype for value in node.inputs if value.dtype.is_floating_point()}
            assert len(floats) <= 1, node
            result = None
            if node.op_type == "Cast":
                result = ir.DataType(node.attributes["to"].value)
            for value in node.outputs:
                value.dtype = result or node.inputs[0].dtype
            if BF16 in floats:
                used.add(node.op_type)
        assert {"MatMul", "FastGelu"} <= used <= CUDA_KERNELS
        assert [value.dtype for value in model.graph.outputs if not value.name.startswith("cache")] == [FLOAT]


def on_cpu(decoder):
    caches = tuple(replace(tensor, dtype=FLOAT) for tensor in decoder.spec.caches)
    return replace(decoder, target=CPU_FP32, graph=widened(decoder.graph), spec=replace(decoder.spec, caches=caches))


def test_the_bf16_graphs_compute_the_model(family, cache_dir, monkeypatch):
    decoder, encoder = decoder_of(family, ON_CUDA), family.graph("vision_encoder", ON_CUDA)
    assert {tensor.dtype for tensor in decoder.spec.caches} == {BF16}
    graphs = {"embed_tokens": family.graph("embed_tokens", ON_CUDA), "vision_encoder": widened(encoder)}
    monkeypatch.setattr(Gemma3, "decoder", lambda *_: on_cpu(decoder))
    monkeypatch.setattr(Gemma3, "graph", lambda family, component, target: graphs[component])
    model = load_chat_model(options(RECORDED / "gemma3", cache_dir))
    logits = tail_logits(model, model.input_processor.process(chat(CHATS["images"]), MediaOptions()))
    assert 0 < distance(logits, recorded("gemma3")["images.logits"]) < 0.02  # The norms' gains are rounded.


def test_a_gpu_without_bf16_gets_eight_bit_weights_before_the_cpu_does(family):
    targets = [candidate.target for candidate in family.candidates("decoder", CUDA)]
    assert targets == [ON_CUDA, Target(CUDA, "quantized")]


def test_the_check_has_a_reference_for_bf16(family, monkeypatch):
    """The widened graph stands in for the GPU."""
    monkeypatch.setattr(isolation, "run_apart", lambda probe, _: probe.func(on_cpu(probe.args[0]), 1))
    monkeypatch.setattr(DecoderProbe, "try_operators", lambda *_: [])
    check = Check(Plan(family), 1, family.decoder, lambda _: probe_of(family))
    verdict = check.verdict(Candidate("decoder", ON_CUDA, "tuned"))
    assert verdict.outcome == Outcome.PASSED and "its kernels are within" in verdict.finding


def test_a_verdict_without_vision_does_not_vouch_for_pictures(tmp_path):
    families = [open_family(options(RECORDED / "gemma3", tmp_path, vision=vision)) for vision in (False, False, True)]
    first, again, seeing = (VerdictFile(family, Candidate("decoder", ON_CUDA, "tuned"), "a GPU") for family in families)
    first.write(verdict := Verdict(outcome=Outcome.PASSED, finding="fine"))
    assert (again.read(), seeing.read()) == (verdict, None)


def test_bf16_is_refused_on_the_cpu(cache_dir):
    with pytest.raises(StartupError, match="no bf16 kernels"):
        load_chat_model(options(RECORDED / "gemma3", cache_dir, precision="bf16"))
