"""Ollama's durations: a number of seconds, or a text in Go's form, such as `1h30m`. A negative one never ends."""

import math
import re
from typing import Annotated

from pydantic import AfterValidator

from app.protocols.common.wire import Number

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_PART = rf"(\d+\.?\d*|\.\d+)({'|'.join(_UNITS)})"
_LONGEST = 100 * 365 * 86400
_MOST_CHARACTERS = 32


def seconds(duration: float | str) -> float:
    if isinstance(duration, str):
        text = duration.strip()
        parts = re.findall(_PART, text[:_MOST_CHARACTERS])
        if not parts or "".join(map("".join, parts)) != re.sub("^[+-]", "", text):
            raise ValueError('give a number of seconds, or a duration such as "5m" or "1h30m"')
        duration = sum(float(count) * _UNITS[unit] for count, unit in parts) * (-1 if text[0] == "-" else 1)
    return duration if 0 <= duration < _LONGEST else math.inf


Duration = Annotated[Number | str, AfterValidator(seconds)]
