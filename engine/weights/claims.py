"""Which models the running processes use, so that housekeeping leaves those alone.

Each process has a folder under `processes/` in the cache folder, and holds the lock beside it until it ends. The folder
has a file for each of its models, and the weights that only a first-start check needs.
"""

import atexit
import contextlib
import functools
import os
import shutil
import uuid
from pathlib import Path

from filelock import FileLock, Timeout

from engine.status import cached_hub_id
from engine.weights.stamps import key_of

_PROCESS = uuid.uuid4().hex


def source_of(name: str) -> str:
    """One spelling for a model: a folder's real path, or a hub id."""
    folder = os.path.expanduser(name)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return os.path.realpath(folder) if os.path.isdir(folder) else name  # noqa: PTH112 (It raises for a long name)


def claim(cache_dir: Path, source: str) -> None:
    """Until the process ends, since an unloaded model is loaded again. A read-only cache needs no claim."""
    with contextlib.suppress(OSError), gate(cache_dir):
        folder = _own_folder(cache_dir.absolute())
        folder.mkdir(exist_ok=True)
        (folder / _key(source)).touch()
        if hub_id := cached_hub_id(Path(source)):
            (folder / _key(hub_id)).touch()


def is_claimed(cache_dir: Path, source: str) -> bool:
    return any(_is_alive(mark.parent) for mark in cache_dir.glob(f"processes/*/{_key(source)}"))


def gate(cache_dir: Path) -> FileLock:
    """Held while a model is claimed or deleted."""
    return FileLock(cache_dir / "processes" / "gate")


def abandoned(cache_dir: Path) -> list[Path]:
    """The folders of processes that were killed."""
    ours = cache_dir.glob(f"processes/{'[0-9a-f]' * len(_PROCESS)}")
    return [folder for folder in ours if not _is_alive(folder)]


def scratch_folder(cache_dir: Path) -> Path:
    """A new name. If the process is killed, the next one deletes what is under it."""
    return cache_dir / "processes" / _PROCESS / uuid.uuid4().hex


@functools.cache
def _own_folder(cache_dir: Path) -> Path:
    for folder in abandoned(cache_dir):
        _remove(folder)
    folder = cache_dir / "processes" / _PROCESS
    lock = FileLock(folder.with_suffix(".lock"), thread_local=False)
    lock.acquire()
    atexit.register(_remove, folder)
    atexit.register(lock.release)  # These run last first.
    return folder


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _is_alive(folder: Path) -> bool:
    try:
        with FileLock(folder.with_suffix(".lock"), blocking=False):
            return False
    except (Timeout, PermissionError):  # The second is another user's.
        return True


def _key(source: str) -> str:
    return key_of(source.lower())[:32]  # The hub's names ignore case.
