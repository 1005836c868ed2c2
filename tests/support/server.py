"""A real uvicorn process on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import httpx

from tests.support.paths import CACHE, POCKET, ROOT


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    log_path: Path
    http: httpx.Client

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def launch(config=None, python=sys.executable, /, **variables):
    """Start a server in an empty folder, on the pocket model unless GEMMA_MODEL is given, and do not wait for it."""
    with tempfile.TemporaryDirectory() as name:
        folder, port = Path(name), free_port()
        if config is not None:
            (folder / "engine_config.json").write_text(json.dumps(config))
        env = {key: value for key, value in os.environ.items() if not key.startswith("GEMMA_")}
        env |= {"GEMMA_MODEL": POCKET / "model", "GEMMA_CACHE_DIR": CACHE, "PYTHONPATH": ROOT} | variables
        command = [python, "-m", "uvicorn", "app:app", "--host", "127.0.0.1", "--port", str(port)]
        url = f"http://127.0.0.1:{port}"
        with (folder / "log").open("wb") as log, httpx.Client(base_url=url, timeout=120, trust_env=False) as http:
            env = {key: str(value) for key, value in env.items()}
            process = subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log)
            try:
                yield Server(url, process, folder / "log", http)
            finally:
                process.kill()
                process.wait()


@contextlib.contextmanager
def serve(config=None, **variables):
    """Like `launch`, and wait until it answers. `config` becomes its engine_config.json."""
    with launch(config, **variables) as server:
        while True:
            assert server.process.poll() is None, server.log
            with contextlib.suppress(httpx.TransportError):
                server.http.get("/health")
                break
            time.sleep(0.1)
        yield server
