"""Loads a family's model and reads logits from it."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np

from engine import Chat, Engine, EngineConfig, Media, Message, Options, Request, Sampling
from engine.core.sequence import Job, Sequence
from engine.runner.dummy_run import DummyRun
from tests.models.cases import RECORDED, TAIL, picture
from tests.support.paths import POCKET


def options(model, cache_dir, config=None, **more):
    config = EngineConfig(**{"text": "cpu", "image": "cpu"} | (config or {}))
    return Options(str(model), cache_dir=cache_dir, config=config, **{"precision": "fp32"} | more)


def engine_on(model, cache_dir, config=None, **more):
    return Engine.load(options(model, cache_dir, config, **more))


def recorded(name):
    return np.load(RECORDED / f"{name}.npz")


def png(image):
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def chat(turns):
    def part(item):
        return Media("image", png(picture(*item))) if isinstance(item, tuple) else item

    return Chat(tuple(Message(role, tuple(map(part, items))) for role, items in turns))


def tail_logits(model, prompt):
    """The last positions' logits, as record.py keeps them. The rows are cut as the scheduler cuts them."""

    job = Job(None, prompt, [], 1, 0, 0, features=[placeholder.item.encode() for placeholder in prompt.placeholders])
    sequence, dummy_run, results = Sequence(0, job, None), DummyRun(model.runner), []
    sequence.table = dummy_run.table()
    while sequence.pending:
        # Chunks first, and then single tokens, as in decoding.
        row = sequence.row(max(1, min(model.runner.cache.limits.chunk, sequence.pending - TAIL)))
        results.append(dummy_run.run([replace(row, wanted=1)]))
        sequence.computed = row.end
    logits = np.concatenate(results)[-TAIL:]
    return logits[:, :: 1 + logits.shape[1] // 1000]


def first_logprobs(engine, prompt):
    """The twenty likeliest first tokens, and how much of the prompt came from the cache."""
    generation = engine.submit(Request(prompt, Sampling(max_tokens=1, temperature=0, logprobs=20, ignore_eos=True)))
    (reply,) = generation.result()
    return {other.id: other.logprob for other in reply.tokens[0].top}, generation.cached_tokens


def changed(name, folder, file="config.json", section=None, **settings):
    """A copy of a recorded checkpoint with some settings changed."""
    copy = shutil.copytree(RECORDED / name, folder / name)
    content = json.loads((copy / file).read_text())
    (content[section] if section else content).update(settings)
    (copy / file).write_text(json.dumps(content))
    return copy


def gemma4_folder(name, root):
    """A recorded Gemma 4, with the pocket model's tokenizer. Like many fine-tunes, it has no processor's settings."""
    folder = shutil.copytree(RECORDED / name, root / name)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(POCKET / "model" / file, folder)
    return folder
