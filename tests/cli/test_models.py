"""`gemma-server models`, on a cache folder and a hub cache of the test's own."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from huggingface_hub import hf_hub_download
from typer.testing import CliRunner

from app.cli import cli
from engine import Options, prepare_listed
from engine.weights import claims
from tests.support.hub import files_of, running_hub
from tests.support.loading import load
from tests.support.paths import ROOT

LLAMA = ROOT / "tests" / "models" / "recorded" / "llama-tied"
NAME = "owner/tiny"


@pytest.fixture
def cache(clean_folder, monkeypatch):
    monkeypatch.setenv("GEMMA_CACHE_DIR", str(clean_folder / "cache"))
    return clean_folder / "cache"


@pytest.fixture
def hub(clean_folder):
    with running_hub(clean_folder / "hub") as running:
        running.push(NAME, files_of(LLAMA))
        yield running


def used_once(cache, model):
    """As by a process that has ended."""
    load(cache, model).close()
    shutil.rmtree(cache / "processes" / claims._PROCESS)


def models(*arguments):
    return CliRunner().invoke(cli, ["models", *arguments])


def weights(cache):
    return sorted(path.name.rpartition("-")[0] for path in cache.glob("weights/*.data"))


def test_a_first_start_keeps_no_reference_copy(cache, hub):
    with load(cache, LLAMA) as engine:
        assert "within" in engine.info.notes[0]
    assert weights(cache) == ["decoder-quantized-packed", "embed_tokens-bf16"]
    assert not list(cache.glob("processes/*/*/*"))


def test_remove_asks_first_and_leaves_what_is_not_ours(cache, hub, clean_folder):
    foreign = hf_hub_download(NAME, "tokenizer.json")
    folder = shutil.copytree(LLAMA, clean_folder / "mine")
    (clean_folder / "engine_config.json").write_text('{"models": {"tuned": {"model": "./mine"}}}')
    for model in (NAME, folder):
        used_once(cache, model)
    _, mine, tiny = models().stdout.splitlines()
    assert mine.startswith(f"{folder} (tuned)") and time.strftime("%Y-") in mine
    assert tiny.startswith(NAME) and "MB*" in tiny

    refused = models("remove", "tiny")
    assert (refused.exit_code, len(weights(cache))) == (1, 3) and f"the download of {NAME}" in refused.stderr
    assert "will stay" in models("remove", "tiny", "--yes").stderr
    assert [path.name for path in hub.cache.glob("*/snapshots/*/*")] == ["tokenizer.json"]
    assert [str(path) for path in hub.cache.glob("*/blobs/*")] == [os.path.realpath(foreign)]
    assert models("remove", "tuned", "-y").exit_code == 0 and not weights(cache)
    assert files_of(folder) == files_of(LLAMA)
    assert "Nothing is stored" in models("remove", "..", "-y").stderr
    load(cache, NAME).close()


def test_prune_takes_what_is_old_orphaned_or_unnamed(cache, hub, clean_folder):
    kept, gone = (shutil.copytree(LLAMA, clean_folder / name) for name in ("kept", "gone"))
    for model in (kept, gone):
        used_once(cache, model)
    shutil.rmtree(gone)
    (cache / "weights" / f"decoder-quantized-{'0' * 16}.{'1' * 16}.data").write_bytes(b"an earlier version's")
    own = [cache / "weights" / "best.pt", cache / "processes" / "notes" / "a.txt"]
    for path in own:
        path.parent.mkdir(exist_ok=True)
        path.write_text("the user's own")
    assert "(unnamed)" in models().stdout
    assert models("prune", "-y").exit_code == 0
    assert [line.split()[0] for line in models().stdout.splitlines()[1:]] == [str(kept)] and len(weights(cache)) == 2
    assert models("prune", "--days", "0", "-y").exit_code == 0 and not weights(cache)
    assert all(path.exists() for path in own)


def test_a_listed_adapters_base_and_a_snapshots_repository_are_in_use(cache, hub, clean_folder):
    used_once(cache, NAME)
    (adapter := clean_folder / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": NAME}))
    for model in (adapter, *hub.cache.glob("*/snapshots/*")):
        assert "in use" not in models().stdout
        prepare_listed(Options(str(model), cache_dir=cache))
        assert "in use" in models().stdout
        shutil.rmtree(cache / "processes" / claims._PROCESS)


@pytest.mark.slow
def test_a_running_servers_model_is_left_alone_until_it_ends(cache, hub):
    used_once(cache, LLAMA)
    program = f"from engine.weights.claims import *; claim(Path({str(cache)!r}), {str(LLAMA)!r}); print(); input()"
    with subprocess.Popen([sys.executable, "-uc", program], cwd=ROOT, stdin=-1, stdout=-1) as server:
        server.stdout.readline()
        assert "in use" in models().stdout and "Stop it first" in models("remove", str(LLAMA), "-y").stderr
        assert "nothing to delete" in models("prune", "--days", "0", "-y").stderr and weights(cache)
        server.kill()
    assert models("remove", str(LLAMA), "-y").exit_code == 0 and not weights(cache)
