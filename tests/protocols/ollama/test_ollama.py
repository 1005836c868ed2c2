import json
import math
from dataclasses import replace

import ollama
import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.protocols.ollama.durations import seconds
from app.settings import Settings
from engine import Sampling
from tests.media.makers import recording, tones, uri
from tests.protocols.samples import COLOR, RED, SUM, TONES, TOOL, VERDICT, VERDICTS, WEATHER, events, turn, user, video

GREEDY = {"model": "any", "options": {"temperature": 0}}


def test_a_streamed_chat_with_thinking(ollama_client, reference):
    case = reference["sum, thinking"]
    *pieces, last = ollama_client.chat(**GREEDY, messages=case["messages"], think=True, stream=True)
    assert "".join(piece.message.thinking or "" for piece in pieces) == "Add 8 and 9."
    assert "".join(piece.message.content for piece in pieces) == "The sum is 17."
    assert not any(piece.done for piece in pieces)
    assert (last.done, last.done_reason) == (True, "stop")
    assert (last.prompt_eval_count, last.eval_count) == (len(case["prompt_ids"]), len(case["reply_ids"]))
    assert last.total_duration == pytest.approx(
        last.load_duration + last.prompt_eval_duration + last.eval_duration, abs=10
    )


@pytest.mark.parametrize(
    ("data", "prompt", "answer"),
    [
        (RED, COLOR, "red"),
        (TONES, "Listen.", "low high"),
        (video("red", "blue"), "What colors are these?", "red then blue"),
    ],
    ids=["image", "audio", "video"],
)
def test_media(ollama_client, data, prompt, answer):
    message = {"role": "user", "content": prompt, "images": [data]}
    assert ollama_client.chat(**GREEDY, messages=[message]).message.content == answer
    assert ollama_client.generate(**GREEDY, prompt=prompt, images=[data]).response == answer


@pytest.mark.parametrize("body", [{"prompt": "Listen."}, {"prompt": "Listen.<|audio|>", "raw": True}])
def test_any_recording_among_the_images_is_heard(server, body):
    mp3 = uri(recording(tones(440), 16000, "mp3", "libmp3lame")).partition(",")[2]
    body = {**body, "stream": False, "logprobs": True, "options": {"temperature": 0, "num_predict": 1}}
    as_image, as_audio = (
        server.http.post("/api/generate", json={**body, key: [mp3]}).json() for key in ("images", "audios")
    )
    assert as_image["prompt_eval_count"] == as_audio["prompt_eval_count"] > 25
    assert as_image["logprobs"][0]["logprob"] == pytest.approx(as_audio["logprobs"][0]["logprob"], abs=1e-3)


def test_a_recording_in_a_data_uri_is_heard(server):
    body = {**GREEDY, "prompt": "Listen.", "images": [f"data:audio/mpeg;base64,{TONES}"], "stream": False}
    assert server.http.post("/api/generate", json=body).json()["response"] == "low high"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop(ollama_client, streamed):
    reply = ollama_client.chat(**GREEDY, messages=user(WEATHER), tools=[TOOL], stream=streamed)
    [asked] = [piece.message for piece in (reply if streamed else [reply]) if piece.message.tool_calls]
    [call] = asked.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Lima"})
    history = [*user(WEATHER), asked, {"role": "tool", "tool_name": "get_weather", "content": "sunny"}]
    assert ollama_client.chat(**GREEDY, messages=history, tools=[TOOL]).message.content == "It is sunny in Lima."


def test_generate(ollama_client):
    def generate(prompt=SUM, options=None, **fields):
        return ollama_client.generate("any", prompt, options={"temperature": 0, **(options or {})}, **fields)

    assert generate(options={"num_predict": -1, "num_ctx": 2048}).response == "The sum is 7."
    assert generate(turn(SUM), raw=True, options={"stop": [" is"]}).response == "The sum"
    assert generate(think="high").thinking == "Add 3 and 4."
    assert generate(options={"num_predict": 8192}).response == "The sum is 7."  # More than the context holds.
    cut = generate(options={"num_predict": 2}, logprobs=True, top_logprobs=3)
    assert (cut.done_reason, [len(entry.top_logprobs) for entry in cut.logprobs]) == ("length", [3, 3])
    assert json.loads(generate(format=VERDICT).response) in VERDICTS
    assert generate(format="json", options={"num_predict": 5}).response.startswith("{")
    assert generate("").done_reason == "load"


def test_context_carries_the_talk_on(ollama_client, reference):
    *_, first = ollama_client.generate(**GREEDY, prompt="My name is Chen.", system="Be brief.", stream=True)
    second = ollama_client.generate(**GREEDY, prompt=SUM, context=first.context)
    third = ollama_client.generate(**GREEDY, prompt="What is my name?", context=second.context)
    assert third.response == "Your name is Chen."
    said = ["Be brief.", "My name is Chen.", "Hello, Chen.", SUM, second.response, "What is my name?"]
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    assert third.prompt_eval_count == ollama_client.chat(**GREEDY, messages=messages).prompt_eval_count
    with pytest.raises(ollama.ResponseError, match="context is not one"):
        ollama_client.generate(**GREEDY, prompt=SUM, context=reference["sum"]["prompt_ids"])


def test_a_penalty_counts_only_its_window(ollama_client):
    def first_word(window):
        messages = [*user(SUM), {"role": "assistant", "content": "The sum is 7."}, *user(SUM)]
        options = {"temperature": 0, "num_predict": 1, "repeat_penalty": 10, "repeat_last_n": window}
        return ollama_client.chat("any", messages, options=options).message.content

    assert first_word(0) == first_word(4) == "The" != first_word(64) == first_word(-1)


@pytest.mark.parametrize("keep_alive", [0, "0s"])
def test_an_engine_that_the_app_was_given_is_never_said_to_unload(pocket, keep_alive):
    with TestClient(create_app(Settings(), pocket)) as client:
        refused = client.post("/api/generate", json={"keep_alive": keep_alive})
        answered = client.post("/api/generate", json={**GREEDY, "prompt": SUM, "keep_alive": keep_alive})
    assert (refused.status_code, "keeps the model loaded" in refused.text) == (400, True)
    assert (answered.status_code, "keeps the model loaded" in answered.headers["x-gemma-notice"]) == (200, True)


@pytest.mark.parametrize(("accept", "media_type"), [("*/*", "application/x-ndjson"), ("text/event-stream",) * 2])
def test_curl_gets_a_stream_in_the_form_that_it_accepts(server, accept, media_type):
    headers = {"content-type": "application/x-www-form-urlencoded", "accept": accept}
    response = server.http.post("/api/generate", content=json.dumps({**GREEDY, "prompt": SUM}), headers=headers)
    assert response.headers["content-type"].startswith(media_type)
    assert response.text.startswith("{" if accept == "*/*" else "data: {")
    assert "".join(piece["response"] for piece in events(response)) == "The sum is 7."


def test_the_model_is_listed_and_shown(ollama_client, server):
    [listed], [loaded] = ollama_client.list().models, ollama_client.ps().models
    assert listed.model == loaded.model == server.http.get("/health").json()["model"]
    shown = ollama_client.show(listed.model)
    assert set(shown.capabilities) == {"completion", "vision", "audio", "tools", "thinking"}
    assert shown.modelinfo[f"{shown.details.family}.context_length"] == 4096
    assert all(part.isdigit() for part in server.http.get("/api/version").json()["version"].split("."))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (90, 90),
        ("90", 90),
        ("1h30m", 5400),
        ("1.5s", 1.5),
        ("300ms", 0.3),
        ("0s", 0),
        (-1, math.inf),
        ("-1m", math.inf),
    ],
)
def test_a_duration_is_read_as_ollama_reads_it(given, expected):
    assert seconds(given) == expected


def test_a_duration_that_is_none_is_refused(server):
    for given in ("", "soon", "5 m", "1d", "m", True):
        assert server.http.post("/api/generate", json={"keep_alive": given}).json()["error"].startswith("keep_alive")


def test_the_digest_changes_with_whatever_a_client_keeps_under_it(pocket, monkeypatch):
    info = pocket.info
    changes = [{"modalities": info.modalities - {kind}} for kind in ("image", "audio")]
    changes += [{"tools": False}, {"thinking": False}, {"context": 512}, {"defaults": Sampling(top_k=3)}]
    changes += [{"fingerprint": "other weights"}, {}]
    with TestClient(create_app(Settings(), pocket)) as client:

        def digest(info):
            monkeypatch.setattr(pocket, "info", info)
            return client.get("/api/tags").json()["models"][0]["digest"]

        digests = [digest(replace(info, **change)) for change in changes]
        assert digests[-1] == digest(info)
    assert len(set(digests)) == len(changes)


@pytest.mark.parametrize("options", [{"top_p": 7}, {"mirostat": 1}])
def test_a_bad_request_raises_the_clients_error(ollama_client, options):
    with pytest.raises(ollama.ResponseError) as caught:
        list(ollama_client.chat("any", user(SUM), options=options, stream=True))
    assert caught.value.status_code == 400
    assert isinstance(caught.value.error, str)
    assert next(iter(options)) in caught.value.error
