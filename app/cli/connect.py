"""Chooses between a running server and one inside this process."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from app.cli.connection import Connection, ServerError, server_root
from app.cli.terminal import remark
from app.variables import ENV_FILE, read_env_file, set_variables


@contextlib.contextmanager
def connect(model: str | None, url: str | None, *, any_path: bool = False, **changes: object) -> Iterator[Connection]:
    """The command line outranks GEMMA_URL. `any_path` and the `changes` to the settings are for a server made here."""
    variables, setting = set_variables(read_env_file(ENV_FILE), os.environ), "--url"
    if url is None and not model:
        url, setting = variables.get("GEMMA_URL"), "GEMMA_URL"
    if url is not None:
        key = variables.get("GEMMA_API_KEY", "")
        if not (key.isascii() and key.isprintable()):
            raise ServerError("GEMMA_API_KEY is sent in an HTTP header, so it must be printable ASCII.")
        connection = Connection(server_root(url, setting), key, setting)
        if model:
            connection.choose(model)
        yield connection
        return

    # These take seconds to import.
    from app.cli.own_server import own_server
    from app.server.logs import show_logs
    from app.settings import Settings

    show_logs(logging.WARNING)
    settings = Settings.read(serving=False, flags={"model": model})
    if sys.stderr.isatty():
        remark(f"Loading {settings.model} ...")
    with own_server(settings.model_copy(update=changes), any_path) as (address, key):
        yield Connection(address, key)
