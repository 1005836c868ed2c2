"""The commands and their options. Each imports what it needs when it runs, so that the others start at once."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from app.cli.terminal import CommandError, remark
from engine import StartupError

if TYPE_CHECKING:
    from app.settings import Settings

# httpx would import its own command line, with rich and pygments that `run` has no use for.
sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]

cli = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
cli.add_typer(models := typer.Typer(), name="models")

GPU_REPORT = Path("gpu-report.json")
_EACH_CONCURRENCY = 16
_NO_POOLING: dict[str, Any] = {"embedding_model": None, "rerank_model": None}
_NO_ENCODERS: dict[str, Any] = {"enable_vision": False, "enable_audio": False}

Model = Annotated[str | None, typer.Option(help="A Hugging Face model id or a folder. Overrides GEMMA_MODEL.")]
ModelOrName = Annotated[
    str | None, typer.Option(help="A Hugging Face model id or a folder. With --url, one of that server's models.")
]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
Url = Annotated[
    str | None,
    typer.Option(help="Use the server at this address. Defaults to GEMMA_URL unless --model is given."),
]


def _show_version(asked: bool) -> None:
    if asked:
        from app.version import version

        typer.echo(f"gemma-server {version()}")
        raise typer.Exit


@cli.callback()
def main(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve Gemma 4 on ONNX Runtime. Settings come from GEMMA_ variables, .env and engine_config.json."""


@cli.command("serve")
def serve_command(
    host: Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on.")] = 8000,
    model: Model = None,
    adapter: Annotated[str | None, typer.Option(help="A LoRA adapter: a Hugging Face id or a folder.")] = None,
    embedding_model: Annotated[str | None, typer.Option(help="A second model, for embeddings.")] = None,
    rerank_model: Annotated[str | None, typer.Option(help="A second model, for reranking.")] = None,
    context: Annotated[int | None, typer.Option(min=16, help="The context length in tokens, reply included.")] = None,
    threads: Annotated[
        int | None, typer.Option(min=1, max=1024, help="CPU threads. Defaults to the physical cores.")
    ] = None,
    precision: Annotated[str | None, typer.Option(help="Such as q4, quantized (8 bits), fp16 or fp32.")] = None,
    vision: Annotated[bool | None, typer.Option(help="Load the vision encoder.")] = None,
    audio: Annotated[bool | None, typer.Option(help="Load the audio encoder.")] = None,
    think: Annotated[bool | None, typer.Option(help="Whether the model thinks by default.")] = None,
) -> None:
    """Start the server, with its chat page at /. Options override variables and engine_config.json."""
    from app.cli.serve import serve, with_flags

    with _plain_errors():
        settings = _settings(
            model=model,
            adapter=adapter,
            embedding_model=embedding_model,
            rerank_model=rerank_model,
            precision=precision,
            enable_vision=vision,
            enable_audio=audio,
            enable_thinking=think,
        )
        config = with_flags(settings.options().config, context, threads, precision)
        serve(settings.with_config(config), host, port)


@cli.command("run")
def run_command(
    prompt: Annotated[
        list[str] | None, typer.Argument(help="The prompt. Any piped text goes before it.", show_default=False)
    ] = None,
    file: Annotated[
        list[Path] | None,
        typer.Option("--file", "-f", help="An image, audio, video, PDF, Word or text file. Can be repeated."),
    ] = None,
    system: Annotated[str | None, typer.Option("--system", "-s", help="The system prompt.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="The sampling temperature. 0 is greedy.")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens to generate, thinking included.")
    ] = None,
    think: Annotated[bool | None, typer.Option(help="Think before answering, on standard error.")] = None,
    soundtrack: Annotated[bool, typer.Option(help="Send a video's soundtrack along with its frames.")] = True,
    schema: Annotated[Path | None, typer.Option(help="A file with a JSON Schema that the answer must fit.")] = None,
    each: Annotated[Path | None, typer.Option(help="Ask about every file in this folder. Prints JSON lines.")] = None,
    output: Annotated[
        Path | None, typer.Option(help="The file that --each writes. If it exists, --each resumes.")
    ] = None,
    model: ModelOrName = None,
    url: Url = None,
) -> None:
    """Answer a prompt on standard output. With no prompt, chat in the terminal."""
    from app.cli.connect import connect
    from app.cli.files import read_schema
    from app.cli.run import ChatClient, Question, chat

    with _plain_errors():
        if output and not each:
            raise CommandError("--output is for --each. To save one answer, add > FILE.")
        options: dict[str, Any] = {
            "instructions": system,
            "temperature": temperature,
            "max_output_tokens": max_tokens,
            "think": think,
            "use_audio_in_video": None if soundtrack else False,
        }
        if schema:
            options["text"] = {"format": {"type": "json_schema", "schema": read_schema(schema), "strict": True}}
        question = Question.read(file or (), " ".join(prompt or ()), options)
        parts = [*question.files, *question.texts]
        if each:
            from app.cli.batch import run_batch
            from app.cli.each import Folder

            if not (parts or system or schema):
                raise CommandError("--each needs a prompt: say what to do with each file.")
            folder = Folder(each, question, output, ignored=[schema] if schema else [])
            batch = run_batch(folder, output, connect(model, url, **_NO_POOLING), _EACH_CONCURRENCY)
            batch.report(output or each)
            raise typer.Exit(1 if batch.faults else 0)
        if not prompt and sys.stdin.isatty():
            with connect(model, url, **_NO_POOLING) as connection:
                chat(ChatClient(connection, options), parts)
        elif parts:
            unused = _NO_ENCODERS if all("text" in part.body for part in parts) else {}
            with connect(model, url, **_NO_POOLING, **unused) as connection:
                ChatClient(connection, options).ask(parts)
        else:
            raise CommandError("There is nothing to answer. Give a prompt, or run this in a terminal to chat.")


@cli.command("transcribe")
def transcribe_command(
    files: Annotated[list[Path], typer.Argument(help="Audio or video; - reads standard input.", readable=False)],
    format: Annotated[Literal["text", "srt", "vtt", "json", "verbose_json"], typer.Option()] = "text",
    language: Annotated[str, typer.Option(help="The spoken language, as a code or an English name.")] = "",
    to_language: Annotated[str, typer.Option(help="Translate into this language.")] = "",
    prompt: Annotated[str, typer.Option(help="Names and spellings to expect.")] = "",
    output: Annotated[Path | None, typer.Option(help="A folder that gets a file for each recording.")] = None,
    model: ModelOrName = None,
    url: Url = None,
) -> None:
    """Transcribe audio or video as text or subtitles. Several files give JSON lines, or files in --output."""
    from app.cli.connect import connect
    from app.cli.transcribe import Transcriber

    fields = {"response_format": format, "language": language, "to_language": to_language, "prompt": prompt}
    connecting = connect(model, url, **_NO_POOLING, enable_vision=False)
    with _plain_errors(), contextlib.ExitStack() as stack:
        passed = Transcriber(lambda: stack.enter_context(connecting), fields).run(files, output)
    if not passed:
        raise typer.Exit(1)


@cli.command("batch")
def batch_command(
    requests: Annotated[Path, typer.Argument(help="JSON lines in OpenAI's batch format.", show_default=False)],
    results: Annotated[
        Path, typer.Argument(help="The results file. If it exists, the batch resumes.", show_default=False)
    ],
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="Requests in flight at once.")] = 32,
    model: ModelOrName = None,
    url: Url = None,
) -> None:
    """Answer a file of requests. Run it again to resume, and to retry failures. Exits with 1 if a line fails."""
    from app.cli.batch import run_batch
    from app.cli.batch_file import RequestFile
    from app.cli.connect import connect

    with _plain_errors():
        batch = run_batch(RequestFile(requests), results, connect(model, url, any_path=True), concurrency)
    batch.report(results)
    if batch.faults:
        raise typer.Exit(1)


@cli.command()
def download(model: Model = None) -> None:
    """Fetch the files that these settings need and print their folder, so that the server can start offline."""
    from engine import Engine

    with _plain_errors():
        typer.echo(Engine.download(_settings(model=model, serving=False).options()))


@models.callback(invoke_without_command=True)
def list_models_command(context: typer.Context) -> None:
    """List the models that are downloaded or converted, and free their disk space."""
    from app.cli.models import list_models

    if context.invoked_subcommand is None:
        with _plain_errors():
            list_models(_settings(serving=False).options())


@models.command("remove")
def remove_command(
    name: Annotated[str, typer.Argument(help="The model, as `gemma-server models` lists it.", show_default=False)],
    yes: Yes = False,
) -> None:
    """Delete a model's download and its converted weights. Your own folders are never touched."""
    from app.cli.models import remove

    with _plain_errors():
        remove(_settings(serving=False).options(), name, yes)


@models.command("prune")
def prune_command(
    days: Annotated[float, typer.Option(min=0, help="Keep what was loaded within this many days.")] = 30,
    yes: Yes = False,
) -> None:
    """Delete converted weights that are left over or long unused. Downloads stay."""
    from app.cli.models import prune

    with _plain_errors():
        prune(_settings(serving=False).options(), days, yes)


@cli.command("doctor")
def doctor_command(
    model: Model = None,
    gpu_report: Annotated[
        bool, typer.Option("--gpu-report", help=f"Only test the GPU, with no download, and write {GPU_REPORT}.")
    ] = False,
) -> None:
    """Check this machine and the model, and print a report to attach to a bug. Exits with 1 if a step fails."""
    from app.cli.doctor import examine
    from app.server.logs import show_logs
    from engine import write_gpu_report

    show_logs()
    if gpu_report:
        with _plain_errors():
            write_gpu_report(GPU_REPORT)
        typer.echo(GPU_REPORT.resolve())
    elif not examine(lambda: _settings(model=model), typer.echo):
        raise typer.Exit(1)


def _settings(serving: bool = True, **flags: object) -> "Settings":
    """For a command that works on a model in this process, and shows its log."""
    from app.server.logs import show_logs
    from app.settings import Settings

    show_logs()
    return Settings.read(serving=serving, flags=flags)


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (StartupError, CommandError) as error:
        from app.settings import as_variables

        remark(as_variables(str(error)))
        raise typer.Exit(1) from error
