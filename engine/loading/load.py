"""From options to a model that is loaded and warm."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from engine.config import Component, Options
from engine.errors import EngineError, GenerationFailed, StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.documents import DocumentReader
from engine.inputs.multimodal import MultiModalProcessor
from engine.inputs.processor import InputProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.kernels import STOCK
from engine.kv_cache.config import Limits
from engine.loading import placement
from engine.loading.candidate import Built
from engine.loading.check import Check
from engine.loading.encoder_check import check_encoder
from engine.loading.plan import Plan
from engine.loading.prefetch import prefetch
from engine.loading.probe import Probe, try_embedder
from engine.loading.warm_up import limits, warm_runner
from engine.media import Sources
from engine.models.genai.family import Genai
from engine.request import Modality
from engine.runner.base import Runner
from engine.runner.model_runner import ModelRunner
from engine.runtime import host
from engine.runtime.graph import Graph
from engine.runtime.session import Session
from engine.sampling.decoding import Decoding
from engine.status import DecoderKind, ModelInfo, Placement

log = logging.getLogger(__name__)

_MODALITIES: Mapping[Component, tuple[Modality, ...]] = {
    "vision_encoder": ("image", "video"),
    "audio_encoder": ("audio",),
}


@dataclass(frozen=True)
class Model:
    info: ModelInfo
    input_processor: InputProcessor
    decoding: Decoding
    runner: Runner
    sessions: Mapping[Component, placement.Loaded]

    def capture(self) -> None:
        """Call it on the thread that will run the steps. If it fails, they are only slower."""
        try:
            if isinstance(self.runner, ModelRunner):
                self.runner.capture()
        except GenerationFailed as error:
            log.warning("Running without CUDA graphs, which slows decoding: %s", error)


class _Language(NamedTuple):
    tokenizer: Tokenizer
    chat_format: ChatFormat
    decoding: Decoding


def download(options: Options) -> Path:
    """Fetch what `load` would need on this machine."""
    with plainly(options.model):
        plan = Plan(options)
        for component, target in plan.targets.items():
            if target.device == "gpu":  # In case it fails its check there.
                plan.family.sources(component, plan.family.precision(component, "cpu"))
        plan.family.pin()
        return plan.family.files.folder


def load(options: Options, beside: Mapping[Component, placement.Loaded] = {}) -> Model:
    """`beside` holds sessions that are loaded already, and that share the memory."""
    with plainly(options.model):
        model = _Loader(options, beside).load()
    host.give_back_memory()
    info = model.info
    log.info("Serving %s on the %s decoder, with a context of %d tokens", info.name, info.decoder, info.context)
    log.info("  %-15s %s", "CPU kernels", info.kernels)
    for name, placed in model.info.components.items():
        log.info("  %-15s %-4s %-10s %8.1f MB", name, placed.device, placed.precision, placed.bytes / 1e6)
    return model


@contextlib.contextmanager
def plainly(model: str) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except (EngineError, OSError) as error:
        raise StartupError(f"Cannot load {model}: {error}") from error
    except KeyError as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise StartupError(
            f"Cannot load {model}: {error!r} at {Path(place.filename).name}:{place.lineno}. Either its layout is not "
            "implemented or the server is at fault. Report it, with the output of `gemma-server doctor`."
        ) from error


class _Loader:
    def __init__(self, options: Options, beside: Mapping[Component, placement.Loaded]) -> None:
        self.options, self.plan = options, Plan(options)
        self.family, self.targets, self.threads = self.plan.family, self.plan.targets, self.plan.threads
        self.graphs: dict[Component, Graph] = {}
        self.sessions: dict[Component, placement.Loaded] = dict(beside)
        self.shares = placement.GpuShares(options.config, {})

    def load(self) -> Model:
        family = self.family
        kind, make, multimodal = self._open_genai(family) if isinstance(family, Genai) else self._open_graphs()
        device = self.targets["decoder"].device
        budget = placement.cache_budget(self.options.config, device, self.sessions.values(), self.shares)
        runner = warm_runner(make, family, device, budget)
        (tokenizer, chat_format, decoding), context = self._language, runner.cache.context
        on_cpu = (
            graph
            for name, graph in self.graphs.items()
            if name != "embed_tokens" and self.targets[name].device == "cpu"
        )
        kernels = next((graph.kernels for graph in on_cpu), None)  # The decoder comes first.
        info = ModelInfo(
            name=self.options.model,
            architecture=family.architecture,
            decoder=kind,
            components={
                name: Placement(target.device, target.precision, self.sessions[name].weight_bytes)
                for name, target in self.targets.items()
            },
            context=context,
            modalities=frozenset(kind for name in self.targets for kind in _MODALITIES.get(name, ())),
            tools=chat_format.tools,
            thinking=chat_format.thinking,
            defaults=decoding.defaults,
            fingerprint=family.fingerprint(self.targets),
            notes=tuple(self.plan.notes),
            kernels=kernels.variant if kernels else STOCK,
        )
        sources = Sources(self.options.media_dir, self.options.allow_private_urls)
        documents = DocumentReader(sources, "image" in info.modalities)
        processor = InputProcessor(
            tokenizer, chat_format, multimodal, context, family.text.vocab_size, self.options.thinking, documents
        )
        family.pin()
        return Model(info, processor, decoding, runner, self.sessions)

    @cached_property
    def _language(self) -> _Language:
        family, tokenizer = self.family, Tokenizer(self.family.tokenizer_folder)
        chat_format = family.chat_format(tokenizer)
        if self.options.thinking and not chat_format.thinking:
            raise StartupError(f"Options.thinking is set, but {self.options.model} cannot think. Unset it.")
        decoding = Decoding(tokenizer, chat_format, family.generation_config, family.text.vocab_size)
        decoding.warm_up()
        return _Language(tokenizer, chat_format, decoding)

    def _open_graphs(self) -> tuple[DecoderKind, Callable[[Limits], Runner], MultiModalProcessor | None]:
        encoders = [name for name in self.targets if name in _MODALITIES]
        self._build("embed_tokens")
        decoder = self._choose_decoder()
        self.targets["decoder"], self.graphs["decoder"] = decoder.candidate.target, decoder.graph
        self._build(*encoders)
        self._share({name: graph.weight_bytes for name, graph in self.graphs.items()})
        if limit := self.shares.sessions.get("decoder"):  # Attention's scratch comes from its arena.
            limit += decoder.cache(limits(self.family, "gpu", self.shares.cache or 0)).scratch_bytes
        if self.targets["embed_tokens"].device == "cpu":
            prefetch(self.graphs["embed_tokens"].extents)
        with ThreadPoolExecutor(1) as background:  # Each takes seconds, and the session needs no interpreter.
            opening = background.submit(decoder.session, self.threads, limit)
            tokenizer = self._language.tokenizer
        session = self.sessions["decoder"] = opening.result()
        make = partial(decoder.runner, session, self._open_embedder())
        return decoder.candidate.kind, make, self._open_encoders(tokenizer, encoders)

    def _open_genai(self, family: Genai) -> tuple[DecoderKind, Callable[[Limits], Runner], None]:
        from engine.runner.genai import GenaiRunner, GenaiSession  # A second runtime, which no other model needs.

        config, target = self.options.config, self.targets["decoder"]
        size = family.graph("decoder", target).weight_bytes
        try:
            if target.device == "gpu" and not family.for_cuda:
                raise GenerationFailed("it was not exported for CUDA. Export it with `-e cuda` to run it there.")
            self._share({"decoder": size})
            session = self.sessions["decoder"] = GenaiSession(family.stable_folder(), target.device, self.threads, size)
            return "genai", partial(GenaiRunner, session, family.position_bytes, config.cache_bucket), None
        except GenerationFailed as error:
            self.plan.retreat(["decoder"], error)
        return self._open_genai(family)

    def _share(self, weights: Mapping[Component, int]) -> None:
        on_gpu = {name: size for name, size in weights.items() if self.targets[name].device == "gpu"}
        on_gpu |= {name: session.weight_bytes for name, session in self.sessions.items() if session.device == "gpu"}
        self.shares = placement.GpuShares(self.options.config, on_gpu)

    def _choose_decoder(self) -> Built:
        def probe() -> Probe:
            return Probe.of(self._language.tokenizer, self.family, self.graphs["embed_tokens"], self.threads)

        notes: list[str] = []
        for target, kind in placement.decoder_attempts(self.family, self.targets["decoder"]):
            verdict = Check(self.family, target, probe, kind).verdict(self.plan.gpu)
            notes += verdict.notes
            if verdict.chosen:
                self.plan.note(*notes)
                return verdict.chosen
        setting = "Options.require_gpu" if self.options.decoder == "auto" else "Options.decoder"
        raise StartupError("\n".join(["No decoder passed its check.", *notes, f"Unset {setting} to allow others."]))

    def _build(self, *components: Component) -> None:
        for name in components:
            self.sessions.pop(name, None)
            graph, notes = check_encoder(self.plan, name, lambda: self._language.tokenizer)
            if graph:
                self.graphs[name] = graph
                self.plan.note(*notes)
            elif (wider := placement.wider(self.family, name)) != self.targets[name]:
                self.plan.note(*notes)
                self.targets[name] = wider
                self._build(name)
            else:
                self._build(*self.plan.retreat([name], GenerationFailed(" ".join(notes))))

    def _open(self, name: Component) -> Session:
        device, limit = self.targets[name].device, self.shares.sessions.get(name)
        session = self.sessions[name] = Session(name, self.graphs[name], device, self.threads, limit)
        return session

    def _open_embedder(self) -> Session:
        try:
            session = self._open("embed_tokens")
            try_embedder(session, self.graphs["embed_tokens"], self.family.text.vocab_size)
            return session
        except GenerationFailed as error:
            self._build(*self.plan.retreat(["embed_tokens"], error))
        return self._open_embedder()

    def _open_encoders(self, tokenizer: Tokenizer, names: list[Component]) -> MultiModalProcessor | None:
        try:
            multimodal = self.family.multimodal(tokenizer, {name: self._open(name) for name in names})
            if multimodal:
                multimodal.warm_up()
            return multimodal
        except GenerationFailed as error:
            self._build(*self.plan.retreat([name for name in names if name in str(error)] or names, error))
        return self._open_encoders(tokenizer, names)
