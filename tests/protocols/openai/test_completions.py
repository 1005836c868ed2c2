import openai
import pytest

from tests.protocols.samples import COLOR, RED, SUM, TOOL, WEATHER, turn, user

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI has retired this route; load tools have not.


def complete(client, prompt, **fields):
    return client.completions.create(model="any", prompt=prompt, temperature=0, **fields)


def test_text_and_ids_give_one_answer(client, reference):
    case = reference["sum"]
    for prompt in (turn(SUM), case["prompt_ids"]):
        reply = complete(client, prompt)
        assert (reply.choices[0].text, reply.choices[0].finish_reason) == ("The sum is 7.", "stop")
        assert reply.usage.prompt_tokens == len(case["prompt_ids"])


@pytest.mark.parametrize("bos", [0, 1, 2])
def test_without_add_special_tokens_the_prompt_is_as_it_was_sent(server, reference, bos):
    ids = reference["sum"]["prompt_ids"]
    for prompt in ("<bos>" * bos + turn(SUM), ids[:1] * bos + ids[1:]):
        body = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0, "add_special_tokens": False}
        reply = server.http.post("/v1/completions", json=body).json()
        assert "".join(reply["choices"][0]["logprobs"]["tokens"]) == "<bos>" * bos + turn(SUM)
        assert reply["usage"]["prompt_tokens"] == bos + len(ids) - 1


def test_a_batch_numbers_its_choices_prompt_by_prompt(client):
    reply = complete(client, [turn(SUM), turn("What is 1 plus 1?")], n=2)
    assert [(choice.index, choice.text[-2]) for choice in reply.choices] == list(enumerate("7722"))


def test_a_streamed_batch_adds_up_to_the_whole(server):
    # OpenAI's type for a piece forbids the null finish reason that OpenAI itself sends, so this client is not strict.
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
    prompts, texts = [turn(SUM), turn("Count to 50.")], ["", ""]
    *chunks, last = complete(client, prompts, stream=True, echo=True, stream_options={"include_usage": True})
    for [choice] in (chunk.choices for chunk in chunks):
        texts[choice.index] += choice.text
    whole = complete(client, prompts)
    assert texts == [prompt + choice.text for prompt, choice in zip(prompts, whole.choices, strict=True)]
    assert last.usage.completion_tokens == whole.usage.completion_tokens == 7 + 16


def test_logprobs_point_into_the_text(client):
    [choice] = complete(client, turn(SUM), logprobs=2, max_tokens=5).choices
    scores = choice.logprobs
    assert all(choice.text.startswith(token, at) for token, at in zip(scores.tokens, scores.text_offset, strict=True))
    assert [max(top.values()) for top in scores.top_logprobs] == scores.token_logprobs
    assert [len(top) for top in scores.top_logprobs] == [2] * 5


@pytest.mark.parametrize("fields", [{"suffix": "x"}, {"best_of": 3}, {"logprobs": 21, "echo": True}])
def test_what_cannot_be_honored_is_refused(client, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        complete(client, "Rain is", **fields)


def test_tokenize_gives_the_ids_that_the_model_sees(server, reference):
    def tokenize(**body):
        return server.http.post("/tokenize", json=body).json()

    ids = reference["call, thinking"]["prompt_ids"]
    reply = tokenize(messages=user(WEATHER), tools=[TOOL], chat_template_kwargs={"enable_thinking": True})
    assert (reply["tokens"], reply["count"], reply["max_model_len"]) == (ids, len(ids), 4096)
    ids = reference["sum"]["prompt_ids"]
    assert tokenize(prompt=turn(SUM))["tokens"] == ids
    bare = tokenize(prompt=turn(SUM), add_special_tokens=False, return_token_strs=True)
    assert (bare["tokens"], "".join(bare["token_strs"])) == (ids[1:], turn(SUM))
    assert server.http.post("/detokenize", json={"tokens": ids}).json()["prompt"] == "<bos>" + turn(SUM)


@pytest.mark.parametrize("bos", ["", "<bos>"])
def test_a_prompt_with_a_placeholder_can_be_tokenized_for_generate(server, bos):
    ids = server.http.post("/tokenize", json={"prompt": bos + turn(f"<|image|>{COLOR}")}).json()["tokens"]
    assert ids.count(ids[0]) == 1
    body = {"input_ids": ids, "image_data": RED, "sampling_params": {"temperature": 0}}
    assert server.http.post("/generate", json=body).json()["text"] == "red"


@pytest.mark.parametrize(("path", "body"), [("/tokenize", {}), ("/detokenize", {"tokens": [10**6]})])
def test_bad_tokenizer_requests(server, path, body):
    assert server.http.post(path, json=body).status_code == 400
