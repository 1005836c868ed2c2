"""Adds tiny random Gemma 4 checkpoints and PEFT adapters to `recorded/`, with what transformers and PEFT compute.

Run it after record.py, in the same environment with peft and torchvision added: python -m tests.models.record_gemma4
"""

import json
import shutil

import numpy as np
import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.models.cases import ADAPTERS, CHATS, GEMMA4_PICTURES, GEMMA4_PROMPTS, RECORDED, TAIL, frames, picture, sounds
from tests.models.record import randomized, record, reread, run
from tests.support.paths import POCKET

BASE = json.loads((POCKET / "model" / "config.json").read_text())
SMALL = {"hidden_size": 32, "intermediate_size": 40, "hidden_size_per_layer_input": 16, "sliding_window": 16}
E2B = BASE["text_config"] | SMALL | {"head_dim": 8, "global_head_dim": 16}
E4B = E2B | {"num_key_value_heads": 2, "use_double_wide_mlp": False, "num_kv_shared_layers": 3, "num_hidden_layers": 7}
E4B["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"] * 2 + ["full_attention"]
VISION = BASE["vision_config"] | {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
VISION |= {"head_dim": 16, "global_head_dim": 16, "position_embedding_size": 64}
AUDIO = BASE["audio_config"] | {"num_hidden_layers": 2, "output_proj_dims": 24, "attention_logit_cap": 3.0}


def processor():
    def added(**names):
        return {f"{name}_token": token for name, token in names.items()}

    tokens = added(image="<|image|>", boi="<|image>", eoi="<image|>", audio="<|audio|>", boa="<|audio>", eoa="<audio|>")
    path = str(POCKET / "model" / "tokenizer.json")
    return hf.Gemma4Processor(
        feature_extractor=hf.Gemma4AudioFeatureExtractor(),
        image_processor=hf.Gemma4ImageProcessorPil(max_soft_tokens=70),
        video_processor=hf.Gemma4VideoProcessor(do_sample_frames=False),
        tokenizer=hf.PreTrainedTokenizerFast(tokenizer_file=path, pad_token="<pad>", extra_special_tokens=tokens),
    )


def answers(model, cases):
    media = {
        "text": {},
        "image": {"images": [[picture(*size) for size in GEMMA4_PICTURES]]},
        "audio": {"audio": sounds()},
        "video": {
            "videos": [np.stack(frames())],
            "video_metadata": [{"total_num_frames": 2, "fps": 1, "frames_indices": [0, 1]}],
        },
    }
    found = {}
    for case in cases:
        inputs = processor()(text=[GEMMA4_PROMPTS[case]], add_special_tokens=False, return_tensors="pt", **media[case])
        with torch.no_grad():
            logits = model(**({"input_ids": inputs["input_ids"]} if case == "text" else inputs)).logits
        found[case] = {"ids": inputs["input_ids"][0].numpy().astype(np.int32), "logits": logits[0, -TAIL:, ::2].numpy()}
    return found


def save(name, model, cases, dtype=torch.bfloat16, **options):
    """Clips cut about a third of the values. In the first layers, q, k and v share their input bounds."""
    randomized(model)
    for key, buffer in model.named_buffers():
        if key.endswith(("_min", "_max")):
            size = 1.0 if ".0.self_attn" in key and "input" in key else 0.7 + 0.6 * torch.rand(()).item()
            buffer.fill_(size if key.endswith("max") else -size)
        elif key.endswith("layer_scalar"):
            buffer.uniform_(0.4, 1.2)
    for key, gain in model.named_parameters():
        if key.endswith("q_norm.weight"):  # Attention has no scale, and a hard one would magnify every rounding.
            gain.data *= 0.25
    model.to(dtype).save_pretrained(RECORDED / name, **options)
    record(name, **answers(reread(type(model), RECORDED / name), cases))


def whole(text, vision, audio):
    config = BASE | {"text_config": text, "vision_config": vision, "audio_config": audio}
    return hf.Gemma4ForConditionalGeneration(hf.Gemma4Config(**json.loads(json.dumps(config))))


def checkpoints():
    save("gemma4-e2b", whole(E2B, VISION, AUDIO), GEMMA4_PROMPTS)
    # As Google's files are: their spelling of the config, and dead weights in the layers that share a cache.
    folder = RECORDED / "gemma4-e2b"
    config = BASE | {"text_config": E2B, "vision_config": VISION, "audio_config": AUDIO}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    weights = load_file(folder / "model.safetensors")
    dead = {f"model.language_model.layers.4.self_attn.{x}_proj.weight": torch.ones(8, 32).bfloat16() for x in "kv"}
    save_file({key: weight.clone() for key, weight in weights.items()} | dead, folder / "model.safetensors")
    model = whole(E4B, VISION | {"use_clipped_linears": False}, None)
    save("gemma4-e4b", model, ["text", "image"], torch.float16, max_shard_size="300KB")
    save("gemma4-text", hf.Gemma4ForCausalLM(hf.Gemma4TextConfig(**json.loads(json.dumps(E2B)))), ["text"])


def adapters():
    seven = "(q|k|v|o|gate|up|down)_proj"
    settings = {
        "lora": {
            "target_modules": rf".*({seven}|ffw_layer_1|linear_start)\.linear|.*language_model.*{seven}"
            r"|.*(per_layer_\w*projection|embedding_projection|input_proj|relative_k_proj|layer1\.conv)",
            "rank_pattern": {"down_proj": 1, r"layers\.1\..*q_proj": 3},
            "alpha_pattern": {"v_proj": 7, r"layers\.[02]\.mlp\.up_proj": 1},
        },
        "dora": {
            "target_modules": r".*language_model.*(q|down)_proj|.*vision_tower.*k_proj\.linear",
            "use_dora": True,
            "use_rslora": True,
            "modules_to_save": ["post_attention_layernorm", "embedding_projection"],
        },
        "text-only": {"target_modules": ["q_proj", "v_proj", "embed_tokens"]},
        "gemma3": {"target_modules": ["q_proj", "fc1", "gate_proj"]},
        "tables": {"target_modules": ["lm_head", "o_proj"], "modules_to_save": ["embed_tokens"]},
        "tokens": {"target_modules": ["k_proj"], "trainable_token_indices": [3, 80, 90]},
    }
    for name, (base, cases) in ADAPTERS.items():
        (kind,) = json.loads((RECORDED / base / "config.json").read_text())["architectures"]
        config = peft.LoraConfig(r=2, lora_alpha=3, **settings[name])
        model, folder = (
            peft.get_peft_model(reread(getattr(hf, kind), RECORDED / base), config),
            RECORDED / f"adapter-{name}",
        )
        torch.manual_seed(1)
        with torch.no_grad():
            for weight in (weight for weight in model.parameters() if weight.requires_grad):
                weight += 0.1 * torch.randn_like(weight)
        model.peft_config["default"].base_model_name_or_path = f"recorded/{base}"
        model.save_pretrained(folder, save_embedding_layers=name == "tables")
        (folder / "README.md").unlink()
        model = peft.PeftModel.from_pretrained(reread(getattr(hf, kind), RECORDED / base), folder).eval()
        if base.startswith("gemma4"):
            record(f"adapter-{name}", **answers(model, cases))
        else:
            reader = hf.AutoProcessor.from_pretrained(RECORDED / base, **{"backend": "pil"} if name == "gemma3" else {})
            record(f"adapter-{name}", **{case: run(model, reader, CHATS[case]) for case in cases})


if __name__ == "__main__":
    for old in (*RECORDED.glob("gemma4-*/"), *RECORDED.glob("adapter-*/")):
        shutil.rmtree(old, ignore_errors=True)
    checkpoints()
    adapters()
