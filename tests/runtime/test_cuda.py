"""The CUDA path. Without a GPU all of it but the kernels runs on the CPU; `pytest -m gpu` adds the kernels."""

import logging
import mmap
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest

from engine import Engine, GenerationFailed, Options, OutOfMemory, StartupError
from engine.layers.builder import FLOAT
from engine.loading import isolation
from engine.models.registry import open_family
from engine.runtime import session
from engine.runtime.devices import cuda
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.cuda import CUDA
from engine.runtime.graph import Graph
from engine.weights.manifest import ModelFiles
from tests.runtime.host_gpu import Driver
from tests.support.decoders import decoder_of, probe_of
from tests.support.loading import FLOAT16, answer, load, request_for, worst_logprob_error
from tests.support.paths import POCKET

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    """A cache folder for the tests whose GPU is sound while it is checked."""
    return tmp_path_factory.mktemp("cache")


def nan(logits):
    return logits * np.nan


def noise(logits):
    return logits[::-1]


def crash(logits):
    raise GenerationFailed("its test run crashed")


def placed(engine):
    return {name: (place.device, place.precision) for name, place in engine.info.components.items()}


def assert_serves_everything(engine, reference, tolerance=FLOAT16):
    assert worst_logprob_error(engine, reference) < tolerance
    with ThreadPoolExecutor(6) as pool:
        counts = pool.map(lambda _: answer(engine, "Count to 50."), range(6))
        assert set(counts) == {" ".join(map(str, range(1, 51)))}


@pytest.mark.parametrize("options", [{}, {"precision": "q4"}, {"decoder": "published"}])
def test_the_gpu_graphs_bindings_and_copies_give_the_reference(faults, verdicts, reference, options):
    with load(verdicts, media=True, config={"embed": "gpu", "prefill_chunk_size": 24}, **options) as engine:
        assert set(placed(engine).values()) == {("gpu", options.get("precision", "q4f16"))}
        assert engine.info.decoder == options.get("decoder", "tuned")
        assert_serves_everything(engine, reference)


def test_components_are_placed_one_by_one(faults, verdicts, reference):
    with load(verdicts, media=True, config={"text": "gpu", "audio": "cpu"}) as engine:
        assert placed(engine) == {
            "embed_tokens": ("cpu", "q4f16"),
            "decoder": ("gpu", "q4f16"),
            "vision_encoder": ("gpu", "q4f16"),
            "audio_encoder": ("cpu", "q4"),
        }
        assert worst_logprob_error(engine, reference) < FLOAT16


@pytest.mark.parametrize(
    ("wrong", "chosen"),
    [
        ([nan], "tuned decoder on the GPU (q4)"),
        ([nan, noise], "published decoder on the GPU (q4f16)"),
        ([nan, noise, crash], "tuned decoder on the CPU (q4, int8 activations, "),
    ],
)
def test_each_step_of_the_fall_back_order(faults, tmp_path, wrong, chosen):
    faults += wrong
    for _ in ("checked", "remembered"):
        with load(tmp_path) as engine:
            assert engine.info.notes[0].startswith("Cannot use the tuned decoder on the GPU (q4f16, PagedAttention")
            *passed_over, last = (note for note in engine.info.notes if "PagedAttention" not in note)
            assert last.startswith(f"Chose the {chosen}")
            reasons = ["NaN or infinity", "differ from the reference", "crashed"][: len(wrong)]
            assert all(reason in note for reason, note in zip(reasons, passed_over, strict=True))
            assert engine.info.components["decoder"].device == ("cpu" if "CPU" in chosen else "gpu")
            assert answer(engine) == "The sum is 7."


def test_require_gpu_refuses_the_last_step(faults, tmp_path):
    faults += [nan] * 3
    with pytest.raises(StartupError, match=r"(?s)NaN or infinity.*Options.require_gpu"):
        load(tmp_path, require_gpu=True)


def test_an_encoder_that_fails_on_the_gpu_moves_alone(faults, tmp_path, monkeypatch):
    def run(self, feed, real=session.Session.run):
        if (self.name, self.device) == ("audio_encoder", CUDA):
            with CUDA.calling(self.name):
                raise RuntimeError("CUDA failure 2: out of memory")
        return real(self, feed)

    monkeypatch.setattr(session.Session, "run", run)
    with load(tmp_path, media=True) as engine:
        assert (placed(engine)["audio_encoder"], placed(engine)["vision_encoder"]) == (("cpu", "q4"), ("gpu", "q4f16"))
    with pytest.raises(StartupError, match="Out of memory in audio_encoder"):
        load(tmp_path, media=True, require_gpu=True)


def test_gpu_mem_gb_bounds_the_sum_of_all_sessions_and_the_cache(faults, verdicts, monkeypatch):
    def limited(self, name, graph, target, threads=1, memory_limit=None, real=session.Session.__init__):
        limits[name] = memory_limit
        real(self, name, graph, target, threads, memory_limit)

    limits = {}
    monkeypatch.setattr(session.Session, "__init__", limited)
    with pytest.raises(StartupError, match=r"gpu_mem_gb is 0\.0003, less than the weights"):
        load(verdicts, config={"gpu_mem_gb": 0.0003})
    with load(verdicts, vision=True, config={"gpu_mem_gb": 0.003}) as engine:
        cache = engine._model.runner.cache
        held = sum(cache.blocks[window] * size for window, size in cache.block_bytes.items())
        assert all(limits[name] > engine.info.components[name].bytes for name in ("decoder", "vision_encoder"))
        assert 2.9e6 < limits["decoder"] + limits["vision_encoder"] + held <= 3e6
        assert engine.info.context < 4096
        assert answer(engine) == "The sum is 7."


@pytest.mark.parametrize(("device", "biased"), [(CPU, True), (CUDA, False)])
def test_attention_bias_is_blanked_for_cuda(device, biased):
    graph = open_family(Options(str(POCKET / "model"))).graph("decoder", Target(device, "q4f16"))
    nodes = [node for node in onnx.load_from_string(graph.model).graph.node if node.op_type == "GroupQueryAttention"]
    assert {any(node.input[10:]) for node in nodes} == {biased}


class Aborts:
    """Unpickling it kills the process, as a fault in CUDA can."""

    def __reduce__(self):
        return exec, ("import os; os._exit(70)",)


def test_a_probe_in_a_child_process_returns_its_logits_or_its_death(run_in_a_child):
    family, target = open_family(Options(str(POCKET / "model"))), Target(CPU, "q4")
    run = partial(probe_of(family).run, decoder_of(family, target), 1)
    np.testing.assert_allclose(run_in_a_child(run, CPU), run(), atol=1e-4)
    with pytest.raises(GenerationFailed, match="crashed with status 70"):
        run_in_a_child(Aborts(), CPU)


def test_an_interrupted_probe_says_nothing_about_its_candidate(run_in_a_child):
    class Interrupts:
        def __reduce__(self):
            return exec, ("raise KeyboardInterrupt",)

    with pytest.raises(isolation.Inconclusive, match="interrupted"):
        run_in_a_child(Interrupts(), CPU)


def test_a_lookup_that_is_wrong_on_the_gpu_moves_to_the_cpu(faults, tmp_path, monkeypatch):
    def overflowing(self, feed, real=session.Session.run_all):
        wraps = (self.name, self.device) == ("embed_tokens", CUDA)
        return real(self, {"input_ids": feed["input_ids"] % 512} if wraps else feed)

    monkeypatch.setattr(session.Session, "run_all", overflowing)
    with load(tmp_path, config={"embed": "gpu"}) as engine:
        assert placed(engine) == {"embed_tokens": ("cpu", "q4"), "decoder": ("gpu", "q4f16")}
        assert engine.info.notes[0].startswith("Cannot use the embed_tokens on the GPU (q4f16): its results differ")


@pytest.mark.parametrize("wrong", [{"vision_encoder": np.nan, "audio_encoder": np.nan}, {"vision_encoder": 2}])
def test_an_encoder_that_overflows_or_errs_on_the_gpu_moves_to_the_cpu(faults, tmp_path, monkeypatch, wrong):
    def overflowing(self, feed, real=session.Session.run_all):
        factor = wrong.get(self.name, 1) if self.device == CUDA else 1
        return {name: array * factor for name, array in real(self, feed).items()}

    monkeypatch.setattr(session.Session, "run_all", overflowing)
    with load(tmp_path, media=True) as engine:
        assert [name for name, (device, _) in placed(engine).items() if device == "cpu"] == ["embed_tokens", *wrong]


def test_an_encoder_that_only_overflows_fp16_stays_on_the_gpu(faults, tmp_path, reference):
    faults += [np.asarray, nan]  # The decoder's probe, and then the encoder's.
    with load(tmp_path, vision=True, require_gpu=True) as engine:
        assert (placed(engine)["decoder"], placed(engine)["vision_encoder"]) == (("gpu", "q4f16"), ("gpu", "q4"))
        assert "NaN or infinity" in engine.info.notes[-2]
        assert worst_logprob_error(engine, {"image": reference["image"]}) < FLOAT16


def test_a_full_card_is_not_blamed_on_a_setting(faults, verdicts, monkeypatch, caplog):
    monkeypatch.setattr(Driver, "total", 10**6)
    with load(verdicts):
        assert "For more, free some of the GPU's memory" in caplog.text and "gpu_mem_gb" not in caplog.text


def test_a_fault_that_poisons_cuda_fails_the_health_check(faults, verdicts, monkeypatch):
    def poisoned(*_):
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")

    with load(verdicts) as engine:
        monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", poisoned)
        with pytest.raises(GenerationFailed, match="Restart the server"):
            answer(engine)
        assert not engine.stats().healthy


def test_so_does_one_in_an_encoder(faults, verdicts, monkeypatch, reference):
    def poisoned(*_):
        raise RuntimeError("CUDA failure 700: an illegal memory access was encountered")

    with load(verdicts, media=True) as engine:
        monkeypatch.setattr(onnxruntime.InferenceSession, "run", poisoned)
        with pytest.raises(GenerationFailed, match="Restart the server"):
            engine.submit(request_for(reference["image"])).result()
        assert not engine.stats().healthy


def test_a_download_for_the_gpu_also_fetches_what_the_cpu_would_need(faults, monkeypatch):
    fetched = []
    monkeypatch.setattr(
        ModelFiles, "fetch", lambda self, names, real=ModelFiles.fetch: fetched.extend(names) or real(self, names)
    )
    Engine.download(Options(str(POCKET / "model")))
    assert {f"onnx/{part}_encoder_{end}.onnx_data" for part in ("vision", "audio") for end in ("q4", "q4f16")} < set(
        fetched
    )


@pytest.mark.parametrize("decoder", ["tuned", "published"])
def test_the_driver_holds_no_more_than_the_budget_and_gets_it_back(faults, verdicts, monkeypatch, decoder):
    card = Driver()
    monkeypatch.setattr(cuda, "Driver", lambda: card)
    with load(verdicts, decoder=decoder) as engine:
        answer(engine, "Count to 50.")
        assert 0 < engine.stats().cache_bytes <= card.total - card.free_bytes() <= engine.stats().cache_budget_bytes
    assert not card.blocks


def test_cuda_sessions_keep_weights_out_of_an_arena_that_doubles(monkeypatch):
    def refuse(model, options, providers, **_):
        asked.append((options.get_session_config_entry("session.use_device_allocator_for_initializers"), providers))
        raise RuntimeError

    asked = []
    monkeypatch.setattr(onnxruntime, "InferenceSession", refuse)
    with pytest.raises(GenerationFailed):
        session.Session("decoder", Graph(b""), Target(CUDA, "fp32"), memory_limit=5)
    assert asked == [
        ("1", [(CUDA.provider, {"sdpa_kernel": 531, "use_tf32": 0, "enable_cuda_graph": 0, "gpu_mem_limit": 5})])
    ]


def test_an_allocation_that_fails_is_a_clean_error(driver):
    for device in (CPU, CUDA):
        with pytest.raises(OutOfMemory, match=r"engine_config\.json"):
            device.allocate((2**58,), FLOAT)


def test_no_driver_is_one_calm_line_or_a_refusal(cache_dir, monkeypatch, caplog):
    def absent():
        raise OSError

    monkeypatch.setattr(cuda, "Driver", absent)
    with caplog.at_level(logging.INFO, "engine"), load(cache_dir, config={"text": "gpu"}) as engine:
        assert placed(engine)["decoder"] == ("cpu", "q4")
    assert caplog.text.count("no NVIDIA driver") == 1
    assert {record.levelname for record in caplog.records} == {"INFO"}
    with pytest.raises(StartupError, match=r"Options\.require_gpu is set, but no NVIDIA driver"):
        load(cache_dir, require_gpu=True)


def no_code(*_):
    raise GenerationFailed("CUDA failure 209: no kernel image is available for execution on the device")


@pytest.mark.parametrize(
    ("owner", "name", "value", "words"),
    [
        (cuda, "Session", no_code, ["no CUDA code for this GPU", "webgpu"]),
        (cuda, "missing_libraries", lambda: ["libcudnn.so.9"], ["libcudnn.so.9", "uv sync --group cuda"]),
        (Driver, "cuda_version", 12040, ["runs CUDA 12", "Update the driver"]),
        (onnxruntime, "get_available_providers", list, ["overwritten", "--reinstall-package onnxruntime-gpu"]),
    ],
)
def test_a_driver_without_working_cuda_is_a_warning_with_the_fix(driver, monkeypatch, owner, name, value, words):
    monkeypatch.setattr(cuda, "wheels", lambda: {"onnxruntime": "1", "onnxruntime-gpu": "1"})
    monkeypatch.setattr(owner, name, value)
    found = CUDA.detect()
    assert (found.works, found.has_driver) == (False, True)
    assert all(word in found.detail for word in words)


def test_the_check_runs_again_after_a_driver_update(faults, tmp_path):
    def checks_at_start(version):
        library = tmp_path / f"libcuda.so.{version}"
        if not library.exists():
            library.write_bytes(b"driver")
        before = len(list(tmp_path.glob("verdicts/*")))
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), load(tmp_path):
            return len(list(tmp_path.glob("verdicts/*"))) > before

    assert [checks_at_start(version) for version in ("580.1", "580.1", "580.2")] == [True, False, True]


@pytest.mark.skipif(not onnxruntime.cuda_version, reason="onnxruntime-gpu has no wheel for this platform")
@pytest.mark.parametrize("windows", [False, True])
def test_the_required_libraries_are_those_that_onnx_runtime_preloads(windows):
    preloaded = {path[-1] for path in onnxruntime._get_nvidia_dll_paths(windows)}
    optional = {name for name in preloaded if any(part in name for part in ("cufft", "nvrtc", "cudnn_"))}
    assert set(cuda.required_libraries(windows)) == preloaded - optional


@pytest.fixture(scope="module")
def real_cuda():
    return CUDA.detect()


def test_a_session_that_silently_lands_on_the_cpu_is_noticed(real_cuda, driver, cache_dir, caplog):
    if real_cuda.works:
        pytest.skip("They need a machine where CUDA does not work.")
    with load(cache_dir) as engine:
        assert placed(engine)["decoder"] == ("cpu", "q4")
    assert [record.levelname for record in caplog.records if "Running on the CPU" in record.message] == ["WARNING"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"decoder": "tuned"}, {"decoder": "tuned", "precision": "q4"}, {"decoder": "published"}]
)
def test_real_cuda_gives_the_reference(real_cuda, tmp_path, reference, options):
    if not real_cuda.works:
        pytest.skip(f"They need an NVIDIA GPU, its driver and `uv sync`. Here: {real_cuda.detail}")
    with load(tmp_path, media=True, require_gpu=True, config={"embed": "gpu"}, **options) as engine:
        assert {device for device, _ in placed(engine).values()} == {"gpu"}
        # The CPU sums fp16 in float32 and CUDA may not. This limit is an estimate, not a measurement.
        assert_serves_everything(engine, reference, tolerance=0.1)
