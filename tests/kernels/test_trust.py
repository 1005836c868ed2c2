"""Which kernels a server gets, and what it says when they are not ours."""

import ctypes
import shutil
import subprocess
import sys
import zipfile
from functools import partial

import onnx_ir as ir
import pytest
from hatchling.builders.wheel import WheelBuilder
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import hatch_build
from engine import StartupError, kernels
from engine.layers import published
from engine.loading import isolation
from engine.loading.decoder_probe import DecoderProbe
from engine.weights import packing
from tests.models.cases import RECORDED
from tests.support.loading import (
    INT8,
    answer,
    copy_of_pocket,
    load,
    notes_after_lookup,
    request_for,
    worst_logprob_error,
)
from tests.support.paths import ROOT
from tests.support.skips import need, on_x86_linux

pytestmark = pytest.mark.slow
LIBRARY, VARIANTS = kernels.installed()
CPU = {"text": "cpu", "image": "cpu", "audio": "cpu"}


@pytest.mark.parametrize("wanted", ["auto", "stock", *VARIANTS])
def test_each_choice_is_used_reported_and_right(cache_dir, reference, wanted):
    with load(cache_dir, media=True, config=CPU | {"kernels": wanted}) as engine:
        assert engine.info.kernels == (VARIANTS[0] if wanted == "auto" else wanted)
        assert worst_logprob_error(engine, reference) < INT8


def test_without_int8_activations_nothing_runs_on_them(cache_dir):
    with load(cache_dir, config=CPU | {"int8_activations": False}) as engine:
        assert engine.info.kernels == "stock"


def test_a_variant_that_the_cpu_lacks_is_refused(cache_dir):
    other = "avx2" if "neon-dotprod" in VARIANTS else "neon-dotprod"
    with pytest.raises(StartupError, match=f'"{other}".*can run only {VARIANTS[0]}.*"auto"'):
        load(cache_dir, config=CPU | {"kernels": other})


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({}, "no library is installed"),
        ({"failure.txt": "zig fell over"}, "zig fell over"),
        ({"kernels.so": "?"}, "kernels.so"),
    ],
)
def test_a_library_that_is_missing_or_broken_means_stock_and_a_reason(
    cache_dir, tmp_path, monkeypatch, caplog, files, why
):
    (package := tmp_path / hatch_build.PACKAGE).mkdir()
    for name, content in (files | {"__init__.py": ""}).items():
        (package / name).write_text(content)
    monkeypatch.syspath_prepend(tmp_path)
    with load(cache_dir, config=CPU) as engine:
        assert (engine.info.kernels, answer(engine)) == ("stock", "The sum is 7.")
    assert why in caplog.text and "--reinstall-package" in caplog.text


@pytest.mark.parametrize(
    ("cpu", "variants"), [("Nehalem", ["portable"]), ("SandyBridge", ["portable"]), ("Haswell", ["avx2", "portable"])]
)
def test_an_older_cpu_is_offered_only_what_it_has(cpu, variants):
    on_x86_linux()
    need(shutil.which("qemu-x86_64"), "qemu-user")
    program = f"import ctypes as c; f = c.CDLL({str(LIBRARY)!r}).variant_name; f.restype = c.c_char_p\n"
    program += "print([f(i) for i in range(5)])"
    printed = subprocess.run(
        ["qemu-x86_64", "-cpu", cpu, sys.executable, "-Sc", program], capture_output=True, text=True
    ).stdout
    assert printed.strip() == str([*map(str.encode, variants), *[None] * 5][:5])


@pytest.mark.parametrize(
    ("cpu", "variants"), [("cortex-a53", ["portable"]), ("neoverse-n1", ["neon-dotprod", "portable"])]
)
def test_so_is_an_older_arm(qemu, cpu, variants):
    assert subprocess.check_output([qemu[0], "-cpu", cpu, *qemu[1:]], text=True).split() == variants


def test_a_cpu_with_none_of_the_instruction_sets_gets_stock(cache_dir, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "installed", lambda: (LIBRARY, ["portable"]))
    with load(cache_dir, config=CPU) as engine:
        assert engine.info.kernels == "stock"
    assert "can run only portable" in caplog.text


@pytest.fixture
def mispacked(monkeypatch):
    monkeypatch.setattr(packing, "_pack", lambda *given, real=packing._pack: real(*given)[::-1])


@pytest.mark.parametrize("model", [(), (RECORDED / "gemma3",)], ids=["export", "safetensors"])
def test_wrong_kernels_fail_the_check(tmp_path, mispacked, caplog, model):
    with load(tmp_path, *model, vision=True, config=CPU) as engine:
        assert (engine.info.decoder, engine.info.kernels) == ("tuned", "stock")
    assert f"{VARIANTS[0]} kernels): its results differ from the reference" in caplog.text


def test_the_exports_tables_get_our_lookup_but_no_huge_pages(cache_dir):
    with load(cache_dir, config=CPU) as engine:
        sessions = engine._model.sessions
        assert sessions["embed_tokens"].kernels.variant == VARIANTS[0]
        assert sessions["decoder"]._native.packed and not sessions["embed_tokens"]._native.packed


def test_a_wrong_lookup_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "numbers", lambda constant, real=published.numbers: 2 * real(constant))
    with load(tmp_path, config=CPU) as engine:
        assert "Cannot use the embed_tokens" in engine.info.notes[0] and "differ" in engine.info.notes[0]
        assert (engine._model.sessions["embed_tokens"].kernels, answer(engine)) == (None, "The sum is 7.")


def test_kernels_that_crash_take_only_their_trial_with_them(tmp_path, monkeypatch, run_in_a_child):
    crash = partial(ctypes.string_at, 0)
    monkeypatch.setattr(isolation, "run_apart", lambda _, device: run_in_a_child(crash, device))
    with load(tmp_path, config=CPU) as engine:
        assert (engine.info.kernels, answer(engine)) == ("stock", "The sum is 7.")
        assert "its test run crashed" in engine.info.notes[0]


def test_a_verdict_holds_for_one_library_and_one_kind_of_cpu(tmp_path, monkeypatch):
    probes, other = [], tmp_path / LIBRARY.name
    other.write_bytes(LIBRARY.read_bytes() + b"\0")
    monkeypatch.setattr(isolation, "run_apart", lambda probe, _: probe())  # The patched probe cannot be pickled.
    monkeypatch.setattr(DecoderProbe, "run", lambda *given, real=DecoderProbe.run: probes.append(1) or real(*given))
    checked = []
    for installed in [(LIBRARY, VARIANTS), (LIBRARY, VARIANTS), (other, VARIANTS), (LIBRARY, [*VARIANTS, "new"])]:
        monkeypatch.setattr(kernels, "installed", lambda installed=installed: installed)
        probes.clear()
        load(tmp_path, config=CPU).close()
        checked.append(bool(probes))
    assert checked == [True, False, True, True]


@pytest.mark.parametrize("model", [(), (RECORDED / "gemma3",)], ids=["export", "safetensors"])
def test_a_cache_folder_that_cannot_be_written_costs_memory_and_not_the_kernels(tmp_path, caplog, model):
    (blocked := tmp_path / "file").touch()
    with load(blocked, *model, vision=True, config=CPU) as engine:
        assert engine.info.kernels == VARIANTS[0]
    assert "MB of private memory" in caplog.text


@pytest.fixture(scope="module")
def quantized_encoders(tmp_path_factory):
    """The pocket model's encoders are float32. The published ones are as ONNX Runtime's own quantizer leaves them."""
    model = copy_of_pocket(tmp_path_factory.mktemp("encoders"))
    for name, bits in (("vision", 4), ("audio", 8)):
        path = model / f"onnx/{name}_encoder_q4.onnx"
        quantizer = MatMulNBitsQuantizer(str(path), bits=bits, block_size=32, op_types_to_quantize=("MatMul", "Gather"))
        quantizer.process()
        ir.save(ir.from_proto(quantizer.model.model), path, external_data=f"{name}.data", size_threshold_bytes=600)
    assert b"GatherBlockQuantized" in (model / "onnx/vision_encoder_q4.onnx").read_bytes(), "a table of 4-bit numbers"
    return model


def test_published_encoders_get_our_kernels(tmp_path, quantized_encoders, reference):
    with load(tmp_path, quantized_encoders, media=True, config=CPU) as engine:
        assert all(note.startswith("Chose") and f"{VARIANTS[0]} kernels" in note for note in engine.info.notes)
        assert len(notes_after_lookup(engine)) == len(list(tmp_path.glob("weights/*-packed-*.data"))) == 3
        assert [engine.submit(request_for(reference[case])).result()[0].text for case in ("image", "audio")] == [
            "red",
            "low high",
        ]


def test_a_published_encoder_that_then_differs_keeps_its_own(tmp_path, quantized_encoders, reference, mispacked):
    with load(tmp_path, quantized_encoders, media=True, decoder="published", config=CPU) as engine:
        assert [note.split()[0] for note in notes_after_lookup(engine)] == ["Cannot", "Chose"] * 2
        assert (engine.info.kernels, engine.submit(request_for(reference["image"])).result()[0].text) == (
            "stock",
            "red",
        )


@pytest.mark.parametrize("ci", ["", "true"])
def test_a_build_that_fails_still_installs_except_in_ci(tmp_path, monkeypatch, ci):
    for name in ("pyproject.toml", "README.md", "hatch_build.py"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "engine/kernels").mkdir(parents=True)
    (tmp_path / "engine/kernels/broken.c").write_text("#error on purpose")
    monkeypatch.setenv("CI", ci)
    building = WheelBuilder(str(tmp_path)).build(versions=["standard"])
    if ci:
        with pytest.raises(RuntimeError, match="on purpose"):
            next(building)
    else:
        wheel = next(building)
        assert wheel.endswith("-any.whl")
        assert "on purpose" in zipfile.Path(wheel, f"{hatch_build.PACKAGE}/failure.txt").read_text()
