"""Builds decoders and probes them, with no engine around them."""

from engine.loading.decoder_probe import DecoderProbe
from engine.models.family import Candidate
from engine.runtime.devices.cpu import CPU
from engine.text.tokenizer import Tokenizer


def decoder_of(family, target, kind="tuned"):
    return family.decoder(Candidate("decoder", target, kind))


def probe_of(family):
    embedder = family.build(family.candidates("embed_tokens", CPU)[0])
    return DecoderProbe.of(family, Tokenizer(family.tokenizer_folder), embedder)
