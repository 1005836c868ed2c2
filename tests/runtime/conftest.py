import onnxruntime
import pytest

from engine.loading import isolation
from engine.runtime.devices import cuda
from tests.runtime.host_gpu import Driver
from tests.support.gpu import run_cuda_on_the_cpu


@pytest.fixture
def driver(monkeypatch):
    providers = [cuda.CUDA.provider, "CPUExecutionProvider"]
    monkeypatch.setattr(cuda, "Driver", Driver)
    monkeypatch.setattr(cuda, "missing_libraries", list)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)


@pytest.fixture
def faults(driver, monkeypatch):
    """A "gpu" that is the CPU. The probes of its first decoders and encoders go wrong as this list says."""

    def run(probe, device, seconds=None):
        results = probe()  # The CPU provider has no PagedAttention, so those candidates get no further.
        if faults and probe.args[0].name not in ("embed_tokens", "attention"):
            return faults.pop(0)(results)
        return results

    faults = []
    run_cuda_on_the_cpu(monkeypatch.setattr)
    monkeypatch.setattr(isolation, "run_apart", run)
    return faults
