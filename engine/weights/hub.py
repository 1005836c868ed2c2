"""One commit of a hub repository, in the Hugging Face cache. Each file is present, absent, or an error.

The hub is asked about one file at a time and never for a listing, which some mirrors cannot give. After a start that
worked, its answers are kept in a manifest beside the cached files, so the next one asks nothing.
"""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from pydantic import BaseModel, Field, ValidationError

from engine.cache_files import write_whole
from engine.weights.hub_requests import HubError, NoModel, Offline, commit_with, explain

log = logging.getLogger(__name__)

OURS = "gemma-server"
"""Our folder in a repository's, with the manifests and a mark for each file that we downloaded."""


class _Manifest(BaseModel):
    commit: str = Field(pattern="^[0-9a-f]{40}$")
    files: dict[str, bool] = {}
    """Whether the commit has each file that was asked about."""


class _Snapshot:
    """What the cache knows of a commit, whichever program put it there."""

    def __init__(self, name: str, root: Path, manifest: _Manifest) -> None:
        self._name, self.manifest, self.commit = name, manifest, manifest.commit
        self.folder = root / "snapshots" / self.commit

    def holds(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def has(self, file: str) -> bool | None:
        """None if only the hub can tell."""
        if self.holds(file):
            return True
        if file in self.manifest.files:
            return self.manifest.files[file]
        if self._listing is not None:
            return file in self._listing
        marked_absent = try_to_load_from_cache(self._name, file, revision=self.commit) is not None
        return False if marked_absent else None

    def can_replace(self, other: "_Snapshot") -> bool:
        """Whether whatever started from the other without the network would start from this one too."""
        if self._listing and all(map(self.holds, self._listing)):
            return True
        return all(
            self.holds(file) if other.holds(file) else self.has(file) == present
            for file, present in other.manifest.files.items()
        )

    @cached_property
    def _listing(self) -> frozenset[str] | None:
        try:
            return frozenset(file.path for file in get_cached_repo_tree(self._name, revision=self.commit))
        except CachedRepoTreeNotFoundError:
            return None


class HubRepository:
    """Its methods raise HubError."""

    def __init__(self, name: str, revision: str, token: str | None, configs: Sequence[str], offline: bool) -> None:
        """Any model has one of the `configs`. If `offline`, whatever needs the hub raises Offline."""
        self._name, self._token, self._configs = name, token, configs
        self._offline = offline
        self._root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        self._root /= repo_folder_name(repo_id=name, repo_type="model")
        self._manifest_path = self._root / OURS / f"{quote(revision, safe='')}.json"
        self._hub_serves_commit = False
        self._snapshot = self._cached(revision) or self._resolve(revision)
        self.commit, self.folder = self._snapshot.commit, self._snapshot.folder

    def has(self, file: str) -> bool:
        present = self._snapshot.has(file)
        if present is None:
            with self._asking(file):
                present = commit_with(self._name, self.commit, file, self._token) is not None
        self._snapshot.manifest.files[file] = present
        return present

    def download(self, file: str) -> None:
        if not self._snapshot.holds(file):
            with self._asking(file):
                hf_hub_download(self._name, file, revision=self.commit, token=self._token)
            _save(_mark(self._root, self.folder / file), _made(self.folder / file))

    def pin(self) -> None:
        _save(self._manifest_path, self._snapshot.manifest.model_dump_json())

    def _cached(self, revision: str) -> _Snapshot | None:
        """Other programs move a branch's ref after fetching a file or two, so the commit last served stays in use."""
        served = shared = None
        with contextlib.suppress(OSError, ValidationError):
            served = _Snapshot(self._name, self._root, _Manifest.model_validate_json(self._manifest_path.read_bytes()))
        with contextlib.suppress(OSError, ValueError):
            pinned = REGEX_COMMIT_HASH.fullmatch(revision)
            commit = revision if pinned else (self._root / "refs" / revision).read_text(encoding="ascii").strip()
            shared = _Snapshot(self._name, self._root, _Manifest(commit=commit))

        if not served or not any(map(served.holds, self._configs)):
            known = shared and all(shared.has(file) is not None for file in self._configs)
            return shared if known else None
        if not shared or shared.commit == served.commit:
            return served
        if shared.can_replace(served):
            return shared
        log.warning(
            "%s stays at commit %.7s, since the cache holds only a part of the newer %.7s. To update it, delete %s.",
            *(self._name, served.commit, shared.commit, self._manifest_path),
        )
        return served

    def _resolve(self, revision: str) -> _Snapshot:
        with self._explained("its list of files"):
            commit = self._ask_commit(revision)
        if commit != revision:
            _save(self._root / "refs" / revision, commit)  # As every client of the hub does.
        return _Snapshot(self._name, self._root, _Manifest(commit=commit))

    def _ask_commit(self, revision: str) -> str:
        for file in self._configs:
            if commit := commit_with(self._name, revision, file, self._token):
                self._hub_serves_commit = True
                return commit
        stale = f", or delete {self._root} to get its newest files" if self._manifest_path.exists() else ""
        raise NoModel(f"the hub has no {self._configs[0]} for it at {revision} (HTTP 404). Check the name{stale}")

    @contextlib.contextmanager
    def _asking(self, file: str) -> Iterator[None]:
        """A mirror's 404 may be about the whole commit, so it means "absent" only once that is seen to be served."""
        with self._explained(file):
            if not self._hub_serves_commit:
                self._ask_commit(self.commit)
            yield

    @contextlib.contextmanager
    def _explained(self, file: str) -> Iterator[None]:
        if self._offline:
            raise Offline(f"{file} is not in the cache")
        try:
            yield
        except HubError:
            raise
        except Exception as error:  # The hub's errors share no root: they come from it, its HTTP client and the disk.
            raise HubError(explain(error, self._name, file)) from error


def is_our_download(root: Path, file: Path) -> bool:
    """False too if it has been deleted since, and another program has fetched it again."""
    with contextlib.suppress(OSError, ValueError):
        return _mark(root, file).read_text(encoding="ascii") == _made(file)
    return False


def _mark(root: Path, file: Path) -> Path:
    return root / OURS / "downloads" / file.relative_to(root / "snapshots")


def _made(file: Path) -> str:
    return str(file.lstat().st_mtime_ns)


def _save(path: Path, text: str) -> None:
    """A read-only cache only costs the same questions at the next start."""
    with contextlib.suppress(OSError), write_whole(path, private=False) as file:
        file.write(text.encode())
