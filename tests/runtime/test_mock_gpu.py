"""ONNX Runtime's real CUDA provider, on a mock driver. It shows what loads and what is launched, but no result."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.models.cases import RECORDED
from tests.models.driving import gemma4_folder
from tests.models.gemma4.layouts import LIKE_E4B, write
from tests.runtime.mock_gpu import build
from tests.support.paths import POCKET, ROOT
from tests.support.skips import need, on_x86_linux

pytestmark = pytest.mark.mock_gpu
ALL = ["fused kernels", "graph capture", "PagedAttention", "StandardAttention"]


@pytest.fixture(scope="module")
def exercise(tmp_path_factory, cache_dir):
    on_x86_linux()
    need(shutil.which("gcc") and shutil.which("nm"), "gcc and binutils")
    files = build.PROVIDER, build.HEADERS / "driver_types.h", build.HEADERS / "crt" / "host_defines.h"
    need(all(file.exists() for file in files), "onnxruntime-gpu and CUDA's headers, with `uv sync`")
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
        return [result | {"log": done.stderr} for result in json.loads(done.stdout)]

    return exercise


@pytest.mark.parametrize("sm", [75, 86, 90, 120])
def test_every_family_loads_and_runs_wholly_on_the_gpu(exercise, tmp_path, sm):
    write(tmp_path, LIKE_E4B, "q4f16")
    checkpoint = gemma4_folder("gemma4-e2b", tmp_path)
    expected = {
        (POCKET / "model", "q4f16"): ALL,
        (POCKET / "model", "q4"): ALL,
        (tmp_path, "q4f16-blind"): ALL,
        **{(RECORDED / "llama-tied", precision): ALL for precision in ("fp16", "q4f16", "quantized")},
        (checkpoint, "q8f16"): ALL[1:],
        (checkpoint, "quantized"): ALL,
        (RECORDED / "llama-tied", "fp32"): ALL[-1:],
        (RECORDED / "gemma3", "q4"): ALL[-1:],
        **({(RECORDED / "gemma3", "bf16"): ALL[-1:], (RECORDED / "gemma3", "bf16-blind"): ALL} if sm >= 80 else {}),
    }
    results = exercise(sm, *expected)
    assert [list(result["backends"]) for result in results] == list(expected.values())
    assert all(f"Mock sm {sm}" in result["gpu"] and not result["faults"] for result in results)
    # A step of the pocket model, whose logits are 4 kB: so no cache is copied.
    assert all(step["copied"] < 120_000 for step in results[0]["backends"].values())
    step = results[0]["backends"]["PagedAttention"]
    assert step["launches"] <= 220 and step["copied"] <= 8000 and step["drafter_launches"] > 0
    step = results[0]["backends"]["graph capture"]
    assert (step["drafter_graph_launches"], step["drafter_launches"]) == (1, 0)
    assert all(
        result["backends"].get("graph capture", {"graph_launches": 1})["graph_launches"] == 1 for result in results
    )


@pytest.mark.hub
def test_so_does_smolvlm(exercise, smolvlm):
    (result,) = exercise(86, (smolvlm, "fp16"))
    assert list(result["backends"]) == ALL and not result["faults"]


@pytest.mark.parametrize(("sm", "gigabytes", "precision"), [(75, 4, "q4f16"), (86, 8, "q4f16"), (90, 24, "q8f16")])
def test_at_full_size_it_fits_beside_the_largest_picture_and_a_token_is_one_launch(exercise, sm, gigabytes, precision):
    (result,) = exercise(sm, ("E2B", precision), gigabytes=gigabytes)
    step = result["backends"]["fused kernels"]
    assert (step["graph_launches"], step["launches"]) == (1, 0) and step["copied"] <= 64_000
    # Turing has no FlashAttention. At 8 bits, the largest graph's 64 rows unpack no matrix.
    assert step["in_graph"] == step["in_graph_at_the_edge"] <= (901 if sm == 75 else 873)
    assert step["picture"] == 1120
    assert step["context"] >= 16384 and (step["context"] == 131072) == (gigabytes == 24)
    assert (f"holds only {step['context']} tokens" in result["log"]) == (gigabytes < 24)
