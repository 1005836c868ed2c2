"""Several models behind one server, in a real process."""

import json
import random
import re
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import anthropic
import ollama
import openai
import psutil
import pytest
from typer.testing import CliRunner

from app.cli import cli
from tests.media.makers import tones, wav
from tests.pooling.cases import RECORDED
from tests.protocols.openai.realtime.talking import said, talking
from tests.protocols.samples import SUM, user
from tests.support.paths import CACHE, POCKET
from tests.support.server import serve
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

CHAT = "/v1/chat/completions"
ANSWERS = {"model": "The sum is 7.", "brief": "The sum", "briefer": "The"}


def ending_at(folder, word):
    """The pocket model with one more stop token, so that its answers tell it from the others."""
    vocabulary = json.loads((POCKET / "model" / "tokenizer.json").read_bytes())["model"]["vocab"]
    config = json.loads((POCKET / "model" / "generation_config.json").read_bytes())
    config["eos_token_id"] = [*config["eos_token_id"], vocabulary[f"▁{word}"]]
    shutil.copytree(POCKET / "model", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("onnx"))
    (folder / "generation_config.json").write_text(json.dumps(config))
    if not (folder / "onnx").exists():
        (folder / "onnx").symlink_to(POCKET / "model" / "onnx")
    return str(folder)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def several(folder, pocket):
    """Three working models with room for two. Only the main one hears."""
    weights = pocket.info.components
    room = 2.5 * weights["decoder"].bytes + weights["audio_encoder"].bytes
    models = {
        "brief": {"model": ending_at(folder / "a", "is"), "audio": False},
        "briefer": {"model": ending_at(folder / "b", "sum"), "audio": False},
        "broken": {"model": str(folder / "missing")},
    }
    config = {"models": models, "models_memory_gb": room / 1e9, "max_context": 4000}
    with serve(config, GEMMA_ENABLE_VISION=False, GEMMA_EMBEDDING_MODEL=RECORDED / "bert") as server:
        yield server


def ask(server, model, **fields):
    reply = server.http.post(CHAT, json={"model": model, "messages": user(SUM), "temperature": 0} | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def loaded(server):
    return {model["name"] for model in server.http.get("/api/ps").json()["models"]} - {"bert"}


def metric(server, name):
    return float(re.search(rf"^gemma_{re.escape(name)} (.*)", server.http.get("/metrics").text, re.MULTILINE)[1])


def test_start_up_loads_only_the_main_model_and_ends_with_the_addresses(several):
    eventually(lambda: "Ollama clients" in several.log)
    assert f"Chat at {several.url}/\n" in several.log and re.search(f"OpenAI clients: +{several.url}/v1\n", several.log)
    cards = {card["id"]: card for card in several.http.get("/v1/models").json()["data"]}
    assert list(cards) == [*ANSWERS, "broken", "bert"]
    assert cards["model"]["fingerprint"] and not cards["brief"]["loaded"] and "fingerprint" not in cards["brief"]
    with ollama.Client(several.url) as client:
        assert [model.model for model in client.list().models] == list(cards)
        assert "audio" in client.show("model").capabilities and "audio" not in client.show("brief").capabilities
    assert several.http.get("/web/config?model=brief").json()["modalities"] == []
    assert loaded(several) == {"model"}


def test_a_typo_of_a_listed_name_is_refused_and_any_other_name_means_the_main_model(several):
    reply = several.http.post(CHAT, json={"model": "Brokn:latest", "messages": user(SUM)})
    assert reply.status_code == 400 and "Did you mean broken?" in reply.json()["error"]["message"]
    assert ask(several, "gpt-4o") == "The sum is 7."


def test_an_unknown_name_unloads_nothing(several):
    with ollama.Client(several.url) as client, pytest.raises(ollama.ResponseError, match="are model, brief, briefer"):
        client.generate("smollm2:135m", keep_alive=0)
    body = {"model": "smollm2:135m", "prompt": SUM, "keep_alive": 0}
    assert "keep_alive has no effect" in several.http.post("/api/generate", json=body).headers["x-gemma-notice"]
    assert loaded(several) == {"model"}


def test_a_prompt_past_max_context_is_told_to_raise_it(several):
    for route, text in [(CHAT, "7 " * 3000), ("/v1/messages", "7 " * 3000), (CHAT, "7 " * 99999)]:
        reply = several.http.post(route, json={"model": "model", "messages": user(text), "max_tokens": 1})
        assert reply.status_code == 400 and "raise max_context" in reply.text


def test_a_name_picks_its_model_in_every_protocol(several):
    greedy, post = {"temperature": 0}, several.http.post
    with openai.OpenAI(base_url=f"{several.url}/v1", api_key="-") as client:
        reply = client.responses.create(model="brief", input=SUM, **greedy)
        assert (reply.model, reply.output_text) == ("brief", "The sum")
        prompt = post("/tokenize", json={"model": "brief", "messages": user(SUM)}).json()["tokens"]
        completion = post("/v1/completions", json={"model": "brief", "prompt": prompt} | greedy)
        assert completion.json()["choices"][0]["text"] == "The sum"
        with pytest.raises(openai.BadRequestError, match="brief takes no audio"):
            client.audio.transcriptions.create(model="brief", file=wav(tones(300)))
    with anthropic.Anthropic(base_url=several.url, api_key="-") as client:
        reply = client.messages.create(model="brief", messages=user(SUM), max_tokens=9, extra_body=greedy)
        assert (reply.model, reply.content[0].text) == ("brief", "The sum")
    with ollama.Client(several.url) as client:
        assert client.chat("Brief:latest", user(SUM), options=greedy).message.content == "The sum"
    generate = {"model": "brief", "input_ids": prompt, "sampling_params": greedy}
    assert post("/generate", json=generate).json()["text"] == "The sum"
    with talking(several.url, {"model": "brief"}) as talk:
        assert said(talk.ask(SUM)) == "The sum"
        talk.connection.session.update(session={"type": "realtime", "model": "briefer"})
        assert "?model=briefer" in talk.until("error").error.message
    assert metric(several, 'model_requests_total{model="brief",outcome="stop"}') == 6


def test_a_name_that_is_not_listed_opens_nothing(several, folder):
    for name in ("gpt-5", str(folder / "b"), "HuggingFaceTB/SmolLM2-135M-Instruct", None):
        assert ask(several, name) == ANSWERS["model"]


def test_a_model_that_fails_to_load_harms_no_other(several, folder):
    before = loaded(several)
    for _ in range(2):
        response = several.http.post(CHAT, json={"model": "broken", "messages": user(SUM)})
        assert response.status_code == 500 and "models.broken.model in engine_config.json" in response.text
        assert str(folder) not in response.text
    assert loaded(several) == before and several.http.get("/health").status_code == 200


def test_the_least_recently_used_goes_first_but_never_one_with_a_live_session(several):
    steps = metric(several, "steps_total")
    for name in ("brief", "model", "briefer"):
        assert ask(several, name) == ANSWERS[name]
    assert loaded(several) == {"model", "briefer"}
    with talking(several.url, {"model": "model"}) as talk:
        for name in ("briefer", "brief"):
            assert ask(several, name) == ANSWERS[name]
        assert loaded(several) == {"model", "brief"} and said(talk.ask(SUM)) == ANSWERS["model"]
    assert metric(several, "steps_total") > steps


def test_keep_alive_sets_when_a_model_goes_and_each_load_reads_its_files_again(several, folder):
    with ollama.Client(several.url) as client:

        def minutes_left(name):
            (model,) = (model for model in client.ps().models if model.model == name)
            return round((model.expires_at - datetime.now(UTC)).total_seconds() / 60)

        assert client.generate("brief").done_reason == "load" and minutes_left("brief") == 5
        client.generate("brief", keep_alive=0)
        woken = client.generate("brief", SUM, keep_alive="1h")
        assert 0 < woken.load_duration <= woken.total_duration - woken.prompt_eval_duration
        assert minutes_left("brief") == 60
        client.generate("brief", SUM, keep_alive=0.05)
        eventually(lambda: "brief" not in loaded(several))
        assert client.generate("model", keep_alive=0).done_reason == "unload" and not loaded(several)
        with pytest.raises(ollama.ResponseError, match="stay loaded"):
            client.generate("bert", keep_alive=0)
        assert client.embed("any", "ferry").embeddings and not several.http.get("/health").json()["loaded"]
        ending_at(folder / "a", "sum")
        assert ask(several, "brief") == "The" and "The files of brief have changed" in several.log
        ending_at(folder / "a", "is")
        client.generate("brief", keep_alive=0)


def test_a_batch_records_and_checks_the_weights_of_a_model_that_is_not_loaded(several, folder):
    def batch():
        several.http.post("/api/generate", json={"model": "brief", "keep_alive": 0})
        return CliRunner().invoke(cli, ["batch", str(requests), str(results), "--url", several.url])

    requests, results = folder / "requests.jsonl", folder / "results.jsonl"
    requests.write_text(json.dumps({"custom_id": "a", "url": CHAT, "body": {"model": "Brief", "messages": user(SUM)}}))
    assert batch().exit_code == 0
    assert json.loads(results.read_text())["response"]["fingerprint"] in several.http.get("/v1/models/brief").text
    ending_at(folder / "a", "sum")
    assert "other weights" in batch().stderr
    ending_at(folder / "a", "is")
    assert batch().exit_code == 0


def test_three_models_in_the_room_for_two_under_load(several):
    def request(number):
        chance = random.Random(number)
        name = chance.choice(list(ANSWERS))
        if number % 10 == 9:
            endless = {"model": name, "messages": user(SUM), "ignore_eos": True, "stream": True}
            with several.http.stream("POST", CHAT, json=endless) as response:
                return response.status_code == 200
        if number % 25 == 0:
            return several.http.post("/api/generate", json={"model": name, "keep_alive": 0}).status_code == 200
        return ask(several, name) == ANSWERS[name] and len(loaded(several)) <= 2

    process, threads = psutil.Process(several.process.pid), []
    with ThreadPoolExecutor(8) as pool:
        for start in (0, 40):
            assert Counter(pool.map(request, range(start, start + 40))) == {True: 40}
            for name in ANSWERS:
                several.http.post("/api/generate", json={"model": name, "keep_alive": 0})
            eventually(lambda: not loaded(several))
            threads.append(process.num_threads())
            assert not [each for each in process.memory_maps() if each.path.startswith(f"{CACHE}/weights/decoder")]
    assert threads[1] <= threads[0] + 4 and "ERROR" not in several.log.rpartition("Cannot load broken")[2]
