"""Finds, fetches and loads a model's drafter. Whatever goes wrong with it costs only the drafter."""

import contextlib
import logging
import queue
import threading
import time
from dataclasses import dataclass
from functools import partial

from engine.config import Options
from engine.errors import DeviceLost, EngineError, StartupError
from engine.layers.drafter import DrafterSpec
from engine.loading.drafter_probe import DrafterProbe
from engine.loading.loader import LoadedModel, Loader
from engine.models.chat_family import ChatFamily
from engine.models.drafter_family import drafter_weights
from engine.models.registry import default_drafter, drafter_kind
from engine.runner.decoder import Decoder
from engine.runtime.session import Session
from engine.status import public_name
from engine.weights.manifest import ModelFiles, NotCached, hub_refusal
from engine.weights.stamps import Contents

log = logging.getLogger(__name__)

_HUB_SECONDS = 1.0
"""The hub has this long to answer, or as long as the decoder takes to load."""


@dataclass
class LoadedDrafter(LoadedModel):
    name: str
    notes: list[str]
    session: Session
    spec: DrafterSpec


def download_drafter(family: ChatFamily) -> None:
    if name := _name(family):
        try:
            _fetch(name, family.options)
        except Exception as error:
            log.warning("Continuing without the draft model %s. %s", name, _one_line(error))


class DrafterLoader:
    """Make it before the decoder is loaded.

    If the drafter is not cached, the hub is asked about it meanwhile, once. So a start never waits for a hub that
    cannot be reached.
    """

    def __init__(self, family: ChatFamily) -> None:
        self._options = family.options
        self._name = _name(family)
        self._refusal: queue.SimpleQueue[str] | None = None
        self._deadline = time.monotonic() + _HUB_SECONDS
        self.failed = False
        if self._name and not _needs_no_hub(self._name, self._options):
            self._refusal = refusal = queue.SimpleQueue[str]()
            ask = partial(hub_refusal, self._name, self._options.hub_token)
            threading.Thread(target=lambda: refusal.put(ask()), name="engine-hub", daemon=True).start()

    def load(self, decoder: Decoder) -> LoadedDrafter | None:
        """`decoder` is the one that was opened."""
        if not self._name:
            return None
        spec = decoder.attention_spec()
        if not (spec and spec.hidden_size):
            log.warning("Serving without the draft model %s, which needs Gemma 4 on the tuned decoder.", self._name)
            return None
        try:
            return self._load(self._name, decoder)
        except DeviceLost:
            raise
        except Exception as error:
            self.failed = True
            log.warning("Serving without the draft model %s. %s", self._name, _one_line(error))
            return None

    def _load(self, name: str, decoder: Decoder) -> LoadedDrafter:
        self._require_the_hub()
        files = _fetch(name, self._options)
        family, probe = drafter_kind(files)(files, self._options, decoder), DrafterProbe()
        with Loader(family, quiet=True) as loader:
            ways = loader.choose("drafter", family.build, lambda _: probe)
            session, _ = ways.open(lambda session: probe.warm_up(ways.chosen, session, loader.loan.threads))
            files.contents.check_unchanged()
        return LoadedDrafter(
            loader.loan, {"drafter": session}, public_name(name), loader.notes, session, ways.chosen.spec
        )

    def _require_the_hub(self) -> None:
        if not self._refusal:
            return
        try:
            refusal = self._refusal.get(timeout=max(0, self._deadline - time.monotonic()))
        except queue.Empty:
            refusal = "the hub did not answer in time. Run `gemma-server download` to fetch it"
        if refusal:
            raise StartupError(
                f"It is not in the cache, and {refusal}. Set Options.draft_model to none to stop asking."
            )


def _name(family: ChatFamily) -> str | None:
    named = family.options.draft_model
    if not family.options.config.draft_tokens or (named and named.lower() == "none"):
        return None
    return named or default_drafter(family.files)


def _fetch(name: str, options: Options, offline: bool = False) -> ModelFiles:
    contents = Contents(options.cache_dir)
    files = ModelFiles(name, contents, options.hub_token, "Options.draft_model", only_weights=True, offline=offline)
    drafter_kind(files)  # Another kind of model may be gigabytes.
    drafter_weights(files)
    files.pin()
    return files


def _needs_no_hub(name: str, options: Options) -> bool:
    with contextlib.suppress(Exception):  # Loading meets it again, and reports it.
        try:
            _fetch(name, options, offline=True)
        except NotCached:
            return False
    return True


def _one_line(error: Exception) -> str:
    return " ".join((str(error) if isinstance(error, EngineError) else repr(error)).split())
