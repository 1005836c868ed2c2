"""python -m benchmarks [SECTION ...]"""

import argparse
import json
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, get_args

from benchmarks import machine
from benchmarks.chart import chart
from benchmarks.figures import Figure, table
from benchmarks.plan import POCKET_MODEL, QUICK, BenchmarkError, Plan, Sizes, Skipped
from benchmarks.sections import SECTIONS
from benchmarks.servers import connect
from benchmarks.standin import e2b_config
from benchmarks.standin.cache import add_gguf, cached_model
from engine import EngineConfig, Options, Precision, StartupError
from engine.runtime import host
from tests.support.paths import SMOLLM

_OWN_MODEL = frozenset(
    {"fixed", "speculation", "genai", "llama-text", "llama-photo", "soak", "flood", "embeddings"}
    | {"media", "photo", "encoders", "voice", "toggles"}
)
"""Sections that have no use for the random-weight model of E2B's size."""


def _existing(value: str) -> Path:
    if not Path(value).exists():
        raise argparse.ArgumentTypeError(f"{value} does not exist")
    return Path(value).absolute()  # Not resolved: an environment's python is a link to the system's.


def _model(value: str) -> str:
    return str(Path(value).absolute()) if Path(value).is_dir() else value


def _positive(value: str) -> int:
    if int(value) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(value)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description="Measure the server over HTTP, by the method in docs/development/benchmarks.md.",
        epilog="sections:\n" + "\n".join(f"  {name:12} {section.__doc__}" for name, section in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="all of them by default")
    add("--model", type=_model, help="a hub id or a folder; by default a random-weight E2B, kept in the cache folder")
    add("--url", help="measure this running server; GEMMA_API_KEY is sent if it is set")
    add("--precision", choices=get_args(Precision), default="auto")
    add("--config", type=_existing, help="an engine_config.json for every server that is started")
    add("--threads", type=_positive, help="for every contestant; by default the config's, or the physical cores")
    add("--cache-dir", type=Path, default=Options().cache_dir, help="the servers' GEMMA_CACHE_DIR")
    add("--baseline-python", type=_existing, help="the Python of another installed checkout, to compare with")
    add("--llama-python", type=_existing, help="the Python of an environment that holds llama-cpp-python")
    add("--search-python", type=_existing, help="the same for sentence-transformers and fastembed")
    add("--gguf", type=_existing, help="llama.cpp's model; by default MODEL.gguf")
    add("--llama-server", type=_existing, help="llama.cpp's server program")
    add("--gguf-folder", type=_existing, help="its conversions of the small model and of SmolVLM")
    add("--small-model", type=_model, default=SMOLLM, help="real weights, for speculation, genai and llama-text")
    add("--genai-folder", type=_existing, help="the small model, exported by onnxruntime-genai's builder")
    add("--media-model", type=_model, help="by default the model if it has encoders, or else the pocket model")
    add("--bandwidth", type=_positive, metavar="GB/S", help="of the decoder's memory; the host's is measured")
    add("--quick", action="store_true", help="short prompts and few rounds; the targets are not set for these")
    add("--rounds", type=_positive, help="repeats of every measurement")
    add("--chart", type=Path, help="an SVG file for the speeds beside llama.cpp's")
    add("--json", type=Path, metavar="FILE", help="also write every sample here")
    return parser


def _plan(given: argparse.Namespace, parser: argparse.ArgumentParser) -> Plan:
    try:
        config = EngineConfig.read(given.config).model_dump(exclude_unset=True) if given.config else {}
    except StartupError as error:
        parser.error(str(error))
    if given.url and given.baseline_python:
        parser.error("--baseline-python starts both servers with the same settings, so leave out --url.")
    if bool(given.llama_server) != bool(given.gguf_folder):
        parser.error("--llama-server and --gguf-folder need each other.")
    sizes = QUICK if given.quick else Sizes()
    plan = Plan(
        model=given.model or "",
        threads=given.threads or config.get("threads") or host.cores(),
        cache_dir=given.cache_dir.absolute(),
        sizes=replace(sizes, rounds=given.rounds, slow_rounds=given.rounds) if given.rounds else sizes,
        precision=given.precision,
        config=config,
        url=given.url,
        baseline_python=given.baseline_python,
        small_model=given.small_model,
        media_model=given.media_model,
        llama_python=given.llama_python,
        llama_server=given.llama_server,
        gguf_folder=given.gguf_folder,
        search_python=given.search_python,
        genai_folder=given.genai_folder,
        bandwidth=given.bandwidth,
    )
    if plan.url and not plan.model:
        with connect(plan) as client:
            plan = replace(plan, model=client.call("/model_info").json()["model_path"])
    elif not plan.model and set(given.sections) <= _OWN_MODEL:
        plan = replace(plan, model=POCKET_MODEL)
    elif not plan.model:
        folder = cached_model(plan.cache_dir, "e2b", e2b_config(), plan.precision)
        if plan.llama_python:
            add_gguf(folder, e2b_config())
        plan = replace(plan, model=str(folder))
    gguf = given.gguf or Path(f"{plan.model}.gguf")
    if plan.llama_python and not gguf.is_file():
        parser.error(f"--llama-python needs --gguf, since there is no {gguf}.")
    if given.gguf and not plan.llama_python:
        parser.error("--gguf needs --llama-python.")
    return replace(plan, gguf=gguf)


def _run(name: str, plan: Plan) -> dict[str, Any]:
    """Print one section. If it fails, the figures that it had by then are kept."""
    print(f"\n## {name}\n", flush=True)
    began, status = time.perf_counter(), "done"
    notes: list[str] = []
    figures: list[Figure] = []
    try:
        for item in SECTIONS[name](plan):
            if isinstance(item, Figure):
                figures.append(item)
            else:
                notes.append(item)
    except Skipped as reason:
        status, notes = "skipped", [f"Skipped. {reason}"]
    except Exception as error:
        status = "failed"
        notes.append(f"FAILED. {error if isinstance(error, BenchmarkError) else traceback.format_exc()}")
    seconds = time.perf_counter() - began
    print(*notes, f"({seconds:.0f} s)", sep="\n", flush=True)
    if figures:
        print(f"\n{table(figures)}", flush=True)
    rows = [asdict(figure) | {"median": figure.median, "met": figure.met} for figure in figures]
    return {"status": status, "seconds": seconds, "notes": notes, "figures": rows}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a section failed. A missed target is a result, not a failure."""
    parser = _parser()
    given = parser.parse_intermixed_args(arguments)
    given.sections = given.sections or list(SECTIONS)
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"unknown section {', '.join(unknown)}. Choose from {', '.join(SECTIONS)}.")
    plan = _plan(given, parser)
    hardware = machine.describe(plan.threads)
    print(f"# Benchmark\n\n{hardware}." + (" Quick sizes: the targets are not set for these." if given.quick else ""))
    results = {}
    for name in given.sections:
        results[name] = _run(name, plan)
        if given.json:
            whole = {"hardware": hardware, "plan": asdict(plan), "sections": results}
            given.json.write_text(json.dumps(whole, indent=1, default=str), encoding="utf-8")

    rows = [row for result in results.values() for row in result["figures"]]
    speeds = {row["name"]: row["median"] for row in rows if row["unit"] == "tokens/s"}
    title = (
        f"Tokens a second on {plan.threads} threads: {Path(plan.model).name if given.model else 'a random-weight E2B'}"
    )
    if given.chart and (drawn := chart(speeds, title)):
        given.chart.write_text(drawn, encoding="utf-8")
    verdicts = [row["met"] for row in rows]
    failed = [name for name, result in results.items() if result["status"] == "failed"]
    print(f"\nTargets: {verdicts.count(True)} met, {verdicts.count(False)} missed.")
    if failed:
        print(f"Failed sections: {', '.join(failed)}.")
    return int(bool(failed))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind as at Ctrl-C, so that no server is left behind.
    sys.exit(main())
