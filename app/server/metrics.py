"""GET /metrics, for Prometheus."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector

from engine import Engine, Report

router = APIRouter(tags=["Operations"])

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)
_TOKEN_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_TOKENS = tuple(4**power for power in range(10))
_METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"})


class Metrics(Collector):
    """One app's figures. Counters and histograms grow as requests end; the rest is read from the engine at a scrape."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._engine: Engine | None = None
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "gemma", registry=self.registry)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(name, meaning, labels, "gemma", registry=self.registry, buckets=buckets)

        self._http = counter("http_requests", "HTTP requests.", "method", "route", "status")
        self._http_seconds = histogram("http_request_seconds", "Time to a response's last byte.", _SECONDS, "route")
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

    def watch(self, engine: Engine) -> None:
        if engine is not self._engine:
            self._engine = engine
            engine.observe(self._count_report)

    def count_request(self, method: str, route: str, status: int, seconds: float) -> None:
        """`route` is the route's pattern, never the path: clients must not be able to mint labels."""
        self._http.labels(method if method in _METHODS else "other", route, status).inc()
        self._http_seconds.labels(route).observe(seconds)

    def _count_report(self, report: Report) -> None:
        self._requests.labels(report.outcome).inc()
        self._prompt.inc(report.prompt_tokens)
        self._cached.inc(report.cached_tokens)
        self._completion.inc(report.completion_tokens)
        self._prepare.observe(report.prepared)
        self._whole.observe(report.ended)
        self._prompt_size.observe(report.prompt_tokens)
        self._reply_size.observe(report.completion_tokens)
        if report.first_token is not None:
            self._first.observe(report.first_token)
            if report.completion_tokens > 1:
                self._next.observe((report.ended - report.first_token) / (report.completion_tokens - 1))

    def collect(self) -> Iterator[Metric]:
        if self._engine is None:
            return
        info, stats = self._engine.info, self._engine.stats()
        for name, meaning, value in (
            ("healthy", "1 while the engine works.", stats.healthy),
            ("requests_running", "Requests in the batch.", stats.running),
            ("requests_waiting", "Requests in the queue.", stats.waiting),
            ("cache_bytes", "All attention caches, the prefix cache included.", stats.cache_bytes),
            ("cache_budget_bytes", "The most that attention caches may take.", stats.cache_budget_bytes),
            ("prefix_cache_bytes", "Saved prefixes.", stats.prefix_cache_bytes),
            ("encoder_cache_bytes", "Saved encoder outputs.", stats.encoder_cache_bytes),
        ):
            yield GaugeMetricFamily(f"gemma_{name}", meaning, value)
        for name, meaning, value in (
            ("steps", "Scheduler steps.", stats.steps),
            ("preemptions", "Requests put back in the queue for lack of memory.", stats.preemptions),
            ("drafted_tokens", "Tokens guessed ahead.", stats.drafted_tokens),
            ("accepted_draft_tokens", "Guessed tokens that were right.", stats.accepted_draft_tokens),
        ):
            yield CounterMetricFamily(f"gemma_{name}", meaning, value)

        model = GaugeMetricFamily("gemma_model_info", "The model served.", labels=["model", "decoder"])
        model.add_metric([info.name, info.decoder], 1)
        placement = ["component", "device", "precision"]
        sizes = GaugeMetricFamily("gemma_component_weight_bytes", "The size of its weights.", labels=placement)
        seconds = CounterMetricFamily("gemma_component_seconds", "Time inside ONNX Runtime.", labels=["component"])
        runs = CounterMetricFamily("gemma_component_runs", "Runs of its graph.", labels=["component"])
        for component, placed in info.components.items():
            sizes.add_metric([component, placed.device, placed.precision], placed.bytes)
            seconds.add_metric([component], stats.component_seconds.get(component, 0))
            runs.add_metric([component], stats.component_runs.get(component, 0))
        yield from (model, sizes, seconds, runs)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Queue, cache, token, latency and per-component figures, in Prometheus's text format."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(request.app.state.metrics.registry), media_type=content_type)
