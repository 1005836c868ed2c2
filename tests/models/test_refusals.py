"""What a model lacks, or what is not implemented, is refused by name."""

import io

import av
import numpy as np
import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.settings import Settings
from engine import InvalidRequest, Media, MediaOptions, RawPrompt, Request, Sampling, StartupError
from tests.models.cases import RECORDED, picture
from tests.models.driving import changed, chat, engine_on, png

IMAGE = Media("image", png(picture(20, 20)))
SOFT_TOKEN = 7


@pytest.fixture(scope="module")
def gemma3(cache_dir):
    with engine_on(RECORDED / "gemma3", cache_dir) as engine:
        yield engine


@pytest.mark.parametrize(
    ("name", "section", "settings", "named"),
    [
        ("llama-tied", None, {"model_type": "mamba"}, "mamba"),
        ("llama-tied", None, {"attention_bias": True}, "attention_bias"),
        ("llama-tied", None, {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("llama-tied", None, {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gemma3-text", None, {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("gemma3-text", None, {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3-text", None, {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ("gemma3", "text_config", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", "vision_config", {"hidden_act": "relu"}, "hidden_act"),
        ("gemma3", None, {"mm_tokens_per_image": 25}, "mm_tokens_per_image"),
    ],
)
def test_a_config_option(name, section, settings, named, tmp_path):
    with pytest.raises(StartupError, match=f"{named}.* not implemented"):
        engine_on(changed(name, tmp_path, section=section, **settings), tmp_path)


def test_pan_and_scan(tmp_path):
    with pytest.raises(StartupError, match="do_pan_and_scan"):
        engine_on(changed("gemma3-older", tmp_path, "preprocessor_config.json", do_pan_and_scan=True), tmp_path)


@pytest.mark.parametrize(
    ("asked", "complaint"),
    [({"precision": "fp16"}, "overflow in fp16"), ({"config": {"image_tokens": 35}}, "takes 36 or more")],
)
def test_a_setting(asked, complaint, cache_dir):
    with pytest.raises(StartupError, match=complaint):
        engine_on(RECORDED / "gemma3", cache_dir, **asked)


@pytest.mark.parametrize(
    ("content", "extra", "complaint"),
    [
        ([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}], {}, "takes no audio"),
        ("Hi.", {"tools": [{"type": "function", "function": {"name": "f"}}]}, "cannot call tools"),
        ("Hi.", {"enable_thinking": True}, "cannot think"),
    ],
)
def test_what_the_model_lacks_gets_a_400(gemma3, content, extra, complaint):
    with TestClient(create_app(Settings(), gemma3), base_url="http://127.0.0.1") as client:
        reply = client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": content}], **extra})
    assert reply.status_code == 400
    assert complaint in reply.json()["error"]["message"]


@pytest.mark.parametrize(("name", "complaint"), [("gemma3", "Options.vision"), ("gemma3-text", "text only")])
def test_an_image_without_an_encoder(name, complaint, cache_dir):
    with engine_on(RECORDED / name, cache_dir, vision=False) as engine:
        assert "vision_encoder" not in engine.info.components
        with pytest.raises(InvalidRequest, match=complaint):
            engine.submit(Request(chat([("user", [IMAGE])])))


def test_a_budget_below_one_image_is_raised_with_a_notice(gemma3):
    generation = gemma3.submit(Request(chat([("user", [IMAGE])]), Sampling(max_tokens=1), media=MediaOptions(10)))
    generation.result()
    assert "raised to 36" in generation.notices[0]


def test_a_raw_prompt_takes_an_image_at_each_start_token(gemma3):
    assert gemma3.tokenize(RawPrompt("<start_of_image>and<start_of_image>", (IMAGE, IMAGE))).count(SOFT_TOKEN) == 72


def test_a_video_is_frames_and_its_sound_is_left_out_only_on_request(gemma3):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        video, audio = (
            container.add_stream("mpeg4", rate=1, width=32, height=32),
            container.add_stream("pcm_s16le", 8000),
        )
        for _ in range(40):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.asarray(picture(32, 32)))))
        sound = av.AudioFrame.from_ndarray(np.arange(16000, dtype=np.int16)[None], "s16", "stereo")
        sound.sample_rate = 8000
        container.mux(video.encode(None) + audio.encode(sound) + audio.encode(None))
    prompt = chat([("user", [Media("video", file.getvalue())])])
    assert gemma3.tokenize(prompt, MediaOptions(use_audio_in_video=False)).count(SOFT_TOKEN) == 8 * 36
    with pytest.raises(InvalidRequest, match=r"takes no audio\. Set use_audio_in_video to false"):
        gemma3.tokenize(prompt)
    with pytest.raises(InvalidRequest, match="video_max_frames"):
        gemma3.tokenize(prompt, MediaOptions(video_frames=40, use_audio_in_video=False))
