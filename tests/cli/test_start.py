"""What happens before the first request: imports, flags, and the choice of a server and a model."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import httpx
import pytest

from app.cli.connection import Connection
from engine import DEFAULT_MODEL, EngineConfig
from tests.support.paths import POCKET, ROOT

SLOW_IMPORTS = {"av", "fastapi", "httpx._main", "numpy", "onnxruntime", "PIL", "pydantic_settings", "uvicorn"}


def python(code, *arguments, input="", **env):
    env = os.environ | env | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], env=env, input=input, capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("arguments", "shown", "most"), [("--version", "gemma-server ", 300), ("--help", "Usage", 400), ("run", "7.", 600)]
)
def test_a_command_that_needs_no_model_imports_little(clean_folder, server, arguments, shown, most):
    code = """if True:
        import atexit, sys
        atexit.register(lambda: print(*(name for name, module in sys.modules.items() if module), file=sys.stderr))
        from app.cli import cli
        cli()
    """
    more = ["--temperature", "0"] if arguments == "run" else []
    result = python(code, arguments, *more, input="What is 3 plus 4?", GEMMA_URL=server.url)
    modules = set(result.stderr.split())
    assert shown in result.stdout and "typer" in modules
    assert not modules & SLOW_IMPORTS and len(modules) < most


def test_ctrl_c_during_the_first_imports_prints_nothing():
    code = """if True:
        import signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.addaudithook(lambda event, args: event == "import" and args[0] == "typer" and signal.raise_signal(2))
        from app.cli import cli
    """
    result = python(code)
    assert (result.returncode, result.stderr) == (130, "")


def test_serves_flags_outrank_variables_and_the_config_file(run, monkeypatch):
    served = []
    monkeypatch.setattr("app.cli.serve.serve", lambda settings, host, port: served.append(settings.options()))
    config = {"threads": 7, "max_context": 64, "max_running": 3, "precision": {"decoder": "fp16", "rerank": "fp32"}}
    Path("engine_config.json").write_text(json.dumps(config))
    Path(".env").write_text("GEMMA_EMBEDDING_MODEL=theirs\nGEMMA_ENABLE_VISION=false")
    flags = "--threads 2 --context 500 --precision Q4 --embedding-model e --rerank-model r --adapter a --vision"
    run("serve", GEMMA_PRECISION="fp32")
    run("serve", *flags.split(), "--no-audio", "--think", GEMMA_PRECISION="fp32")
    plain, flagged = served
    assert plain == replace(plain, config=EngineConfig(**config), precision="fp32", embedding_model="theirs")
    assert flagged == replace(
        plain,
        config=EngineConfig(threads=2, max_context=500, max_running=3, precision={"rerank": "fp32"}),
        precision="q4",
        embedding_model="e",
        rerank_model="r",
        adapter="a",
        vision=True,
        audio=False,
        thinking=True,
    )
    assert run("serve", "--precision", "q5").stderr.startswith("--precision is 'q5'")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("gemma4:e2b", DEFAULT_MODEL),
        ("gemma4", DEFAULT_MODEL),
        ("Gemma3:12B-it-qat", "google/gemma-3-12b-it"),
        ("llama3.2:1b", "owner/name"),
        ("hf.co/owner/model-GGUF:Q4_0", "owner/name"),
    ],
)
def test_ollamas_name_for_a_model_is_answered_with_the_hub_id(run, name, advice):
    for result in (run("download", "--model", name), run("run", "Hi", GEMMA_MODEL=name)):
        assert result.exit_code == 1
        assert "Ollama's name" in result.stderr and advice in result.stderr and "docs/models.md" in result.stderr


def test_gemma_url_is_the_default_for_url(run, server):
    Path(".env").write_text(f"GEMMA_URL={server.url}\nGEMMA_MODEL=./missing")
    assert run("run", "--temperature", 0, "What is 3 plus 4?").stdout == "The sum is 7.\n"
    assert run("run", "Hi", GEMMA_URL="ftp://here").stderr.startswith("GEMMA_URL is 'ftp://here'")
    assert run("run", "--max-tokens", 1, "--url", server.url, "Hi", GEMMA_URL="ftp://here").exit_code == 0


def test_with_url_the_model_is_a_name_that_each_request_carries(run, server, monkeypatch):
    bodies = []

    def noted(self, request, *arguments, real=httpx.Client.send, **options):
        bodies.append(request.read())
        return real(self, request, *arguments, **options)

    monkeypatch.setattr(httpx.Client, "send", noted)
    monkeypatch.setattr(Connection, "models", lambda self: {"model": "1", "gemma4:e2b": "2"})
    chosen = "--url", server.url, "--model", "gemma4:e2b"
    run("run", "--max-tokens", 1, "Hi", *chosen)
    run("transcribe", POCKET / "media" / "middle.wav", *chosen)
    assert json.loads(bodies[0])["model"] == "gemma4:e2b"
    assert b'name="model"\r\n\r\ngemma4:e2b\r\n' in bodies[1]
