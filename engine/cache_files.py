"""Writes files that appear whole or not at all, and that show no more of a model than its own files do."""

import contextlib
import os
import stat
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

OWNER_ONLY = 0o600


def any_private(files: Iterable[Path]) -> bool:
    """Whether some user may not read one of the files, by its own mode or by that of a folder above it."""
    for file in map(Path.resolve, files):
        if not file.stat().st_mode & stat.S_IROTH:
            return True
        if not all(folder.stat().st_mode & stat.S_IXOTH for folder in file.parents):
            return True
    return False


@contextlib.contextmanager
def write_whole(path: Path, private: bool) -> Iterator[BinaryIO]:
    """A private file is its owner's alone from the first byte. Any other follows the umask."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    mode = OWNER_ONLY if private else 0o666
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def replace_damaged(path: Path) -> str:
    """What to do about a damaged file. Only a download may be deleted: a folder may hold a fine-tune's only copy."""
    if any(folder.name.startswith("models--") for folder in path.parents):
        return f"Delete {path.resolve()} and download it again."
    return "Copy or save it again."
