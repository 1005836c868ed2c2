import itertools
import json

import pytest

from tests.protocols.samples import BLUE, COLOR, RED, RED_URI, SUM, TONES, VERDICT, VERDICTS, events, turn, video


@pytest.fixture
def generate(server):
    def generate(text=None, params=None, **fields):
        body = {"text": text, "sampling_params": {"temperature": 0, **(params or {})}, **fields}
        response = server.http.post("/generate", json=body)
        assert response.status_code == 200, response.text
        return events(response) if fields.get("stream") else response.json()

    return generate


def test_text_and_ids_give_the_reference_reply(generate, reference):
    case = reference["sum"]
    for reply in (generate(turn(SUM), rid="job-1"), generate(input_ids=case["prompt_ids"], rid="job-1")):
        meta = reply["meta_info"]
        assert (reply["text"], reply["output_ids"], meta["id"]) == ("The sum is 7.", case["reply_ids"], "job-1")
        assert meta["finish_reason"] == {"type": "stop", "matched": case["reply_ids"][-1]}
        assert (meta["prompt_tokens"], meta["completion_tokens"]) == (len(case["prompt_ids"]), len(case["reply_ids"]))


def test_a_prompt_gets_one_bos_whether_or_not_it_brings_one(generate):
    bare, led = (generate(text, {"max_new_tokens": 4}) for text in ("Rain is", "<bos>Rain is"))
    assert bare["meta_info"]["prompt_tokens"] == led["meta_info"]["prompt_tokens"]
    assert bare["output_ids"] == led["output_ids"]


def test_nulls_mean_the_defaults_and_put_works(server):
    params = dict.fromkeys(["max_new_tokens", "stop_token_ids", "json_schema", "regex", "top_p"])
    body = {"text": "Rain is", "sampling_params": params | {"stop": "", "ignore_eos": True}, "image_data": None}
    assert server.http.put("/generate", json=body).json()["meta_info"]["finish_reason"] == {
        "type": "length",
        "length": 128,
    }


def test_a_batch_takes_settings_and_media_for_each_prompt(generate):
    texts = [turn(f"<|image|>{COLOR}"), turn(SUM), turn("<|image|><|image|>What colors are these?")]
    params = [{"temperature": 0}, {"temperature": 0, "max_new_tokens": 2}, {"temperature": 0}]
    replies = generate(texts, sampling_params=params, image_data=[RED_URI, None, [BLUE, RED]], rid=["a", "b", "c"])
    assert [reply["text"] for reply in replies] == ["red", "The sum", "blue then red"]
    assert [reply["meta_info"]["id"] for reply in replies] == ["a", "b", "c"]


def test_a_batch_of_one_and_several_choices_get_lists(generate):
    assert [reply["text"] for reply in generate([turn(SUM)])] == ["The sum is 7."]
    assert [reply["text"] for reply in generate(turn(SUM), {"n": 2})] == ["The sum is 7."] * 2


def test_audio(generate, reference):
    reply = generate(turn("<|audio|>What do you hear?"), audio_data=TONES)
    assert (reply["text"], reply["meta_info"]["prompt_tokens"]) == ("low high", len(reference["audio"]["prompt_ids"]))


def test_a_video(generate):
    reply = generate(turn("<|video|>What colors are these?"), video_data=[video("red", "blue")])
    assert reply["text"] == "red then blue"


@pytest.mark.slow
def test_a_long_stream_resends_the_reply_less_often(generate):
    params = {"max_new_tokens": 250, "ignore_eos": True}
    stream = generate("Rain is", params, stream=True, return_logprob=True, top_logprobs_num=20)
    assert len(stream) < len(stream[-1]["meta_info"]["output_top_logprobs"]) == 250


def test_a_stream_is_cumulative(generate, reference):
    stream = generate(turn(SUM), stream=True, return_logprob=True, top_logprobs_num=2)
    for before, after in itertools.pairwise(stream):
        assert after["text"].startswith(before["text"])
        assert before["meta_info"]["finish_reason"] is None
    last, case = stream[-1], reference["sum"]
    assert (stream[0]["text"], last["text"]) == ("The", "The sum is 7.")
    scores, tops = last["meta_info"]["output_token_logprobs"], last["meta_info"]["output_top_logprobs"]
    assert [id for _, id, _ in scores] == last["output_ids"] == case["reply_ids"]
    assert "".join(text for _, _, text in scores) == case["reply"]
    assert [(top[0], len(top)) for top in tops] == [(score, 2) for score in scores]


def test_a_streamed_batch_says_which_prompt_each_event_is_for(generate):
    stream = generate([turn(SUM), turn("What is 1 plus 1?")], stream=True)
    assert {event["index"]: event["text"] for event in stream} == {0: "The sum is 7.", 1: "The sum is 2."}


def test_stop_strings(generate):
    reply = generate(turn(SUM), {"stop": ["m is"]})
    assert (reply["text"], reply["meta_info"]["finish_reason"]) == ("The su", {"type": "stop", "matched": "m is"})
    assert generate(turn(SUM), {"stop": "m is", "no_stop_trim": True})["text"] == "The sum is"


def test_guides(generate):
    assert json.loads(generate(turn(SUM), {"json_schema": json.dumps(VERDICT)})["text"]) in VERDICTS
    assert generate(turn(SUM), {"json_schema": '{"enum":["x"]}'})["text"] == '"x"'
    assert generate(turn(SUM), {"regex": "x{3}"})["text"] == "xxx"
    assert generate(turn(SUM), {"ebnf": 'root ::= "x" "y"'})["text"] == "xy"


def test_a_thought_is_set_apart_unless_special_tokens_are_kept(generate, reference):
    case = reference["sum, thinking"]
    reply = generate(input_ids=case["prompt_ids"])
    assert (reply["text"], reply["meta_info"]["reasoning"]) == ("The sum is 17.", "Add 8 and 9.")
    unparsed = generate(input_ids=case["prompt_ids"], params={"skip_special_tokens": False, "no_stop_trim": True})
    assert unparsed["text"] == case["reply"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text": None}, "text or input_ids"),
        ({"input_ids": [2]}, "text or input_ids"),
        ({"text": "<|image|>"}, "placeholder"),
        ({"image_data": RED}, "placeholder"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "1 entries for 2 prompts"),
        ({"text": ["a"] * 1000}, "Split it"),
        ({"sampling_params": {"regex": "a", "ebnf": 'root ::= "a"'}}, "only one"),
        ({"sampling_params": {"json_schema": "{"}}, "sampling_params.json_schema"),
        ({"sampling_params": {"max_new_tokens": "many"}}, "sampling_params.max_new_tokens"),
        ({"return_logprob": True, "logprob_start_len": -2}, "logprob_start_len"),
        *(
            ({name: "x"}, name)
            for name in ("input_embeds", "lora_path", "custom_logit_processor", "return_hidden_states")
        ),
    ],
)
def test_bad_requests(server, body, message):
    response = server.http.post("/generate", json={"text": "Rain is"} | body)
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_abort_ends_one_request_with_what_it_has(server):
    body = {"text": "Rain is", "rid": "long", "stream": True}
    body["sampling_params"] = {"max_new_tokens": 4000, "ignore_eos": True}
    with server.http.stream("POST", "/generate", json=body) as response:
        lines = (line for line in response.iter_lines() if line)
        next(lines)
        assert server.http.post("/abort_request", json={"rid": "other"}).json() == {"aborted": 0}
        assert server.http.post("/abort_request", json={"rid": "long"}).json() == {"aborted": 1}
        *_, last, done = lines
    assert json.loads(last.removeprefix("data: "))["meta_info"]["finish_reason"]["type"] == "abort"
    assert done == "data: [DONE]"


def test_flush_empties_the_prefix_cache(server, generate):
    generate(turn(SUM))
    assert generate(turn(SUM))["meta_info"]["cached_tokens"] > 0
    assert server.http.post("/flush_cache").status_code == 200
    assert generate(turn(SUM))["meta_info"]["cached_tokens"] == 0


def test_info_routes(server):
    model, limits = (server.http.get(f"/{name}_info").json() for name in ("model", "server"))
    assert [server.http.get(f"/get_{name}_info").json() for name in ("model", "server")] == [model, limits]
    assert model["served_model_name"] == server.http.get("/health").json()["model"]
    assert model["model_path"] == model["tokenizer_path"] == "model"
    assert (model["is_generation"], model["has_image_understanding"], limits["context_length"]) == (True, True, 4096)
    assert server.http.get("/health_generate").json() == {"success": True}
