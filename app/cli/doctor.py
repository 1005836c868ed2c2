"""`gemma-server doctor`: a Markdown report on the machine, the settings and the model."""

import contextlib
import json
import logging
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from logging.handlers import BufferingHandler
from pathlib import Path

from app.cli.doctor_probes import Outcome, probes
from app.settings import Settings, as_variables
from app.version import version
from engine import Engine, EngineError, Options, compare_devices, hardware

Write = Callable[[str], None]


def examine(read_settings: Callable[[], Settings], write: Write) -> bool:
    """Write the report as it goes, so that a crash in a native library leaves its first part. True if all is well."""

    def say(text: str) -> None:
        home, text = Path.home(), as_variables(text)
        write(text.replace(str(home), "~") if home.name else text)  # It names the user.

    say(f"## gemma-server {version()}\n")
    say(_table(("Machine", ""), hardware().items()))
    with _noting_warnings() as warnings:
        try:
            passed = _examine_model(read_settings(), say)
        except Exception as error:
            passed = False
            say(f"### Start-up failed\n\n```\n{_explained(error)}\n```\n")
        if warnings:
            say("### Warnings\n\n```\n" + "\n".join(record.getMessage() for record in warnings) + "\n```\n")
    say("Every step ran, and every answer was right." if passed else "A step failed, or an answer was wrong.")
    return passed


def _examine_model(settings: Settings, say: Write) -> bool:
    options = settings.options()
    changed = settings.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    secret = {field.alias for field in Settings.model_fields.values() if not field.repr}
    rows = [(name, "(set)" if name in secret else value) for name, value in changed.items()]
    rows += options.config.model_dump(exclude_defaults=True).items()
    say(_table(("Setting", "Value"), rows) if rows else "Every setting is at its default.\n")

    # An empty cache folder holds no remembered verdict, so the first-start check really runs.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return _examine_engine(_compare_devices(replace(options, cache_dir=Path(folder)), say), say)


def _compare_devices(options: Options, say: Write) -> Options:
    """The options to go on with."""
    if not (comparison := compare_devices(options)) or not comparison.seconds:
        return options
    backends = list(next(iter(comparison.seconds.values())))
    rows = [
        (key, comparison.work[key], *(each if isinstance(each, str) else f"{each:.3g} s" for each in times.values()))
        for key, times in comparison.seconds.items()
    ]
    say("### Devices\n\n" + _table(("Key", "Work", *backends), rows))
    fastest = options.config.model_dump(exclude_defaults=True, exclude={"gpu_backend"}) | comparison.fastest()
    say(f"The fastest engine_config.json:\n\n```json\n{json.dumps(fastest)}\n```\n")
    if options.config.gpu_backend not in comparison.given_up:
        return options
    say("The GPU is too slow to use, so the rest of this report is of the CPU.\n")
    return replace(options, config=options.config.on_cpu())


def _examine_engine(options: Options, say: Write) -> bool:
    started = time.perf_counter()
    with Engine.load(options) as engine:
        info = engine.info
        say(f"### Model\n\n{info.name} ({info.architecture}), {info.context:,} tokens of context.")
        say(f"Started on the {info.decoder} decoder in {time.perf_counter() - started:.1f} s.\n")
        say(f"kernels: {info.kernels}\n")
        placed = [
            (name, at.device, at.backend, at.precision, f"{at.bytes / 1e6:,.1f} MB")
            for name, at in info.components.items()
        ]
        say(_table(("Component", "Device", "Back end", "Precision", "Size"), placed))
        notes = info.notes or ("Nothing was compared, since this model has only one way to run with these settings.",)
        say("### First-start check\n\n" + "".join(f"- {note}\n" for note in notes))

        say("### Probes\n\n" + _table(("Probe", "Result", "Speed", "Reply"), []).rstrip())
        faults, passed = [], not info.failed
        for name, probe in probes(engine).items():
            try:
                outcome = probe()
            except Exception as error:
                outcome = Outcome("FAILED")
                faults.append(f"{name}: {_explained(error)}")
            say(_row((name, *outcome)))
            passed = passed and outcome.result in ("ok", "off")
        say("".join(f"\n```\n{fault}\n```\n" for fault in faults))
        return passed


def _explained(error: Exception) -> str:
    return str(error) if isinstance(error, EngineError) else "".join(traceback.format_exception(error)).rstrip()


@contextlib.contextmanager
def _noting_warnings() -> Iterator[list[logging.LogRecord]]:
    handler = BufferingHandler(capacity=10_000)
    handler.setLevel(logging.WARNING)
    with contextlib.ExitStack() as stack:
        for logger in map(logging.getLogger, ("app", "engine")):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield handler.buffer


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "".join(f"{_row(row)}\n" for row in (head, ["---"] * len(head), *rows))


def _row(cells: Iterable[object]) -> str:
    return "| " + " | ".join(" ".join(str(cell).split()).replace("|", r"\|") for cell in cells) + " |"
