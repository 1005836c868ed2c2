"""The pocket model's tokenizer and format, and a fake model that writes what a test tells it to."""

import itertools
import json

import numpy as np

from engine import Chat, Media, Message, RawPrompt, Request, Sampling, replies
from engine.core.decoding import Decoding
from engine.models.gemma4.chat import Gemma4Format
from engine.text.tokenizer import Tokenizer
from tests.support.paths import POCKET

TOKENIZER = Tokenizer(POCKET / "model")
FORMAT = Gemma4Format(TOKENIZER)
GENERATION_CONFIG = json.loads((POCKET / "model" / "generation_config.json").read_text())
DECODING = Decoding(TOKENIZER, FORMAT, GENERATION_CONFIG, TOKENIZER.size)


def ids_of(pieces, tokenizer=TOKENIZER):
    """A str is taken as a raw prompt. Media and breakpoints are left out."""
    pieces = tokenizer.split(pieces) if isinstance(pieces, str) else pieces
    runs = itertools.groupby((p for p in pieces if isinstance(p, str | int)), type)
    return [id for kind, run in runs for id in (tokenizer.encode("".join(run)) if kind is str else run)]


def spelled(pieces, tokenizer=TOKENIZER):
    """With each media file as its placeholder."""
    parts = (
        f"<|{p.kind}|>" if isinstance(p, Media) else tokenizer.decode([p]) if type(p) is int else p for p in pieces
    )
    return "".join(part for part in parts if isinstance(part, str))


def ask(*messages, **options):
    return Chat(messages or (Message("user", "Hi."),), **{"thinking": False, **options})


def start(prompt=None, guide=None, n=1, **sampling):
    request = Request(prompt or ask(), Sampling(**sampling), guide, n=n)
    DECODING.check(request)
    source = request.prompt.content if isinstance(request.prompt, RawPrompt) else FORMAT.render(request.prompt)
    return DECODING.choices(request, ids_of(source), request.sampling.max_tokens or 2000)


def events_of(reply, prompt=None, guide=None, **sampling):
    """The model wants `reply` (text or ids), and waits with each token until it is allowed. Then it wants to stop."""
    [choice] = start(prompt, guide, **{"temperature": 0, **sampling})
    wanted, events = ids_of(reply) if isinstance(reply, str) else list(reply), []
    while not choice.finished:
        logits = np.zeros(TOKENIZER.size, np.float32)
        logits[TOKENIZER.id("<turn|>")], logits[TOKENIZER.id("<|tool_response>")] = 2, 1
        logits[wanted[:1]] = 10
        token, new = choice.advance(logits)
        wanted = wanted[1:] if [token] == wanted[:1] else wanted
        events += new
    return events


def play(reply, prompt=None, guide=None, **sampling):
    return replies(events_of(reply, prompt, guide, **sampling))[0]


def permits(reply, prompt=None, guide=None):
    """Whether the model may write exactly `reply`."""
    return [token.id for token in play(reply, prompt, guide, max_tokens=len(ids_of(reply))).tokens] == ids_of(reply)


def babble(seed, prompt=None, guide=None):
    """A model with no idea, which likes to close what it has opened."""
    [choice], random, events = start(prompt, guide, temperature=0), np.random.default_rng(seed), []
    closers = [TOKENIZER.id(name) for name in (*'"}],:@.', '<|"|>', "<turn|>", "<|tool_response>")]
    while not choice.finished:
        logits = random.gumbel(size=TOKENIZER.size).astype(np.float32)
        logits[closers] += 4
        events += choice.advance(logits)[1]
    return replies(events)[0]
