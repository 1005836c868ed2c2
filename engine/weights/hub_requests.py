"""Asks the hub about a file, within a time limit, and puts its failures into words."""

import logging
import time
from collections.abc import Iterator
from typing import Any

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

# Ceilings on HF_HUB_ETAG_TIMEOUT, in seconds. Caching mirrors have it set to years, since they fetch a whole file
# before they answer.
_SMALL_FILE_TIMEOUT = 30
_WEIGHTS_TIMEOUT = 600
_PAUSES = (1, 2, 4)
_LONGEST_PAUSE = 300  # The hub counts requests in windows of five minutes.
_REFUSED = (401, 403, 404)
_TRANSIENT = (408, 429, 500, 502, 503, 504)


class HubError(Exception):
    """Its text is the cause and the fix."""


class NoModel(HubError):
    """The hub has no model's config under that name."""


class Offline(HubError):
    """Only the cache was to be used, and it cannot answer."""


def refusal(name: str, revision: str, file: str, token: str | None) -> str:
    """Why the hub does not serve a file, or nothing if it does. It is asked only once."""
    try:
        return "" if _ask(name, revision, file, token) else f"the hub has no {file} for it (HTTP 404). Check the name"
    except HubError as error:
        return str(error)
    except Exception as error:
        return explain(error, name, file)


def commit_with(name: str, revision: str, file: str, token: str | None) -> str | None:
    """The commit that the revision stands for, or None if the hub has no such file there."""
    pauses = iter(_PAUSES)
    while True:
        try:
            return _ask(name, revision, file, token)
        except Exception as error:
            pause = next(pauses, None)
            if pause is None or not _is_transient(error):
                raise
            pause = max(pause, _pause_asked_for(error))
            if pause > _LONGEST_PAUSE:
                raise
            log.warning("Asking the hub about %s failed (%s). Trying again in %d s.", name, _cause(error), pause)
            time.sleep(pause)


def is_not_given(error: HubError) -> bool:
    """Whether the hub knows no such model, or keeps it private. It answers the same to both."""
    known = _caused_by(error, GatedRepoError) or _caused_by(error, RevisionNotFoundError)
    return isinstance(error, NoModel) or (_status(error) in _REFUSED and not known)


def explain(error: BaseException, name: str, file: str) -> str:
    status = _status(error)
    if _caused_by(error, GatedRepoError):
        return f"it is gated. Accept its terms at https://huggingface.co/{name} and set Options.hub_token"
    if _caused_by(error, RevisionNotFoundError):
        return "the hub does not have that revision of it. Check the revision"
    if status in _REFUSED:
        return (
            f"the hub refused it (HTTP {status}). Check the name. If it is private, set Options.hub_token to a valid "
            "token that may read it"
        )
    if status == 429:
        return "the hub is limiting requests (HTTP 429). Try again later, or set Options.hub_token for a higher limit"
    if status:
        return f"the hub failed (HTTP {status}). Try again later"
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"{file} cannot be saved ({error.strerror}). Set HF_HOME to a writable folder with free space"
    return (
        f"the hub cannot be reached ({_cause(error)}), and {file} is not in the cache. Go online, or run "
        "`gemma-server download` where you are online and copy the hub cache here"
    )


def _ask(name: str, revision: str, file: str, token: str | None) -> str | None:
    ceiling = _SMALL_FILE_TIMEOUT if file.endswith((".json", ".jinja")) else _WEIGHTS_TIMEOUT
    url = hf_hub_url(name, file, revision=revision)
    try:
        commit = get_hf_file_metadata(url, token, timeout=min(constants.HF_HUB_ETAG_TIMEOUT, ceiling)).commit_hash
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except HfHubHTTPError as error:
        if _status(error) == 404:
            return None
        raise
    if not commit or not REGEX_COMMIT_HASH.fullmatch(commit):
        raise HubError(
            "the response names no commit, so it did not come from a Hugging Face hub. Check HF_ENDPOINT and any proxy"
        )
    return commit


def _is_transient(error: BaseException) -> bool:
    if status := _status(error):
        return status in _TRANSIENT
    return _caused_by(error, ConnectionResetError)


def _pause_asked_for(error: BaseException) -> int:
    if (response := _response(error)) is None:
        return 0
    if (limit := parse_ratelimit_headers(response.headers)) and not limit.remaining:
        return limit.reset_in_seconds
    seconds = response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def _cause(error: BaseException) -> str:
    if status := _status(error):
        return f"HTTP {status}"
    if _caused_by(error, OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if _caused_by(error, TimeoutError):
        return "it did not answer in time"
    *_, first = _chain(error)
    return str(first) or type(first).__name__


def _status(error: BaseException) -> int | None:
    response = _response(error)
    return None if response is None else int(response.status_code)


def _response(error: BaseException) -> Any:
    return next((link.response for link in _chain(error) if isinstance(link, HfHubHTTPError)), None)


def _caused_by(error: BaseException, kind: type[BaseException]) -> bool:
    return any(isinstance(link, kind) for link in _chain(error))


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__
