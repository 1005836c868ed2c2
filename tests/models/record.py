"""Makes the tiny random checkpoints in `recorded/`, and records what transformers computes from them and from SmolVLM.

Run it from the repository's root, in an environment with torch, transformers, pillow and onnxruntime-genai:

    python -m tests.models.record
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile

import numpy as np
import tokenizers
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.models.cases import CHATS, RECORDED, SIZES, SMOLVLM_CHAT, TAIL, picture, sample
from tests.support.paths import SMOLVLM

GEMMA_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}{{ '\\n' }}"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text | trim }}{% endfor %}{% endif %}"
    "<end_of_turn>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<start_of_turn>model{{ '\\n' }}{% endif %}"
)
IMAGE_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
VOCABULARY = 272
QUIET = {"ORT_DISABLE_TELEMETRY": "1"}
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 1024,
}
GEMMA_TEXT = TEXT | {"sliding_window": 24, "sliding_window_pattern": 2, "query_pre_attn_scalar": 12}
LINEAR = {"rope_type": "linear", "factor": 8.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}


def tokenizer():
    """Bytes and one merge, which joins the blank lines around an image to the prompt's own line breaks."""
    controls = ["<pad>", "<eos>", "<bos>", "<start_of_turn>", "<end_of_turn>", *IMAGE_TOKENS.values()]
    names = [*controls, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: id for id, name in enumerate(names)}, [("Ċ", "Ċ")]))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(controls)
    named = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "extra_special_tokens": IMAGE_TOKENS}
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=GEMMA_TEMPLATE, **named)


def randomized(model):
    """Every weight matters, gains and biases too, and is exact in bfloat16."""
    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn_like(weight)
            weight.copy_((weight + 0.3 * noise if weight.ndim == 1 else noise * weight[0].numel() ** -0.5).bfloat16())
    return model.eval()


def save(name, model, processor, **options):
    """Returns the model as transformers reads it back, in float32."""
    randomized(model).bfloat16().save_pretrained(RECORDED / name, **options)
    processor.save_pretrained(RECORDED / name)
    return reread(type(model), RECORDED / name)


def reread(kind, folder):
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def run(model, processor, chat, **options):
    def part(item):
        return {"type": "text", "text": item} if isinstance(item, str) else {"type": "image"}

    messages = [{"role": role, "content": [part(item) for item in items]} for role, items in chat]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if images := [picture(*item) for _, items in chat for item in items if not isinstance(item, str)]:
        options["images"] = [images]
    inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **options)
    result = {"ids": inputs["input_ids"][0].numpy().astype(np.int32)}
    if images:
        result["pixels"] = sample(inputs["pixel_values"].numpy())
    if model:
        with torch.no_grad():
            logits = model(**inputs).logits[0, -TAIL:]
        result["logits"] = logits[:, :: 1 + logits.shape[1] // 1000].numpy()
    return result


def record(name, **cases):
    flat = {f"{case}.{key}": value for case, values in cases.items() for key, value in values.items()}
    np.savez_compressed(RECORDED / f"{name}.npz", **flat)


def llamas():
    config = hf.LlamaConfig(**TEXT, tie_word_embeddings=True)
    record(
        "llama-tied", text=run(save("llama-tied", hf.LlamaForCausalLM(config), tokenizer()), tokenizer(), CHATS["text"])
    )
    config = hf.LlamaConfig(**TEXT, tie_word_embeddings=False, rope_parameters=LLAMA3 | {"rope_theta": 5e4})
    model = save("llama-sharded", hf.LlamaForCausalLM(config), tokenizer(), max_shard_size="50KB")
    record("llama-sharded", text=run(model, tokenizer(), CHATS["text"]))


def genai():
    """The tied Llama, exported by onnxruntime-genai's own builder."""
    with tempfile.TemporaryDirectory() as cache:
        folders = ["-i", RECORDED / "llama-tied", "-o", RECORDED / "genai", "-c", cache]
        builder = [sys.executable, "-m", "onnxruntime_genai.models.builder"]
        subprocess.run([*builder, *folders, "-p", "fp32", "-e", "cpu"], check=True, env=os.environ | QUIET)


def gemmas():
    # As in the 1B model, the tokenizer knows ids that the text model does not.
    config = hf.Gemma3TextConfig(**GEMMA_TEXT | {"vocab_size": 264, "num_key_value_heads": 1})
    model = save("gemma3-text", hf.Gemma3ForCausalLM(config), tokenizer())
    record("gemma3-text", text=run(model, tokenizer(), CHATS["text"]))

    vision = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    sparse = {
        "text_config": GEMMA_TEXT | {"model_type": "gemma3_text", "rope_scaling": LINEAR},
        "vision_config": vision | {"image_size": 48, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 36,
        "boi_token_index": 5,
        "eoi_token_index": 6,
        "image_token_index": 7,
        "eos_token_id": [1, 4],
    }
    images = hf.Gemma3ImageProcessorPil(size={"height": 48, "width": 48})
    processor = hf.Gemma3Processor(images, tokenizer(), GEMMA_TEMPLATE, image_seq_length=36)
    model = hf.Gemma3ForConditionalGeneration(hf.Gemma3Config(**json.loads(json.dumps(sparse))))
    model = save("gemma3", model, processor, save_original_format=False)
    record("gemma3", **{case: run(model, processor, chat) for case, chat in CHATS.items()})

    # The same model as the hub's files have it: older tensor names, and a config.json that leaves the defaults out.
    older = shutil.copytree(RECORDED / "gemma3", RECORDED / "gemma3-older")
    renamed = {
        name.replace("model.language_model.", "language_model.model.")
        .replace("model.vision_tower.", "vision_tower.vision_model.")
        .removeprefix("model."): weight.bfloat16()
        for name, weight in model.state_dict().items()
        if name != "lm_head.weight"
    }
    save_file(renamed, older / "model.safetensors", {"format": "pt"})
    (older / "config.json").write_text(json.dumps({"model_type": "gemma3", **sparse}, indent=2))
    (older / "processor_config.json").write_text(json.dumps({"image_seq_length": 36}))
    images.save_pretrained(older)
    model = reread(type(model), older)
    record("gemma3-older", **{case: run(model, processor, chat) for case, chat in CHATS.items()})


def smolvlm():
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    model = reread(hf.Idefics3ForConditionalGeneration, SMOLVLM)
    cases = {
        f"{width}x{height}-{budget}": run(
            None, processor, [("user", [(width, height), "Hi."])], size={"longest_edge": edge}
        )
        for width, height, budget, edge in SIZES
    }
    cases["images"] = run(model, processor, SMOLVLM_CHAT, size={"longest_edge": 512})
    record("smolvlm", text=run(model, processor, CHATS["text"]), **cases)


if __name__ == "__main__":
    shutil.rmtree(RECORDED, ignore_errors=True)
    llamas()
    genai()
    gemmas()
    smolvlm()
