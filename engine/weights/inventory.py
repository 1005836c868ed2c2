"""What the server has downloaded and converted, by model, and how to delete it."""

import contextlib
import json
import re
import shutil
import stat
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout
from huggingface_hub import CachedFileInfo, CacheNotFound, HFCacheInfo, constants, scan_cache_dir

from engine.errors import EngineError
from engine.weights.claims import abandoned, gate, is_claimed
from engine.weights.hub import OURS, is_our_download
from engine.weights.store import owner_note

UNNAMED = "(unnamed)"
"""Stands for the model of conversions that an earlier version left, or that were cut short."""
_ENTRY = re.compile(r"([\w-]+-[0-9a-f]{16})\.[0-9a-f]{16}\..+")
"""The names that `Store` gives. The cache folder may be one that the user keeps other things in."""


@dataclass(frozen=True)
class Conversion:
    """The files of one entry in the cache folder."""

    paths: tuple[Path, ...]
    lock: Path
    """Held while it is written."""
    bytes: int
    last_used: float


@dataclass
class StoredModel:
    source: str
    """A hub id, or the folder of the user's own that it is made from."""
    in_use: bool
    conversions: list[Conversion] = field(default_factory=list)
    downloads: list[CachedFileInfo] = field(default_factory=list)
    shared_bytes: int = 0
    """Of its files in the hub cache that another program, or an earlier version, downloaded."""
    last_fetched: float = 0

    @property
    def converted_bytes(self) -> int:
        return sum(each.bytes for each in self.conversions)

    @property
    def downloaded_bytes(self) -> int:
        return _blob_bytes(self.downloads)

    @property
    def last_used(self) -> float:
        return max([self.last_fetched, *(each.last_used for each in self.conversions)])

    def stale(self, days: float) -> "StoredModel":
        """Its conversions that are of no use, or have had none for so long. Downloads are never stale."""
        useless = self.source == UNNAMED or (Path(self.source).is_absolute() and not Path(self.source).exists())
        old = [each for each in self.conversions if useless or each.last_used <= time.time() - days * 86400]
        return StoredModel(self.source, self.in_use, old)


def stored_models(cache_dir: Path) -> list[StoredModel]:
    """The most recently used first."""
    models: dict[str, StoredModel] = {}

    def model(source: str) -> StoredModel:
        return models.setdefault(source, StoredModel(source, is_claimed(cache_dir, source)))

    for stem in sorted({entry[1] for path in cache_dir.glob("weights/*") if (entry := _ENTRY.fullmatch(path.name))}):
        lock, note = cache_dir / "weights" / f"{stem}.lock", owner_note(cache_dir, stem)
        if paths := [path for path in lock.parent.glob(f"{stem}.*") if _ENTRY.fullmatch(path.name)]:
            source = UNNAMED
            with contextlib.suppress(OSError, ValueError):
                source = str(json.loads(note.read_bytes()))
            model(source).conversions.append(_conversion([*paths, note], lock))
    for folder in abandoned(cache_dir):
        if (left := _conversion([folder], folder.with_suffix(".lock"))).bytes:
            model(UNNAMED).conversions.append(left)
    for repo in cache.repos if (cache := _hub_cache()) else ():
        if (repo.repo_path / OURS).is_dir():
            files, stored = [file for revision in repo.revisions for file in revision.files], model(repo.repo_id)
            stored.downloads = [file for file in files if is_our_download(repo.repo_path, file.file_path)]
            stored.shared_bytes = _blob_bytes(files) - stored.downloaded_bytes
            stored.last_fetched = max((path.stat().st_mtime for path in (repo.repo_path / OURS).iterdir()), default=0)
    found = [each for each in models.values() if each.conversions or each.downloads or each.shared_bytes]
    return sorted(found, key=lambda each: -each.last_used)


def delete_stored(cache_dir: Path, model: StoredModel) -> None:
    """Its conversions and its downloads. Raises EngineError."""
    try:
        with gate(cache_dir):
            if is_claimed(cache_dir, model.source):
                raise EngineError(f"A running server or command uses {model.source}. Stop it first.")
            for conversion in model.conversions:
                _delete(conversion)
            if model.downloads and (cache := _hub_cache()):
                ours = {file.file_path for file in model.downloads}
                files = (file for repo in cache.repos for revision in repo.revisions for file in revision.files)
                cache.delete_files(*(file for file in files if file.file_path in ours)).execute()
    except OSError as error:
        raise EngineError(f"Cannot delete {error.filename}: {error.strerror}.") from error


def _delete(conversion: Conversion) -> None:
    with contextlib.suppress(Timeout), FileLock(conversion.lock, blocking=False):  # Otherwise it is being made.
        for path in conversion.paths:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


def _conversion(paths: list[Path], lock: Path) -> Conversion:
    states = []
    for file in (file for path in paths for file in (path, *path.rglob("*"))):
        with contextlib.suppress(OSError):  # A note that was never written, or a file that a server has just replaced.
            states.append(file.lstat())
    files = (state.st_size for state in states if not stat.S_ISDIR(state.st_mode))
    return Conversion(tuple(paths), lock, sum(files), max((state.st_mtime for state in states), default=0))


def _blob_bytes(files: Iterable[CachedFileInfo]) -> int:
    return sum({file.blob_path: file.size_on_disk for file in files}.values())


def _hub_cache() -> HFCacheInfo | None:
    with contextlib.suppress(CacheNotFound):
        return scan_cache_dir(constants.HF_HUB_CACHE)
    return None
