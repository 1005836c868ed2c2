import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import hypothesis
import pytest

from tests.support.paths import CACHE, POCKET, SMOLLM, SMOLVLM
from tests.support.server import serve
from tests.support.skips import downloaded, pytest_terminal_summary  # noqa: F401 (the second is a hook)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Each worker gets cores of its own, or its servers' idle threads would spin on the other's."""
    if (worker := getattr(config, "workerinput", None)) and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[int(worker["workerid"][2:]) :: worker["workercount"]] or cores)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Whatever needs a download, a GPU or a browser is slow, with no mark of its own."""
    for item in items:
        if any(map(item.get_closest_marker, ("hub", "gemma", "gpu", "mock_gpu"))) or "browser" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def reference():
    """The pocket model's answers according to transformers, by case name."""
    return json.loads((POCKET / "reference.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def cache_dir():
    return CACHE


@pytest.fixture(scope="session")
def server():
    """The pocket model with default settings, in a real process. Starting one takes seconds, so tests share it."""
    with serve() as running:
        yield running


@pytest.fixture(scope="session")
def pocket(cache_dir):
    """The pocket model as an Engine in this process."""
    from engine import Engine, Options

    with Engine.load(Options(model=str(POCKET / "model"), cache_dir=cache_dir)) as engine:
        yield engine


@pytest.fixture(scope="session")
def smollm():
    """SmolLM2's hub id, once its files are in the hub cache."""
    downloaded(SMOLLM, "*.jinja", "*.safetensors")
    return SMOLLM


@pytest.fixture(scope="session")
def smolvlm():
    downloaded(SMOLVLM, "*.jinja", "*.safetensors")
    return SMOLVLM


@pytest.fixture(scope="session")
def smollm_server(smollm, cache_dir):
    with serve(GEMMA_MODEL=smollm, GEMMA_CACHE_DIR=cache_dir) as running:
        yield running
