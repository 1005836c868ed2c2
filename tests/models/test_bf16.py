"""Gemma 3's graphs for CUDA. The CPU has no bf16 kernels, so they are type-checked, and then run widened to float32."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from engine import MediaOptions, StartupError
from engine.inputs.tokenizer import Tokenizer
from engine.loading import placement
from engine.loading.candidate import Candidate
from engine.loading.check import Check
from engine.loading.load import load
from engine.loading.probe import Probe, distance
from engine.loading.verdicts import verdict_path
from engine.models.gemma3.family import Gemma3
from engine.models.registry import open_family
from engine.runtime.graph import Graph, Target
from tests.models.cases import CHATS, RECORDED
from tests.models.driving import chat, options, recorded, tail_logits

BF16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
ON_CUDA = Target("gpu", "bf16")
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
    for graph in (Candidate("tuned", ON_CUDA).build(family).graph, family.graph("vision_encoder", ON_CUDA)):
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


def on_cpu(built):
    caches = tuple(replace(tensor, dtype=FLOAT) for tensor in built.spec.caches)
    candidate = replace(built.candidate, target=Target("cpu", "fp32"))
    return replace(built, candidate=candidate, graph=widened(built.graph), spec=replace(built.spec, caches=caches))


def test_the_bf16_graphs_compute_the_model(family, cache_dir, monkeypatch):
    decoder, encoder = Candidate("tuned", ON_CUDA).build(family), family.graph("vision_encoder", ON_CUDA)
    assert {tensor.dtype for tensor in decoder.spec.caches} == {BF16}
    graphs = {"embed_tokens": family.graph("embed_tokens", ON_CUDA), "vision_encoder": widened(encoder)}
    monkeypatch.setattr(Candidate, "build", lambda *_: on_cpu(decoder))
    monkeypatch.setattr(Gemma3, "graph", lambda family, component, target: graphs[component])
    model = load(options(RECORDED / "gemma3", cache_dir))
    logits = tail_logits(model, model.input_processor.process(chat(CHATS["images"]), MediaOptions()))
    assert 0 < distance(logits, recorded("gemma3")["images.logits"]) < 0.02  # The norms' gains are rounded.


def test_a_gpu_without_bf16_gets_eight_bit_weights_before_the_cpu_does(family):
    first = placement.target(family, "decoder", "gpu")
    later = [Target("gpu", "quantized"), Target("cpu", "quantized", True, family.kernels)]
    assert [target for target, _ in placement.decoder_attempts(family, first)] == [ON_CUDA, *later]


def test_the_check_has_a_reference_for_bf16(family, monkeypatch):
    """The widened graph stands in for the GPU."""
    monkeypatch.setattr("engine.loading.isolation.run_apart", lambda probe, _: probe.func(on_cpu(*probe.args)))
    probe = Probe.of(Tokenizer(family.files.folder), family, family.graph("embed_tokens", ON_CUDA), 1)
    verdict = Check(family, ON_CUDA, lambda: probe).verdict("a pretend GPU")
    assert verdict.chosen.candidate.target == ON_CUDA
    assert "its kernels are within" in verdict.notes[0]


def test_a_verdict_without_vision_does_not_vouch_for_pictures(tmp_path):
    families = [open_family(options(RECORDED / "gemma3", tmp_path, vision=vision)) for vision in (False, False, True)]
    first, again, seeing = (verdict_path(family, "decoder", ON_CUDA, "a GPU") for family in families)
    assert first == again != seeing


def test_bf16_is_refused_on_the_cpu(cache_dir):
    with pytest.raises(StartupError, match="no bf16 kernels"):
        load(options(RECORDED / "gemma3", cache_dir, precision="bf16"))
