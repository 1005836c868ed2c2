"""Makes the tiny random models in `recorded/`, and records what sentence-transformers gives for them and for real ones.

Run it from the repository's root, in an environment with sentence-transformers and onnx:

    python -m tests.pooling.record
"""

import json
import shutil
import tempfile

import numpy as np
import onnx
import tokenizers
import torch
import transformers as hf
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.pooling.cases import BESIDE_IT, EMBEDDERS, LONG_QUERY, QUERY, RECORDED, RERANKER, TEXTS

LENGTH = 48
PROMPTS = {"query": "query: ", "passage": "passage: "}
GEMMA_PROMPTS = {"query": "task: search result | query: ", "document": "title: none | text: "}
CONTROLS = {"cls_token": "[CLS]", "pad_token": "[PAD]", "sep_token": "[SEP]", "unk_token": "[UNK]"}
# Heads of 20 fill no whole tile of our kernels, and 40 inputs no whole block.
SIZES = {"hidden_size": 40, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 48}


def tokenizer(kind):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(unk_token="[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.WordLevelTrainer(special_tokens=list(CONTROLS.values()))
    backend.train_from_iterator([QUERY, *TEXTS, *PROMPTS.values(), *GEMMA_PROMPTS.values()], trainer)
    processor = tokenizers.processors.BertProcessing if kind == "bert" else tokenizers.processors.RobertaProcessing
    backend.post_processor = processor(("[SEP]", 2), ("[CLS]", 0))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (kind == "bert")]
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, model_max_length=LENGTH, model_input_names=names, **CONTROLS
    )


def write(folder, kind, architecture, **config):
    """Gains and biases are random too, so that one in the wrong place shows."""
    words = tokenizer(kind)
    sizes = SIZES | {"vocab_size": len(words), "max_position_embeddings": LENGTH + 2, "pad_token_id": 1}
    model = architecture(hf.AutoConfig.for_model(kind, **sizes, **config))
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def embedder(kind, architecture, *steps, prompts, **config):
    with tempfile.TemporaryDirectory() as folder:
        first = modules.Transformer(write(folder, kind, architecture, **config))
    return SentenceTransformer(modules=[first, *steps], prompts=prompts, device="cpu").eval()


def export(module, forward, tokenizer, folder, inputs, outputs):
    """In the layout of the hub's exports, with nothing of sentence-transformers' beside it."""

    class Graph(torch.nn.Module):
        def forward(self, *given):
            return forward(dict(zip(inputs, given, strict=True)))

    graph, example = Graph(), tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
    for name, child in module.named_children():  # So that the weights keep their names.
        graph.add_module(name, child)
    (folder / "onnx").mkdir(parents=True)
    tokenizer.save_pretrained(folder)
    path, axes = folder / "onnx" / "model.onnx", {name: {0: "batch", 1: "length"} for name in inputs}
    given = tuple(example[name] for name in inputs)
    torch.onnx.export(
        graph.eval(), given, path, input_names=inputs, output_names=outputs, dynamic_axes=axes, dynamo=False
    )
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="model.onnx_data", size_threshold=256)


def vectors(name, model):
    return {name: model.encode(TEXTS), f"{name}:query": model.encode_query([QUERY])}


def logits(name, model):
    def predict(pairs):
        return model.predict(pairs, activation_fn=torch.nn.Identity())

    long = [(LONG_QUERY, text) for text in BESIDE_IT]
    return {name: predict([(QUERY, text) for text in TEXTS]), f"{name}:long": predict(long)}


def tiny_embedders():
    bert = embedder("bert", hf.BertModel, modules.Pooling(40), modules.Normalize(), prompts=PROMPTS)
    every_mode = modules.Pooling(40, modules.Pooling.POOLING_MODES, include_prompt=False)
    roberta = embedder("roberta", hf.RobertaModel, every_mode, modules.Dense(240, 24), prompts=PROMPTS)
    for name, model in {"bert": bert, "roberta": roberta}.items():
        model.save(str(RECORDED / name), create_model_card=False)
        yield vectors(name, model) | {f"{name}:document": model.encode(TEXTS, prompt_name="passage")}

    encoder, folder = bert[0].auto_model, RECORDED / "bert-export"
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    export(encoder, lambda feed: encoder(**feed)[0], bert.tokenizer, folder, inputs, ["last_hidden_state"])
    encoder.config.save_pretrained(folder)
    shutil.copytree(RECORDED / "bert" / "1_Pooling", folder / "1_Pooling")


def tiny_gemma():
    """EmbeddingGemma's steps and its export's interface, with `sentence_embedding` second and not normalized."""
    plain = {"bias": False, "activation_function": torch.nn.Identity()}
    steps = modules.Pooling(40), modules.Dense(40, 64, **plain), modules.Dense(64, 32, **plain), modules.Normalize()
    config = {"head_dim": 16, "num_key_value_heads": 1, "use_bidirectional_attention": True, "use_cache": False}
    model = embedder("gemma3_text", hf.Gemma3TextModel, *steps, prompts=GEMMA_PROMPTS, **config)
    encoder, folder = model[0].auto_model, RECORDED / "gemma-export"

    def forward(feed):
        bias = (feed["attention_mask"][:, None, None] - 1) * 1e9  # Its window is wider than any text here.
        states = encoder(feed["input_ids"], dict.fromkeys(encoder.config.layer_types, bias))[0]
        feed |= {"token_embeddings": states}
        return states, model[3](model[2](model[1](feed)))["sentence_embedding"]

    found = vectors("gemma", model) | {"gemma:document": model.encode_document(TEXTS)}
    export(
        model,
        forward,
        model.tokenizer,
        folder,
        ["input_ids", "attention_mask"],
        ["last_hidden_state", "sentence_embedding"],
    )
    encoder.config.save_pretrained(folder)
    return found


def main():
    torch.manual_seed(0)
    shutil.rmtree(RECORDED, ignore_errors=True)
    results = [*tiny_embedders(), tiny_gemma()]
    for kind, head in {
        "bert": hf.BertForSequenceClassification,
        "roberta": hf.RobertaForSequenceClassification,
    }.items():
        results.append(
            logits(f"{kind}-rerank", CrossEncoder(write(RECORDED / f"{kind}-rerank", kind, head, num_labels=1)))
        )
    results += [vectors(name, SentenceTransformer(model)) for name, model in EMBEDDERS.items()]
    results.append(logits("marco", CrossEncoder(RERANKER)))
    np.savez(RECORDED / "expected.npz", **{name: value for result in results for name, value in result.items()})
    for path in RECORDED.rglob("tokenizer.json"):
        path.write_text(json.dumps(json.loads(path.read_bytes())) + "\n")


if __name__ == "__main__":
    main()
