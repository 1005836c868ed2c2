import contextlib
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from importlib import metadata

import httpx
import pytest
from typer.testing import CliRunner

from engine import Engine, GenerationFailed
from tests.support.paths import POCKET, ROOT
from tests.support.server import free_port

MODEL = str(POCKET / "model")


@pytest.fixture
def run(clean_folder, monkeypatch):
    """Runs the command that the package installs, in this process."""
    for name in ("app", "engine"):  # The command sets logging up; other tests must not inherit that.
        monkeypatch.setattr(logging.getLogger(name), "handlers", [logging.NullHandler()])
    (script,) = metadata.entry_points(group="console_scripts", name="gemma-server")
    return lambda *arguments, **env: CliRunner().invoke(script.load(), arguments, env=env, catch_exceptions=False)


def test_version(run):
    assert run("--version").stdout == f"gemma-server {metadata.version('gemma-server')}\n"


def test_download_prints_the_folder_or_one_plain_message(run, clean_folder):
    assert run("download", "--model", MODEL, GEMMA_MODEL="outranked").stdout.strip() == MODEL
    broken = shutil.copytree(MODEL, clean_folder / "broken", ignore=shutil.ignore_patterns("config.json"))
    result = run("download", "--model", str(broken))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "config.json" in result.stderr


def test_a_taken_port_is_reported_before_the_model_is_fetched(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", str(taken.getsockname()[1]), "--model", "./missing")
    assert result.exit_code == 1
    assert "Choose another --port" in result.stderr


def rows(report):
    cells = [line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in cells}


def test_doctor_reports_every_probe_and_no_secret(run):
    result = run("doctor", "--model", MODEL, GEMMA_API_KEY="hunter2", HF_TOKEN="hunter3", GEMMA_ENABLE_VISON="0")
    table = rows(result.stdout)
    assert result.exit_code == 0, result.stdout
    assert [table[name][2] for name in ("text", "image", "audio")] == ["'The sum is 7.'", "'red'", "'low'"]
    assert all("tokens/s" in table[name][1] for name in ("prefill", "decode", "4 at once"))
    assert table["decoder"][0] in ("cpu", "gpu")
    assert "tuned" in result.stdout.partition("### Decoder check")[2].partition("###")[0]
    assert "Did you mean GEMMA_ENABLE_VISION?" in result.stdout
    assert table["GEMMA_API_KEY"] == table["HF_TOKEN"] == ["(set)"]
    assert "hunter" not in result.output


def test_doctor_goes_on_after_a_failed_probe(run, pocket, monkeypatch):
    def submit(request, real=pocket.submit):
        if getattr(request.prompt.messages[0].parts[0], "kind", None) == "image":
            raise GenerationFailed("The encoder broke.")
        return real(request)

    monkeypatch.setattr(Engine, "load", lambda options: contextlib.nullcontext(pocket))
    monkeypatch.setattr(pocket, "submit", submit)
    result = run("doctor")
    assert (result.exit_code, rows(result.stdout)["image"][0], rows(result.stdout)["audio"][0]) == (1, "FAILED", "ok")
    assert "image: The encoder broke." in result.stdout


def test_doctor_still_describes_the_machine_when_start_up_fails(run):
    result = run("doctor", GEMMA_DECODER="fast")
    assert result.exit_code == 1
    assert {"CUDA", "Wheels", "Memory"} <= rows(result.stdout).keys()
    assert "GEMMA_DECODER is 'fast'" in result.stdout
    assert "Traceback" not in result.output


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT")
def test_serve_listens_on_loopback_and_a_second_ctrl_c_does_not_wait(clean_folder):
    (clean_folder / ".env").write_text("GEMMA_ENABLE_AUDIO=False\r\nGEMMA_CACHE_DIR=cache\r\n", encoding="utf-16")
    (clean_folder / "engine_config.json").write_text('{"shutdown_seconds": 3600}')
    port = free_port()
    command = [sys.executable, "-c", "from app.cli import cli; cli()", "serve", "--port", str(port), "--model", MODEL]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=subprocess.PIPE, text=True)
    try:
        assert any(f"running on http://127.0.0.1:{port}" in line for line in process.stderr)
        with socket.create_connection(("127.0.0.1", port)) as unfinished:
            unfinished.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
            health = httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).json()
            assert health["components"].keys() == {"embed_tokens", "decoder", "vision_encoder"}
            process.send_signal(signal.SIGINT)
            assert any("Press Ctrl+C again" in line for line in process.stderr)
            time.sleep(0.5)
            assert process.poll() is None
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()
    finally:
        process.kill()
        process.communicate()
