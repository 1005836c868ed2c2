"""No input may give a 500. For a longer run, set FUZZ_EXAMPLES=300 and pass --timeout 0."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.paths import ROOT
from tests.support.server import serve

pytestmark = pytest.mark.slow
EXAMPLES = os.environ.get("FUZZ_EXAMPLES")


@pytest.fixture(scope="module")
def sealed():
    """Generated requests hold URLs, so this server cannot reach any host. Its short context keeps replies quick."""
    path = os.pathsep.join([str(Path(__file__).parent / "sealed"), str(ROOT)])
    with serve({"max_context": 384}, PYTHONPATH=path, GEMMA_ALLOW_PRIVATE_URLS="1") as server:
        # Shown before any generated request is sent: but for the seal, it would fetch this.
        with socket.create_server(("127.0.0.1", 0)) as listener:
            part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/"}}
            refusal = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": [part]}]})
            assert "cannot find the host" in refusal.text
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()
        yield server


def test_no_generated_request_gives_a_500(sealed, tmp_path):
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    command += [f"{sealed.url}/openapi.json", "--checks", "not_a_server_error,response_schema_conformance"]
    command += ["--phases", "examples,coverage,fuzzing" if EXAMPLES else "examples,fuzzing"]
    command += ["--max-examples", EXAMPLES or "3", "--seed", "1", "--suppress-health-check", "all"]
    command += ["--generation-database", "none", "--max-redirects", "0", "--request-timeout", "120", "--no-color"]
    env = os.environ | {"NO_PROXY": "*", "no_proxy": "*", "PYTHONUTF8": "1"}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, encoding="utf-8")
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "POST /v1/chat/completions 200" in sealed.log
    assert "Traceback" not in sealed.log, sealed.log[sealed.log.find("Traceback") :][:8000]
    assert sealed.http.get("/health").status_code == 200
