import logging
from importlib import metadata

import pytest
from typer.testing import CliRunner


@pytest.fixture
def run(clean_folder, monkeypatch):
    """Runs the command that the package installs, in this process."""
    for name in ("app", "engine"):  # The command sets logging up; other tests must not inherit that.
        monkeypatch.setattr(logging.getLogger(name), "handlers", [logging.NullHandler()])
    (script,) = metadata.entry_points(group="console_scripts", name="gemma-server")

    def invoke(*arguments, input=None, **env):
        return CliRunner().invoke(script.load(), list(map(str, arguments)), input, env, catch_exceptions=False)

    return invoke


@pytest.fixture
def ask(run, server):
    return lambda *arguments, **more: run("run", "--url", f"{server.url}/v1/", "--temperature", 0, *arguments, **more)


@pytest.fixture
def submitted(pocket, monkeypatch):
    """The requests that reach the shared engine."""
    requests, submit = [], pocket.asubmit
    monkeypatch.setattr(pocket, "asubmit", lambda request: requests.append(request) or submit(request))
    return requests
