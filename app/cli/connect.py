"""Chooses between a running server and one inside this process."""

import contextlib
import logging
import sys
from collections.abc import Iterator

from app.cli.connection import Connection, server_root
from app.cli.terminal import remark
from app.settings import Settings


@contextlib.contextmanager
def connect(model: str | None, url: str | None, *, any_path: bool = False, **changes: object) -> Iterator[Connection]:
    """The command line outranks GEMMA_URL. `any_path` and the `changes` to the settings are for a server made here."""
    settings, setting = Settings.read(serving=False, flags={"model": model}), "--url"
    if url is None and not model:
        url, setting = settings.url, "GEMMA_URL"
    if url is not None:
        connection = Connection(server_root(url, setting), settings.api_key, setting)
        if model:
            connection.choose(model)
        yield connection
        return

    if sys.stderr.isatty():
        remark(f"Loading {settings.model} ...")
    # These take seconds to import.
    from app.cli.own_server import own_server
    from app.server.logs import show_logs

    show_logs(logging.WARNING)
    with own_server(settings.model_copy(update=changes), any_path) as (address, key):
        yield Connection(address, key)
