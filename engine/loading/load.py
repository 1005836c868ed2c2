"""From options to a model that is loaded and warm."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from engine.config import Component, Device, Options
from engine.errors import EngineError, GenerationFailed, StartupError
from engine.inputs.chat_format import ChatFormat
from engine.inputs.multimodal import MultiModalProcessor
from engine.inputs.processor import InputProcessor
from engine.inputs.tokenizer import Tokenizer
from engine.loading import placement
from engine.loading.candidate import Built
from engine.loading.check import Check
from engine.loading.prefetch import prefetch
from engine.loading.probe import Probe, try_embedder
from engine.models.genai.family import Genai
from engine.models.registry import open_family
from engine.request import Modality
from engine.runner.base import Row, Runner
from engine.runtime import host
from engine.runtime.graph import Graph
from engine.runtime.session import Session, share_threads
from engine.sampling.decoding import Decoding
from engine.status import DecoderKind, ModelInfo, Placement

log = logging.getLogger(__name__)

_CHUNKS: Mapping[Device, int] = {"cpu": 256, "gpu": 1024}
_LEAST_CONTEXT = 16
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


class _Language(NamedTuple):
    tokenizer: Tokenizer
    chat_format: ChatFormat
    decoding: Decoding


def download(options: Options) -> Path:
    """Fetch what `load` would need on this machine."""
    with _plainly(options):
        loader = _Loader(options)
        if loader.targets["decoder"].device == "gpu":  # In case no decoder passes its check there.
            loader.family.sources("decoder", loader.family.precision("decoder", "cpu"))
        return loader.family.files.folder


def load(options: Options) -> Model:
    with _plainly(options):
        model = _Loader(options).load()
    log.info(
        "Serving %s on the %s decoder, with a context of %d tokens",
        options.model,
        model.info.decoder,
        model.info.context,
    )
    for name, placed in model.info.components.items():
        log.info("  %-15s %-4s %-10s %8.1f MB", name, placed.device, placed.precision, placed.bytes / 1e6)
    return model


@contextlib.contextmanager
def _plainly(options: Options) -> Iterator[None]:
    try:
        yield
    except StartupError:
        raise
    except (EngineError, OSError) as error:
        raise StartupError(f"Cannot load {options.model}: {error}") from error
    except KeyError as error:
        raise StartupError(
            f"Cannot load {options.model}: its files lack the key {error}. Download it again."
        ) from error


class _Loader:
    def __init__(self, options: Options) -> None:
        self.options, self.config = options, options.config
        self.family = family = open_family(options)
        if options.decoder == "published" and not family.has_published_decoder:
            raise StartupError(f"{options.model} has no published decoder. Unset GEMMA_DECODER.")
        self.threads = self.config.threads or host.cores()
        share_threads(self.threads)
        devices, self.gpu = placement.place(family)
        self.targets = {component: placement.target(family, component, device) for component, device in devices.items()}
        for component, target in self.targets.items():
            family.sources(component, target.precision)
        self.sessions: dict[Component, placement.Loaded] = {}
        self.notes: list[str] = []

    def load(self) -> Model:
        family = self.family
        kind, runner, multimodal = self._open_genai(family) if isinstance(family, Genai) else self._open_graphs()
        (tokenizer, chat_format, decoding), vocab_size = self._language, family.text["vocab_size"]
        info = ModelInfo(
            name=self.options.model,
            architecture=family.config["model_type"],
            decoder=kind,
            components={
                name: Placement(target.device, target.precision, self.sessions[name].weight_bytes)
                for name, target in self.targets.items()
            },
            context=runner.context,
            modalities=frozenset(kind for name in self.targets for kind in _MODALITIES.get(name, ())),
            tools=chat_format.tools,
            thinking=chat_format.thinking,
            defaults=decoding.defaults,
            notes=tuple(self.notes),
        )
        input_processor = InputProcessor(
            tokenizer, chat_format, multimodal, runner.context, vocab_size, self.options.thinking
        )
        return Model(info, input_processor, decoding, runner, self.sessions)

    @cached_property
    def _language(self) -> _Language:
        family, tokenizer = self.family, Tokenizer(self.family.files.folder)
        chat_format = family.chat_format(tokenizer)
        if self.options.thinking and not chat_format.thinking:
            raise StartupError(f"GEMMA_ENABLE_THINKING is set, but {self.options.model} cannot think. Unset it.")
        decoding = Decoding(tokenizer, chat_format, family.generation_config, family.text["vocab_size"])
        decoding.warm_up()
        return _Language(tokenizer, chat_format, decoding)

    def _open_graphs(self) -> tuple[DecoderKind, Runner, MultiModalProcessor | None]:
        others: list[Component] = [name for name in self.targets if name != "decoder"]
        graphs = {name: self.family.graph(name, self.targets[name]) for name in others}
        decoder = self._choose(graphs["embed_tokens"])
        self.targets["decoder"] = decoder.candidate.target
        weights = {name: graph.weight_bytes for name, graph in graphs.items()}
        weights["decoder"] = decoder.graph.weight_bytes
        placement.check_gpu_limit(
            self.config, {n: size for n, size in weights.items() if self.targets[n].device == "gpu"}
        )
        if self.targets["embed_tokens"].device == "cpu":
            prefetch(graphs["embed_tokens"].files)
        with ThreadPoolExecutor(1) as background:  # Each takes seconds, and the session needs no interpreter.
            opening = background.submit(decoder.session, self.threads, placement.gpu_limit(self.config))
            tokenizer = self._language.tokenizer
        session = self.sessions["decoder"] = opening.result()
        embedder = self._open_embedder(graphs.pop("embed_tokens"))
        multimodal = self._open_multimodal(tokenizer, graphs)
        return decoder.candidate.kind, self._runner(partial(decoder.runner, session, embedder)), multimodal

    def _open_genai(self, family: Genai) -> tuple[DecoderKind, Runner, None]:
        from engine.runner.genai import GenaiRunner, GenaiSession  # A second runtime, which no other model needs.

        target = self.targets["decoder"]
        size = family.graph("decoder", target).weight_bytes
        try:
            if target.device == "gpu" and not family.for_cuda:
                raise GenerationFailed("it was not exported for CUDA. Export it with `-e cuda` to run it there.")
            placement.check_gpu_limit(self.config, {"decoder": size} if target.device == "gpu" else {})
            session = self.sessions["decoder"] = GenaiSession(family.files.folder, target.device, self.threads, size)
            return "genai", self._runner(partial(GenaiRunner, session, family.position_bytes)), None
        except GenerationFailed as error:
            self._retreat(["decoder"], error)
        return self._open_genai(family)

    def _choose(self, embedder: Graph) -> Built:
        def probe() -> Probe:
            return Probe.of(self._language.tokenizer, self.family.text, embedder, self.threads)

        for target in placement.decoder_targets(self.family, self.targets["decoder"]):
            verdict = Check(self.family, target, probe).verdict(self.gpu)
            self.notes += verdict.notes
            if verdict.chosen:
                for note in self.notes:
                    log.log(logging.INFO if len(self.notes) == 1 else logging.WARNING, "%s", note)
                return verdict.chosen
        setting = "GEMMA_REQUIRE_GPU" if self.options.decoder == "auto" else "GEMMA_DECODER"
        raise StartupError(
            "\n".join(["No decoder passed its check.", *self.notes, f"Unset {setting} to allow others."])
        )

    def _open(self, component: Component, graph: Graph) -> Session:
        device, limit = self.targets[component].device, placement.gpu_limit(self.config)
        session = self.sessions[component] = Session(component, graph, device, self.threads, limit)
        return session

    def _open_embedder(self, graph: Graph) -> Session:
        try:
            session = self._open("embed_tokens", graph)
            try_embedder(session, graph, self.family.text["vocab_size"])
            return session
        except GenerationFailed as error:
            return self._open_embedder(self._retreat(["embed_tokens"], error)["embed_tokens"])

    def _open_multimodal(self, tokenizer: Tokenizer, graphs: dict[Component, Graph]) -> MultiModalProcessor | None:
        try:
            multimodal = self.family.multimodal(
                tokenizer, {name: self._open(name, graph) for name, graph in graphs.items()}
            )
            if multimodal:
                multimodal.warm_up()
            return multimodal
        except GenerationFailed as error:
            blamed = [name for name in graphs if name in str(error)] or list(graphs)
            moved = self._retreat(blamed, error)
        return self._open_multimodal(tokenizer, graphs | moved)

    def _retreat(self, components: list[Component], error: GenerationFailed) -> dict[Component, Graph]:
        """The CPU's graphs for those of the components that failed on the GPU."""
        moving = [name for name in components if self.targets[name].device == "gpu"]
        if not moving or self.options.require_gpu:
            raise error
        self.notes.append(f"Moved {' and '.join(moving)} to the CPU: {error}")
        log.warning("%s", self.notes[-1])
        for name in moving:
            self.sessions.pop(name, None)
            self.targets[name] = placement.target(self.family, name, "cpu")
        return {name: self.family.graph(name, self.targets[name]) for name in moving}

    def _runner(self, make: Callable[[int, int, int, int], Runner]) -> Runner:
        """`make` takes the budget, the context, the chunk and the bucket."""
        config, device = self.config, self.targets["decoder"].device
        longest = self.family.text["max_position_embeddings"]
        if config.max_context and config.max_context > longest:
            raise StartupError(f"max_context is {config.max_context}, but this model's context is {longest}. Lower it.")
        budget = placement.cache_budget(config, device, self.sessions.values())
        context, chunk = config.max_context or longest, config.prefill_chunk_size or _CHUNKS[device]
        runner = make(budget, context, chunk, config.cache_bucket)
        if runner.context < context:
            setting = "gpu_mem_gb" if device == "gpu" else "cpu_cache_gb"
            message = f"The caches' {budget / 1e9:.3g} GB hold {runner.context} tokens of the context's {context}."
            if runner.context < _LEAST_CONTEXT:
                raise StartupError(f"{message} Raise {setting} in engine_config.json.")
            log.warning("%s For more, raise %s in engine_config.json.", message, setting)
        _warm_up(runner)
        return runner


def _warm_up(runner: Runner) -> None:
    """A prompt and a single token, which take different kernels."""
    length = min(runner.chunk, runner.context - 1, 64)
    runner.reserve(0, length + 1)
    for row in (Row(0, 0, range(length), 1), Row(0, length, [0], 1)):
        if not np.isfinite(runner.run([row])[0]).all():
            raise StartupError("The decoder's logits are not finite. Try another GEMMA_PRECISION.")
    runner.release(0)
