"""The kernels: where the decoder's time goes, by ONNX Runtime's own profiler, and what each variant gains."""

import contextlib
import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import onnx_ir as ir

from benchmarks.figures import Figure, interleave, ratios
from benchmarks.plan import Plan, Sizes, Skipped
from benchmarks.sections.speed import memory, prefill_and_decode
from benchmarks.servers import describe, engine_config, start
from engine import EngineConfig, Options, kernels
from engine.core.batch import Row
from engine.kv_cache.manager import BlockTable
from engine.layers import chain
from engine.loading.chat_model import ChatModel, load_chat_model
from engine.runner.dummy_run import DummyRun
from engine.runtime import session

_STREAMS = 8
_NAMED = 3


def profile(plan: Plan) -> Iterator[Figure | str]:
    """The decoder's time by operator: in a prefill, and in a decode step of one stream and of eight."""
    if plan.url:
        raise Skipped("It loads the model itself, so it does not run with --url.")
    with tempfile.TemporaryDirectory() as folder:
        model, profiled = _load(plan, Path(folder))
        placed, decoder = model.info.components["decoder"], model.sessions["decoder"]
        if (model.info.decoder, placed.device) != ("tuned", "cpu"):
            raise Skipped("It needs the tuned decoder on the CPU: elsewhere the profiler does not time the kernels.")
        yield f"{plan.model}, tuned decoder, {placed.precision} on the CPU, {model.info.kernels} kernels."
        yield "Each of our operators is a node of its own here, and the profiler slows the small ones."
        spans: dict[str, list[slice]] = {}
        for _ in range(plan.sizes.rounds):
            dummy_run = DummyRun(model.runner)
            for name, steps in _exercise(dummy_run, model.runner.cache.limits.chunk, plan.sizes):
                first = decoder.runs
                for rows in steps:
                    dummy_run.run(rows)
                if name:
                    spans.setdefault(name, []).append(slice(first, decoder.runs))
        runs = list(by_run(json.loads(Path(profiled.end_profiling()).read_bytes())))
    for name, rounds in spans.items():
        totals = [sum(runs[span], Counter[str]()) for span in rounds]
        for operator, _ in totals[0].most_common(_NAMED):
            yield Figure(f"{name}: {operator}", "ms", [total.pop(operator) / 1e3 for total in totals])
        yield Figure(f"{name}: other operators", "ms", [total.total() / 1e3 for total in totals])


def by_run(events: Iterable[Mapping[str, Any]]) -> Iterator[Counter[str]]:
    """Each run's microseconds by operator."""
    times = Counter[str]()
    for event in events:
        if event["name"] == "model_run":
            yield times
            times = Counter()
        elif event["cat"] == "Node":
            kind = event["args"]["op_name"]
            times[event["name"].partition(".")[0] if kind == chain.CHAIN else kind] += event["dur"]


def load_text_model(plan: Plan) -> ChatModel:
    """In this process."""
    config = EngineConfig(**engine_config(plan))
    options = Options(
        plan.model, vision=False, audio=False, precision=plan.precision, cache_dir=plan.cache_dir, config=config
    )
    return load_chat_model(options)


def _load(plan: Plan, folder: Path) -> tuple[ChatModel, Any]:
    """The model, and the decoder's own ONNX Runtime session."""
    usual = session.session_options

    def profiling(*arguments: Any) -> Any:
        made = usual(*arguments)
        made.enable_profiling, made.profile_file_prefix = True, tempfile.mkdtemp(dir=folder) + "/profile"
        return made

    def one_by_one(graph: ir.Graph, runs: Any = chain.runs) -> list[list[ir.Node]]:
        return [[node] for nodes in runs(graph) for node in nodes]

    with mock.patch.object(session, "session_options", profiling), mock.patch.object(chain, "runs", one_by_one):
        model = load_text_model(plan)
    return model, getattr(model.sessions["decoder"], "_native", None)


def _exercise(dummy_run: DummyRun, chunk: int, sizes: Sizes) -> Iterator[tuple[str | None, list[list[Row]]]]:
    """One round's steps, in named groups. Those without a name only prepare the next."""

    def prefill(table: BlockTable, length: int) -> list[list[Row]]:
        chunks = (range(start, min(start + chunk, length)) for start in range(0, length, chunk))
        return [[Row(table, ids.start, ids, int(ids.stop == length))] for ids in chunks]

    yield f"Prefill, {sizes.prompt} tokens", prefill(dummy_run.table(), sizes.prompt)
    at, tables = sizes.short_prompt, [dummy_run.table() for _ in range(_STREAMS)]
    yield None, [rows for table in tables for rows in prefill(table, at)]
    for name, streams in ((f"Step of {_STREAMS} streams", _STREAMS), ("Step of one stream", 1)):
        for label in (None, None, name):  # The first steps of a size also pay for new memory.
            yield label, [[Row(table, at, [n], 1) for n, table in enumerate(tables[:streams])]]
            at += 1


def variants(plan: Plan) -> Iterator[Figure | str]:
    """Prefill and decode on each vector variant of our kernels that this CPU runs, against the stock kernels."""
    names = [*kernels.installed()[1][:-1], kernels.STOCK]  # The last variant is the plain C reference.
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(start(plan, {"text": "cpu", "kernels": name})) for name in names}
        yield from (f"{describe(server.client)}." for server in servers.values())
        trials = {name: partial(prefill_and_decode, server.client, plan.sizes) for name, server in servers.items()}
        found = interleave(trials, plan.sizes.slow_rounds)
        for name, server in servers.items():
            for key, title in (("prefill", f"Prefill, {plan.sizes.prompt} tokens"), ("decode", "Decode")):
                yield Figure(f"{title}: {name}", "tokens/s", found[name][key])
                if name != kernels.STOCK:
                    yield Figure(f"{title}: {name} / stock", "x", ratios(found[name][key], found[kernels.STOCK][key]))
            yield from memory(name, server, None if name == kernels.STOCK else 1)
