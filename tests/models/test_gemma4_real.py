"""For whoever has the real files. The expected ids were recorded by the nwtgck/naidan project."""

import pytest
from huggingface_hub import constants

from engine import Engine, Options, StartupError
from tests.support.loading import question

pytestmark = [pytest.mark.gemma, pytest.mark.timeout(1800)]

PROMPT = [2, 105, 2364, 107, 15829, 23924, 2430, 3618, 236761, 106, 107, 105, 4368, 107]
REPLY = [9366, 2847, 506, 5213, 6875, 1018, 653, 5213]


@pytest.mark.parametrize("decoder", ["tuned", "published"])
def test_the_recorded_reply(decoder, cache_dir, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    options = Options(vision=False, audio=False, decoder=decoder, cache_dir=cache_dir)
    try:
        Engine.download(options)
    except StartupError:
        pytest.skip("Gemma 4 is not in the hub cache. Run `gemma-server download` first.")
    with Engine.load(options) as engine:
        request = question("Template probe user message.", max_tokens=len(REPLY))
        assert engine.tokenize(request.prompt) == PROMPT
        assert [token.id for token in engine.submit(request).result()[0].tokens] == REPLY
