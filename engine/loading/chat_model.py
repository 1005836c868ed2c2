"""From options to a chat model that is checked, loaded and warm."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from engine.config import Component, Options
from engine.core.decoding import Decoding
from engine.core.runner import Runner
from engine.errors import StartupError
from engine.inputs.documents.reader import DocumentReader
from engine.inputs.multimodal import MultiModalProcessor, WithFailedEncoders
from engine.inputs.processor import InputProcessor
from engine.kernels import STOCK
from engine.loading.decoder_probe import DecoderProbe
from engine.loading.drafter import DrafterLoader, LoadedDrafter, download_drafter
from engine.loading.kv_cache import cache_limits, make_runner
from engine.loading.loader import Fallbacks, LoadedModel, Loader, NoCandidate, as_startup_errors
from engine.loading.memo import Memo
from engine.loading.plan import Plan
from engine.loading.prefetch import prefetch
from engine.loading.probes import EncoderProbe, LookupProbe
from engine.media.sources import Sources
from engine.models.chat_family import ChatFamily
from engine.models.registry import open_family
from engine.request import Modality
from engine.runner.decoder import Decoder
from engine.runner.draft_runner import DraftRunner
from engine.runtime import host
from engine.runtime.devices.cpu import CPU
from engine.runtime.session import Executable, Session
from engine.status import ModelInfo
from engine.text.chat_format import ChatFormat
from engine.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

MODALITIES: Mapping[Component, tuple[Modality, ...]] = {
    "audio_encoder": ("audio",),
    "vision_encoder": ("image", "video"),
}
"""In the order of loading. Each warm-up repeats the earlier ones, so the slowest comes last."""


@dataclass
class ChatModel(LoadedModel):
    info: ModelInfo
    input_processor: InputProcessor
    decoding: Decoding
    runner: Runner
    drafter: LoadedModel | None
    draft_runner: DraftRunner | None


class _Language(NamedTuple):
    tokenizer: Tokenizer
    chat_format: ChatFormat
    decoding: Decoding


def download_chat_model(options: Options) -> Path:
    """Fetch what loading it would need on this machine."""
    with as_startup_errors(options.model):
        family = open_family(options)
        Plan(family).download()
        download_drafter(family)
        return family.files.folder


def load_chat_model(options: Options, memo: Memo | None = None) -> ChatModel:
    # Reading the tokenizer takes seconds, and so does opening the decoder, which needs no interpreter.
    with as_startup_errors(options.model), ThreadPoolExecutor(1) as background:
        family = open_family(options)
        with Loader(family, memo=memo) as loader:
            model = _ChatLoader(family, loader, background.submit(read_language, family)).load()
            loader.memo.warm = True
    host.give_back_memory()
    info = model.info
    log.info("Serving %s on the %s decoder, with a context of %d tokens", info.name, info.decoder, info.context)
    log.info("  %-15s %s", "CPU kernels", info.kernels)
    for name, placed in info.components.items():
        log.info("  %-15s %-4s %-10s %8.1f MB", name, placed.device, placed.precision, placed.bytes / 1e6)
    return model


def read_language(family: ChatFamily) -> _Language:
    tokenizer = Tokenizer(family.tokenizer_folder)
    chat_format = family.chat_format(tokenizer)
    if family.options.thinking and not chat_format.thinking:
        raise StartupError(f"Options.thinking is set, but {family.options.model} cannot think. Unset it.")
    decoding = Decoding(tokenizer, chat_format, family.generation_config, family.text.vocab_size)
    decoding.warm_up()
    return _Language(tokenizer, chat_format, decoding)


class _ChatLoader:
    def __init__(self, family: ChatFamily, loader: Loader, language: Future[_Language]) -> None:
        self._family = family
        self._language = language
        self._loader = loader
        self._sessions: dict[Component, Any] = {}
        self._failed: dict[Component, str] = {}
        self._drafter = DrafterLoader(family)

    def load(self) -> ChatModel:
        family, loader = self._family, self._loader
        lookup = LookupProbe(family.text.vocab_size)
        embedder = None
        if "embed_tokens" in family.components:
            embedder = loader.choose("embed_tokens", family.build, lambda _: lookup)
        decoder = loader.choose("decoder", family.decoder, self._decoder_probe)
        encoders = [name for name in MODALITIES if name in family.components]
        for name in encoders:
            with self._optional(name):
                loader.choose(name, family.build, partial(self._encoder_probe, name))

        if embedder and embedder.chosen.target.device == CPU:
            prefetch(embedder.chosen.graph.extents)
        self._sessions["decoder"], _ = decoder.open(lambda _: None, self._scratch_bytes)
        if embedder:
            self._sessions["embed_tokens"], _ = embedder.open(lambda session: session.run_all(lookup.feed))
        multimodal = self._open_encoders([name for name in encoders if name not in self._failed])
        drafter = self._drafter.load(decoder.chosen)  # Before the KV cache takes what memory is left.
        if self._drafter.failed:
            self._failed["drafter"] = "the draft model failed at start-up, and the server's log says why"
        runner = make_runner(family, decoder.chosen, self._sessions, loader.loan)
        return self._assemble(decoder, runner, multimodal, drafter)

    def _decoder_probe(self, reference: Decoder) -> DecoderProbe:
        """Its lookup runs on the CPU, wherever the served one does."""
        family = self._family
        embedder = family.build(family.reference(self._loader.components["embed_tokens"].candidate))
        return DecoderProbe.of(family, self._language.result().tokenizer, embedder)

    def _encoder_probe(self, name: Component, reference: Executable) -> EncoderProbe:
        tokenizer = self._language.result().tokenizer
        return EncoderProbe.record(self._family, tokenizer, name, reference, self._loader.loan.threads)

    def _scratch_bytes(self, decoder: Decoder) -> int:
        """Attention's scratch comes from the session's arena."""
        device = decoder.target.device
        return decoder.scratch_bytes(cache_limits(self._family, device, self._loader.loan.cache_budget(device)))

    def _open_encoders(self, names: list[Component]) -> MultiModalProcessor | None:
        tokenizer = self._language.result().tokenizer
        working: dict[Component, Session] = {}

        def warm_up(name: Component, session: Session) -> MultiModalProcessor | None:
            processor = self._family.multimodal(tokenizer, working | {name: session})
            # On a GPU the warm-up also takes the encoder's memory before the KV cache can.
            if processor and (session.device != CPU or not self._loader.memo.warm):
                processor.warm_up()
            return processor

        multimodal = self._family.multimodal(tokenizer, {})
        for name in names:
            with self._optional(name):
                working[name], multimodal = self._loader.components[name].open(partial(warm_up, name))
        self._sessions |= working
        if multimodal and self._failed:
            reasons = {kind: reason for name, reason in self._failed.items() for kind in MODALITIES[name]}
            return WithFailedEncoders(multimodal, reasons)
        return multimodal

    @contextlib.contextmanager
    def _optional(self, encoder: Component) -> Iterator[None]:
        """An encoder that fails even on the CPU costs only its modality."""
        try:
            yield
        except NoCandidate as error:
            if not error.tried_cpu:
                raise
            self._failed[encoder] = f"the {encoder} failed at start-up, and the server's log says why"
            self._loader.drop(encoder)
            self._loader.note(logging.ERROR, f"Serving without the {encoder}, since it could not be loaded.")

    def _assemble(
        self,
        decoder: Fallbacks[Decoder],
        runner: Runner,
        multimodal: MultiModalProcessor | None,
        drafter: LoadedDrafter | None,
    ) -> ChatModel:
        family, options, context = self._family, self._family.options, runner.cache.context
        tokenizer, chat_format, decoding = self._language.result()
        sessions = {name: self._sessions[name] for name in family.components if name in self._sessions}
        loaded = LoadedModel(self._loader.loan, sessions)
        on_cpu = [session for name, session in sessions.items() if name != "embed_tokens" and session.device == CPU]
        kernels = on_cpu[0].kernels if on_cpu else None  # The decoder comes first.
        assert decoder.candidate.decoder
        info = ModelInfo(
            name=options.model,
            architecture=family.architecture,
            decoder=decoder.candidate.decoder,
            components=loaded.placements | (drafter.placements if drafter else {}),
            context=context,
            modalities=frozenset(kind for name in sessions for kind in MODALITIES.get(name, ())),
            tools=chat_format.tools,
            thinking=chat_format.thinking,
            defaults=decoding.defaults,
            fingerprint=family.fingerprint({name: session.target for name, session in sessions.items()}),
            notes=(*self._loader.notes, *(drafter.notes if drafter else ())),
            kernels=kernels.variant if kernels else STOCK,
            failed=self._failed,
            draft_model=drafter.name if drafter else None,
        )
        sources = Sources.of(options)
        documents = DocumentReader(sources, "image" in info.modalities)
        longer, longest = "", family.text.max_position_embeddings
        if context == options.config.max_context and context < longest:
            longer = f"Or raise max_context in engine_config.json, or --context: the model takes {longest} tokens."
        processor = InputProcessor(
            tokenizer, chat_format, multimodal, context, family.text.vocab_size, options.thinking, documents, longer
        )
        family.pin()
        draft_runner = DraftRunner(drafter.session, drafter.spec, sessions["embed_tokens"], runner) if drafter else None
        return ChatModel(loaded.loan, sessions, info, processor, decoding, runner, drafter, draft_runner)
