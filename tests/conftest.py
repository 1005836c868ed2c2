import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import contextlib
import gc
import logging
import os
import pickle
import socket
import threading
import time

import hypothesis
import pytest
import uvicorn

from app import create_app
from app.settings import Settings
from engine.loading import isolation
from engine.runtime.devices.cpu import CPU
from engine.spec_decode.costs import Costs
from tests.support.paths import CACHE, POCKET, SMOLLM, SMOLVLM
from tests.support.server import serve
from tests.support.skips import downloaded, need, pytest_terminal_summary  # noqa: F401 (the second is a hook)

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


def pytest_collection_finish():
    """Every load and close of an engine collects garbage, and would walk all the modules that the tests import."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def run_in_a_child():
    """The real `run_apart`. It takes over a second, so checks on the CPU otherwise run a copy of their probe here."""
    real = isolation.run_apart

    def run_here(probe, device, *rest, **options):
        return pickle.loads(pickle.dumps(probe))() if device == CPU else real(probe, device, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(isolation, "run_apart", run_here)
        yield real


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


@pytest.fixture
def free_drafts(monkeypatch):
    """Every step costs the same and the drafter nothing, so that what is drafted depends on no timing."""
    monkeypatch.setattr(Costs, "step_seconds", lambda self, sizes: [1] * len(sizes))
    monkeypatch.setattr(Costs, "drafter_seconds", 0)


@pytest.fixture
def clean_folder(tmp_path, monkeypatch):
    """An empty working folder, and none of our variables in the environment."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith("GEMMA_")] + ["HF_TOKEN", "ACCESS_TOKEN"]:
        monkeypatch.delenv(name, raising=False)
    return tmp_path


@pytest.fixture
def host(pocket):
    """Serves the shared engine with other settings, on a thread, and gives the URL. A process would take seconds.

    `options` are uvicorn's.
    """

    def start(options=None, /, **settings):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        app = create_app(Settings(**settings), pocket)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, **options or {}))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        return f"http://127.0.0.1:{listener.getsockname()[1]}"

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def logged(caplog, monkeypatch):
    """A function that gives the app's log lines so far."""
    logger = logging.getLogger("app")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "app")
    return lambda: [record.getMessage() for record in caplog.records if record.name.startswith("app.")]
