"""A prompt's log-probabilities in OpenAI's, vLLM's and SGLang's spellings. tests/core holds them to transformers'."""

import json

import pytest

from tests.api.samples import COLOR, RED, SUM, turn


@pytest.fixture
def post(server):
    def post(path="/v1/completions", status=200, **body):
        response = server.http.post(path, json=body)
        assert response.status_code == status, response.text
        if not body.get("stream") or status != 200:
            return response.json()
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    return post


@pytest.mark.parametrize("bos", [0, 1, 3])
def test_scores_line_up_with_the_ids_that_were_sent(post, reference, bos):
    """As lm-evaluation-harness reads them: by the length of its context, up to the one token that it generates."""
    case = reference["sum"]
    context = case["prompt_ids"][:1] * bos + case["prompt_ids"][1:]
    ids, cut = context + case["reply_ids"], len(context)
    expected = pytest.approx([top[0][1] for top in case["top_logprobs"]], abs=0.02)

    scores = post(prompt=ids, echo=True, logprobs=1, max_tokens=1)["choices"][0]["logprobs"]
    assert scores["token_logprobs"][cut:-1] == expected
    assert "".join(scores["tokens"][cut:-1]) == "The sum is 7.<turn|>"
    assert [max(top.values()) for top in scores["top_logprobs"][cut:-1]] == scores["token_logprobs"][cut:-1]
    assert scores["token_logprobs"][0] is scores["top_logprobs"][0] is None

    for start in (0, 1, cut - 1):
        fields = {"return_logprob": True, "top_logprobs_num": 2, "logprob_start_len": start}
        info = post("/generate", input_ids=ids, sampling_params={"max_new_tokens": 1}, **fields)["meta_info"]
        entries, tops = info["input_token_logprobs"], info["input_top_logprobs"]
        assert [entry[1] for entry in entries] == ids[start:]
        assert [entry[0] for entry in entries[cut - start :]] == scores["token_logprobs"][cut:-1]
        assert (entries[0][0], tops[0], tops[-1][0], len(tops[-1])) == (None, None, entries[-1], 2)


@pytest.mark.parametrize("bos", ["", "<bos>"])
def test_echoed_tokens_point_into_the_text_whole_or_streamed(post, bos):
    body = {"prompt": [bos + turn("Où 🙂?"), bos + turn(SUM)], "echo": True, "logprobs": 2, "max_tokens": 3, "n": 2}
    chunks = [chunk["choices"][0] for chunk in post(**body, temperature=0, stream=True)]
    for choice in post(**body, temperature=0)["choices"]:
        scores = choice["logprobs"]
        assert scores["tokens"][0] == "<bos>"
        for token, at in list(zip(scores["tokens"], scores["text_offset"], strict=True))[not bos :]:
            assert token.startswith("bytes:") or choice["text"].startswith(token, at)
        own = [chunk["logprobs"] for chunk in chunks if chunk["index"] == choice["index"]]
        assert {name: [item for piece in own for item in piece[name]] for name in scores} == scores


def test_an_images_positions_have_no_score(post):
    fields = {"return_logprob": True, "logprob_start_len": 0, "visual_token_budget": 70}
    reply = post("/generate", text=turn(f"<|image|>{COLOR}") + "red", image_data=RED, **fields)
    entries = reply["meta_info"]["input_token_logprobs"]
    assert len(entries) == reply["meta_info"]["prompt_tokens"]
    assert all((value is None) == (text in ("<bos>", "<|image|>")) for value, _, text in entries)
    assert entries[-1][0] > -0.1
