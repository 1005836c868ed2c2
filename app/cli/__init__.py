"""The `gemma-server` command."""

try:
    from app.cli.commands import cli
except KeyboardInterrupt:  # Once a command runs, Typer ends it in the same way.
    raise SystemExit(130) from None

__all__ = ["cli"]
