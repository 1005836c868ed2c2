"""A prompt's log-probabilities in OpenAI's, vLLM's and SGLang's spellings. tests/core holds them to transformers'."""

import json

import pytest

from tests.protocols.samples import COLOR, RED, SUM, turn, user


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
    assert info["cached_tokens"] == len(case["prompt_ids"]) - 2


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


def test_max_tokens_0_only_scores(post, reference):
    ids = reference["sum"]["prompt_ids"]
    reply = post(prompt=turn(SUM), echo=True, logprobs=0, max_tokens=0, n=2)
    assert reply["usage"]["completion_tokens"] == 0
    for choice in reply["choices"]:
        assert (choice["text"], choice["finish_reason"]) == (turn(SUM), "length")
        assert len(choice["logprobs"]["token_logprobs"]) == len(ids)
    fields = {"return_logprob": True, "logprob_start_len": 0, "stream": True}
    (event,) = post("/generate", input_ids=ids, sampling_params={"max_new_tokens": 0}, **fields)
    assert (event["output_ids"], len(event["meta_info"]["input_token_logprobs"])) == ([], len(ids))


def test_a_prompt_may_fill_the_context_only_if_nothing_is_generated(post, reference):
    ids = reference["sum"]["prompt_ids"][:1] + [300] * 4095
    fields = {"return_logprob": True, "logprob_start_len": 4090, "sampling_params": {"max_new_tokens": 0}}
    assert len(post("/generate", input_ids=ids, **fields)["meta_info"]["input_token_logprobs"]) == 6
    for prompt, count in [(ids, 1), ([*ids, 300], 0)]:
        assert post(status=400, prompt=prompt, max_tokens=count)["error"]["code"] == "context_length_exceeded"
    assert post(prompt=ids[:-2], max_tokens=10**6, ignore_eos=True)["usage"]["completion_tokens"] == 2


@pytest.mark.parametrize("top", [0, 3])
def test_vllms_spelling(post, reference, top):
    ids = reference["sum"]["prompt_ids"]
    (choice,) = post(prompt=ids, prompt_logprobs=top, echo=True, logprobs=1, max_tokens=0)["choices"]
    first, *entries = choice["prompt_logprobs"]
    own = [entry[str(id)] for entry, id in zip(entries, ids[1:], strict=True)]
    assert [first, *(one["logprob"] for one in own)] == choice["logprobs"]["token_logprobs"]
    assert [one["decoded_token"] for one in own] == choice["logprobs"]["tokens"][1:]
    for entry, one in zip(entries, own, strict=True):
        assert {other["rank"] for other in entry.values()} == {*range(1, top + 1), one["rank"]}
    assert max(map(len, choice["logprobs"]["top_logprobs"][1:])) <= 2
    chat = post("/v1/chat/completions", messages=user(SUM), prompt_logprobs=top, max_tokens=1)
    assert chat["prompt_logprobs"] == choice["prompt_logprobs"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "prompt_logprobs": 21}),
        ("/v1/completions", {"prompt": "a", "prompt_logprobs": -1}),
        ("/v1/chat/completions", {"messages": user("a"), "prompt_logprobs": 0, "stream": True}),
        ("/v1/responses", {"input": "a", "prompt_logprobs": 1}),
    ],
)
def test_what_cannot_be_scored_is_refused(post, path, body):
    assert post(path, 400, **body)["error"]["param"] == "prompt_logprobs"
