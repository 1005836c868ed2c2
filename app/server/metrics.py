"""GET /metrics, for Prometheus."""

import collections
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from app.manager import ModelManager
from engine import Component, Engine, Report, Stats

router = APIRouter(tags=["Operations"])

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_TOKENS = tuple(4**power for power in range(10))
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})
_GAUGES = {
    "cache_bytes": "The KV cache in use, the prefix cache included.",
    "cache_budget_bytes": "The limit on the KV cache.",
    "prefix_cache_bytes": "Saved prefixes.",
    "encoder_cache_bytes": "Saved encoder outputs.",
}
_COUNTERS = {
    "steps": "Scheduler steps.",
    "preemptions": "Requests put back in the queue for lack of memory.",
    "drafted_tokens": "Draft tokens proposed by speculative decoding.",
    "accepted_draft_tokens": "Draft tokens that were accepted.",
}
"""Both by their names in `Stats`."""

M = TypeVar("M", Counter, Histogram)


class _RequestMetrics:
    """What grows as admitted requests end."""

    def __init__(self, registry: CollectorRegistry, namespace: str, *labels: str) -> None:
        def counter(name: str, meaning: str, *more: str) -> Counter:
            return Counter(name, meaning, (*labels, *more), namespace, registry=registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(name, meaning, labels, namespace, registry=registry, buckets=buckets)

        self._requests = counter("requests", "Admitted requests, by how they ended.", "outcome")
        self._prompt = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self._cached = counter("cached_tokens", "Prompt tokens taken from the prefix cache.")
        self._completion = counter("completion_tokens", "Generated tokens.")
        self._prepare = histogram("prepare_seconds", "Time to decode media and tokenize.", _SECONDS)
        self._first = histogram("time_to_first_token_seconds", "Time from submission to the first token.", _SECONDS)
        self._next = histogram("time_per_output_token_seconds", "A request's mean time per token.", _TOKEN_SECONDS)
        self._whole = histogram("request_seconds", "Time from submission to the last token.", _SECONDS)
        self._prompt_size = histogram("request_prompt_tokens", "The length of a prompt.", _TOKENS)
        self._reply_size = histogram("request_completion_tokens", "The length of a reply.", _TOKENS)

    def count(self, report: Report, *labels: str) -> None:
        def of(metric: M) -> M:
            return metric.labels(*labels) if labels else metric

        self._requests.labels(*labels, report.outcome).inc()
        of(self._prompt).inc(report.prompt_tokens)
        of(self._cached).inc(report.cached_tokens)
        of(self._completion).inc(report.completion_tokens)
        of(self._prepare).observe(report.prepared)
        of(self._whole).observe(report.ended)
        of(self._prompt_size).observe(report.prompt_tokens)
        of(self._reply_size).observe(report.completion_tokens)
        if report.first_token is not None:
            of(self._first).observe(report.first_token)
            if report.completion_tokens > 1:
                of(self._next).observe((report.ended - report.first_token) / (report.completion_tokens - 1))


class Metrics(Collector):
    """One app's figures. `gemma_` has the totals over all models, and `gemma_model_` each model's own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self._models: ModelManager | None = None
        self._unloaded = collections.Counter[Any]()
        """The counts of engines that have been closed, so that no total ever falls."""
        registry.register(self)
        ProcessCollector(registry=registry)
        self._totals, self._by_model = (
            _RequestMetrics(registry, "gemma"),
            _RequestMetrics(registry, "gemma_model", "model"),
        )
        self._loads = Counter("gemma_model_loads", "Times that it was loaded.", ["model"], registry=registry)
        self._http = Counter("gemma_http_requests", "HTTP requests.", ["method", "route", "status"], registry=registry)
        self._http_seconds = Histogram(
            "gemma_http_request_seconds",
            "Time to a response's last byte.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )

    def watch(self, models: ModelManager) -> None:
        self._models = models

    def loaded(self, engine: Engine) -> None:
        self._loads.labels(name := engine.info.name).inc()
        engine.observe(self._totals.count)
        engine.observe(lambda report: self._by_model.count(report, name))

    def closing(self, engine: Engine) -> None:
        self._unloaded.update(_counts(engine.stats()))

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        """`route` is the route's pattern, never the path: clients must not be able to mint labels."""
        self._http.labels(method if method in _METHODS else "other", route, status).inc()
        self._http_seconds.labels(route).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if (models := self._models) is None:
            return
        stats = {engine: engine.stats() for engine in models.engines}
        load, counts = models.load(stats.values()), self._unloaded.copy()
        yield GaugeMetricFamily("gemma_healthy", "1 while the engine works.", load.healthy)
        yield GaugeMetricFamily("gemma_requests_running", "Requests in the batch.", load.running)
        yield GaugeMetricFamily("gemma_requests_waiting", "Requests in the queue.", load.waiting)
        for name, meaning in _GAUGES.items():
            yield GaugeMetricFamily(f"gemma_{name}", meaning, sum(getattr(each, name) for each in stats.values()))
        for each in stats.values():
            counts.update(_counts(each))
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"gemma_{name}", meaning, counts[name])
        yield from _components(models, counts)
        yield from _each_model(models, stats)


def _counts(stats: Stats) -> dict[Any, Any]:
    counts: dict[Any, Any] = {name: getattr(stats, name) for name in _COUNTERS}
    for component, seconds in stats.component_seconds.items():
        counts |= {(component, "seconds"): seconds, (component, "runs"): stats.component_runs[component]}
    return counts


def _components(models: ModelManager, counts: collections.Counter[Any]) -> Iterator[Metric]:
    placement = ["component", "device", "precision"]
    sizes = GaugeMetricFamily("gemma_component_weight_bytes", "The size of its weights.", labels=placement)
    for component, placed in models.placements.items():
        sizes.add_metric([component, placed.device, placed.precision], placed.bytes)
    seconds = CounterMetricFamily("gemma_component_seconds", "Time inside ONNX Runtime.", labels=["component"])
    runs = CounterMetricFamily("gemma_component_runs", "Runs of its graph.", labels=["component"])
    use = {
        name: (counts[name, "seconds"], counts[name, "runs"])
        for name in get_args(Component)
        if (name, "runs") in counts
    }
    for component, (time, count) in (use | models.pooling.component_use()).items():
        seconds.add_metric([component], time)
        runs.add_metric([component], count)
    yield from (sizes, seconds, runs)


def _each_model(models: ModelManager, by_engine: dict[Engine, Stats]) -> Iterator[Metric]:
    main = GaugeMetricFamily("gemma_model_info", "The main model.", labels=["model", "decoder"])
    main.add_metric([models.main.name, models.main_info.decoder], 1)
    loaded = GaugeMetricFamily("gemma_model_loaded", "1 while it is loaded.", labels=["model"])
    running = GaugeMetricFamily("gemma_model_requests_running", "Requests in its batch.", labels=["model"])
    waiting = GaugeMetricFamily("gemma_model_requests_waiting", "Requests that wait for it.", labels=["model"])
    cache = GaugeMetricFamily("gemma_model_cache_bytes", _GAUGES["cache_bytes"], labels=["model"])
    for model in models.all:
        stats = by_engine.get(model.engine) if model.engine else None
        loaded.add_metric([model.name], model.engine is not None)
        running.add_metric([model.name], stats.running if stats else 0)
        waiting.add_metric([model.name], len(model.waiting) + (stats.waiting if stats else 0))
        cache.add_metric([model.name], stats.cache_bytes if stats else 0)
    yield from (main, loaded, running, waiting, cache)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Queue, cache, token, latency and per-component figures, in Prometheus's text format."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(request.app.state.metrics.registry), media_type=content_type)
