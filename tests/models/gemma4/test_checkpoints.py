"""Gemma 4 from safetensors, and adapters, against what transformers and PEFT computed."""

import base64
import io
import json
import os
import shutil

import av
import numpy as np
import pytest
from fastapi.testclient import TestClient
from safetensors.numpy import load_file, save_file

from app import create_app
from app.settings import Settings
from engine import Media, MediaOptions, RawPrompt, StartupError
from engine.loading.chat_model import load_chat_model
from engine.loading.probes import distance
from engine.models.registry import open_family
from tests.models.cases import ADAPTERS, CHATS, GEMMA4_PICTURES, GEMMA4_PROMPTS, RECORDED, frames, picture, sounds
from tests.models.driving import changed, chat, engine_on, gemma4_folder, options, png, recorded, tail_logits
from tests.support.loading import worst_logprob_error
from tests.support.paths import POCKET

pytestmark = pytest.mark.slow


def film():
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream = container.add_stream("png", rate=1, width=480, height=336, pix_fmt="rgb24")
        for frame in frames():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        container.mux(stream.encode())
    return file.getvalue()


MEDIA = {
    "text": list,
    "image": lambda: [Media("image", png(picture(*size))) for size in GEMMA4_PICTURES],
    "audio": lambda: [Media("audio", sound) for sound in sounds()],
    "video": lambda: [Media("video", film())],
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    return {path.name: gemma4_folder(path.name, root) for path in RECORDED.glob("gemma4-*") if path.is_dir()}


def compared(name, cache_dir, folder, **more):
    """Our logits and the recorded ones, for each case that was recorded."""
    expected = recorded(name)
    cases = [key.removesuffix(".ids") for key in expected if key.endswith(".ids")]
    switches = {"vision": any(case.startswith("image") for case in cases), "audio": "audio" in cases}
    model = load_chat_model(options(folder, cache_dir, {"prefill_chunk_size": 64}, **switches | more))
    for case in cases:
        raw = model.info.architecture.startswith("gemma4")
        given = RawPrompt(GEMMA4_PROMPTS[case], tuple(MEDIA[case]())) if raw else chat(CHATS[case])
        prompt = model.input_processor.process(given, MediaOptions(image_tokens=70 if raw else None))
        assert prompt.ids == expected[f"{case}.ids"].tolist(), case
        yield tail_logits(model, prompt), expected[f"{case}.logits"]


@pytest.mark.parametrize("name", ["gemma4-e2b", "gemma4-e4b", "gemma4-text"])
def test_every_modality_at_fp32(name, folders, cache_dir):
    for ours, expected in compared(name, cache_dir, folders[name]):
        np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_lower_precisions_stay_near(precision, folders, cache_dir):
    gaps = [distance(*pair) for pair in compared("gemma4-e2b", cache_dir, folders["gemma4-e2b"], precision=precision)]
    assert len(gaps) == 4 and max(gaps) < 0.15


@pytest.mark.parametrize(
    ("name", "base"),
    [*((name, base) for name, (base, _) in ADAPTERS.items()), ("gemma3", "gemma3-older")],
)
def test_an_adapter_gives_pefts_logits(name, base, folders, cache_dir):
    adapter = str(RECORDED / f"adapter-{name}")
    for ours, expected in compared(f"adapter-{name}", cache_dir, folders.get(base, RECORDED / base), adapter=adapter):
        np.testing.assert_allclose(ours, expected, atol=1e-3)
    case = ADAPTERS[name][1][-1]
    assert np.abs(expected - recorded(base)[f"{case}.logits"]).max() > 0.05


def test_the_pocket_checkpoint_is_served_like_its_export(tmp_path, cache_dir, reference):
    folder = shutil.copytree(POCKET / "model", tmp_path / "pocket", ignore=shutil.ignore_patterns("onnx"))
    shutil.copy(POCKET / "model.safetensors", folder)
    with engine_on(folder, cache_dir) as engine:
        assert worst_logprob_error(engine, reference) < 1e-3
    with (
        engine_on(folder, cache_dir, precision="auto", audio=False) as engine,
        TestClient(create_app(Settings(), engine), base_url="http://127.0.0.1") as client,
    ):
        assert {name: place.precision for name, place in engine.info.components.items()} == {
            "embed_tokens": "fp32",
            "decoder": "quantized",
            "vision_encoder": "quantized",
        }

        def ask(**body):
            return client.post("/v1/chat/completions", json=body | {"temperature": 0})

        image = "data:image/png;base64," + base64.b64encode((POCKET / "media" / "red-top.png").read_bytes()).decode()
        parts = [
            {"type": "image_url", "image_url": {"url": image}},
            {"type": "text", "text": "Where is the black band?"},
        ]
        reply = ask(messages=[{"role": "user", "content": parts}], enable_thinking=True).json()["choices"][0]["message"]
        assert (reply["content"], reply["reasoning_content"].strip()) == ("top", "Look.")
        case = reference["two calls"]
        calls = ask(messages=case["messages"], tools=case["tools"]).json()["choices"][0]["message"]["tool_calls"]
        assert len(calls) == 2
        refused = ask(messages=case["messages"], lora=[{"id": 0, "scale": 1}])
        assert refused.status_code == 400 and "GEMMA_ADAPTER" in refused.text


def copy_of(name, folder, weights=lambda tensors: tensors, **settings):
    copy = changed(f"adapter-{name}", folder, "adapter_config.json", **settings)
    save_file(weights(load_file(copy / "adapter_model.safetensors")), copy / "adapter_model.safetensors")
    return copy


def test_an_adapter_as_the_model_brings_its_base_and_its_content_decides_the_cache(tmp_path):
    adapter = copy_of("tokens", tmp_path, base_model_name_or_path=str(RECORDED / "llama-tied"))
    ((ours, expected),) = compared("adapter-tokens", tmp_path / "cache", adapter)
    np.testing.assert_allclose(ours, expected, atol=1e-3)
    file = adapter / "adapter_model.safetensors"
    before = file.stat()
    save_file({key: tensor * ("lora_B" not in key) for key, tensor in load_file(file).items()}, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    ((ours, expected),) = compared("adapter-tokens", tmp_path / "cache", adapter)
    assert file.stat().st_size == before.st_size and np.abs(ours - expected).max() > 0.01


def test_an_adapter_from_a_run_that_diverged_is_named_as_the_cause(tmp_path, folders):
    adapter = copy_of("text-only", tmp_path, lambda tensors: {key: x * np.nan for key, x in tensors.items()})
    with pytest.raises(StartupError, match=r"The adapter's \S+ holds numbers that are not finite.*earlier checkpoint"):
        load_chat_model(options(folders["gemma4-e2b"], tmp_path, adapter=str(adapter)))


def test_a_text_adapter_fits_the_whole_model_and_keys_of_dead_weights_are_passed_over(tmp_path, folders):
    key = "base_model.model.model.layers.5.self_attn.v_proj.lora_A.weight"
    adapter = copy_of("text-only", tmp_path, lambda tensors: tensors | {key: np.ones((2, 32), np.float32)})
    plain, adapted = (
        open_family(options(folders["gemma4-e2b"], tmp_path, adapter=path)).checkpoint for path in (None, str(adapter))
    )
    changed = {name.split(".")[-2] for name in plain if not np.array_equal(plain.read(name), adapted.read(name))}
    assert changed == {"q_proj", "v_proj", "embed_tokens"}


@pytest.mark.parametrize("adapter", [None, str(RECORDED / "adapter-text-only")], ids=["plain", "adapted"])
def test_a_stored_head_is_used_though_the_config_ties_it(tmp_path, adapter):
    folder = gemma4_folder("gemma4-text", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]}, folder / "model.safetensors")
    ((ours, expected),) = compared("adapter-text-only" if adapter else "gemma4-text", tmp_path, folder, adapter=adapter)
    np.testing.assert_allclose(ours, -expected, atol=1e-3)


def renamed(old, new):
    return lambda tensors: {key.replace(old, new): tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"peft_type": "IA3"}, "IA3.*Merge"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa.*Merge"),
        ({"alora_invocation_tokens": [1, 2]}, "alora_invocation_tokens"),
        ({"weights": renamed("layers.1.", "layers.9.")}, r"layers\.9\..* fits no weight.*recorded/llama-tied"),
        ({"weights": renamed("lora_B.weight", "lora_b")}, "fits no weight"),
        ({"weights": renamed("k_proj", "q_proj")}, "does not fit"),
        ({"weights": lambda tensors: {k: v for k, v in tensors.items() if "lora_B" not in k}}, "without its matching"),
        ({"trainable_token_indices": [3, 80, 9000]}, "added tokens"),
    ],
)
def test_an_adapter_that_is_no_plain_sum_is_refused(change, complaint, tmp_path):
    with pytest.raises(StartupError, match=complaint):
        engine_on(RECORDED / "llama-tied", tmp_path, adapter=str(copy_of("tokens", tmp_path, **change)))


def test_a_slip_in_an_edited_adapter_config_is_located_and_the_only_copy_is_not_to_be_deleted(tmp_path):
    adapter = copy_of("tokens", tmp_path)
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA",\n"r": 2,}')
    with pytest.raises(StartupError, match=r"adapter_config\.json is .*not valid JSON: .*line 2 .*Correct it"):
        engine_on(RECORDED / "llama-tied", tmp_path, adapter=str(adapter))


def test_so_are_a_pickle_an_export_and_a_quantized_base(tmp_path):
    base = changed("llama-tied", tmp_path, quantization_config={"quant_method": "bitsandbytes"})
    adapter = copy_of("tokens", tmp_path, base_model_name_or_path=str(base))
    with pytest.raises(StartupError, match=r"quantized already.*Options\.adapter"):
        engine_on(adapter, tmp_path)
    with pytest.raises(StartupError, match=r"ONNX export.*safetensors model"):
        engine_on(POCKET / "model", tmp_path, adapter=str(adapter))
    with pytest.raises(StartupError, match=r"adapter_config\.json.*Options\.adapter"):
        engine_on(RECORDED / "llama-tied", tmp_path, adapter=str(base))
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(StartupError, match=r"pickle.*safe_serialization"):
        engine_on(RECORDED / "llama-tied", tmp_path, adapter=str(adapter))


@pytest.mark.parametrize(
    ("outer", "text", "named"),
    [
        ({"model_type": "gemma4_unified"}, {"attention_k_eq_v": True}, "12B"),
        ({}, {"attention_k_eq_v": True, "enable_moe_block": True}, "26B-A4B"),
        ({}, {"attention_k_eq_v": True}, "31B"),
        ({"quantization_config": {"quant_method": "compressed-tensors"}}, {}, "compressed-tensors"),
        ({}, {"per_layer_config": {"01": {"head_dim": 16}, "03": {"head_dim": 32}}}, "per_layer_config"),
    ],
)
def test_other_sizes_and_formats_are_refused_before_their_weights_are_needed(outer, text, named, tmp_path):
    folder = gemma4_folder("gemma4-e2b", tmp_path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | outer | {"text_config": config["text_config"] | text}))
    (folder / "model.safetensors").unlink()
    with pytest.raises(StartupError, match=f"{named}.* not implemented"):
        engine_on(folder, tmp_path)


def test_gguf_is_refused_by_name(tmp_path):
    (tmp_path / "model.gguf").touch()
    for name in (tmp_path, tmp_path / "model.gguf"):
        with pytest.raises(StartupError, match="GGUF"):
            engine_on(name, tmp_path)
