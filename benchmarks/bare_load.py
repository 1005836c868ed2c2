"""How long ONNX Runtime alone needs for a server's sessions: python -m benchmarks.bare_load OPTIONS_JSON

The tuned decoder's graph exists only in memory. So the engine is loaded as usual, and only Python's start, the import
of ONNX Runtime and the time inside its session constructor are counted. Nothing runs beside the constructor.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime


def _at_once(_: object, function: Callable[..., object], *arguments: object) -> Future[object]:
    done: Future[object] = Future()
    done.set_result(function(*arguments))
    return done


def main() -> None:
    given = json.loads(sys.argv[1])
    imported = time.time() - given.pop("launched")
    spans: list[float] = []
    construct = onnxruntime.InferenceSession.__init__

    def timed(*arguments: Any, **keywords: Any) -> None:
        began = time.perf_counter()
        construct(*arguments, **keywords)
        spans.append(time.perf_counter() - began)

    from engine import Engine, EngineConfig, Options  # Imported late, since it is no part of a bare load.

    given |= {"cache_dir": Path(given["cache_dir"]), "config": EngineConfig(**given["config"])}
    with (
        mock.patch.object(onnxruntime.InferenceSession, "__init__", timed),
        mock.patch.object(ThreadPoolExecutor, "submit", _at_once),
    ):
        Engine.load(Options(**given)).close()
    if not spans:
        sys.exit("This model made no ONNX Runtime session of its own.")
    print(imported + sum(spans))


if __name__ == "__main__":
    main()
