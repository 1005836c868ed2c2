"""A way to run the decoder, and how to load it."""

from dataclasses import dataclass, replace
from typing import Literal

from engine.kv_cache.config import CacheConfig, CacheTensor, Limits
from engine.layers.decoder import DecoderSpec
from engine.layers.published import page_caches
from engine.models.family import Family
from engine.runner.base import Runner
from engine.runner.model_runner import ModelRunner
from engine.runner.published import PublishedRunner
from engine.runtime.graph import Graph, Target
from engine.runtime.session import Session


@dataclass(frozen=True)
class Candidate:
    kind: Literal["tuned", "published"]
    target: Target

    def __str__(self) -> str:
        return f"{self.kind} decoder {self.target}"

    def build(self, family: Family) -> "Built":
        spec: DecoderSpec | tuple[CacheTensor, ...]
        if self.kind == "published":
            spec = page_caches(model := family.model("decoder", self.target))
        else:
            written = family.tuned(self.target)
            model, spec = written.model, written.spec
        graph = replace(family.graph("decoder", self.target, model), captures=self.target.cuda_graphs)
        return Built(self, graph, spec, family.text.vocab_size)


@dataclass(frozen=True)
class Built:
    """Plain data, so that another process can load it."""

    candidate: Candidate
    graph: Graph
    spec: DecoderSpec | tuple[CacheTensor, ...]
    vocab_size: int

    def session(self, threads: int, gpu_limit: int | None = None) -> Session:
        return Session("decoder", self.graph, self.candidate.target.device, threads, gpu_limit)

    def cache(self, limits: Limits) -> CacheConfig:
        if isinstance(self.spec, DecoderSpec):
            return ModelRunner.fit(self.spec, limits)
        return PublishedRunner.fit(self.spec, limits)

    def runner(self, session: Session, embedder: Session, limits: Limits) -> Runner:
        if isinstance(self.spec, DecoderSpec):
            return ModelRunner(session, self.spec, embedder, self.vocab_size, limits)
        return PublishedRunner(session, self.spec, embedder, self.vocab_size, limits)
