"""ONNX Runtime's real CUDA provider, on a mock driver. It shows what loads and what is launched, but no result."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.models.cases import RECORDED
from tests.models.test_gemma4_layouts import LIKE_E4B, write
from tests.runtime.mock_gpu import build
from tests.support.paths import POCKET, ROOT

pytestmark = pytest.mark.mock_gpu
BOTH = ["CudaAttention", "StandardAttention"]


@pytest.fixture(scope="module")
def exercise(tmp_path_factory, cache_dir):
    if not (build.PROVIDER.exists() and shutil.which("gcc") and (build.HEADERS / "driver_types.h").exists()):
        pytest.skip("it needs onnxruntime-gpu on Linux, gcc, and the CUDA toolkit's headers (CUDA_HOME)")
    environment = build.build(tmp_path_factory.mktemp("mock"))

    def exercise(sm, *models, gigabytes=24):
        command = [
            sys.executable,
            "-m",
            "tests.runtime.mock_gpu.exercise",
            cache_dir,
            *(x for pair in models for x in pair),
        ]
        card = {"MOCK_SM": str(sm), "MOCK_GB": str(gigabytes)}
        done = subprocess.run(command, env=environment | card, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0 and "mock GPU:" not in done.stderr, done.stderr[-3000:]
        return json.loads(done.stdout)

    return exercise


@pytest.mark.parametrize("sm", [75, 86, 90, 120])
def test_every_family_loads_and_runs_wholly_on_the_gpu(exercise, tmp_path, sm):
    write(tmp_path, LIKE_E4B, "q4f16")
    expected = {
        (POCKET / "model", "q4f16"): BOTH,
        (POCKET / "model", "q4"): BOTH,
        (tmp_path, "q4f16-blind"): BOTH,
        **{(RECORDED / "llama-tied", precision): BOTH for precision in ("fp16", "q4f16", "quantized")},
        (RECORDED / "llama-tied", "fp32"): BOTH[1:],
        (RECORDED / "gemma3", "q4"): BOTH[1:],
        **({(RECORDED / "gemma3", "bf16"): BOTH[1:], (RECORDED / "gemma3", "bf16-blind"): BOTH} if sm >= 80 else {}),
    }
    results = exercise(sm, *expected)
    assert [list(result["backends"]) for result in results] == list(expected.values())
    assert all(f"Mock sm {sm}" in result["gpu"] and not result["faults"] for result in results)
    # A step of the pocket model, whose logits are 4 kB: so no cache is copied.
    assert all(step["copied"] < 120_000 for step in results[0]["backends"].values())
    step = results[0]["backends"]["CudaAttention"]
    assert step["launches"] <= 220 and step["copied"] <= 8000
