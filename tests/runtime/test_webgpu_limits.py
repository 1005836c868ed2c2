"""What WebGPU may be asked, and where doctor places components. Nothing here runs on it."""

import json
from types import SimpleNamespace

import pytest

from app.cli.doctor import examine
from app.settings import Settings
from engine import EngineConfig, Options, StartupError
from engine.diagnostics.comparison import Comparison
from engine.diagnostics.dummy_weights import DummyWeights
from engine.layers.builder import FLOAT
from engine.loading import isolation
from engine.loading.kv_cache import cache_limits
from engine.loading.resources import Loan
from engine.models.gemma4.decoder import build
from engine.models.registry import open_family
from engine.runner.model_runner import ModelRunner
from engine.runtime.devices.base import Detection, Target
from engine.runtime.devices.webgpu import WEBGPU, WebGpu
from tests.support.paths import POCKET


def e2b_cache(longest_item=0, **settings):
    model, config = DummyWeights(FLOAT), EngineConfig(**settings)
    family = SimpleNamespace(options=Options(config=config), text=model.config, longest_item=longest_item)
    spec = build(model.config, model, Target(WEBGPU, "q4")).spec
    return spec, ModelRunner.fit(spec, cache_limits(family, WEBGPU, Loan(config).cache_budget(WEBGPU)))


def test_the_default_cache_is_modest():
    _, cache = e2b_cache()
    assert 0 < cache.total_bytes <= 1e9


def test_no_tensor_outgrows_what_a_shader_may_bind():
    spec, cache = e2b_cache(gpu_mem_gb=24)
    assert cache.context == 65536 and cache.total_bytes > 1e9
    assert max(cache.blocks[tensor.window] * tensor.block_bytes for tensor in spec.caches) == 2**27
    _, cache = e2b_cache(longest_item=256, gpu_mem_gb=24)
    assert 4 * 8 * 256 * cache.context == 2**27  # The scores of a picture whose tokens see each other.
    with pytest.raises(StartupError, match="On webgpu, use at most 2048"):
        e2b_cache(prefill_chunk_size=4096)


def test_the_published_decoder_is_not_offered():
    model = str(POCKET / "model")
    assert {each.decoder for each in open_family(Options(model)).candidates("decoder", WEBGPU)} == {"tuned"}
    with pytest.raises(StartupError, match="fused attention, which gives wrong results on webgpu"):
        open_family(Options(model, decoder="published")).candidates("decoder", WEBGPU)


@pytest.mark.parametrize(
    ("text", "image", "fastest"),
    [
        ((5.0, 9.0, "failed"), (4.0, 1.0, "failed"), {"text": "cpu", "image": "gpu", "gpu_backend": "webgpu"}),
        ((5.0, 3.0, 1.0), (4.0, 1.0, 2.0), {"text": "gpu", "image": "gpu", "gpu_backend": "cuda"}),
        ((5.0, "given up", 6.0), (4.0, "given up", 5.0), {"text": "cpu", "image": "cpu"}),
    ],
)
def test_the_fastest_config_has_one_back_end(text, image, fastest):
    times = {"text": text, "image": image}
    seconds = {key: dict(zip(("cpu", "webgpu", "cuda"), each, strict=True)) for key, each in times.items()}
    assert Comparison(seconds=seconds).fastest() == fastest


@pytest.mark.slow
def test_doctor_gives_a_hopeless_gpu_one_trial_of_30_seconds(clean_folder, monkeypatch):
    def run_apart(probe, device, seconds=None):
        if device != WEBGPU:
            return probe()
        waited.append(seconds)
        raise isolation.TimedOut

    waited, lines = [], []
    monkeypatch.setattr(WebGpu, "detect", lambda _: Detection(True, True, "a slow GPU"))
    monkeypatch.setattr(isolation, "run_apart", run_apart)
    (clean_folder / "engine_config.json").write_text('{"gpu_backend": "webgpu", "max_running": 4}')
    examine(lambda: Settings.read({"GEMMA_MODEL": str(POCKET / "model"), "GEMMA_ENABLE_AUDIO": "0"}), lines.append)
    report = "\n".join(lines)
    assert waited == [30] and "| over 30 s, so it was stopped |" in report and "| a picture |" in report
    fastest = json.loads(report.partition("```json")[2].partition("```")[0])
    assert fastest == {"max_running": 4, "text": "cpu", "image": "cpu"}
    assert "| decoder | cpu | cpu |" in report and "The sum is 7." in report
