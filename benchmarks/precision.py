"""What each precision loses against float32, on real weights: python -m benchmarks.precision

The float32 model answers a few prompts greedily. Every variant then reads those answers, and its next-token
distributions are compared with float32's at each position of them.

With --tiles, it counts the words that SmolVLM reads from a page at each image budget.
"""

import argparse
import dataclasses
import io
import random
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from engine import Chat, EngineConfig, Media, MediaOptions, Message, Options, Precision
from engine.core.batch import Row
from engine.loading.chat_model import ChatModel, load_chat_model
from engine.loading.decoder_probe import DecoderProbe
from engine.loading.probes import distance
from engine.models.registry import open_family
from engine.runner.dummy_run import DummyRun
from engine.runtime.devices.cpu import CPU
from engine.sampling.sampler import Logits
from engine.text.prompt import TokenizedPrompt

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"]
VARIANTS: Sequence[tuple[Precision, bool, bool]] = [
    ("fp16", False, False),
    ("q8f16", False, False),
    ("q8f16", False, True),
    *((name, int8, False) for name in ("quantized", "q4", "q4f16") for int8 in (False, True)),
]
"""A precision, whether with int8 activations, and whether with no zero points, as on CUDA."""
PHOTOS = Path(__file__).parents[1] / "tests" / "models" / "photos"
QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Write a short story about a lighthouse keeper.",
    "Give me a recipe for pancakes.",
    "What caused the fall of the Roman Empire?",
    "A train covers 180 km in 2 hours. Work out its speed, step by step.",
]
REPLY_TOKENS = 128
TYPE = (48, 24, 14)
WORDS = "anchor basket candle desert engine forest garden hammer island jacket kitten ladder magnet needle orange"

Features = list[tuple[int, NDArray[np.float32]]]


def prompts(model: ChatModel) -> list[TokenizedPrompt]:
    contents: list[tuple[str | Media, ...]] = [(question,) for question in QUESTIONS]
    if "image" in model.info.modalities:
        ask = "Describe this photo in detail."
        contents = [(Media("image", path.read_bytes()), ask) for path in sorted(PHOTOS.glob("*.jpg"))]
    one_tile = MediaOptions(image_tokens=64)
    return [model.input_processor.process(Chat((Message("user", content),)), one_tile) for content in contents]


def read(model: ChatModel, prompt: TokenizedPrompt, reply: list[int]) -> Logits:
    """The logits after the prompt and after each token of the reply."""
    dummy_run, features = DummyRun(model.runner), encode(prompt)
    return dummy_run.run([Row(dummy_run.table(), 0, prompt.ids + reply, len(reply) + 1, features)])


def answer(model: ChatModel, prompt: TokenizedPrompt, features: Features, most: int = REPLY_TOKENS - 1) -> list[int]:
    reply, dummy_run = list[int](), DummyRun(model.runner)
    row = Row(dummy_run.table(), 0, prompt.ids, 1, features)
    while (
        len(reply) < most and (token := int(dummy_run.run([row]).argmax())) not in model.input_processor.format.stop_ids
    ):
        reply.append(token)
        row = Row(row.table, row.end, [token], 1)
    return reply


def encode(prompt: TokenizedPrompt) -> Features:
    return [(placeholder.start, placeholder.item.encode()) for placeholder in prompt.placeholders]


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def measure(base: Options) -> None:
    replies: list[list[int]] = []

    def run(precision: Precision, int8: bool, symmetric: bool = False) -> tuple[Logits, Logits]:
        """Log-probabilities along the replies, and the logits of the start-up check's probe."""
        config = base.config.model_copy(update={"int8_activations": int8, "prefill_chunk_size": 512})
        options = dataclasses.replace(base, precision=precision, config=config)
        model, family = load_chat_model(options), open_family(options)
        if not replies:
            replies.extend(answer(model, prompt, encode(prompt)) for prompt in prompts(model))
        best, embedder = (family.candidates(name, CPU)[0] for name in ("decoder", "embed_tokens"))
        target = dataclasses.replace(best.target, symmetric=symmetric)
        decoder = family.decoder(dataclasses.replace(best, target=target))
        if symmetric:
            model.runner = decoder.runner(model.sessions | {"decoder": decoder.open(0)}, model.runner.cache.limits)
        logits = np.concatenate([read(model, *pair) for pair in zip(prompts(model), replies, strict=True)])
        probe = DecoderProbe.of(family, model.input_processor.tokenizer, family.build(embedder))
        return log_softmax(logits), probe.run(decoder, 0)

    expected, exact = run("fp32", False)
    probes = {"fp32": exact}
    print(f"\n{base.model}, {len(expected)} positions\n")
    print("| Precision | int8 activations | Mean KL | Same top token | Distance from fp32 | Distance from exact |")
    print("|---|---|---|---|---|---|")
    for precision, int8, symmetric in VARIANTS:
        got, probed = run(precision, int8, symmetric)
        divergence = (np.exp(expected) * (expected - got)).sum(axis=1).mean()
        same = (expected.argmax(axis=1) == got.argmax(axis=1)).mean()
        unrounded = probes.setdefault(precision, probed)  # The variant without int8 comes first.
        own = f"{distance(probed, unrounded):.3f}" if int8 else ""
        cells = [
            f"{precision}, no zero points" if symmetric else precision,
            "yes" if int8 else "no",
            f"{divergence:.2g}",
            f"{same:.1%}",
            f"{distance(probed, exact):.3f}",
        ]
        print(f"| {' | '.join(cells)} | {own} |", flush=True)


def page(words: list[str], height: int) -> bytes:
    """Lines of four words, in type of this many pixels, on a page of 1600 by 1200."""
    image, file = Image.new("RGB", (1600, 1200), "white"), io.BytesIO()
    text = "\n".join(" ".join(words[at : at + 4]) for at in range(0, len(words), 4))
    ImageDraw.Draw(image).text((100, 100), text, "black", ImageFont.load_default(height), spacing=height // 2)
    image.save(file, "PNG")
    return file.getvalue()


def measure_tiles(options: Options) -> None:
    print("| Budget | Prompt tokens | Encoder seconds of CPU | " + " | ".join(f"{height} px" for height in TYPE) + " |")
    print("|---" * (3 + len(TYPE)) + "|")
    model = load_chat_model(options)
    for budget in (64, 320, 1088):
        scores, seconds = [], []
        for height in TYPE:
            words = random.Random(height).sample(WORDS.split(), 12)
            chat = Chat((Message("user", (Media("image", page(words, height)), "What does the text say?")),))
            prompt, start = model.input_processor.process(chat, MediaOptions(image_tokens=budget)), time.process_time()
            features = encode(prompt)
            seconds.append(time.process_time() - start)
            text = model.input_processor.tokenizer.decode(answer(model, prompt, features, 40)).lower()
            scores.append(f"{sum(word in text for word in words)} of {len(words)}")
        print(f"| {budget} | {len(prompt.ids)} | {min(seconds):.1f} | {' | '.join(scores)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--cache-dir", type=Path, default=Options().cache_dir)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--kernels", default="auto", help="as in engine_config.json")
    parser.add_argument("--tiles", action="store_true", help="measure SmolVLM's image budgets instead")
    arguments = parser.parse_args()
    config = EngineConfig(text="cpu", image="cpu", threads=arguments.threads, kernels=arguments.kernels)
    if arguments.tiles:
        measure_tiles(Options(model=MODELS[1], cache_dir=arguments.cache_dir, config=config))
        return
    for model in arguments.models:
        measure(Options(model=model, cache_dir=arguments.cache_dir, config=config))


if __name__ == "__main__":
    main()
