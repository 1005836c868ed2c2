"""What the test suite tells of its own skips, and which Pythons the project allows."""

import os
import re
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from tests.support.paths import ROOT
from tests.support.skips import need

TESTS = """
import pytest
from tests.support.skips import need

def test_passes(): pass

@pytest.mark.parametrize("n", range(3))
def test_a_tool(n): need(False, "a-tool")

@pytest.mark.hub
def test_first(smollm): pass

def test_second(smollm): pass

@pytest.mark.hub
@pytest.mark.skip(reason="Set SOMETHING.")
def test_skipped_for_another_reason(smollm): pass
"""


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.slow
def test_a_run_ends_with_what_to_install_and_each_test_that_the_hub_refused(tmp_path, workers):
    (tmp_path / "test_it.py").write_text(TESTS)
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "PYTEST_"))}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "no_proxy": "*"}
        env |= {"PYTHONPATH": str(ROOT), "CI": ""}
        command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-o", "markers=hub", "-n", str(workers)]
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        hub.shutdown()
    assert done.returncode == 0, done.stdout
    tool, other, heading, first, second, summary = done.stdout.splitlines()[-6:]
    assert (tool, other) == ("    3  Install a-tool.", "    1  Set SOMETHING.")
    assert "2 skipped because the hub refused" in heading
    assert first.startswith("test_it.py::test_first: HuggingFaceTB/SmolLM2") and "test_it.py::test_second" in second
    assert "1 passed, 6 skipped" in summary


def test_ci_fails_for_a_missing_tool(monkeypatch):
    monkeypatch.setenv("CI", "true")
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception)) as caught:
        need(False, "gcc")
    assert caught.type is pytest.fail.Exception


def test_every_dependency_has_a_wheel_for_every_python_that_is_allowed():
    """On a machine with no Python, uv takes the newest that the project allows."""
    project, lock = (tomllib.loads((ROOT / name).read_text("utf-8")) for name in ("pyproject.toml", "uv.lock"))
    allowed = SpecifierSet(project["project"]["requires-python"])
    assert allowed == SpecifierSet(lock["requires-python"])
    tags = {}
    for package in lock["package"]:
        if "registry" in package["source"]:
            names = (wheel["url"].rpartition("/")[2] for wheel in package.get("wheels", ()))
            tags.setdefault(package["name"], set()).update(*(parse_wheel_filename(name)[3] for name in names))

    def fits(tag, minor):
        return tag.abi in ("none", f"cp3{minor}") or (tag.abi == "abi3" and int(tag.interpreter[3:]) <= minor)

    lacking = []
    for minor in (minor for minor in range(30) if f"3.{minor}" in allowed):
        for system in ("manylinux.*x86_64", "manylinux.*aarch64", "macosx.*(arm64|universal2)", "win_amd64"):
            for name, built in tags.items():
                here = [tag for tag in built if re.fullmatch(f"any|{system}", tag.platform)]
                # One that has no wheel at all for a system, such as CUDA's for macOS, is not installed there.
                if not built or (here and not any(fits(tag, minor) for tag in here)):
                    lacking.append((name, f"3.{minor}", system))
    assert not lacking
