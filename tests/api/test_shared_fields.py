"""Fields that mean the same in every protocol."""

import pytest

from tests.api.samples import SUM, turn, user, video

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
