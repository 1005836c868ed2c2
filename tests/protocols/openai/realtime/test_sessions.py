import base64
import io
import json
import runpy
import sys
import uuid
from types import SimpleNamespace

import pytest

from tests.media.makers import HIGH, LOW, MIDDLE, picture, recording, saved, tones, uri, video
from tests.protocols.openai.realtime.talking import MANUAL, pcm, said, talking, typed
from tests.support.paths import POCKET, ROOT

CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "The city."}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "get_weather", "description": "Look up the weather.", "parameters": CITY}
TRANSCRIPT = "conversation.item.input_audio_transcription"


def encoder_runs(server):
    lines = server.http.get("/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if 'runs_total{component="audio_encoder"' in line)


def test_a_typed_conversation_streams_in_order_and_remembers(server):
    with talking(server.url, instructions="Be brief.") as talk:
        assert said(talk.ask("My name is Ada.")) == "Hello, Ada."
        assert "".join(event.delta for event in talk.of("response.output_text.delta")) == "Hello, Ada."
        assert list(dict.fromkeys(event.type for event in talk.seen[4:])) == [
            "response.created",
            "response.output_item.added",
            "conversation.item.added",
            "response.content_part.added",
            "response.output_text.delta",
            "response.output_text.done",
            "response.content_part.done",
            "conversation.item.done",
            "response.output_item.done",
            "response.done",
        ]
        assert said(talk.ask("What is my name?")) == "Your name is Ada."


def test_history_can_be_given_reordered_and_deleted(server):
    with talking(server.url) as talk:
        talk.add(typed("What is my name?", id="question"))
        assert talk.add(typed("My name is Chen.", id="name"), previous_item_id="root").previous_item_id is None
        talk.add(typed("Hello, Chen.", "assistant"), previous_item_id="name")
        aside = talk.respond(conversation="none", metadata={"topic": "names"})
        assert (said(aside), aside.metadata, aside.conversation_id) == ("Your name is Chen.", {"topic": "names"}, None)
        assert talk.add(typed("What is 3 plus 4?", id="sum")).previous_item_id == "question"
        alone = talk.respond(conversation="none", input=[{"type": "item_reference", "id": "sum"}])
        assert said(alone) == "The sum is 7." and alone.usage.input_tokens < aside.usage.input_tokens
        talk.connection.conversation.item.delete(item_id="sum")
        talk.until("conversation.item.deleted")
        talk.connection.conversation.item.retrieve(item_id="name")
        assert talk.until("conversation.item.retrieved").item.content[0].text == "My name is Chen."
        assert said(talk.respond()) == "Your name is Chen."


def test_tools(server):
    with talking(server.url, tools=[WEATHER]) as talk:
        calls = talk.ask("What is the weather in Tokyo and Paris?").output
        assert [json.loads(call.arguments)["city"] for call in calls] == ["Tokyo", "Paris"]
        done = talk.of("response.function_call_arguments.done")
        assert [(event.call_id, event.output_index) for event in done] == [(calls[0].call_id, 0), (calls[1].call_id, 1)]
    with talking(server.url, tools=[WEATHER]) as talk:
        forced = {"tool_choice": {"type": "function", "name": "get_weather"}, "parallel_tool_calls": False}
        aside = talk.respond(conversation="none", input=[typed("What is the weather in Tokyo and Paris?")], **forced)
        assert [item.name for item in aside.output] == ["get_weather"]
        (call,) = talk.ask("What is the weather in Lima?").output
        talk.add({"type": "function_call_output", "call_id": call.call_id, "output": "windy"})
        assert said(talk.respond()) == "It is windy in Lima."
        talk.connection.conversation.item.delete(item_id=call.id)  # Its output must not make the session a dead end.
        assert talk.ask("What is 3 plus 4?", max_output_tokens=1).status == "incomplete"


def test_the_server_finds_the_turn_and_the_model_hears_it(server):
    with talking(server.url, audio={"input": {"transcription": {"model": "any"}}}) as talk:
        talk.append(pcm(0, 0, LOW, HIGH, 0))
        started, stopped = (talk.until(f"input_audio_buffer.speech_{what}") for what in ("started", "stopped"))
        assert abs(started.audio_start_ms - (2000 - 300)) < 100 and abs(stopped.audio_end_ms - (4000 + 500)) < 200
        assert said(talk.until("response.done").response) == "low high"
        written = (talk.of(f"{TRANSCRIPT}.completed") or [talk.until(f"{TRANSCRIPT}.completed")])[0]
        assert written.transcript == "low high"
        assert written.item_id == started.item_id == talk.of("input_audio_buffer.committed")[0].item_id


@pytest.mark.parametrize(("type", "format", "codec"), [("pcmu", "mulaw", "pcm_mulaw"), ("pcma", "alaw", "pcm_alaw")])
def test_a_transcription_session_on_a_telephone_line(server, type, format, codec):
    audio = {"input": {"format": {"type": f"audio/{type}"}}}
    include = ["item.input_audio_transcription.logprobs"]
    with talking(server.url, {"intent": "transcription"}, audio=audio, include=include) as talk:
        talk.append(recording(tones(0, MIDDLE, 0, HIGH, 0, rate=8000), 8000, format, codec), 160)
        first, second = (talk.until(f"{TRANSCRIPT}.completed") for _ in range(2))
        assert (first.transcript, second.transcript) == ("middle", "high") and -1 < first.logprobs[0].logprob < 0
        assert "".join(event.delta for event in talk.of(f"{TRANSCRIPT}.delta")) == "middlehigh"
        assert not talk.of("response.created")


def test_manual_commits_and_earlier_turns_come_from_the_caches(server):
    with talking(server.url, audio=MANUAL) as talk:
        talk.append(pcm(HIGH))
        talk.connection.input_audio_buffer.clear()
        before, replies = encoder_runs(server), []
        for turn in range(10):
            talk.append(pcm(LOW + turn + 1))
            talk.connection.input_audio_buffer.commit()
            replies.append(talk.respond(max_output_tokens=4))
        assert said(replies[0]) == "low" and not talk.of("input_audio_buffer.speech_started")
        assert encoder_runs(server) - before == 10
        computed = [reply.usage.input_tokens - reply.usage.input_token_details.cached_tokens for reply in replies]
        assert max(computed[1:]) < 25 + 20  # One second of sound, and the turn's frame.


def test_sound_and_pictures_in_items(server):
    def message(*content):
        return {"type": "message", "role": "user", "content": list(content)}

    with talking(server.url) as talk:
        sound = {"type": "input_audio", "audio": base64.b64encode(pcm(MIDDLE)).decode()}
        assert said(talk.respond(conversation="none", input=[message(sound)])) == "middle"
        talk.connection.conversation.item.create(item=message({"type": "input_image", "image_url": uri(b"words")}))
        assert "item.content[0]" in talk.until("error").error.message
        for data, fault in [
            ({"file_data": "notes.txt"}, "base64"),
            ({"file_url": "notes.txt"}, "must be a data URI"),
            ({"file_data": uri(b"%PDF-1.7 cut")}, "cannot be read as a PDF"),
        ]:
            talk.connection.conversation.item.create(item=message({"type": "input_file", **data}))
            assert fault in talk.until("error").error.message
        image = {"type": "input_image", "image_url": uri(saved(picture("blue"))), "detail": "low"}
        talk.add(message(image, {"type": "input_text", "text": "What color is this?"}))
        assert said(talk.respond()) == "blue"
        talk.add(message(image | {"detail": "auto"}))
        talk.connection.send_raw(json.dumps(update(visual_token_budget=7)))
        assert "280" in talk.until("error").error.message


def test_when_the_context_fills_the_oldest_turns_go(server):
    with talking(server.url, truncation="disabled", max_output_tokens=1) as talk:
        talk.add(typed("Be brief.", "system"))
        for turn in range(12):
            talk.add(typed("1 2 3 4 " * 50, id=f"turn{turn}"))
        assert talk.respond().status_details.error.code == "context_length_exceeded"
        talk.connection.session.update(session={"type": "realtime", "truncation": "auto"})
        assert 0.5 * 4096 < talk.respond().usage.input_tokens <= 0.7 * 4096
        deleted = [event.item_id for event in talk.of("conversation.item.deleted")]
        assert deleted and deleted == [f"turn{turn}" for turn in range(len(deleted))]
        assert talk.ask("Hello.").usage.input_token_details.cached_tokens > 0.5 * 4096
        assert len(talk.of("conversation.item.deleted")) == len(deleted)


def test_a_long_tool_loop_loses_its_oldest_rounds_and_keeps_its_task(server):
    with talking(server.url, tools=[WEATHER], max_output_tokens=1) as talk:
        talk.add(typed("What is the weather in Lima?"))
        for n in range(12):
            talk.add({"type": "function_call", "id": f"call{n}", "call_id": f"c{n}", "name": "get_weather"})
            talk.add({"type": "function_call_output", "id": f"out{n}", "call_id": f"c{n}", "output": "1 2 3 4 " * 50})
        assert 0.5 * 4096 < talk.respond().usage.input_tokens <= 0.7 * 4096
        deleted = [event.item_id for event in talk.of("conversation.item.deleted")]
        assert deleted and deleted == [f"{kind}{n}" for n in range(len(deleted) // 2) for kind in ("call", "out")]


def test_sampling_fields_are_applied(server):
    with talking(server.url, stop=[" is"]) as talk:
        question = {"conversation": "none", "input": [typed("What is 3 plus 4?")]}
        assert said(talk.respond(**question)) == "The sum"
        assert said(talk.respond(**question, stop=[" 7"])) == "The sum is"
        assert said(talk.respond(**question, stop_sequences=[" 7"])) == "The sum is"
        assert said(talk.respond(**question, stop_sequences=[])) == "The sum is 7."
        talk.connection.session.update(session={"type": "realtime", "stop_sequences": [" sum"]})
        assert said(talk.respond(**question)) == "The"


def test_the_latest_thinking_budget_holds_in_any_spelling(server):
    def expected(budget):
        body = {"input": "What is 3 plus 4?", "temperature": 0, "reasoning": {"effort": "low", "max_tokens": budget}}
        return server.http.post("/v1/responses", json=body).json()["usage"]["output_tokens"]

    assert len({expected(1), expected(3), expected(-1)}) == 3
    question = {"conversation": "none", "input": [typed("What is 3 plus 4?")]}
    with talking(server.url, reasoning={"effort": "low"}, thinking_token_budget=1) as talk:
        assert talk.respond(**question).usage.output_tokens == expected(1)
        assert talk.respond(**question, reasoning={"max_tokens": 3}).usage.output_tokens == expected(3)
        assert talk.respond(**question, max_thinking_tokens=-1).usage.output_tokens == expected(-1)


def test_a_tool_is_declared_as_in_responses(server):
    tool = WEATHER | {"output_schema": {"description": "In kelvin."}}
    counted = server.http.post("/v1/responses/input_tokens", json={"input": "Hi", "tools": [tool]}).json()
    with talking(server.url, tools=[tool], max_output_tokens=1) as talk:
        assert talk.seen[-1].session.tools[0].model_dump() == tool
        assert talk.ask("Hi").usage.input_tokens == counted["input_tokens"]


def test_a_salt_parts_the_prefix_cache(server):
    def cached(session, **response):
        with talking(server.url, cache_salt=session, max_output_tokens=1) as talk:
            return talk.ask("What is 3 plus 4?", **response).usage.input_token_details.cached_tokens > 0

    one, other, third = (uuid.uuid4().hex for _ in range(3))
    assert [cached(one), cached(other), cached(one), cached(one, cache_salt=third)] == [False, False, True, False]


@pytest.mark.parametrize("live", [True, False], ids=["session", "upload"])
def test_a_salt_parts_the_caches_of_transcription(server, live):
    def encoded(salt):
        before = encoder_runs(server)
        if live:
            with talking(server.url, {"intent": "transcription"}, audio=MANUAL, cache_salt=salt) as talk:
                talk.append(pcm(LOW))
                talk.connection.input_audio_buffer.commit()
                talk.until(f"{TRANSCRIPT}.completed")
        else:
            file = (POCKET / "media" / "middle.wav").read_bytes()
            server.http.post("/v1/audio/transcriptions", files={"file": file}, data={"cache_salt": salt})
        return encoder_runs(server) - before

    one, other = uuid.uuid4().hex, uuid.uuid4().hex
    assert [encoded(one), encoded(other), encoded(one)] == [1, 1, 0]


def test_a_video_follows_the_sessions_media_fields(server):
    clip = uri(video([picture("blue")], sound=tones(LOW, seconds=2, rate=8000), rate=8000))
    content = [{"type": "input_video", "video_url": clip}, {"type": "input_text", "text": "What color is this?"}]
    question = {"conversation": "none", "input": [{"type": "message", "role": "user", "content": content}]}
    with talking(server.url, use_audio_in_video=False) as talk:
        silent, heard = talk.respond(**question), talk.respond(**question, use_audio_in_video=True)
        assert said(silent) == "blue" and heard.usage.input_tokens - silent.usage.input_tokens >= 2 * 25


def test_a_sound_file_is_heard_under_audio_url(server, reference):
    case = next(case for case in reference.values() if "middle.wav" in json.dumps(case["messages"]))
    (message,) = case["messages"]
    sound = {"type": "input_audio", "audio_url": uri((POCKET / "media" / "middle.wav").read_bytes())}
    content = [{"type": "input_text", "text": part["text"]} if "text" in part else sound for part in message["content"]]
    with talking(server.url, temperature=0) as talk:
        response = talk.respond(conversation="none", input=[{"type": "message", "role": "user", "content": content}])
    assert (said(response), response.usage.input_tokens) == ("middle", len(case["prompt_ids"]))


def update(**session):
    return {"type": "session.update", "session": {"type": "realtime", **session}}


def test_a_client_that_asks_for_a_voice_gets_its_other_settings_and_text(server):
    audio = {"input": {"transcription": {"model": "any"}}, "output": {"voice": "marin"}}
    with talking(server.url, output_modalities=["audio"], tools=[WEATHER], audio=audio) as talk:
        session = talk.seen[-1].session
        assert (session.output_modalities, session.tools[0].name) == (["text"], "get_weather")
        assert session.audio.input.transcription.to_dict() == {"model": "any"}
        response = talk.ask("What is the weather in Lima?", output_modalities=["audio"])
        assert (response.output_modalities, response.output[0].name) == (["text"], "get_weather")
        talk.connection.conversation.item.retrieve(item_id="gone")
        assert talk.until("error").error.code == "item_retrieve_invalid_item_id"


def test_a_question_is_written_down_before_its_answer_ends(server):
    with talking(server.url, audio={"input": {"transcription": {}}}) as talk:
        talk.append(pcm(0, LOW, 0))
        talk.until("response.done")
        types = [event.type for event in talk.seen]
        assert types.index(f"{TRANSCRIPT}.completed") < types.index("response.output_text.done")


def test_a_bad_event_gets_an_error_and_changes_nothing(server):
    orphan = {"type": "function_call_output", "call_id": "none", "output": ""}
    cases = [
        (update(output_modalities=["video"], instructions="x"), "output_modalities"),
        (update(tools=[WEATHER | {"name": f"tool{number}"} for number in range(8000)]), "at most 512"),
        (update(tools=[WEATHER | {"parameters": {"enum": [[]] * 200_000}}]), "the limit is 8 MiB"),
        ({"type": "response.create", "response": {"metadata": {"a": "b" * (9 << 20)}}}, "the limit is 8 MiB"),
        ({"type": "response.create", "response": {"input": [orphan]}}, "No call before"),
        (update(max_tokens=5), "use max_output_tokens"),
        (update(top_p=7), "top_p must be"),
        (update(logit_bias={"99999": 1}), "logit_bias holds"),
        (update(tools=[WEATHER, WEATHER]), "two tools"),
        (update(tool_choice={"type": "function", "name": "gone"}), "not in tools"),
        (update(instructions="1 2 " * 4096), "too long"),
        (update(bad_words=["sum"]), "bad_words is not supported"),
        ({"type": "response.create", "response": {"stop_regex": "a"}}, "stop_regex is not supported"),
        (update(n=2), "n is not supported"),
        (update(reasoning_effort="high"), "use reasoning.effort"),
        (update(tools=[{"name": "a", "input_schema": CITY}]), "put the schema in parameters"),
        (update(turn_detection=None), "audio.input.turn_detection"),
        (update(audio={"input": {"format": {"type": "audio/pcm", "rate": 16000}}}), "is 24000"),
        (update(audio={"input": {"transcription": {"language": "xx"}}}), "ISO 639-1"),
        (update(audio={"input": {"turn_detection": {"threshold": 2}}}), "session.audio.input.turn_detection.threshold"),
        (update(type="other"), "session.type"),
        (update(tools=[{"type": "mcp", "name": "a"}]), "session.tools[0].type"),
        ({"type": "input_audio_buffer.append", "audio": "é*"}, "base64"),
        ({"type": "input_audio_buffer.commit"}, "holds 0 ms"),
        ({"type": "response.cancel"}, "Cancellation failed: no such response"),
        ({"type": "conversation.item.delete", "item_id": "gone"}, "no item gone"),
        ({"type": "conversation.item.create", "item": orphan}, "No call"),
        ({"type": "conversation.item.create"}, "item is required"),
        ({"type": "conversation.item.truncate"}, "answers in text"),
        ({"type": "dance"}, "must be one of"),
    ]
    with talking(server.url) as talk:
        for number, (event, why) in enumerate(cases):
            talk.connection.send_raw(json.dumps(event | {"event_id": f"e{number}"}))
            error = talk.until("error").error
            assert why in error.message and (error.event_id, error.type) == (f"e{number}", "invalid_request_error")
        for raw in ("{", "[]", b"\xff\0", "[" * 500):
            talk.connection.send_raw(raw)
            assert "JSON" in talk.until("error").error.message
        talk.connection.send_raw(json.dumps(update(audio={"input": {"turn_detection": {"type": "semantic_vad"}}})))
        session = talk.until("session.updated").session
        assert (session.instructions, session.audio.input.turn_detection.type) == ("", "server_vad")
        assert said(talk.ask("What is 3 plus 4?")) == "The sum is 7."


@pytest.mark.parametrize(
    ("arguments", "sound", "printed"),
    [([], pcm(0, LOW, HIGH), "low high\n"), (["What is the weather in Paris?"], b"", "It is rainy in Paris.\n")],
    ids=["spoken", "typed"],
)
def test_the_example_agent(server, monkeypatch, capsys, arguments, sound, printed):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(sys, "argv", ["voice_agent.py", *arguments])
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(buffer=io.BytesIO(sound)))
    runpy.run_path(str(ROOT / "examples" / "voice_agent.py"), run_name="__main__")
    assert capsys.readouterr() == (printed, "")
