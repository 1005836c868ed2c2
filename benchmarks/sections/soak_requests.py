"""The soak's kinds of request. Each checks its answer, or is abandoned midway."""

import base64
import contextlib
import functools
import itertools
import json
import random
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import soundfile
import soxr
from websockets.sync.client import connect

from benchmarks.client import Client, said
from tests.pooling.cases import RECORDED, TEXTS
from tests.support.documents import PROSE, pdf, uri, written
from tests.support.paths import POCKET

EMBEDDING_MODEL = RECORDED / "bert"
_NAMES = ("Ada", "Boris", "Chen", "Dana")
_MEDIA = (("image", "red-top.png", "red"), ("image", "blue-left.png", "blue"), ("audio", "middle.wav", "middle"))
_SOUND = POCKET / "media" / "middle.wav"
_COUNT = " ".join(str(number) for number in range(1, 51))
_CHAT = "/v1/chat/completions"

Json = dict[str, Any]


class WrongAnswer(Exception):
    pass


def _expect(found: object, expected: object) -> None:
    if found != expected:
        raise WrongAnswer(f"{str(found)[:80]!r} for {str(expected)[:80]!r}")


def _send(client: Client, chance: random.Random, path: str, body: Json, leave: bool) -> Json | None:
    """None if it is left: during the upload, or within 50 ms after it."""
    if not leave:
        return dict(client.call(path, body).json())
    url, content = client.http.base_url, json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: {url.host}\r\nContent-Length: {len(content)}\r\n\r\n".encode()
    with socket.create_connection((url.host, url.port or 80)) as connection:
        connection.sendall(head + (content[:-1] if chance.random() < 0.2 else content))
        time.sleep(chance.uniform(0, 0.05))
    return None


def _ask(client: Client, chance: random.Random, messages: list[Json], expected: str, leave: bool) -> None:
    if not leave and chance.random() < 0.5:
        _expect(client.chat(messages, temperature=0, max_tokens=200).text, expected)
    elif reply := _send(client, chance, _CHAT, {"messages": messages, "temperature": 0, "max_tokens": 200}, leave):
        _expect(reply["choices"][0]["message"]["content"], expected)


def _chat(client: Client, chance: random.Random, leave: bool) -> None:
    """The chats are from the pocket model's README."""
    if leave:
        with contextlib.closing(client.follow([said("Count to 50.")], temperature=0)) as stream:
            *_, timing = itertools.islice(stream, chance.randint(1, 7))
        _expect(timing.text, _COUNT[: len(timing.text)])
        return
    a, b, name = chance.randrange(10), chance.randrange(10), chance.choice(_NAMES)
    question, total = said(f"What is {a} plus {b}?"), f"The sum is {a + b}."
    greeting = [said(f"My name is {name}."), said(f"Hello, {name}.", "assistant")]
    chats = [
        ([said("Count to 50.")], _COUNT),
        ([said("Say hello in Japanese.")], "こんにちは 🙂"),
        ([*greeting, question, said(total, "assistant"), said("What is my name?")], f"Your name is {name}."),
        ([*greeting, question], total),
        ([question], total),
    ]
    _ask(client, chance, *chance.choices(chats, (3, 10, 30, 27, 30))[0], leave)


def _media(client: Client, chance: random.Random, leave: bool) -> None:
    kind, file, answer = chance.choice(_MEDIA)
    data = base64.b64encode((POCKET / "media" / file).read_bytes()).decode()
    parts = [{"type": kind, kind: data}, {"type": "text", "text": "What color is this?"}]
    _ask(client, chance, [said(parts)], answer, leave)


def _pdf(client: Client, chance: random.Random, leave: bool) -> None:
    """The pocket model cannot read, so the answer is the prompt. Half of the files have been sent before."""
    number = chance.randrange(10) if chance.random() < 0.5 else chance.randrange(10**9)
    file = {"file_data": uri(pdf(written(f"Invoice {number}. {PROSE}")))}
    if reply := _send(client, chance, "/tokenize", {"messages": [said([{"type": "file", "file": file}])]}, leave):
        prompt = client.call("/detokenize", {"tokens": reply["tokens"]}).json()["prompt"]
        _expect(prompt.partition("Invoice ")[2].partition(".")[0], str(number))


@functools.cache
def _vectors() -> Any:
    """What sentence-transformers gave."""
    return np.load(RECORDED / "expected.npz")[EMBEDDING_MODEL.name]


def _embeddings(client: Client, chance: random.Random, leave: bool) -> None:
    picked = chance.choices(range(len(TEXTS)), k=200 if leave else chance.randint(1, 8))
    body = {"input": [TEXTS[at] for at in picked], "truncate": True}
    if reply := _send(client, chance, "/v1/embeddings", body, leave):
        _expect(np.allclose([item["embedding"] for item in reply["data"]], _vectors()[picked], 0, 2e-5), True)


@functools.cache
def _reference() -> Json:
    """What transformers answered."""
    return dict(json.loads((POCKET / "reference.json").read_bytes()))


def _scoring(client: Client, chance: random.Random, leave: bool) -> None:
    """Each token of a greedy reply is the likeliest in its place."""
    case = _reference()[chance.choice(("sum", "bytes", "history", "long reply"))]
    body = {"prompt": case["prompt_ids"] + case["reply_ids"], "max_tokens": 0, "prompt_logprobs": 5}
    if reply := _send(client, chance, "/v1/completions", body, leave):
        scores = reply["choices"][0]["prompt_logprobs"][len(case["prompt_ids"]) :]
        likeliest = [int(id) for place in scores for id, token in place.items() if token["rank"] == 1]
        _expect(likeliest, case["reply_ids"])


def _transcription(client: Client, chance: random.Random, leave: bool) -> None:
    files, fields = {"file": _SOUND.read_bytes()}, {"stream": leave}
    with client.http.stream("POST", "/v1/audio/transcriptions", files=files, data=fields) as response:
        if not leave:
            _expect(json.loads(response.raise_for_status().read())["text"], "middle")


@functools.cache
def _speech() -> str:
    samples, rate = soundfile.read(_SOUND, dtype="int16")
    return base64.b64encode(soxr.resample(samples, rate, 24000).tobytes()).decode()


def _socket(client: Client, chance: random.Random, leave: bool) -> None:
    a, b = chance.randrange(10), chance.randrange(10)
    typed, spoken = (
        {"type": "input_text", "text": f"What is {a} plus {b}?"},
        {"type": "input_audio", "audio": _speech()},
    )
    part, expected = chance.choice([(typed, f"The sum is {a + b}."), (spoken, "middle")])
    with connect(str(client.http.base_url.copy_with(scheme="ws", path="/v1/realtime")), proxy=None) as session:
        for event in (
            {"type": "session.update", "session": {"temperature": 0}},
            {"type": "conversation.item.create", "item": {"type": "message", "role": "user", "content": [part]}},
            {"type": "response.create"},
        ):
            session.send(json.dumps(event))
        if leave:
            time.sleep(chance.uniform(0, 0.05))
            return
        last = next(each for each in map(json.loads, session) if each["type"] in ("response.output_text.done", "error"))
        _expect(last.get("text", last), expected)


KINDS: Mapping[str, tuple[Callable[[Client, random.Random, bool], None], int]] = {
    "chat": (_chat, 68),
    "media": (_media, 5),
    "PDF": (_pdf, 2),
    "embeddings": (_embeddings, 10),
    "scoring": (_scoring, 8),
    "transcription": (_transcription, 2),
    "socket": (_socket, 5),
}
"""Each with its percentage of the requests."""
