"""From options to pooling models that are checked, loaded and warm."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from engine import kernels
from engine.cache_files import any_private
from engine.config import Component, Device, Options
from engine.errors import StartupError
from engine.loading import isolation, placement
from engine.loading.load import plainly
from engine.loading.probe import ROUNDED, within
from engine.loading.verdicts import VerdictFile, first_passing
from engine.pooling.files import PoolingFiles, read_pooler
from engine.pooling.pooler import Pooler, Vectors
from engine.pooling.runner import PoolingRunner
from engine.pooling.source import FULL, Source
from engine.pooling.tokenizer import Input, PoolingTokenizer
from engine.runtime import cuda, host
from engine.runtime.graph import Graph, Target
from engine.runtime.session import Session, share_threads
from engine.stamps import stamp
from engine.status import Placement, PoolingInfo, public_name

log = logging.getLogger(__name__)

_FAITHFUL = 0.1
"""The limit on `distance` from the full weights' results. Between two vectors it is a cosine of 0.995."""
_CODE = "layers", "pooling", "runtime", "weights"
_QUERY = "When does the ferry leave?"
_TEXTS = (
    "The ferry leaves at seven.",
    "Boats to the island sail every morning, unless there is fog.",
    "Knead the dough for ten minutes, and leave it to rise in a warm place until it has doubled.",
    "A compiler turns source code into instructions that a processor can run. " * 24,  # Over an attention segment.
)


@dataclass(frozen=True)
class PoolingModel:
    info: PoolingInfo
    placement: Placement
    tokenizer: PoolingTokenizer
    runner: PoolingRunner


def load_pooling(options: Options) -> dict[Component, PoolingModel]:
    models = {}
    for component, name in _wanted(options).items():
        with plainly(name):
            models[component] = _Loader(component, name, options).load()
    return models


def download_pooling(options: Options) -> None:
    """Fetch what `load_pooling` would need on this machine."""
    for component, name in _wanted(options).items():
        with plainly(name):
            loader = _Loader(component, name, options)
            for first in {target.device: target for target in reversed(loader.targets)}.values():
                loader.source.paths(first)
            loader.files.pin()


def _wanted(options: Options) -> Mapping[Component, str]:
    names: dict[Component, str | None] = {"embedding": options.embedding_model, "rerank": options.rerank_model}
    return {component: name for component, name in names.items() if name}


class _Candidate(NamedTuple):
    component: Component
    target: Target

    def __str__(self) -> str:
        return f"{self.component} model {self.target}"


class _Loader:
    def __init__(self, component: Component, name: str, options: Options) -> None:
        self.component, self.options = component, options
        self.files = PoolingFiles(name, options, f"Options.{component}_model")
        self.source, self.tokenizer = Source(component, self.files, options.cache_dir), PoolingTokenizer(self.files)
        self.threads = host.threads(options.config.threads)
        self.gpu = self._find_gpu()
        targets = self._targets("gpu") if self.gpu else []
        targets += [] if self.gpu and options.require_gpu else self._targets("cpu")
        self.targets = list(dict.fromkeys(targets))
        """Best first."""
        self.pooler = Pooler() if self.source.pools(self.targets[0]) else read_pooler(self.files)

    def load(self) -> PoolingModel:
        share_threads(self.threads)
        candidates = [_Candidate(self.component, target) for target in self.targets]
        chosen, notes = first_passing(self._verdict_path(), candidates, self._build, self._examine)
        if not chosen:
            raise StartupError("\n".join([*notes, "Unset Options.require_gpu to allow the CPU."]))
        for note in notes:
            log.log(logging.INFO if notes[0].startswith("Chose") else logging.WARNING, "%s", note)
        target, graph = chosen
        on_gpu = {self.component: graph.weight_bytes} if target.device == "gpu" else {}
        limit = placement.GpuShares(self.options.config, on_gpu).sessions.get(self.component)
        runner = PoolingRunner(Session(self.component, graph, target.device, self.threads, limit), self.pooler)
        dimensions = runner.run(self._probe[:1]).shape[1]
        if self.component == "rerank" and dimensions != 1:
            raise StartupError(f"{self.files.name} gives {dimensions} labels, not one score. Choose a reranking model.")
        name, length = public_name(self.files.name), self.tokenizer.settings.max_tokens
        log.info("Serving %s as the %s model, for texts of up to %d tokens", name, self.component, length)
        fingerprint = self.files.contents.fingerprint(self.files.version(self.files.fetched))
        info = PoolingInfo(name, self.source.architecture, length, dimensions, fingerprint)
        self.files.pin()
        return PoolingModel(
            info, Placement(target.device, target.precision, graph.weight_bytes), self.tokenizer, runner
        )

    def _reference(self, target: Target) -> Target:
        """The full weights, unless the user has chosen ones that are known to be coarser."""
        faithful = self.source.converts(target) and not target.precision.startswith("q4")
        return FULL if faithful else placement.exact(target)

    def _find_gpu(self) -> str:
        """Its description, if it is wanted and works."""
        if self.options.config.device(self.component) == "cpu":
            return ""
        found = cuda.inspect()
        if not found.works and self.options.require_gpu:
            raise StartupError(f"Options.require_gpu is set, but {found.detail}. To run on the CPU, unset it.")
        return found.detail if found.works else ""

    def _targets(self, device: Device) -> list[Target]:
        """The chat model's precision counts only if it is fp32: fewer bits there must not spoil an index."""
        config = self.options.config
        precision = config.precision.get(self.component, "auto")
        precision = "fp32" if precision == "auto" and self.options.precision == "fp32" else precision
        if precision in ("bf16", "q2f16"):
            raise StartupError(f"precision.{self.component} is {precision}. Use quantized, fp32 or fp16.")
        int8 = device == "cpu" and config.int8_activations and precision.startswith(("q", "auto"))
        ours = kernels.choose(config.kernels) if int8 else None
        if precision != "auto":
            return [Target(device, precision, int8, ours), Target(device, precision, int8)]
        # ONNX Runtime's own 8-bit products are no faster than float32, and other exports may overflow fp16.
        fast = [Target(device, "quantized", int8, ours)] if ours else []
        fast += [Target(device, "fp16")] if device == "gpu" and self.source.is_bert else []
        return [*fast, Target(device, "fp32")]

    @cached_property
    def _probe(self) -> list[Input]:
        if self.component == "rerank":
            return self.tokenizer.pairs(_QUERY, _TEXTS, True, None)
        return self.tokenizer.texts(_TEXTS, None, True)

    def _verdict_path(self) -> VerdictFile:
        engine = Path(__file__).parents[1]
        sources = self.source.paths(self.targets[0])
        files = sources + sorted(path for part in _CODE for path in (engine / part).rglob("*.py"))
        targets = [(str(target), target.kernels and target.kernels.identity) for target in self.targets]
        key = stamp(files, self.files.version(sources), self.component, targets, self.gpu, cuda.wheels())
        return VerdictFile(self.options.cache_dir / "verdicts" / f"{key}.json", any_private(sources))

    def _build(self, candidate: _Candidate) -> tuple[Target, Graph]:
        return candidate.target, self.source.graph(candidate.target)

    def _examine(self, built: tuple[Target, Graph]) -> str:
        target, graph = built
        if target.device == "cpu" and not graph.kernels:
            return "it has the stock kernels"
        reference = self._reference(target)
        replay = partial(_replay, self.component, self.threads, self.pooler, self._probe)
        expected = replay(self.source.graph(reference), "cpu")
        found = isolation.try_out(partial(replay, graph, target.device), graph, target.device)
        gap = within(found, expected, _FAITHFUL if reference == FULL else ROUNDED)
        return f"its results are within {gap:.1g} of those {reference}"


def _replay(
    component: Component, threads: int, pooler: Pooler, probe: Sequence[Input], graph: Graph, device: Device
) -> Vectors:
    """A reranker's scores are compared as one row."""
    rows = PoolingRunner(Session(component, graph, device, threads), pooler).run(probe)
    return rows.reshape(1, -1) if component == "rerank" else rows
