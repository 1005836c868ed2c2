"""Makes two tiny Gemma 4 drafters, and records what transformers computes with them.

One is trained for the pocket model, which takes about a minute. The other has random weights and two KV heads.
Run it after record_gemma4.py, in the same environment: python -m tests.models.record_drafters
"""

import json
import shutil
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer
from torch.nn.functional import cross_entropy

from tests.models.cases import RECORDED
from tests.support.paths import POCKET

CENTROIDS, UNROLLED, TRAINING_STEPS, DRAFTS = 32, 3, 400, 4
QUESTIONS = [f"What is {a} plus {b}?" for a, b in ((0, 1), (2, 2), (5, 3), (6, 7), (9, 9))]
QUESTIONS += ["My name is Ada.", "Describe the sea.", "Tell me a story."]
ENDS = {1, 50, 106}


def new_drafter(target, hidden_size):
    """Gains start as 1 and the ordering as zeros, which would hide a missing gain or a misread table."""
    text = target.config.get_text_config().to_dict()
    head_sizes = {layer.self_attn.layer_type: layer.self_attn.head_dim for layer in target.layers}
    kept = "vocab_size", "num_key_value_heads", "sliding_window", "max_position_embeddings", "rope_parameters"
    own = {name: text[name] for name in kept} | {
        "model_type": "gemma4_text",
        "head_dim": head_sizes["sliding_attention"],
        "global_head_dim": head_sizes["full_attention"],
        "hidden_size": hidden_size,
        "intermediate_size": 2 * hidden_size,
        "num_attention_heads": 2 * text["num_key_value_heads"],
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
    }
    head = {"use_ordered_embeddings": True, "num_centroids": CENTROIDS, "centroid_intermediate_top_k": 4}
    config = hf.Gemma4AssistantConfig(text_config=own, backbone_hidden_size=text["hidden_size"], **head)
    drafter = hf.Gemma4AssistantForCausalLM(config)
    drafter.masked_embedding.token_ordering.copy_(torch.randperm(text["vocab_size"]))
    for name, tensor in drafter.state_dict().items():
        if tensor.ndim == 2:
            tensor.normal_(0, tensor.shape[1] ** -0.5)
        elif tensor.is_floating_point():
            tensor.uniform_(0.6, 1.4).mul_(0.3 if "q_norm" in name else 1)
    return drafter


@torch.no_grad()
def run_target(target, ids):
    result = target(input_ids=ids, use_cache=False, return_shared_kv_states=True)
    return result.last_hidden_state, result.shared_kv_states


def conversations(model):
    """Each prompt's length, and its ids with the greedy reply."""
    cases = json.loads((POCKET / "reference.json").read_text(encoding="utf-8")).values()
    texts = [case for case in cases if not any(isinstance(m.get("content"), list) for m in case["messages"])]
    found = [(len(case["prompt_ids"]), case["prompt_ids"] + case["reply_ids"]) for case in texts]
    tokenizer = Tokenizer.from_file(str(POCKET / "model" / "tokenizer.json"))
    for question in QUESTIONS:
        ids = tokenizer.encode(f"<bos><|turn>user\n{question}<turn|>\n<|turn>model\n").ids
        length = len(ids)
        while ids[-1] not in ENDS:
            ids.append(int(model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax()))
        found.append((length, ids))
    return found


def train(drafter, target, found):
    """The conversations lie end to end. Each token of a reply is a query that sees what a round would see."""
    states = [run_target(target, torch.tensor([ids])) for _, ids in found]
    caches = {
        kind: [torch.cat([shared[kind][part] for _, shared in states], dim=2) for part in range(2)]
        for kind in states[0][1]
    }
    places = torch.tensor([(n, at) for n, (_, ids) in enumerate(found) for at in range(len(ids))])
    rounds = [(n, at) for n, (length, ids) in enumerate(found) for at in range(length, len(ids) - 1)]
    asked = torch.tensor(rounds)
    behind = asked[:, 1:] - places[:, 1]
    sees = (asked[:, :1] == places[:, 0]) & (behind > 0)
    seen = {"full_attention": sees, "sliding_attention": sees & (behind <= target.config.sliding_window)}
    masks = {kind: torch.where(each, 0, -torch.inf)[None, None] for kind, each in seen.items()}
    first = torch.stack([states[n][0][0, at - 1] for n, at in rounds])[None]
    tokens = torch.tensor([(found[n][1] + [-100] * UNROLLED)[at : at + UNROLLED + 1] for n, at in rounds]).T
    cluster_of = drafter.masked_embedding.token_ordering.argsort() // (drafter.vocab_size // CENTROIDS)

    optimizer = torch.optim.AdamW(drafter.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=TRAINING_STEPS)
    for step in range(TRAINING_STEPS):
        state, loss = first, 0
        for given, wanted in pairwise(tokens):
            x = drafter.pre_projection(torch.cat([target.embed_tokens(given.clamp(0))[None], state], dim=-1))
            inputs = {"attention_mask": masks, "position_ids": asked[None, :, 1], "shared_kv_states": caches}
            z = drafter.model(inputs_embeds=x, use_cache=False, **inputs).last_hidden_state
            state, clusters = drafter.post_projection(z), torch.where(wanted < 0, wanted, cluster_of[wanted])
            loss += cross_entropy(drafter.lm_head(z[0]), wanted)
            loss += cross_entropy(drafter.masked_embedding.centroids(z[0]), clusters)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1)
        optimizer.step()
        schedule.step()
        if step % 50 == 0:
            print(step, loss.item(), flush=True)


@torch.no_grad()
def record(name, folder, drafter, target, ids):
    """It is saved in bfloat16, as Google's are. A round at length n drafts what follows ids[n]."""
    drafter.to(torch.bfloat16).save_pretrained(folder)
    (folder / "generation_config.json").unlink(missing_ok=True)
    drafter = hf.Gemma4AssistantForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    window = target.config.sliding_window
    lengths, logits = [7, window, window + 3, 2 * window + 9], []
    for n in lengths:
        hidden, caches = run_target(target, torch.tensor([ids[:n]]))
        caches = dict(caches) | {"sliding_attention": [x[:, :, -window:] for x in caches["sliding_attention"]]}
        token, state = torch.tensor([[ids[n]]]), hidden[:, -1:]
        for _ in range(DRAFTS):
            x = torch.cat([target.embed_tokens(token), state], dim=-1)
            result = drafter(inputs_embeds=x, position_ids=torch.tensor([[n]]), shared_kv_states=caches)
            token, state = result.logits.argmax(-1), result.last_hidden_state
            logits.append(result.logits[0, 0].numpy())
    logits = np.reshape(logits, (len(lengths), DRAFTS, -1))
    np.savez_compressed(RECORDED / f"{name}.npz", ids=ids, lengths=lengths, logits=logits)


def load(folder):
    return hf.Gemma4ForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval().requires_grad_(False)


def main():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for file in (POCKET / "model" / "config.json", POCKET / "model.safetensors"):
            shutil.copy(file, folder)
        pocket = load(Path(folder))
    target, found = pocket.model.language_model, conversations(pocket)
    train(drafter := new_drafter(target, 32), target, found)
    counting = max(found, key=lambda each: len(each[1]) - each[0])[1]
    record("pocket-drafter", POCKET / "drafter", drafter, target, counting)

    target = load(RECORDED / "gemma4-e4b").model.language_model
    ids = torch.randint(200, 1000, (64,)).tolist()
    record("gemma4-e4b-drafter", RECORDED / "gemma4-e4b-drafter", new_drafter(target, 16), target, ids)


if __name__ == "__main__":
    main()
