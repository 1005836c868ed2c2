"""Ways to load the pocket model, and to ask it things."""

import shutil

from engine import Chat, Engine, EngineConfig, Media, MediaOptions, Message, Options, Request, Sampling
from tests.support.paths import POCKET


def load(cache_dir, model=POCKET / "model", *, media=False, config=None, **options):
    options = {"vision": media, "audio": media} | options
    return Engine.load(Options(str(model), cache_dir=cache_dir, config=EngineConfig(**config or {}), **options))


def copy_of_pocket(folder):
    return shutil.copytree(POCKET / "model", folder / "model")


def question(text, **sampling):
    return Request(Chat((Message("user", text),)), Sampling(temperature=0, **sampling))


def answer(engine, text="What is 3 plus 4?"):
    return engine.submit(question(text)).result()[0].text


def request_for(case):
    """A case of reference.json that has neither tools nor video."""

    def part(given):
        return given.get("text") or Media(given["type"], (POCKET / "media" / given["file"]).read_bytes())

    messages = tuple(
        Message(m["role"], m["content"] if isinstance(m["content"], str) else tuple(map(part, m["content"])))
        for m in case["messages"]
    )
    chat = Chat(messages, thinking=case.get("thinking", False))
    return Request(chat, Sampling(temperature=0, logprobs=20), media=MediaOptions(image_tokens=case.get("budget")))


def plain_cases(reference):
    return {name: case for name, case in reference.items() if "tools" not in case and "video" not in name}


def worst_logprob_error(engine, reference):
    """Checks each case's prompt and reply ids on the way."""
    errors = []
    for name, case in plain_cases(reference).items():
        request = request_for(case)
        assert engine.tokenize(request.prompt, request.media) == case["prompt_ids"], name
        (reply,) = engine.submit(request).result()
        assert [token.id for token in reply.tokens] == case["reply_ids"], name
        for token, expected in zip(reply.tokens, case["top_logprobs"], strict=False):
            ours = {other.id: other.logprob for other in token.top}
            errors += [abs(ours[id] - logprob) for id, logprob in expected]
    return max(errors)


# The last two are about twice the worst errors measured, 0.007 and 0.07.
FLOAT32, FLOAT16, INT8 = 1e-3, 0.015, 0.15


def notes_after_lookup(engine):
    """The first-start checks' notes, without that of embed_tokens, which comes first."""
    return [note for note in engine.info.notes if "embed_tokens" not in note]
