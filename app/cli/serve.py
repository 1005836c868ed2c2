"""`gemma-server serve`."""

import socket
import sys

import uvicorn

from app.cli.connection import LOOPBACK
from app.cli.terminal import CommandError, remark
from app.factory import create_app
from app.settings import Settings
from engine import EngineConfig

_OWN_PRECISION = ("drafter", "embedding", "rerank")  # They are other models than the one that --precision is about.


def serve(settings: Settings, host: str, port: int) -> None:
    _check_address(host, port)
    if host not in LOOPBACK and not settings.api_key:
        remark(f"Anybody who can reach {host}:{port} can use this server. Set GEMMA_API_KEY to stop that.")
    uvicorn.run(create_app(settings), host=host, port=port)


def with_flags(config: EngineConfig, context: int | None, threads: int | None, precision: str | None) -> EngineConfig:
    """The flags outrank the file."""
    changes: dict[str, object] = {"max_context": context or config.max_context, "threads": threads or config.threads}
    if precision:
        changes["precision"] = {name: value for name, value in config.precision.items() if name in _OWN_PRECISION}
    return config.model_copy(update=changes)


def _check_address(host: str, port: int) -> None:
    """uvicorn binds only after start-up, which may follow a download of several gigabytes."""
    try:
        found = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, *_, address = found[0]
        with socket.socket(family) as probe:
            if sys.platform != "win32":  # There the option would let us bind to a port that is in use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise CommandError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from error
