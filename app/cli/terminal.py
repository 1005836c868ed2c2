"""What a command writes: results on standard output, and all else on standard error."""

import json
import re
import sys


class CommandError(Exception):
    """Its message is all that the user needs to see."""


def show(text: str) -> None:
    """A pipe gets the text exactly, in UTF-8 whatever the locale."""
    data = printable(text).encode(sys.stdout.encoding, "replace") if sys.stdout.isatty() else text.encode()
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()


def json_line(value: object) -> str:
    """Any script stays legible. What is escaped would drive a terminal, end a line, or is a name's non-UTF-8 byte."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def tally(new: str, kept: int, failed: int, cut_off: int = 0) -> str:
    """The summary of a command that works through many items."""
    counts = [new]
    if kept:
        counts.append(f"{kept} kept from an earlier run")
    if cut_off:
        counts.append(f"{cut_off} cut off")
    return ", ".join([*counts, f"{failed} failed."])


def remark_interrupted(done: int, total: int, resumable: bool) -> None:
    advice = "Run the same command again to resume." if resumable else "Only a run with --output can be resumed."
    remark(f"Interrupted with {done} of {total} done. {advice}")


def printable(text: str) -> str:
    """A terminal obeys control characters. A file's name may hold them, and a model repeats what a file tells it to."""
    return text.translate({code: "\ufffd" for code in (*range(32), *range(127, 160)) if code not in (9, 10)} | {13: ""})
