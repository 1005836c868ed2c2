"""Where the decoder's time goes, by ONNX Runtime's own profiler."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.figures import Figure
from benchmarks.plan import Plan, Sizes, Skipped
from benchmarks.servers import engine_config
from engine import EngineConfig, Options
from engine.loading.load import Model, load
from engine.runner.base import Row, Runner
from engine.runtime import session

_STREAMS = 8
_NAMED = 3
_SPARE = 8


def profile(plan: Plan) -> Iterator[Figure | str]:
    """The decoder's time by operator: in a prefill, and in a decode step of one stream and of eight."""
    if plan.url:
        raise Skipped("It loads the model itself, so it does not run with --url.")
    with tempfile.TemporaryDirectory() as folder:
        model, profiled = _load(plan, Path(folder))
        placed, decoder = model.info.components["decoder"], model.sessions["decoder"]
        if (model.info.decoder, placed.device) != ("tuned", "cpu"):
            raise Skipped("It needs the tuned decoder on the CPU: elsewhere the profiler does not time the kernels.")
        yield f"{plan.model}, tuned decoder, {placed.precision} on the CPU. The profiler slows small operators."
        spans: dict[str, list[slice]] = {}
        for _ in range(plan.sizes.rounds):
            for name, steps in _exercise(model.runner, plan.sizes):
                first = decoder.runs
                for rows in steps:
                    model.runner.run(rows)
                if name:
                    spans.setdefault(name, []).append(slice(first, decoder.runs))
        runs = list(by_run(json.loads(Path(profiled.end_profiling()).read_bytes())))
    for name, rounds in spans.items():
        totals = [sum(runs[span], Counter[str]()) for span in rounds]
        for operator, _ in totals[0].most_common(_NAMED):
            yield Figure(f"{name}: {operator}", "ms", [total.pop(operator) / 1e3 for total in totals])
        yield Figure(f"{name}: other operators", "ms", [total.total() / 1e3 for total in totals])


def by_run(events: Iterable[Mapping[str, Any]]) -> Iterator[Counter[str]]:
    """Each run's microseconds by operator. An If is left out, since its time is that of the nodes in its branch."""
    times = Counter[str]()
    for event in events:
        if event["name"] == "model_run":
            yield times
            times = Counter()
        elif event["cat"] == "Node" and (operator := event["args"]["op_name"]) != "If":
            times[operator] += event["dur"]


def _load(plan: Plan, folder: Path) -> tuple[Model, Any]:
    """The model, and the decoder's own ONNX Runtime session."""
    config = EngineConfig(**engine_config(plan))
    options = Options(
        plan.model, vision=False, audio=False, precision=plan.precision, cache_dir=plan.cache_dir, config=config
    )
    usual = session.session_options

    def profiling(*arguments: Any) -> Any:
        made = usual(*arguments)
        made.enable_profiling, made.profile_file_prefix = True, tempfile.mkdtemp(dir=folder) + "/profile"
        return made

    with mock.patch.object(session, "session_options", profiling):
        model = load(options)
    return model, getattr(model.sessions["decoder"], "_session", None)


def _exercise(runner: Runner, sizes: Sizes) -> Iterator[tuple[str | None, list[list[Row]]]]:
    """One round's steps, in named groups. Those without a name only prepare the next."""

    def prefill(slot: int, length: int) -> list[list[Row]]:
        runner.release(slot)
        runner.reserve(slot, length + _SPARE)
        chunks = (range(start, min(start + runner.chunk, length)) for start in range(0, length, runner.chunk))
        return [[Row(slot, ids.start, ids, int(ids.stop == length))] for ids in chunks]

    yield f"Prefill, {sizes.prompt} tokens", prefill(0, sizes.prompt)
    at = sizes.short_prompt
    yield None, [rows for slot in range(_STREAMS) for rows in prefill(slot, at)]
    for name, streams in ((f"Step of {_STREAMS} streams", _STREAMS), ("Step of one stream", 1)):
        for label in (None, None, name):  # The first steps of a size also pay for new memory.
            yield label, [[Row(slot, at, [slot], 1) for slot in range(streams)]]
            at += 1
