"""A way to run the decoder, and how to load it."""

import os
from dataclasses import dataclass
from typing import Literal

from engine.layers.decoder import DecoderShape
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
    plain_attention: bool = False
    """Switch CUDA's memory-efficient attention kernel off. It has given NaN for 512-wide heads."""

    def __str__(self) -> str:
        details = [self.target.precision]
        details += ["int8 activations"] * self.target.int8 + ["no memory-efficient attention"] * self.plain_attention
        return f"{self.kind} decoder on the {self.target.device.upper()} ({', '.join(details)})"

    def build(self, family: Family) -> "Built":
        if self.kind == "published":
            return Built(self, family.graph("decoder", self.target), None, family.text["vocab_size"])
        tuned = family.tuned(self.target)
        return Built(self, tuned.graph, tuned.shape, tuned.shape.vocab_size)


@dataclass(frozen=True)
class Built:
    """Plain data, so that another process can load it."""

    candidate: Candidate
    graph: Graph
    shape: DecoderShape | None
    vocab_size: int

    def session(self, threads: int, gpu_limit: int | None = None) -> Session:
        if self.candidate.plain_attention:
            os.environ["ORT_DISABLE_MEMORY_EFFICIENT_ATTENTION"] = "1"  # Read when a session is made.
        return Session("decoder", self.graph, self.candidate.target.device, threads, gpu_limit)

    def runner(self, session: Session, embedder: Session, budget: int, context: int, chunk: int, bucket: int) -> Runner:
        if self.shape is None:
            return PublishedRunner(session, embedder, budget, context, chunk, self.vocab_size)
        return ModelRunner(session, self.shape, embedder, budget, context, chunk, bucket)
