"""Fields that mean the same in every protocol."""

import pytest

from app.protocols.anthropic.request import MessagesRequest
from app.protocols.ollama.request import ModelOptions
from app.protocols.openai.chat_request import ChatRequest
from tests.protocols.samples import SUM, turn, user, video

VIDEO, QUESTION = video("red", "blue"), "What colors are these?"
_BLOCKS = [{"type": "video", "source": {"type": "base64", "data": VIDEO}}, {"type": "text", "text": QUESTION}]
WATCHING = {
    "/generate": (
        {"text": turn(f"<|video|>{QUESTION}"), "video_data": VIDEO, "sampling_params": {"max_new_tokens": 1}},
        lambda reply: reply["meta_info"]["prompt_tokens"],
    ),
    "/v1/messages": (
        {"messages": user(_BLOCKS), "max_tokens": 1},
        lambda reply: reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"],
    ),
    "/v1/messages/count_tokens": ({"messages": user(_BLOCKS)}, lambda reply: reply["input_tokens"]),
    "/api/generate": (
        {"prompt": QUESTION, "images": [VIDEO], "stream": False, "options": {"num_predict": 1}},
        lambda reply: reply["prompt_eval_count"],
    ),
}


@pytest.mark.parametrize("path", WATCHING)
def test_the_media_fields_work_as_in_chat(server, path):
    body, prompt_tokens = WATCHING[path]
    messages = user([{"type": "video", "video": VIDEO}, {"type": "text", "text": QUESTION}])
    counts = []
    for fields in ({}, {"video_max_frames": 1}, {"visual_token_budget": 140}):
        counts.append(prompt_tokens(server.http.post(path, json=body | fields).json()))
        assert counts[-1] == server.http.post("/tokenize", json={"messages": messages, **fields}).json()["count"]
    assert counts[1] < counts[0] < counts[2]


def test_an_empty_string_is_no_guide(server):
    empty = dict.fromkeys(("json_schema", "regex", "ebnf", "grammar", "guided_json", "guided_regex"), "")
    chat = server.http.post("/v1/chat/completions", json={"messages": user(SUM), "temperature": 0, **empty}).json()
    native = server.http.post("/generate", json={"text": turn(SUM), "sampling_params": {"temperature": 0, **empty}})
    assert chat["choices"][0]["message"]["content"] == native.json()["text"] == "The sum is 7."


def test_no_sampling_field_is_lost_on_the_way():
    """The pocket model is too sure of itself for most of these to change its answer."""
    few = {"temperature": 0.3, "top_k": 7, "top_p": 0.8}
    many = few | {"min_p": 0.1, "seed": 5, "presence_penalty": 0.4, "frequency_penalty": 0.6}
    ours = many | {"repetition_penalty": 1.2, "skip_special_tokens": False}
    body = {"messages": user(SUM), "max_tokens": 9, "thinking": {"type": "enabled", "budget_tokens": 3}}
    anthropic = MessagesRequest.model_validate(body | few).translate("id")
    assert vars(anthropic.sampling).items() >= few.items() and anthropic.prompt.thinking_budget == 3
    assert vars(ModelOptions.model_validate(many).translate(None)).items() >= many.items()
    assert vars(ChatRequest.model_validate(body | ours).translate("id").sampling).items() >= ours.items()


@pytest.mark.parametrize("path", [*WATCHING, "/api/chat", "/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_an_adapter_in_a_request_is_refused(server, path):
    body = {"messages": user(SUM), "input": SUM, "max_tokens": 1, "lora": [{"id": 0}]}
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400 and "GEMMA_ADAPTER" in reply.text
