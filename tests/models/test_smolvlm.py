"""SmolVLM's real weights: against transformers, and through the server."""

import base64
import io

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from engine import MediaOptions
from engine.inputs.vision import VisionEncoder
from engine.loading.chat_model import load_chat_model
from tests.models.cases import CHATS, PHOTOS, SIZES, SMOLVLM_CHAT, sample
from tests.models.driving import chat, options, png, recorded, tail_logits
from tests.protocols.samples import user
from tests.support.server import serve

pytestmark = pytest.mark.hub


@pytest.fixture(scope="module")
def model(smolvlm, cache_dir):
    return load_chat_model(options(smolvlm, cache_dir))


@pytest.fixture(scope="module")
def seeing(smolvlm, cache_dir):
    with serve({"image_tokens": 64}, GEMMA_MODEL=smolvlm, GEMMA_CACHE_DIR=cache_dir) as running:
        yield running


@pytest.mark.parametrize(("width", "height", "budget"), [size[:3] for size in SIZES])
def test_tiles_are_the_processors(model, width, height, budget, monkeypatch):
    tiles, item = [], VisionEncoder.item
    monkeypatch.setattr(
        VisionEncoder, "item", lambda vision, image: tiles.append(vision.pixels(image)) or item(vision, image)
    )
    prompt = model.input_processor.process(
        chat([("user", [(width, height), "Hi."])]), MediaOptions(image_tokens=budget)
    )
    assert prompt.ids == recorded("smolvlm")[f"{width}x{height}-{budget}.ids"].tolist()
    assert sum(placeholder.item.length for placeholder in prompt.placeholders) <= budget
    np.testing.assert_allclose(sample(tiles), recorded("smolvlm")[f"{width}x{height}-{budget}.pixels"], atol=1e-6)


def test_the_default_is_four_tiles_and_the_whole(model):
    assert len(model.input_processor.process(chat([("user", [(640, 427), "Hi."])]), MediaOptions()).placeholders) == 5


@pytest.mark.parametrize(("case", "turns"), [("text", CHATS["text"]), ("images", SMOLVLM_CHAT)])
def test_logits(model, case, turns):
    prompt = model.input_processor.process(chat(turns), MediaOptions(image_tokens=64))
    assert prompt.ids == recorded("smolvlm")[f"{case}.ids"].tolist()
    np.testing.assert_allclose(tail_logits(model, prompt), recorded("smolvlm")[f"{case}.logits"], atol=2e-3)


def part(kind, content):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/*;base64,{base64.b64encode(content).decode()}"}}


def say(server, messages, **fields):
    reply = server.http.post("/v1/chat/completions", json={"messages": messages, **fields})
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"][0]["message"]["content"]


def ask(server, part, question, tokens=16):
    return say(server, user([part, {"type": "text", "text": question}]), max_tokens=tokens).lower()


def test_the_space_that_follows_the_role_is_no_part_of_the_answer(seeing):
    question = user("What is the capital of France?")
    answer = say(seeing, question, max_tokens=4)
    raw = "<|im_start|>User: What is the capital of France?<end_of_utterance>\nAssistant:"
    completion = seeing.http.post("/v1/completions", json={"prompt": raw, "max_tokens": 4}).json()
    assert completion["choices"][0]["text"] == " " + answer
    begun = [*question, {"role": "assistant", "content": "The capital of"}]
    assert say(seeing, begun, continue_final_message=True, max_tokens=1) == " France"
    assert say(seeing, question, guided_choice=[" Paris"]) == " Paris"


def test_it_tells_two_photographs_in_one_chat_apart(seeing):
    def shown(name):
        return user([part("image", (PHOTOS / name).read_bytes()), {"type": "text", "text": "What is in this photo?"}])

    # In the other order the model keeps to the cat, under transformers too.
    first = {"role": "assistant", "content": say(seeing, shown("coffee.jpg"), max_tokens=16)}
    assert "coffee" in first["content"]
    assert "cat" in say(seeing, [*shown("coffee.jpg"), first, *shown("cat.jpg")], max_tokens=16).split()


def test_it_names_what_a_photograph_shows(seeing):
    assert "cat" in ask(seeing, part("image", (PHOTOS / "cat.jpg").read_bytes()), "What is in this photo?").split()


def test_it_reads(seeing):
    sign = Image.new("RGB", (640, 320), "white")
    ImageDraw.Draw(sign).text((50, 110), "HARBOUR 4729", "black", ImageFont.load_default(72))
    assert "harbour 4729" in ask(seeing, part("image", png(sign)), "What does the text say?")


def test_it_names_what_a_video_shows(seeing):
    """Two seconds of a pan across a photograph."""
    file, photo = io.BytesIO(), np.asarray(Image.open(PHOTOS / "coffee.jpg"))
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("mpeg4", rate=5, width=512, height=400, bit_rate=2_000_000)
        for left in range(0, 80, 8):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(photo[:, left : left + 512].copy())))
        container.mux(stream.encode(None))
    assert "coffee" in ask(seeing, part("video", file.getvalue()), "What is in this video?", 24)
