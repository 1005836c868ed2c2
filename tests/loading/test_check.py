"""The first-start check on the CPU."""

import json

import numpy as np
import onnx_ir as ir
import pytest

from engine import GenerationFailed, InvalidRequest, OutOfMemory, StartupError
from engine.loading import isolation
from engine.loading.decoder_probe import DecoderProbe
from engine.runner.decoder import Decoder
from engine.runner.model_runner import TunedDecoder
from engine.runtime.session import Session
from engine.weights.matrix import numbers
from tests.support.loading import answer, copy_of_pocket, load, notes_after_lookup, request_for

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
        assert "Cannot use the tuned decoder" in notes_after_lookup(engine)[0]
        assert "differ from the reference" in notes_after_lookup(engine)[0]
        assert answer(engine) == "The sum is 7."


def test_a_weight_under_another_name_means_the_published_decoder_unless_tuned_is_forced(tmp_path):
    rename(model := copy_of_pocket(tmp_path), "q4", {"/lm_head/MatMul_Quant": "/head/MatMul_Quant"})
    with load(tmp_path, model) as engine:
        assert engine.info.decoder == "published"
        assert "no matmul in /lm_head" in notes_after_lookup(engine)[0]
    with pytest.raises(StartupError, match=r"(?s)no matmul in /lm_head.*Options.decoder"):
        load(tmp_path, model, decoder="tuned")


def test_a_gain_under_another_name_is_found_through_its_node(tmp_path):
    change = {}
    for layer in (4, 5):  # They share caches, as E2B's layers 15 to 34 do.
        node = f"/model/layers.{layer}/attn/%sq_norm/SimplifiedLayerNormalization"
        change |= {f"model.layers.{layer}.attn.q_norm.layernorm.weight": f"val_{layer}", node % "": node % "shared/"}
    rename(model := copy_of_pocket(tmp_path), "q4", change)
    with load(tmp_path, model) as engine:
        assert (engine.info.decoder, answer(engine)) == ("tuned", "The sum is 7.")


def test_a_weight_of_another_shape_means_the_published_decoder(tmp_path):
    loaded = ir.load(path := copy_of_pocket(tmp_path) / "onnx/decoder_model_merged_q4.onnx")
    weights = loaded.graph.initializers
    scalar, wide = weights["model.layers.0.layer_scalar"], weights["model.layers.0.input_layernorm.weight"].shape
    scalar.const_value, scalar.shape = ir.tensor(np.full(wide.numpy(), numbers(scalar.const_value).item(), "f")), wide
    ir.save(loaded, path)
    with load(tmp_path, path.parents[1]) as engine:
        assert (engine.info.decoder, answer(engine)) == ("published", "The sum is 7.")
        assert "not as expected" in notes_after_lookup(engine)[0]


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
        assert "enable_moe_block" in notes_after_lookup(engine)[0]


@pytest.fixture
def probed(monkeypatch):
    """The decoders that are probed. `probed.change` may raise an error, or change a decoder's logits."""

    class Log(list):
        change = staticmethod(lambda decoder, logits: logits)

    def run(probe, decoder, *rest, real=DecoderProbe._run):
        log.append(decoder)
        return log.change(decoder, real(probe, decoder, *rest))

    log = Log()
    monkeypatch.setattr(DecoderProbe, "_run", run)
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
    (verdict,) = (file for file in (tmp_path / "verdicts").iterdir() if "graph" in file.read_text())
    verdict.write_text(verdict.read_text()[:20])
    assert [probes_at_start(), probes_at_start()] == [3, 0]
    data = model / "onnx/decoder_model_merged_q4.onnx_data"
    data.write_bytes(data.read_bytes())
    assert probes_at_start() == 3


def test_running_out_of_memory_is_not_remembered(tmp_path, probed):
    probed.change = failing(TunedDecoder, OutOfMemory("Out of memory"))
    with load(tmp_path) as engine:
        assert engine.info.decoder == "published"
    del probed.change
    with load(tmp_path) as engine:
        assert engine.info.decoder == "tuned"


def failing(kind, error):
    def change(decoder, logits):
        if isinstance(decoder, kind):
            raise error
        return logits

    return change


def test_a_reference_that_failed_is_never_chosen(tmp_path, probed):
    probed.change = failing(Decoder, GenerationFailed("no such kernel"))
    for _ in ("checked", "remembered"):
        with pytest.raises(StartupError, match=r"Cannot use the published decoder on the CPU \(q4\): no such kernel"):
            load(tmp_path)


@pytest.mark.hub
def test_without_a_reference_a_decoder_is_judged_by_how_it_reads_the_story(tmp_path, probed, smollm):
    def change(decoder, logits):
        if not decoder.target.int8:
            raise GenerationFailed("no such kernel")
        return logits[::-1] if decoder.target.kernels else logits

    probed.change = change
    with load(tmp_path, smollm, config={"text": "cpu"}) as engine:
        passed_over, chosen = notes_after_lookup(engine)
        assert "Paris" in answer(engine, "What is the capital of France?")
    assert "no better than chance" in passed_over
    assert chosen.startswith(
        "Chose the tuned decoder on the CPU (quantized, int8 activations): it runs, but has no ref"
    )


def test_an_encoder_ends_on_kernels_without_int8(tmp_path, monkeypatch):
    def wrong_with_int8(self, feed, real=Session.run):
        return real(self, feed) * (2 if self.target.int8 else 1)

    monkeypatch.setattr(Session, "run", wrong_with_int8)
    with load(tmp_path, audio=True, config={"text": "cpu", "audio": "cpu"}) as engine:
        assert [note.split()[0] for note in notes_after_lookup(engine)[1:]] == ["Cannot", "Cannot", "Chose"]
        assert not engine._model.sessions["audio_encoder"].target.int8


@pytest.mark.parametrize("remembered", [False, True])
def test_an_encoder_that_fails_on_the_cpu_costs_only_its_modality(tmp_path, monkeypatch, reference, remembered):
    def no_kernel(self, feed, real=Session.run):
        if self.name == "vision_encoder":
            raise GenerationFailed("no such kernel")
        return real(self, feed)

    if remembered:
        load(tmp_path, media=True).close()
    monkeypatch.setattr(Session, "run", no_kernel)
    with load(tmp_path, media=True) as engine:
        assert (engine.info.modalities, list(engine.info.failed)) == ({"audio"}, ["vision_encoder"])
        assert "vision_encoder" not in engine.info.components and "no such kernel" in engine.info.notes[-2]
        assert engine.generate(request_for(reference["audio"])).text == "low high"
        with pytest.raises(InvalidRequest, match="takes no image: the vision_encoder failed at start-up"):
            engine.submit(request_for(reference["image"]))


def test_a_cache_folder_that_cannot_be_written_only_costs_the_memory_of_the_verdict(tmp_path, caplog):
    (blocked := tmp_path / "file").touch()
    with load(blocked) as engine:
        assert answer(engine) == "The sum is 7."
    assert "Options.cache_dir" in caplog.text
