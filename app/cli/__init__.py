"""The `gemma-server` command."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from typing import Annotated

import typer
import uvicorn

from app.cli.doctor import examine
from app.factory import create_app, version
from app.logs import show_logs
from app.settings import Settings
from engine import Engine, StartupError

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Model = Annotated[str | None, typer.Option(help="A hub id or a folder. It outranks GEMMA_MODEL.", show_default=False)]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gemma-server {version()}")
        raise typer.Exit


@cli.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve Gemma 4 on ONNX Runtime. Settings come from GEMMA_ variables, .env and engine_config.json."""
    show_logs()


@cli.command()
def serve(
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    model: Model = None,
) -> None:
    """Start the server, with its chat page at /."""
    with _plain_errors():
        settings = _settings(model)
        _check_address(host, port)
    if host not in ("127.0.0.1", "localhost", "::1") and not settings.api_key:
        typer.echo(
            f"Anybody who can reach {host}:{port} can use this server. Set GEMMA_API_KEY to stop that.", err=True
        )
    # Clients reuse an idle connection for 5 s and proxies for 60 s. To close it first would race with a request.
    uvicorn.run(create_app(settings), host=host, port=port, timeout_keep_alive=75)


@cli.command()
def download(model: Model = None) -> None:
    """Fetch the files that these settings need and print their folder, so that the server can start offline."""
    with _plain_errors():
        typer.echo(Engine.download(_settings(model).options()))


@cli.command()
def doctor(model: Model = None) -> None:
    """Check this machine and the model, and print a report fit for a bug tracker. Exits with 1 if a step fails."""
    if not examine(lambda: _settings(model), typer.echo):
        raise typer.Exit(1)


def _settings(model: str | None) -> Settings:
    return Settings.read({**os.environ, "GEMMA_MODEL": model} if model else os.environ)


def _check_address(host: str, port: int) -> None:
    """uvicorn binds only after start-up, which may follow a download of several gigabytes."""
    try:
        family, *_, address = socket.getaddrinfo(host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[
            0
        ]
        with socket.socket(family) as probe:
            if sys.platform != "win32":  # There the option would let us bind to a port that is in use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from error


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        typer.echo(str(error), err=True)
        raise typer.Exit(1) from error
