"""What must not leave the server: through its log, through a reply, or to the hub."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.settings import Settings
from tests.pooling.cases import RECORDED
from tests.support.loading import load
from tests.support.paths import POCKET, ROOT
from tests.support.server import launch
from tests.support.waiting import eventually

CHAT = "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "strict": True, "parameters": parameters}}


def test_nothing_in_the_log_opens_a_stored_response(server):
    before = len(server.log)
    stored = server.http.post("/v1/responses", json={"input": "What is 3 plus 4?", "temperature": 0}).json()
    id, item = stored["id"], stored["output"][0]["id"]
    assert server.http.get(f"/v1/responses/{id}").json() == stored
    server.http.get(f"/v1/responses/{id}/input_items")
    server.http.post("/v1/responses", json={"input": [{"type": "item_reference", "id": f"{item}0"}]})
    last = server.http.post("/v1/responses", json={"input": "Hi", "previous_response_id": id, "max_output_tokens": 1})
    eventually(lambda: last.headers["x-request-id"] in server.log)

    assert last.json()["id"].endswith(last.headers["x-request-id"])  # By this, a reply is found in the log.
    words = set(re.findall(r"[0-9a-f]{32,}", server.log[before:]))
    assert len(words) >= 5
    for word in words:
        assert server.http.get(f"/v1/responses/resp_{word}").status_code == 404
        reference = {"input": [{"type": "item_reference", "id": f"msg_{word}_0"}]}
        assert server.http.post("/v1/responses", json=reference).status_code == 404


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, HI | {"guided_regex": "zebra(("}),
        (CHAT, HI | {"guided_grammar": "start: zebra"}),
        (CHAT, HI | {"guided_json": {"properties": {"zebra": {"type": "array", "uniqueItems": True}}}}),
        (CHAT, HI | {"tools": [tool("zebra"), tool("zebra")]}),
        (CHAT, HI | {"tools": [tool("zebra", properties={"zebra": {"type": "array", "uniqueItems": True}})]}),
        (CHAT, HI | {"logit_bias": {"zebra": 1}}),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "zebra://x"}]}]}),
        ("/v1/responses", {"input": "Hi", "previous_response_id": "zebra"}),
        ("/v1/responses", {"input": "Hi", "metadata": {"zebra": 1}}),
        ("/v1/messages", HI | {"tool_choice": {"type": "tool", "name": "zebra"}}),
        ("/api/chat", HI | {"format": {"$ref": "#/zebra"}}),
        ("/generate", {"text": "Hi", "sampling_params": {"regex": "zebra(("}}),
    ],
)
def test_a_refusal_quotes_the_caller_only_to_the_caller(server, path, body):
    before = len(server.log)
    reply = server.http.post(path, json=body)
    assert reply.status_code == 400 and "zebra" in reply.text
    eventually(lambda: reply.headers["x-request-id"] in server.log)
    assert "zebra" not in server.log[before:]


@pytest.mark.slow
def test_no_reply_says_where_a_folder_lies(cache_dir, tmp_path):
    search = {"embedding_model": str(RECORDED / "bert"), "rerank_model": str(RECORDED / "bert-rerank")}
    (tmp_path / "cut.png").write_bytes((POCKET / "media" / "red-top.png").read_bytes()[:60])
    (tmp_path / "cut.wav").write_bytes(b"RIFF")
    (tmp_path / "cut.pdf").write_bytes(b"%PDF-1.7")
    parts = [
        {"type": kind, kind: name} for kind in ("image", "audio", "video") for name in ("cut.png", "cut.wav", "no")
    ]
    parts.append({"type": "file", "file": {"file_url": "cut.pdf"}})
    with (
        load(cache_dir, media=True, media_dir=tmp_path, **search) as engine,
        TestClient(create_app(Settings(), engine)) as client,
    ):
        api = client.get("/openapi.json")
        replies = [api, client.post("/v1/audio/transcriptions", files={"file": b"RIFF"})]
        body = HI | {"input": "Hi", "prompt": "Hi", "text": "Hi", "query": "Hi", "options": {"num_predict": 1}}
        for path, methods in api.json()["paths"].items():
            replies += [client.request(method, path, json=body) for method in methods]
        replies.append(client.post("/v1/rerank", json={"query": "Hi", "documents": ["Hi"]}))
        replies += [client.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]}) for part in parts]
    for reply in replies:
        said = reply.text + str(reply.headers)
        assert not any(json.dumps(str(folder))[1:-1] in said for folder in (ROOT, cache_dir, tmp_path)), reply.url


@pytest.mark.parametrize(("secret", "sent"), [("ghp_theirs", set()), ("hf_ours", {"Bearer hf_ours"})])
@pytest.mark.slow
def test_the_hub_gets_an_access_token_only_if_it_is_its_own(tmp_path, secret, sent):
    seen = set()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.add(self.headers["authorization"])
            self.send_error(404)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path, "HF_HUB_OFFLINE": "0"}
        with launch(
            GEMMA_MODEL="nobody/nothing", ACCESS_TOKEN=secret, HF_TOKEN="", no_proxy="*", **variables
        ) as server:
            server.process.wait(120)
        hub.shutdown()
    assert seen and seen - {None} == sent
