"""Tells whether something derived from files is still current."""

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import xxhash

from engine.cache_files import write_whole
from engine.errors import StartupError

_SECOND = 10**9


def key_of(*settings: object) -> str:
    """A digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def stamp(files: Iterable[Path], *settings: object) -> str:
    """Changes with any file's path, size or time, and with any setting. Weights also need their `Contents`."""
    return key_of([(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files], settings)


class _State(NamedTuple):
    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> "_State":
        found = path.stat()
        return cls(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)

    @property
    def shows_every_write(self) -> bool:
        """No program can set the change time back. But Windows reports the creation time in its place, images such as
        SquashFS hold fixed whole seconds, and a write within the same clock tick would leave it as it is."""
        return os.name == "posix" and self.changed % _SECOND != 0 and time.time_ns() - self.changed > _SECOND


class Contents:
    """What the files of one model hold, from the first look at them until the model is loaded."""

    def __init__(self, cache_dir: Path) -> None:
        self.cache_dir = cache_dir
        self.owner = ""
        """The source of the first files that were opened, which are an adapter's if there is one."""
        self._notes = cache_dir / "digests"
        self._states: dict[Path, _State] = {}
        self._digests: dict[Path, str] = {}
        self._trusted: set[Path] = set()

    def trust(self, path: Path, version: str) -> None:
        """For a file that nobody writes to, and whose content `version` stands for."""
        self._trusted.add(path)
        self._digests[path] = version

    def trusts(self, path: Path) -> bool:
        return path in self._trusted

    def watch(self, path: Path) -> None:
        self._states.setdefault(path, _State.of(path))

    def check_unchanged(self) -> None:
        for path, state in self._states.items():
            if not path.exists() or _State.of(path) != state:
                raise StartupError(f"{path} changed while it was being loaded. Start again once it is written.")

    def fingerprint(self, versions: Iterable[str]) -> str:
        self.check_unchanged()
        return key_of(sorted(versions))[:16]

    def digests(self, paths: Iterable[Path]) -> list[str]:
        return [self._digest(path) for path in paths]

    def is_copy(self, copy: Path, original: Path) -> bool:
        return copy.is_file() and self._read_digest(copy) == self._digest(original)

    def finding(self, question: str, paths: Sequence[Path], find: Callable[[], bool]) -> bool:
        """The answer to a slow question about the files, which is kept for as long as they hold the same."""
        return (
            self._remembered((question, str(paths[0].absolute())), self.digests(paths), lambda: str(find())) == "True"
        )

    def _digest(self, path: Path) -> str:
        if path not in self._digests:
            self.watch(path)
            self._digests[path] = self._read_digest(path)
        return self._digests[path]

    def _read_digest(self, path: Path) -> str:
        state = _State.of(path)
        if not state.shows_every_write:
            return _hash(path)
        return self._remembered(str(path.absolute()), state, lambda: _hash(path))

    def _remembered(self, subject: object, version: object, compute: Callable[[], str]) -> str:
        """One note for each subject. It ends in its own checksum, which also covers the version."""
        note = self._notes / key_of(subject)
        with contextlib.suppress(OSError, ValueError):
            value, checksum = note.read_text(encoding="ascii").split()
            if checksum == key_of(version, value):
                return value
        value = compute()
        self.check_unchanged()
        with contextlib.suppress(OSError), write_whole(note, private=True) as file:
            file.write(f"{value} {key_of(version, value)}".encode())
        return value


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
