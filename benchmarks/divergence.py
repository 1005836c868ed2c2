"""How far a server's next-token distributions lie from a reference server's, as far as HTTP shows them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.client import Client, Messages, exactly, said

Top = Mapping[bytes, float]
"""The probabilities of the likeliest tokens."""

_LEAST = 1e-6  # The rounding error of a sum of float32 probabilities.


@dataclass(frozen=True)
class Position:
    """A chat that ends within the assistant's reply, and what the reference expects next."""

    messages: Messages
    expected: Top


def positions(reference: Client, question: Messages, tokens: int) -> list[Position]:
    """Places in the reference's greedy reply. Those after white space are left out, since templates trim it."""
    found, reply = [], b""
    for step in reference.logprobs(question, max_tokens=tokens):
        reply += bytes(step["bytes"] or [])
        text = reply.decode(errors="ignore").lstrip()
        if text and not text[-1].isspace():
            messages = [*question, said(text, "assistant")]
            found.append(Position(messages, _next(reference, messages)))
    return found


def mean_divergence(client: Client, places: Sequence[Position]) -> float:
    return sum(divergence(place.expected, _next(client, place.messages)) for place in places) / len(places)


def divergence(expected: Top, got: Top) -> float:
    """KL(expected, got) in nats, with all tokens that either list lacks taken as one. That can only lower it."""
    pairs = [(expected[token], got[token]) for token in expected.keys() & got.keys()]
    pairs.append((max(1 - sum(p for p, _ in pairs), _LEAST), max(1 - sum(q for _, q in pairs), _LEAST)))
    return sum(p * math.log(p / q) for p, q in pairs)


def _next(client: Client, messages: Messages) -> Top:
    fields: dict[str, Any] = {"continue_final_message": True, "add_generation_prompt": False, **exactly(1)}
    (step,) = client.logprobs(messages, **fields)
    return {bytes(each["bytes"]): math.exp(each["logprob"]) for each in step["top_logprobs"] if each["bytes"]}
