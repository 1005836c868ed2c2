"""The first-start check on the CPU."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from engine import OutOfMemory, StartupError
from engine.loading import isolation
from engine.loading.probe import Probe
from engine.weights.matrix import numbers
from tests.support.loading import answer, copy_of_pocket, load

pytestmark = pytest.mark.slow


def rename(model, precision, change):
    """Change the names that the tuned decoder finds weights by. The published graph computes what it did before."""
    path = model / f"onnx/decoder_model_merged_{precision}.onnx"
    loaded = ir.load(path)
    named = {node.name: node for node in loaded.graph} | dict(loaded.graph.initializers)
    for number, old in enumerate(change):
        named[old].name = f"moving {number}"
    for old, new in change.items():
        named[old].name = new
    ir.save(loaded, path)


def swap(a, b):
    return {a: b, b: a}


@pytest.mark.parametrize("precision", ["q4", "q4f16"])
@pytest.mark.parametrize(
    "change",
    [
        swap("/model/layers.0/attn/k_proj/MatMul_Quant", "/model/layers.0/attn/v_proj/MatMul_Quant"),
        swap("/model/layers.4/mlp/down_proj/MatMul_Quant", "/model/layers.5/mlp/down_proj/MatMul_Quant"),
        swap("model.layers.1.input_layernorm.weight", "model.layers.1.post_attention_layernorm.weight"),
    ],
)
def test_two_swapped_weights_are_caught(tmp_path, precision, change):
    rename(model := copy_of_pocket(tmp_path), precision, change)
    with load(tmp_path, model, precision=precision) as engine:
        assert engine.info.decoder == "published"
        assert "Passed over the tuned decoder" in engine.info.notes[0]
        assert "differ from the reference" in engine.info.notes[0]
        assert answer(engine) == "The sum is 7."


def test_a_weight_under_another_name_means_the_published_decoder_unless_tuned_is_forced(tmp_path):
    rename(model := copy_of_pocket(tmp_path), "q4", {"/lm_head/MatMul_Quant": "/head/MatMul_Quant"})
    with load(tmp_path, model) as engine:
        assert engine.info.decoder == "published"
        assert "no matrix product in /lm_head" in engine.info.notes[0]
    with pytest.raises(StartupError, match=r"(?s)no matrix product in /lm_head.*Options.decoder"):
        load(tmp_path, model, decoder="tuned")


def test_a_weight_of_another_shape_means_the_published_decoder(tmp_path):
    loaded = ir.load(path := copy_of_pocket(tmp_path) / "onnx/decoder_model_merged_q4.onnx")
    weights = loaded.graph.initializers
    scalar, wide = weights["model.layers.0.layer_scalar"], weights["model.layers.0.input_layernorm.weight"].shape
    scalar.const_value, scalar.shape = ir.tensor(np.full(wide.numpy(), numbers(scalar.const_value).item(), "f")), wide
    ir.save(loaded, path)
    with load(tmp_path, path.parents[1]) as engine:
        assert (engine.info.decoder, answer(engine)) == ("published", "The sum is 7.")
        assert "not as expected" in engine.info.notes[0]


def test_float32_gains_in_a_half_precision_export_suit_the_tuned_decoder(tmp_path):
    loaded = ir.load(path := copy_of_pocket(tmp_path) / "onnx/decoder_model_merged_q4f16.onnx")
    for name, gain in loaded.graph.initializers.items():
        if name.endswith("norm.weight"):
            uses, cast = list(gain.uses()), ir.node("Cast", [gain], {"to": ir.DataType.FLOAT16})
            loaded.graph.insert_before(loaded.graph[0], cast)
            for node, index in uses:
                node.replace_input_with(index, cast.outputs[0])
            gain.const_value, gain.dtype = ir.tensor(numbers(gain.const_value)), ir.DataType.FLOAT
    ir.save(loaded, path)
    with load(tmp_path, path.parents[1], precision="q4f16") as engine:
        assert (engine.info.decoder, answer(engine)) == ("tuned", "The sum is 7.")


def test_an_option_that_the_tuned_decoder_lacks_is_named(tmp_path):
    path = copy_of_pocket(tmp_path) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"]["enable_moe_block"] = True
    path.write_text(json.dumps(config))
    with load(tmp_path, path.parent) as engine:
        assert engine.info.decoder == "published"
        assert "enable_moe_block" in engine.info.notes[0]


@pytest.fixture
def probed(monkeypatch):
    """The candidates that are probed. Those for which `probed.fails` gives an error raise it."""

    class Log(list):
        fails = staticmethod(lambda candidate: None)

    def run(probe, built, at_once, real=Probe.run):
        log.append(built.candidate)
        if error := log.fails(built.candidate):
            raise error
        return real(probe, built, at_once)

    log = Log()
    monkeypatch.setattr(Probe, "run", run)
    monkeypatch.setattr(isolation, "run_apart", lambda probe, device: probe())
    return log


def test_the_verdict_is_kept_until_the_file_changes_or_the_entry_is_damaged(tmp_path, probed):
    model = copy_of_pocket(tmp_path)

    def probes_at_start():
        probed.clear()
        with load(tmp_path, model) as engine:
            assert "int8" in engine.info.notes[-1]
        return len(probed)

    assert [probes_at_start(), probes_at_start()] == [3, 0]
    (verdict,) = (tmp_path / "verdicts").iterdir()
    verdict.write_text(verdict.read_text()[:20])
    assert [probes_at_start(), probes_at_start()] == [3, 0]
    data = model / "onnx/decoder_model_merged_q4.onnx_data"
    data.write_bytes(data.read_bytes())
    assert probes_at_start() == 3


def test_running_out_of_memory_is_not_remembered(tmp_path, probed):
    probed.fails = lambda candidate: candidate.kind == "tuned" and OutOfMemory("Out of memory")
    with load(tmp_path) as engine:
        assert engine.info.decoder == "published"
    probed.fails = lambda candidate: None
    with load(tmp_path) as engine:
        assert engine.info.decoder == "tuned"


def test_a_cache_folder_that_cannot_be_written_only_costs_the_memory_of_the_verdict(tmp_path, caplog):
    (blocked := tmp_path / "file").touch()
    with load(blocked) as engine:
        assert answer(engine) == "The sum is 7."
    assert "Options.cache_dir" in caplog.text
