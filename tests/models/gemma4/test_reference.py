"""Both decoders against transformers' answers for the pocket model."""

import pytest

from tests.support.loading import FLOAT16, FLOAT32, INT8, load, worst_logprob_error


@pytest.mark.parametrize(
    ("decoder", "precision", "config", "tolerance"),
    [
        ("tuned", "q4", {"int8_activations": False}, FLOAT32),
        ("tuned", "q4", {"int8_activations": False, "prefill_chunk_size": 7}, FLOAT32),
        ("published", "q4", {"int8_activations": False, "prefill_chunk_size": 50}, FLOAT32),
        ("tuned", "q4f16", {"int8_activations": False}, FLOAT16),
        ("published", "q4f16", {}, FLOAT16),
        ("tuned", "q4", {"int8_activations": False, "precision": {"decoder": "q4f16"}}, FLOAT16),
        ("tuned", "q4f16", {"int8_activations": False, "precision": {"decoder": "q4"}}, FLOAT16),
        ("tuned", "q4", {}, INT8),
        ("tuned", "q4f16", {}, INT8),
    ],
)
@pytest.mark.slow
def test_ids_and_log_probabilities_match_transformers(cache_dir, reference, decoder, precision, config, tolerance):
    with load(cache_dir, media=True, decoder=decoder, precision=precision, config=config) as engine:
        assert engine.info.decoder == decoder
        assert engine.info.components["decoder"].precision == config.get("precision", {}).get("decoder", precision)
        assert worst_logprob_error(engine, reference) < tolerance
