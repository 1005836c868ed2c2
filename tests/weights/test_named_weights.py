"""The weights and the tokenizer that answer are those that transformers or PEFT would load under the same name."""

import json
import shutil

import numpy as np
import pytest
import transformers
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import load_file, save

from engine import Chat, MediaOptions, Message, RawPrompt, StartupError
from engine.loading import chat_model
from engine.models.registry import open_family
from tests.models.cases import RECORDED
from tests.models.driving import engine_on, first_logprobs, gemma4_folder, options, recorded, tail_logits
from tests.support.hub import files_of
from tests.support.paths import POCKET

pytestmark = pytest.mark.slow
BASE, SHARDED = files_of(RECORDED / "llama-tied"), files_of(RECORDED / "llama-sharded")
SHARDS = {name: content for name, content in SHARDED.items() if name.startswith("model")}
TENSORS = load_file(RECORDED / "llama-tied" / "model.safetensors")
OTHER = {"model.safetensors": save({name: -tensor for name, tensor in TENSORS.items()})}
TEMPLATE = "{% for message in messages %}Tuned {{ message.content }}{% endfor %}"


def edited(files, name, **settings):
    return files | {name: json.dumps(json.loads(files[name]) | settings).encode()}


def adapter_of(base, **settings):
    files = files_of(RECORDED / "adapter-tokens")
    return edited(files, "adapter_config.json", base_model_name_or_path=base, **settings)


def write(folder, files):
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def assert_gives(record, model, cache_dir, **more):
    """The logits that transformers or PEFT recorded."""
    loaded, expected = chat_model.load_chat_model(options(model, cache_dir, **more)), recorded(record)
    prompt = loaded.input_processor.process(RawPrompt(tuple(expected["text.ids"].tolist())), MediaOptions())
    np.testing.assert_allclose(tail_logits(loaded, prompt), expected["text.logits"], atol=1e-3)


@pytest.mark.parametrize("where", ["folder", "hub", "mirror", "hub, with the shards cached"])
def test_a_whole_file_comes_before_the_shards_of_an_earlier_save(hub, tmp_path, where):
    hub.push("owner/model", SHARDS | BASE)
    hub.mirror = where == "mirror"
    for name in SHARDS if where.endswith("cached") else ():
        hf_hub_download("owner/model", name)
    assert_gives(
        "llama-tied", write(tmp_path / "model", SHARDS | BASE) if where == "folder" else "owner/model", tmp_path
    )


def test_the_file_that_the_config_names_comes_first(tmp_path):
    files = edited(BASE | OTHER, "config.json", transformers_weights="new.safetensors")
    assert_gives(
        "llama-tied", write(tmp_path / "model", files | {"new.safetensors": BASE["model.safetensors"]}), tmp_path
    )


def test_safetensors_come_before_an_export_that_lies_beside_them(tmp_path, cache_dir):
    folder = gemma4_folder("gemma4-text", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": config}))
    shutil.copytree(POCKET / "model" / "onnx", folder / "onnx")
    assert_gives("gemma4-text", folder, cache_dir)


@pytest.mark.parametrize(
    ("index", "complaint"),
    [({}, "weight_map in model.safetensors.index.json"), ({"weight_map": {"a": "../x.safetensors"}}, "outside it")],
)
def test_an_index_that_cannot_be_followed_is_named(tmp_path, index, complaint):
    folder = write(tmp_path / "model", SHARDED | {"model.safetensors.index.json": json.dumps(index).encode()})
    with pytest.raises(StartupError, match=complaint):
        engine_on(folder, tmp_path)


def test_a_link_to_nothing_is_not_taken_for_an_absent_file(tmp_path):
    folder = write(tmp_path / "model", SHARDED)
    (folder / "model.safetensors").symlink_to(tmp_path / "gone")
    with pytest.raises(StartupError, match=r"model\.safetensors is a link"):
        engine_on(folder, tmp_path)


def test_a_key_error_of_our_own_is_not_blamed_on_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr(chat_model, "Loader", lambda *_, **__: {}["slip"])
    with pytest.raises(StartupError, match=r"KeyError\('slip'\) at test_named_weights\.py:\d+.*Report it"):
        engine_on(RECORDED / "llama-tied", tmp_path)


def test_an_adapter_in_a_models_folder_is_applied_to_that_model(hub, tmp_path, caplog):
    folder = write(tmp_path / "both", BASE | adapter_of("owner/elsewhere"))
    assert_gives("adapter-tokens", folder, tmp_path)
    assert "holds a model and an adapter" in caplog.text
    assert_gives("adapter-tokens", folder, tmp_path, adapter=str(folder))  # Once, not twice.
    assert hub.requests == []


def test_on_the_hub_it_is_applied_to_the_base_that_it_names(hub, tmp_path):
    hub.push("owner/base", BASE)
    hub.push("owner/both", BASE | OTHER | adapter_of("owner/base"))
    assert_gives("adapter-tokens", "owner/both", tmp_path)


@pytest.mark.parametrize("pinned_by", ["branch", "commit"])
@pytest.mark.parametrize("names", [{"model": "owner/adapter"}, {"model": "owner/base", "adapter": "owner/adapter"}])
def test_an_adapter_gets_the_revision_of_its_base_that_it_names(hub, tmp_path, pinned_by, names):
    commit = hub.push("owner/base", BASE, "release/v1")
    newest = hub.push("owner/base", BASE | OTHER)
    hub.push("owner/adapter", adapter_of("owner/base", revision=commit if pinned_by == "commit" else "release/v1"))
    assert_gives("adapter-tokens", cache_dir=tmp_path, **names)
    assert open_family(options("owner/base", tmp_path)).files.folder.name == newest


def test_an_adapter_in_a_folder_leaves_its_base_in_the_hubs_cache(hub, tmp_path, monkeypatch):
    """Like most adapters, it changes no embedding table."""
    tensors = load_file(RECORDED / "adapter-tokens" / "adapter_model.safetensors")
    weights = save({name: tensor for name, tensor in tensors.items() if "embed_tokens" not in name})
    write(tmp_path / "lora", adapter_of("owner/base") | {"adapter_model.safetensors": weights})
    hub.push("owner/base", BASE)
    monkeypatch.chdir(tmp_path)
    with engine_on("./lora", tmp_path / "cache") as engine:
        found = first_logprobs(engine, "Hello")
    assert {path.name.partition("-")[0] for path in tmp_path.glob("cache/weights/*")} == {"decoder"}
    with engine_on(RECORDED / "llama-tied", tmp_path, adapter="./lora") as engine:
        assert first_logprobs(engine, "Hello") == found


@pytest.mark.parametrize("revision", ["v2", "../../v2"])
def test_a_revision_that_the_base_lacks_is_refused(hub, tmp_path, revision):
    hub.push("owner/base", BASE)
    with pytest.raises(StartupError, match="Check the revision"):
        engine_on(write(tmp_path / "adapter", adapter_of("owner/base", revision=revision)), tmp_path)


def prompt_of(model, cache_dir):
    with engine_on(model, cache_dir) as engine:
        return engine.tokenize(Chat((Message("user", "Hello"),)))


def prompt_in_transformers(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], add_generation_prompt=True)[
        "input_ids"
    ]


def test_an_adapters_tokenizer_is_fetched_when_only_pefts_two_files_are_cached(hub, tmp_path, monkeypatch):
    tokenizer = {name: BASE[name] for name in ("tokenizer.json", "tokenizer_config.json")}
    tokenizer["chat_template.jinja"] = TEMPLATE.encode()
    hub.push("owner/base", BASE)
    hub.push("owner/adapter", adapter_of("owner/base") | tokenizer)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        hf_hub_download("owner/adapter", name)
    with monkeypatch.context() as patch, pytest.raises(StartupError, match=r"owner/adapter.*cannot be reached"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        engine_on("owner/adapter", tmp_path)
    assert prompt_of("owner/adapter", tmp_path) == prompt_in_transformers(write(tmp_path / "tokenizer", tokenizer))


@pytest.mark.parametrize(
    "own",
    [
        {"chat_template.jinja": TEMPLATE.encode()},
        {
            "tokenizer_config.json": edited(BASE, "tokenizer_config.json", chat_template=TEMPLATE)[
                "tokenizer_config.json"
            ]
        },
    ],
    ids=["file", "config"],
)
def test_an_adapters_template_counts_without_a_tokenizer_json(tmp_path, own):
    adapter = write(tmp_path / "adapter", adapter_of(str(RECORDED / "llama-tied")) | own)
    expected = prompt_in_transformers(write(tmp_path / "tuned", BASE | {"chat_template.jinja": TEMPLATE.encode()}))
    assert prompt_of(adapter, tmp_path) == expected != prompt_in_transformers(RECORDED / "llama-tied")


def test_but_tokens_that_it_adds_without_one_are_refused(tmp_path):
    config = json.dumps({"added_tokens_decoder": {"3": {"content": "<label>"}}}).encode()
    adapter = write(tmp_path / "adapter", adapter_of(str(RECORDED / "llama-tied")) | {"tokenizer_config.json": config})
    with pytest.raises(StartupError, match=r"adds the token '<label>', but has no tokenizer\.json"):
        engine_on(adapter, tmp_path)


def test_the_fingerprint_follows_the_content_and_not_the_place(hub, tmp_path):
    def fingerprint(model, **more):
        with engine_on(model, tmp_path / "cache", **more) as engine:
            return engine.info.fingerprint

    first = fingerprint(base := write(tmp_path / "first", BASE))
    assert fingerprint(write(tmp_path / "moved", BASE), precision="fp16") == first
    hub.push("owner/model", BASE)
    hub.push("owner/other", BASE | OTHER)
    others = [
        fingerprint(write(tmp_path / "retrained", BASE | OTHER)),
        fingerprint(write(tmp_path / "template", BASE | {"chat_template.jinja": TEMPLATE.encode()})),
        fingerprint(base, adapter=str(write(tmp_path / "adapter", adapter_of("")))),
        fingerprint(base, adapter=str(write(tmp_path / "stronger", adapter_of("", lora_alpha=99)))),
        fingerprint("owner/model"),
        fingerprint("owner/other"),
    ]
    assert len({first, *others}) == 7 and len(first) == 16
