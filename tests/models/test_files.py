"""Getting a model: from a hub on loopback into a real hub cache, and from damaged folders."""

import contextlib
import hashlib
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants, hf_hub_download

from engine import DEFAULT_MODEL, Engine, Options, StartupError
from engine.runtime import host
from tests.models.cases import RECORDED
from tests.support.loading import answer, copy_of_pocket, load
from tests.support.paths import POCKET

PINNED = "9f4bef82ea6e296bc69f8a2f5939f73af81b07a6"
FILES = {p.relative_to(POCKET / "model").as_posix(): p for p in (POCKET / "model").rglob("*") if p.is_file()}


class Hub(BaseHTTPRequestHandler):
    """Serves the pocket model under any name, at the pinned revision only."""

    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        path, status, headers, body = self.path.partition("?")[0], 200, {"X-Repo-Commit": PINNED}, b""
        if self.server.refusal:
            status, headers = self.server.refusal
        elif f"/tree/{PINNED}" in path:
            tree = [{"type": "file", "path": n, "size": p.stat().st_size, "oid": digest(p)} for n, p in FILES.items()]
            body = json.dumps(tree).encode()
        elif file := FILES.get(path.partition(f"/resolve/{PINNED}/")[2]):
            body, headers["ETag"] = file.read_bytes(), digest(file)
        else:
            status = 404
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def digest(path):
    return hashlib.sha1(path.read_bytes()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.refusal = [], None
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def graphs_in(folder):
    return sorted(path.name for path in (folder / "onnx").iterdir())


def test_only_the_needed_files_are_fetched_and_a_full_cache_needs_no_hub(hub, tmp_path):
    folder = Engine.download(Options(audio=False, precision="q4"))
    stems = ["decoder_model_merged_q4", "embed_tokens_q4", "vision_encoder_q4"]
    assert graphs_in(folder) == [stem + end for stem in stems for end in (".onnx", ".onnx_data")]
    assert folder.name == PINNED
    assert all(path.is_symlink() for path in (folder / "onnx").iterdir())

    hub.requests.clear()
    for decoder in ("tuned", "published"):
        with load(tmp_path / "cache", DEFAULT_MODEL, vision=True, precision="q4", decoder=decoder) as engine:
            assert (engine.info.name, engine.info.decoder) == (DEFAULT_MODEL, decoder)
            assert answer(engine) == "The sum is 7."
    assert hub.requests == []


@pytest.mark.parametrize(
    ("refusal", "words"),
    [((403, {}), "refused it .HTTP 403"), ((401, {"X-Error-Code": "GatedRepo"}), "gated. Accept its terms")],
)
def test_a_refusal_names_the_cause_and_a_small_model(hub, refusal, words):
    hub.refusal = refusal
    with pytest.raises(StartupError, match=f"(?s){words}.*Options.hub_token.*Options.model to HuggingFaceTB/"):
        Engine.download(Options())


def test_offline_with_a_partial_cache_says_so(hub, monkeypatch):
    Engine.download(Options(audio=False))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match="cannot be reached"):
        Engine.download(Options())


@pytest.mark.parametrize("name", ["llama-tied", "llama-sharded"])
def test_a_cache_that_holds_only_the_tokenizer_is_completed(hub, tmp_path, monkeypatch, name):
    files = {path.name: path for path in (RECORDED / name).iterdir()}
    monkeypatch.setattr(f"{__name__}.FILES", files)
    for file in ("config.json", "tokenizer.json"):
        hf_hub_download(DEFAULT_MODEL, file, revision=PINNED)
    assert {path.name for path in Engine.download(Options()).iterdir()} == set(files)


def test_an_index_left_by_an_earlier_save_is_passed_over(tmp_path):
    folder = shutil.copytree(RECORDED / "llama-tied", tmp_path / "model")
    shutil.copy(RECORDED / "llama-sharded" / "model.safetensors.index.json", folder)
    assert Engine.download(Options(str(folder))) == folder


def test_a_precision_that_the_model_lacks_is_named(hub):
    with pytest.raises(StartupError, match=r"embed_tokens_fp16\.onnx.*Options.precision"):
        Engine.download(Options(precision="fp16"))


@pytest.mark.parametrize("damage", ["missing", "empty", "halved"])
@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "onnx/decoder_model_merged_q4.onnx", "onnx/decoder_model_merged_q4.onnx_data"],
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    file = copy_of_pocket(tmp_path) / name
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[: len(content) // 2 * (damage == "halved")])
    with pytest.raises(StartupError, match=f"(?s){name}.* again"):
        load(tmp_path, tmp_path / "model", precision="q4")


@pytest.mark.parametrize("kernels", ["auto", "stock"])
def test_a_folder_of_hard_links_keeps_the_tuned_decoder(tmp_path, kernels):
    linked = shutil.copytree(copy_of_pocket(tmp_path), tmp_path / "linked", copy_function=os.link)
    with load(tmp_path, linked, config={"kernels": kernels}) as engine:
        assert (engine.info.decoder, len(engine.info.notes), answer(engine)) == ("tuned", 1, "The sum is 7.")


def test_a_path_that_is_no_folder_is_not_sent_to_the_hub(hub, tmp_path):
    with pytest.raises(StartupError, match="neither a folder nor a hub id"):
        load(tmp_path, tmp_path / "absent")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "most"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu.max": "max 100000", "cpu/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_threads_follow_the_container_quota(tmp_path, monkeypatch, files, most):
    monkeypatch.setattr(host.psutil, "cpu_count", lambda logical: 64)
    with contextlib.suppress(AttributeError):
        monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(128))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert host.cores(tmp_path) == most
