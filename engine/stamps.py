"""Tells whether something derived from files is still current, without reading them."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path


def stamp(files: Iterable[Path], *settings: object) -> str:
    """Changes when any file is replaced or written to, or any setting (anything that JSON can hold) changes."""
    states = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    return hashlib.sha256(json.dumps([states, settings]).encode()).hexdigest()
