"""The `gemma-server` command."""

import contextlib
import logging
import os
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import typer
import uvicorn

from app.cli.batch import run_batch
from app.cli.connection import LOOPBACK, CommandError, connect, remark
from app.cli.doctor import examine
from app.cli.files import STDIN, attached_file, piped_part, read, text_part
from app.cli.run import ChatClient, chat, show
from app.cli.transcribe import recording, transcribe
from app.factory import create_app, version
from app.server.logs import show_logs
from app.settings import Settings, as_variables
from engine import Engine, StartupError, write_gpu_report

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

GPU_REPORT = Path("gpu-report.json")
_NO_POOLING = {"embedding_model": None, "rerank_model": None}

Model = Annotated[str | None, typer.Option(help="A hub id or a folder. It outranks GEMMA_MODEL.", show_default=False)]
Url = Annotated[str | None, typer.Option(help="Use this running server, with the key in GEMMA_API_KEY.")]


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"gemma-server {version()}")
        raise typer.Exit


@cli.callback()
def main(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve Gemma 4 on ONNX Runtime. Settings come from GEMMA_ variables, .env and engine_config.json."""
    show_logs(logging.WARNING if context.invoked_subcommand in ("run", "transcribe", "batch") else logging.INFO)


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
    if host not in LOOPBACK and not settings.api_key:
        typer.echo(
            f"Anybody who can reach {host}:{port} can use this server. Set GEMMA_API_KEY to stop that.", err=True
        )
    uvicorn.run(create_app(settings), host=host, port=port)


@cli.command("run")
def run_command(
    prompt: Annotated[list[str] | None, typer.Argument(help="It follows any piped text.", show_default=False)] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", help="An image, audio, video, PDF, Word or text file. Repeat it."),
    ] = None,
    system: Annotated[str | None, typer.Option("--system", "-s", help="The system prompt.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=2, help="0 always takes the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The longest reply, thought included.")] = None,
    think: Annotated[bool | None, typer.Option(help="Think first. The thought goes to standard error.")] = None,
    soundtrack: Annotated[bool, typer.Option(help="Whether a video's sound is heard.")] = True,
    model: Model = None,
    url: Url = None,
) -> None:
    """Answer a prompt on standard output. With no prompt, chat in the terminal."""
    with _plain_errors():
        settings = _client_settings(model, url).model_copy(update=_NO_POOLING)
        parts = [attached_file(path) for path in file or ()]
        text, chatting = " ".join(prompt or ()), not prompt and sys.stdin.isatty()
        if not sys.stdin.isatty() and (piped := read(STDIN)).strip():
            parts.append(piped_part(piped))
        if text:
            parts.append(text_part(f"\n\n{text}" if parts and "text" in parts[-1].body else text))
        if not (parts or chatting):
            raise CommandError("There is nothing to answer. Give a prompt, or run this in a terminal to chat.")
        if not chatting and all("text" in part.body for part in parts):
            settings = settings.model_copy(update={"enable_vision": False, "enable_audio": False})
        options = {"instructions": system, "temperature": temperature, "max_output_tokens": max_tokens, "think": think}
        options["use_audio_in_video"] = None if soundtrack else False
        with connect(settings, url) as connection:
            if chatting:
                chat(ChatClient(connection, options), parts)
            else:
                ChatClient(connection, options).ask(parts)


@cli.command("transcribe")
def transcribe_command(
    file: Annotated[Path, typer.Argument(help="Audio or video; - reads standard input.", show_default=False)],
    format: Annotated[Literal["text", "srt", "vtt", "json", "verbose_json"], typer.Option()] = "text",
    language: Annotated[str, typer.Option(help="The spoken language, as a code or an English name.")] = "",
    to_language: Annotated[str, typer.Option(help="Translate into this language.")] = "",
    prompt: Annotated[str, typer.Option(help="Names and spellings to expect.")] = "",
    model: Model = None,
    url: Url = None,
) -> None:
    """Write a recording's speech on standard output, as text or subtitles."""
    fields = {"response_format": format, "language": language, "to_language": to_language, "prompt": prompt}
    with _plain_errors(), recording(file) as sound:
        settings = _client_settings(model, url).model_copy(update={**_NO_POOLING, "enable_vision": False})
        with connect(settings, url) as connection:
            text = transcribe(connection, file.name, sound, fields)
    show(text if text.endswith("\n") else f"{text}\n")


@cli.command("batch")
def batch_command(
    requests: Annotated[Path, typer.Argument(help="JSON lines in OpenAI's batch format.", show_default=False)],
    results: Annotated[Path, typer.Argument(help="If it exists, the batch resumes.", show_default=False)],
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Requests in flight at once.")] = 32,
    model: Model = None,
    url: Url = None,
) -> None:
    """Answer a file of requests. Run it again to resume, and to retry failures. Exits with 1 if a line fails."""
    with _plain_errors():
        work = run_batch(requests, results, connect(_client_settings(model, url), url), concurrency)
    remark(f"{results}: {work.total - work.failed} answered, {work.failed} failed.")
    if work.first_fault:
        remark("The first was line {}: {}".format(*work.first_fault))
        raise typer.Exit(1)


@cli.command()
def download(model: Model = None) -> None:
    """Fetch the files that these settings need and print their folder, so that the server can start offline."""
    with _plain_errors():
        typer.echo(Engine.download(_settings(model, serving=False).options()))


@cli.command("doctor")
def doctor_command(
    model: Model = None,
    gpu_report: Annotated[
        bool, typer.Option("--gpu-report", help=f"Only try the GPU, with no model, and write {GPU_REPORT}.")
    ] = False,
) -> None:
    """Check this machine and the model, and print a report fit for a bug tracker. Exits with 1 if a step fails."""
    if gpu_report:
        with _plain_errors():
            write_gpu_report(GPU_REPORT)
        typer.echo(GPU_REPORT.resolve())
    elif not examine(lambda: _settings(model), typer.echo):
        raise typer.Exit(1)


def _settings(model: str | None, serving: bool = True) -> Settings:
    return Settings.read({**os.environ, "GEMMA_MODEL": model} if model else os.environ, serving=serving)


def _client_settings(model: str | None, url: str | None) -> Settings:
    if model and url:
        raise CommandError("--model does not go with --url: a running server answers with the model that it has.")
    return _settings(model, serving=False)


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
        raise StartupError(f"Cannot listen on {host}:{port}: {reason}. Choose another --port or --host.") from error


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (StartupError, CommandError) as error:
        remark(as_variables(str(error)))
        raise typer.Exit(1) from error
