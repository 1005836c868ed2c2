"""Embeddings, reranking and the models' names, through a server and the official clients."""

import numpy as np
import ollama
import openai
import pytest
import transformers

from tests.pooling.cases import QUERY, RECORDED, TEXTS
from tests.support.server import serve

SHORT = TEXTS[:-1]


@pytest.fixture(scope="module")
def searching():
    """Its embedding model does not normalize."""
    models = {"GEMMA_EMBEDDING_MODEL": RECORDED / "roberta", "GEMMA_RERANK_MODEL": RECORDED / "bert-rerank"}
    with serve({"precision": {"embedding": "fp32", "rerank": "fp32"}}, GEMMA_SERVED_NAME="house", **models) as server:
        yield server


@pytest.fixture(scope="module")
def client(searching):
    with openai.OpenAI(base_url=f"{searching.url}/v1", api_key="-", max_retries=0) as it:
        yield it


def same(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-5)


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])  # The client asks for base64 by default.
def test_openai_embeddings(client, expected, form):
    reply = client.embeddings.create(model="text-embedding-3-small", input=SHORT, **form)
    same([item.embedding for item in reply.data], expected["roberta"][:-1])
    assert (reply.model, [item.index for item in reply.data]) == ("roberta", list(range(len(SHORT))))
    one = client.embeddings.create(model="", input=QUERY, dimensions=8, extra_body={"input_type": "query"}, **form)
    same([one.data[0].embedding], expected["roberta:query"][:, :8])
    assert (
        one.usage.prompt_tokens
        == one.usage.total_tokens
        == len(["[CLS]", "query", ":", "When", "does", "the", "ferry", "leave", "?", "[SEP]"])
    )


def test_ollama_embeddings(searching, expected):
    with ollama.Client(searching.url) as client:
        whole = expected["roberta"]
        same(client.embed("any", TEXTS).embeddings, whole / np.linalg.norm(whole, axis=1, keepdims=True))
        same(client.embed("any", TEXTS[0], dimensions=4).embeddings[0], whole[0, :4] / np.linalg.norm(whole[0, :4]))
        same(client.embeddings("any", TEXTS[-1]).embedding, whole[-1])
        assert (client.embed("any").embeddings, client.embeddings("any").embedding) == ([], [])
        with pytest.raises(ollama.ResponseError, match=r"input\[7\] has"):
            client.embed("any", TEXTS, truncate=False)


@pytest.mark.slow
def test_a_setting_cuts_for_clients_that_cannot_ask(client, expected):
    with pytest.raises(openai.BadRequestError, match=r"chunks of about \d+ words.*set GEMMA_EMBEDDING_TRUNCATE"):
        client.embeddings.create(model="", input=TEXTS)
    variables = {"GEMMA_EMBEDDING_MODEL": RECORDED / "roberta", "GEMMA_EMBEDDING_TRUNCATE": "true"}
    with serve({"precision": {"embedding": "fp32"}}, **variables) as server:
        response = server.http.post("/v1/embeddings", json={"input": TEXTS})
        same([item["embedding"] for item in response.json()["data"]], expected["roberta"])
        assert "Truncated 1 of the texts" in response.headers["x-gemma-notice"]
        assert server.http.post("/v1/embeddings", json={"input": TEXTS, "truncate": False}).status_code == 400


@pytest.mark.parametrize("name", ["roberta", "bert-rerank"])
def test_tokenize_uses_the_named_models_tokenizer(searching, name):
    def post(path, **body):
        return searching.http.post(path, json={"model": name} | body)

    theirs, text = transformers.AutoTokenizer.from_pretrained(RECORDED / name), " ".join([QUERY] * 500)
    for special in (True, False):
        counted = post("/tokenize", prompt=text, add_special_tokens=special).json()
        assert counted["tokens"] == theirs.encode(text, add_special_tokens=special)
    assert counted["max_model_len"] == searching.http.get(f"/v1/models/{name}").json()["max_model_len"]
    assert post("/detokenize", tokens=counted["tokens"][:3]).json()["prompt"] == theirs.decode(counted["tokens"][:3])
    assert post("/tokenize", messages=[{"role": "user", "content": "Hi"}]).status_code == 400
    assert post("/tokenize", prompt="a" * (2**20 + 1)).status_code == 400
    assert post("/detokenize", tokens=[10**6]).status_code == 400


@pytest.mark.parametrize("name", ["roberta:latest", str(RECORDED / "roberta"), f"{RECORDED / 'roberta'}/"])
def test_other_names_of_the_embedding_model(searching, name):
    def tokens(model):
        return searching.http.post("/tokenize", json={"model": model, "prompt": QUERY}).json()["tokens"]

    assert tokens(name) == tokens("roberta") != tokens("house")
    assert searching.http.post("/api/show", json={"model": name}).json()["capabilities"] == ["embedding"]
    assert searching.http.get(f"/v1/models/{name}").json()["id"] == "roberta"


def test_a_cut_is_never_silent(searching):
    for path, body in {"/api/embed": {}, "/v1/embeddings": {"truncate": True}}.items():
        headers = searching.http.post(path, json={"input": TEXTS} | body).headers
        assert headers["x-gemma-notice"] == "Truncated 1 of the texts to fit the model, at index 7."
    assert "x-gemma-notice" not in searching.http.post("/api/embed", json={"input": SHORT}).headers
    spaces = searching.http.post("/api/embed", json={"input": "ferry" + " " * 2000 + "fog"})
    assert "at index 0" in spaces.headers["x-gemma-notice"]


def test_rerank(searching, expected):
    scores = 1 / (1 + np.exp(-expected["bert-rerank"]))
    order = np.argsort(-scores).tolist()
    reply = searching.http.post("/v2/rerank", json={"model": "rerank-v3.5", "query": QUERY, "documents": TEXTS}).json()
    assert reply["results"] == [{"index": at, "relevance_score": pytest.approx(scores[at], abs=1e-5)} for at in order]
    assert reply["meta"]["warnings"] == ["Truncated 1 of the texts to fit the model, at index 7."]

    def first_two(documents, **fields):
        body = {"query": QUERY, "documents": documents, "top_n": 2} | fields
        results = searching.http.post("/v1/rerank", json=body).json()["results"]
        return [(result["index"], result.get("document")) for result in results]

    objects = [{"body": text, "id": index} for index, text in enumerate(TEXTS)]
    assert first_two(TEXTS) == [(at, {"text": TEXTS[at]}) for at in order[:2]]
    assert first_two(objects, rank_fields=["title", "body"]) == [(at, objects[at]) for at in order[:2]]
    assert first_two(TEXTS, return_documents=False) == [(at, None) for at in order[:2]]
    assert first_two([]) == []


def test_max_tokens_per_doc_reads_only_the_start(searching):
    body = {"query": QUERY, "documents": [TEXTS[0], "The ferry"], "max_tokens_per_doc": 2}
    reply = searching.http.post("/v2/rerank", json=body).json()
    same(*(result["relevance_score"] for result in reply["results"]))
    assert reply["meta"]["warnings"] == ["Truncated 1 of the texts to fit the model, at index 0."]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [9906, 1917]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": ["a", "a " * 47]}, "input[1] has 49 tokens, and the model takes 48"),
        ("/v1/embeddings", {"input": "a " * 100_000}, "input[0] has over 1,536 characters"),
        ("/v1/embeddings", {"input": []}, "empty list"),
        ("/v1/embeddings", {"input": "a", "dimensions": 25}, "Use 1 to 24"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "Use 1 to 24"),
        ("/v1/embeddings", {"input": "a", "prompt_name": "poem"}, "query, document, passage"),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("/v1/rerank", {"query": "a", "documents": [{"image": "x"}]}, "documents[0] must hold a string"),
        ("/v1/rerank", {"query": "a", "documents": ["a"], "max_chunks_per_doc": 5}, "not supported"),
        ("/v2/rerank", {"query": "a", "documents": ["a " * 45], "truncate": False}, "with the query has 49 tokens"),
    ],
)
def test_refusals(searching, path, body, message):
    response = searching.http.post(path, json=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_the_models_are_listed(searching, client):
    health = searching.http.get("/health").json()
    assert health["components"]["embedding"] == {
        "device": "cpu",
        "backend": "cpu",
        "precision": "fp32",
        "model": "roberta",
    }
    assert [model.id for model in client.models.list()] == ["house", "roberta", "bert-rerank"]
    assert client.models.retrieve("roberta").max_model_len == 48
    messages = [{"role": "user", "content": "Hi."}]
    assert client.chat.completions.create(model="/any/path", messages=messages, max_tokens=1).model == "house"
    with ollama.Client(searching.url) as other:
        assert [model.model for model in other.list().models] == ["house", "roberta"]
        assert other.show("roberta").capabilities == ["embedding"] and "completion" in other.show("x").capabilities
    assert 'gemma_component_runs_total{component="rerank"}' in searching.http.get("/metrics").text


def test_without_a_model_each_route_says_what_to_set(server):
    body = {"input": "a", "prompt": "a", "query": "a", "documents": ["a"]}
    for path in ("/v1/embeddings", "/api/embed", "/api/embeddings", "/v1/rerank", "/v2/rerank"):
        response, variable = server.http.post(path, json=body), "RERANK" if "rerank" in path else "EMBEDDING"
        assert response.status_code == 400 and f"Set GEMMA_{variable}_MODEL" in response.text
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == ["model"]
