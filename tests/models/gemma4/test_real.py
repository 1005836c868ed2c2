"""For whoever has the real files."""

import pytest
from huggingface_hub import constants

from app.cli.doctor_probes import RECORDED_MESSAGE, RECORDED_PROMPT, RECORDED_REPLY, probes
from engine import Engine, Options, StartupError
from tests.support.loading import question

pytestmark = [pytest.mark.gemma, pytest.mark.timeout(1800)]


@pytest.fixture
def cached(cache_dir, monkeypatch):
    def options(**settings):
        chosen = Options(cache_dir=cache_dir, **settings)
        try:
            Engine.download(chosen)
        except StartupError:
            pytest.skip("Gemma 4 is not in the hub cache. Run `gemma-server download` first.")
        return chosen

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return options


@pytest.mark.parametrize("decoder", ["tuned", "published"])
def test_the_recorded_reply(cached, decoder):
    with Engine.load(cached(vision=False, audio=False, decoder=decoder)) as engine:
        request = question(RECORDED_MESSAGE, max_tokens=len(RECORDED_REPLY))
        assert engine.tokenize(request.prompt) == RECORDED_PROMPT
        assert [token.id for token in engine.generate(request).tokens] == RECORDED_REPLY


def test_it_reads_a_word_and_hears_a_sentence(cached):
    with Engine.load(cached()) as engine:
        outcomes = {name: probes(engine)[name]() for name in ("color", "word", "speech")}
    assert {outcome.result for outcome in outcomes.values()} == {"ok"}, outcomes
