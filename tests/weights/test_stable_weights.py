"""A loaded model keeps its weights, the next start gets the new ones, and the cache shows them to nobody else."""

import os
import shutil
import stat
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from engine import StartupError
from engine.loading import chat_model
from engine.weights import stamps
from engine.weights.checkpoint import Checkpoint
from engine.weights.stamps import Contents
from tests.models.cases import RECORDED
from tests.models.driving import engine_on, first_logprobs
from tests.pooling.cases import RECORDED as POOLING
from tests.support.paths import POCKET
from tests.support.server import serve

pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(os.name != "posix", reason="it needs POSIX modes and change times")
PROMPT = "What is 3 plus 4?"
KINDS = {
    "safetensors": (RECORDED / "llama-tied", {}),
    "export": (POCKET / "model", {"precision": "q4", "vision": False, "audio": False}),
    "genai": (RECORDED / "genai", {}),
}


def weight_files(folder):
    return [path for path in folder.rglob("*") if path.name.endswith((".safetensors", "_data", ".data"))]


def retrain(path):
    """Flips a low bit of the numbers, in place, and keeps the size and the time."""
    before, data = path.stat(), np.fromfile(path, np.uint8)
    start = 8 + int(data[:8].view("<u8")[0]) if path.suffix == ".safetensors" else 0
    data[start + 2 :: 4] ^= 8
    with path.open("r+b") as file:
        file.write(data.data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def logprobs(model, cache_dir, **more):
    with engine_on(model, cache_dir, {"kernels": "stock"}, **more) as engine:
        return first_logprobs(engine, PROMPT)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_keeps_its_weights_and_the_next_start_gets_the_new_ones(tmp_path, kind):
    original, more = KINDS[kind]
    folder = shutil.copytree(original, tmp_path / "model")
    with engine_on(folder, tmp_path / "cache", {"kernels": "stock", "prefix_cache_mb": 0}, **more) as engine:
        old = first_logprobs(engine, PROMPT)[0]
        for path in weight_files(folder):
            retrain(path)
        assert first_logprobs(engine, PROMPT)[0] == old
        entries = len(list(tmp_path.glob("cache/weights/*")))
        new = logprobs(folder, tmp_path / "cache", **more)
        assert first_logprobs(engine, PROMPT)[0] == old
    assert old != new == logprobs(folder, tmp_path / "empty", **more)
    assert len(list(tmp_path.glob("cache/weights/*"))) == entries


def test_a_server_outlives_the_emptying_of_its_files_which_cp_begins_with(tmp_path):
    models = {
        "GEMMA_MODEL": POCKET / "model",
        "GEMMA_EMBEDDING_MODEL": POOLING / "gemma-export",
        "GEMMA_RERANK_MODEL": POOLING / "bert-rerank",
    }
    models = {name: shutil.copytree(folder, tmp_path / name) for name, folder in models.items()}
    config = {"precision": {"embedding": "fp32", "rerank": "fp32"}, "prefix_cache_mb": 0, "kernels": "stock"}

    def answers(server):
        chat = {"messages": [{"role": "user", "content": PROMPT}], "temperature": 0, "logprobs": True}
        return (
            server.http.post("/v1/chat/completions", json=chat).json()["choices"],
            server.http.post("/v1/embeddings", json={"input": PROMPT}).json()["data"],
            server.http.post("/v1/rerank", json={"query": PROMPT, "documents": ["Seven."]}).json()["results"],
        )

    with serve(config, **models) as server:
        before = answers(server)
        for path in filter(os.path.isfile, tmp_path.rglob("*")):
            path.write_bytes(b"")
        assert answers(server) == before


def test_without_a_cache_folder_an_export_is_held_in_memory_and_genai_is_refused(tmp_path):
    (blocked := tmp_path / "file").touch()
    original, more = KINDS["export"]
    folder = shutil.copytree(original, tmp_path / "model")
    with engine_on(folder, blocked, {"kernels": "stock", "prefix_cache_mb": 0}, **more) as engine:
        for path in weight_files(folder):
            retrain(path)
        assert first_logprobs(engine, PROMPT)[0] == logprobs(original, tmp_path, **more)
    with pytest.raises(StartupError, match=r"Cannot copy.*Options\.cache_dir"):
        engine_on(RECORDED / "genai", blocked)


def test_a_damaged_copy_is_made_again(tmp_path):
    expected = logprobs(RECORDED / "genai", tmp_path)
    (copy,) = tmp_path.glob("weights/*/model.onnx.data")
    retrain(copy)
    assert logprobs(RECORDED / "genai", tmp_path) == expected


@pytest.mark.parametrize(("owner", "step"), [(Checkpoint, "read"), (chat_model, "make_runner")])
def test_weights_that_change_during_a_start_are_neither_served_nor_kept(tmp_path, monkeypatch, owner, step):
    folder = shutil.copytree(RECORDED / "llama-tied", tmp_path / "model")
    real, calls = getattr(owner, step), []

    def interrupted(*given):
        calls.append(given)
        if len(calls) == (20 if step == "read" else 1):
            retrain(folder / "model.safetensors")
        return real(*given)

    with monkeypatch.context() as patch, pytest.raises(StartupError, match="changed while it was being loaded"):
        patch.setattr(owner, step, interrupted)
        logprobs(folder, tmp_path)
    retrain(folder / "model.safetensors")  # As it was.
    assert logprobs(folder, tmp_path) == logprobs(RECORDED / "llama-tied", tmp_path)


@posix
def test_a_file_is_hashed_once_for_as_long_as_its_change_time_vouches_for_it(tmp_path, monkeypatch):
    def digest():
        return Contents(tmp_path).digests([path])

    hashed = []
    monkeypatch.setattr(stamps, "_hash", lambda path, real=stamps._hash: hashed.append(path) or real(path))
    monkeypatch.setattr(stamps, "time", SimpleNamespace(time_ns=lambda: time.time_ns() + 10**10))
    (path := tmp_path / "weights").write_bytes(bytes(64))
    old = digest()
    assert (digest(), len(hashed)) == (old, 1)

    (note,) = tmp_path.glob("digests/*")
    note.write_text("0" + note.read_text())
    assert (digest(), len(hashed)) == (old, 2)

    changed = path.stat().st_ctime_ns
    retrain(path)
    while path.stat().st_ctime_ns == changed:  # The system's clock moves in ticks.
        path.chmod(0o644)
    assert digest() != old


def test_an_image_whose_every_time_is_fixed_is_hashed_at_each_start(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps._State, "of", lambda _: stamps._State(7, 2, 64, 10**9, 10**9))
    (path := tmp_path / "weights").write_bytes(bytes(64))
    old = Contents(tmp_path).digests([path])
    retrain(path)
    assert Contents(tmp_path).digests([path]) != old


@pytest.fixture
def open_folder():
    """One that every user may enter, unlike pytest's own."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        yield Path(name)
    os.umask(umask)


def modes(cache_dir, *folders):
    files = [path for folder in folders for path in (cache_dir / folder).rglob("*") if path.is_file()]
    return {stat.S_IMODE(path.stat().st_mode) for path in files if path.suffix != ".lock"}


def open_copy(original, folder):
    for path in [shutil.copytree(original, folder), *folder.rglob("*")]:
        path.chmod(0o755 if path.is_dir() else 0o644)
    return folder


@posix
@pytest.mark.parametrize(
    ("kind", "closed"), [*((kind, "weights") for kind in KINDS), ("safetensors", "folder"), ("safetensors", "adapter")]
)
def test_what_is_derived_from_private_weights_is_private(open_folder, kind, closed):
    original, more = KINDS[kind]
    folder = open_copy(original, open_folder / "model")
    if closed == "adapter":
        more = {"adapter": str(open_copy(RECORDED / "adapter-tokens", open_folder / "adapter"))}
    paths = {"weights": weight_files(folder), "folder": [folder], "adapter": weight_files(open_folder / "adapter")}
    for path in paths[closed]:
        path.chmod(0o700 if path.is_dir() else 0o600)
    engine_on(folder, open_folder / "cache", **more).close()
    assert modes(open_folder / "cache", "weights", "verdicts", "digests") == {0o600}


@posix
@pytest.mark.parametrize("kind", KINDS)
def test_open_weights_stay_open_to_a_server_of_another_user_until_they_are_closed(open_folder, kind):
    original, more = KINDS[kind]
    folder, cache = open_copy(original, open_folder / "model"), open_folder / "cache"
    logprobs(folder, cache, **more)
    assert modes(cache, "weights", "verdicts") == {0o644}
    folder.chmod(0o700)
    logprobs(folder, cache, **more)
    assert modes(cache, "weights") == {0o600}
