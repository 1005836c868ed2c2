import anthropic
import ollama
import openai
import pytest


@pytest.fixture(scope="module")
def client(server):
    """Strict validation makes the official types the judge of every reply's shape."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0, _strict_response_validation=True) as it:
        yield it


@pytest.fixture(scope="module")
def anthropic_client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0, _strict_response_validation=True) as it:
        yield it


@pytest.fixture(scope="module")
def ollama_client(server):
    with ollama.Client(server.url) as it:
        yield it
