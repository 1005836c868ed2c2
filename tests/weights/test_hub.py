"""Getting a model from a hub on loopback: one commit, each of whose files is present, absent or an error."""

import time

import pytest
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download

from engine import DEFAULT_MODEL, Engine, Options, StartupError
from engine.weights import hub_requests
from tests.models.cases import RECORDED
from tests.support.hub import files_of
from tests.support.loading import answer, load
from tests.support.paths import POCKET
from tests.support.server import serve

pytestmark = pytest.mark.slow
PINNED = "9f4bef82ea6e296bc69f8a2f5939f73af81b07a6"
NAME = "owner/model"
WHOLE, SHARDED = files_of(RECORDED / "llama-tied"), files_of(RECORDED / "llama-sharded")


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", (asked := []).append)
    return asked


@pytest.fixture
def default_model(hub):
    hub.push(DEFAULT_MODEL, files_of(POCKET / "model"), "old", PINNED)
    hub.push(DEFAULT_MODEL, {"config.json": b"{}"})


def download(name=NAME):
    return Engine.download(Options(name))


def without(files, name):
    return {key: content for key, content in files.items() if key != name}


def test_only_the_needed_files_are_fetched_and_a_full_cache_needs_no_hub(hub, default_model, tmp_path):
    folder = Engine.download(Options(audio=False, precision="q4", draft_model="none"))
    stems = ["decoder_model_merged_q4", "embed_tokens_q4", "vision_encoder_q4"]
    graphs = sorted((folder / "onnx").iterdir())
    assert [path.name for path in graphs] == [stem + end for stem in stems for end in (".onnx", ".onnx_data")]
    assert folder.name == PINNED
    assert all(path.is_symlink() for path in graphs)

    hub.requests.clear()
    for decoder in ("tuned", "published"):
        with load(
            tmp_path / "cache", DEFAULT_MODEL, vision=True, precision="q4", decoder=decoder, draft_model="none"
        ) as engine:
            assert (engine.info.name, engine.info.decoder) == (DEFAULT_MODEL, decoder)
            assert answer(engine) == "The sum is 7."
    assert hub.requests == []
    assert not list(tmp_path.glob("cache/weights/copy-*")), "the hub's cache is mapped where it lies"


def test_a_server_starts_from_a_mirror_that_cannot_list_and_then_without_it(hub):
    hub.mirror = True
    hub.push(NAME, files_of(POCKET / "model"))
    body = {"messages": [{"role": "user", "content": "What is 3 plus 4?"}], "temperature": 0}
    for _ in range(2):
        hub.requests.clear()
        with serve(GEMMA_MODEL=NAME, GEMMA_ENABLE_VISION=False, GEMMA_ENABLE_AUDIO=False, **hub.variables()) as server:
            reply = server.http.post("/v1/chat/completions", json=body).json()
        assert reply["choices"][0]["message"]["content"] == "The sum is 7."
    assert hub.requests == []


@pytest.mark.parametrize("files", [WHOLE, SHARDED], ids=["whole", "sharded"])
def test_a_cache_that_holds_only_the_tokenizer_is_completed(hub, files):
    hub.push(NAME, files)
    for file in ("config.json", "tokenizer.json"):
        hf_hub_download(NAME, file)
    assert files_of(download()) == files
    assert not scan_cache_dir(hub.cache).warnings


def test_a_push_during_the_download_does_not_mix_two_commits(hub):
    def push_once_resolved(method, path):
        if method == "GET" and "/resolve/" in path:
            hub.push(NAME, SHARDED)

    hub.push(NAME, WHOLE)
    hub.interfere = push_once_resolved
    assert files_of(download()) == WHOLE


def test_a_file_that_is_pushed_after_a_failed_start_is_found(hub):
    hub.push(NAME, without(WHOLE, "tokenizer.json"))
    with pytest.raises(StartupError, match=r"has no tokenizer\.json"):
        download()
    hub.push(NAME, WHOLE)
    assert files_of(download()) == WHOLE


def test_a_complete_cache_needs_no_network_after_another_program_has_moved_the_branch(hub, caplog):
    old = hub.push(NAME, WHOLE)
    download()
    new = hub.push(NAME, SHARDED)
    for look in (
        lambda: hf_hub_download(NAME, "config.json"),
        lambda: snapshot_download(NAME, allow_patterns="*.json"),
    ):
        look()
        hub.requests.clear()
        assert (download().name, hub.requests) == (old, [])
    assert f"stays at commit {old[:7]}" in caplog.text

    snapshot_download(NAME)
    hub.requests.clear()
    assert (download().name, hub.requests) == (new, [])


def test_a_cache_that_was_filled_from_a_listing_needs_no_network(hub):
    hub.push(NAME, WHOLE | {"README.md": b"Hello"})
    snapshot_download(NAME, ignore_patterns="*.md")
    hub.requests.clear()
    assert (files_of(download()), hub.requests) == (WHOLE, [])


def test_a_mirror_that_has_dropped_the_commit_does_not_make_its_files_absent(hub):
    hub.mirror = True
    commit = hub.push(NAME, files_of(POCKET / "model"))
    Engine.download(Options(NAME, audio=False))
    hub.forget(NAME, commit)
    with pytest.raises(StartupError, match=f"at {commit} .HTTP 404.*delete .*models--owner--model"):
        download()


@pytest.mark.parametrize("method", ["HEAD", "GET"])
def test_a_429_is_retried_after_the_pause_that_it_asks_for(hub, pauses, method):
    refusals = [(429, {"Retry-After": "7"}), (429, {"RateLimit": '"resolvers";r=0;t=40'})]
    hub.push(NAME, WHOLE)
    hub.interfere = lambda how, path: how == method and path.endswith("config.json") and refusals and refusals.pop()
    assert files_of(download()) == WHOLE
    assert len(pauses) == 2 and pauses[0] >= 40 and pauses[1] >= 7


def test_a_pause_of_hours_is_not_sat_out(hub, pauses):
    hub.interfere = lambda *_: (429, {"Retry-After": "7200"})
    with pytest.raises(StartupError, match="HTTP 429"):
        download()
    assert pauses == []


def test_a_silent_hub_is_given_up_on_whatever_the_clients_own_limit(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(hub_requests, "_SMALL_FILE_TIMEOUT", 0.1)
    hub.interfere = lambda _, path: "/resolve/" in path and "silence"
    with pytest.raises(StartupError, match="did not answer in time"):
        download()


@pytest.mark.parametrize(
    ("refusal", "words"),
    [
        ((403, {}), "refused it .HTTP 403"),
        ((401, {"X-Error-Code": "GatedRepo"}), "gated. Accept its terms"),
    ],
)
def test_a_refusal_names_the_cause_and_a_small_model(hub, refusal, words):
    hub.interfere = lambda *_: refusal
    with pytest.raises(StartupError, match=f"(?s){words}.*Options.hub_token.*Options.model to HuggingFaceTB/"):
        download()


@pytest.mark.parametrize("status", [401, 429, 503])
@pytest.mark.parametrize("method", ["HEAD", "GET"])
@pytest.mark.parametrize("file", ["chat_template.jinja", "model.safetensors.index.json", "adapter_model.safetensors"])
def test_a_failure_at_one_file_is_reported_as_that_and_not_remembered(hub, pauses, status, method, file):
    hub.push(NAME, SHARDED)
    hub.push("owner/adapter", files_of(RECORDED / "adapter-tokens"))
    options = Options(NAME, adapter="owner/adapter" if file.startswith("adapter") else None)
    hub.interfere = lambda how, path: how == method and path.endswith(f"/{file}") and (status, {})
    with pytest.raises(StartupError, match=f"^Cannot download .*HTTP {status}"):
        Engine.download(options)
    hub.interfere = lambda *_: None
    hub.push(NAME, files := WHOLE if options.adapter else SHARDED)
    assert files_of(Engine.download(options)) == files


def test_offline_with_a_partial_cache_says_so(hub, default_model, monkeypatch):
    Engine.download(Options(audio=False))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(StartupError, match=r"cannot be reached \(HF_HUB_OFFLINE is set\).*audio_encoder"):
        Engine.download(Options())


def test_a_hub_that_is_down_is_reported_as_that(hub):
    hub.shutdown()
    hub.server_close()
    with pytest.raises(StartupError, match=r"cannot be reached \(.*refused"):
        download()


def test_a_page_that_is_no_hubs_is_named(hub):
    hub.interfere = lambda *_: (200, {})
    with pytest.raises(StartupError, match="HF_ENDPOINT"):
        download()


@pytest.mark.parametrize("mirror", [False, True])
def test_a_wrong_name_a_pickle_and_gguf_are_each_named(hub, mirror):
    hub.mirror = mirror
    hub.push("owner/old", without(WHOLE, "model.safetensors") | {"pytorch_model.bin": b""})
    hub.push("owner/model-GGUF", {"model.gguf": b""})
    for name, words in {NAME: "Check the name", "owner/old": "pickle", "owner/model-GGUF": "GGUF format"}.items():
        with pytest.raises(StartupError, match=words):
            download(name)


@pytest.mark.parametrize(("name", "words"), [("llama3.2", "looks like Ollama's name"), ("owner/a-GGUF", "GGUF format")])
def test_ollamas_name_and_gguf_are_named_when_the_hub_does_not_give_them(hub, name, words):
    for status in (401, 403, 404):
        hub.interfere = lambda *_, status=status: (status, {})
        with pytest.raises(StartupError, match=f"{words}.*docs/models.md"):
            download(name)
    hub.interfere = lambda *_: (401, {"X-Error-Code": "GatedRepo"})
    with pytest.raises(StartupError, match="gated"):
        download(name)


def test_a_precision_that_the_model_lacks_is_named(default_model):
    with pytest.raises(StartupError, match=r"embed_tokens_fp16\.onnx.*Options.precision"):
        Engine.download(Options(precision="fp16"))


def test_a_hub_cache_that_cannot_be_written_is_named(hub):
    hub.push(NAME, WHOLE)
    hub.cache.touch()
    with pytest.raises(StartupError, match=r"cannot be saved .*HF_HOME"):
        download()


def test_a_path_that_is_no_folder_is_not_sent_to_the_hub(hub, tmp_path):
    with pytest.raises(StartupError, match="neither a folder nor a hub id"):
        load(tmp_path, tmp_path / "absent")
    assert hub.requests == []
