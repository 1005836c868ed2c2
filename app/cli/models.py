"""`gemma-server models`: what is downloaded and converted, and how to free it."""

import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import typer

from app.cli.terminal import CommandError, printable, remark
from engine import EngineError, Options, StoredModel, delete_stored, plain_name, source_of, stored_models


def list_models(options: Options) -> None:
    if not (models := stored_models(options.cache_dir)):
        remark("Nothing is downloaded or converted yet.")
        return
    rows = [("NAME", "DOWNLOADED", "CONVERTED", "LAST USED")]
    for model in models:
        used = "in use" if model.in_use else f"{datetime.fromtimestamp(model.last_used):%Y-%m-%d %H:%M}"
        downloaded = _size(model.downloaded_bytes + model.shared_bytes) + ("*" if model.shared_bytes else "")
        rows.append((_label(model, options), downloaded, _size(model.converted_bytes), used))
    width = max(len(name) for name, *_ in rows)
    for name, downloaded, converted, used in rows:
        typer.echo(f"{name:<{width}}  {downloaded:>10}  {converted:>10}  {used}")
    if any(model.shared_bytes for model in models):
        remark("* Another program or an earlier version downloaded some of it. To delete that, run `hf cache rm`.")


def remove(options: Options, name: str, confirmed: bool) -> None:
    model = _find(options, name)
    if model.in_use:
        raise CommandError(f"A running server or command uses {model.source}. Stop it first.")
    if model.shared_bytes:
        remark(
            f"{_size(model.shared_bytes)} will stay, since another program or an earlier version downloaded it. To "
            f"delete that too, run `hf cache rm model/{model.source}`."
        )
    _delete(options, [model], confirmed)


def prune(options: Options, days: float, confirmed: bool) -> None:
    _delete(options, [model.stale(days) for model in stored_models(options.cache_dir) if not model.in_use], confirmed)


def _delete(options: Options, models: Sequence[StoredModel], confirmed: bool) -> None:
    if not (models := [model for model in models if model.conversions or model.downloads]):
        remark("There is nothing to delete.")
        return
    remark("This deletes:")
    for model in models:
        if model.downloads:
            remark(f"  {_size(model.downloaded_bytes):>8}  the download of {_label(model, options)}")
        if model.conversions:
            remark(f"  {_size(model.converted_bytes):>8}  weights converted from {_label(model, options)}")
    if any(Path(model.source).is_absolute() for model in models):
        remark("Your own folders are not touched.")
    if not (confirmed or sys.stdin.isatty()):
        raise CommandError("Nothing was deleted. Add --yes, or run this in a terminal.")
    if not confirmed:
        typer.confirm("Go on?", abort=True, err=True)
    try:
        for model in models:
            delete_stored(options.cache_dir, model)
    except EngineError as error:
        raise CommandError(str(error)) from error
    remark(f"Deleted {_size(sum(model.downloaded_bytes + model.converted_bytes for model in models))}.")


def _find(options: Options, name: str) -> StoredModel:
    """By its source, by its name in engine_config.json, or by the last part of its source."""
    models = stored_models(options.cache_dir)
    found = [model for model in models if model.source == source_of(name)] or [
        model
        for model in models
        if plain_name(name) in map(plain_name, (model.source, Path(model.source).name, *_names(model, options)))
    ]
    if not found:
        raise CommandError(f"Nothing is stored for {name}. `gemma-server models` lists what is.")
    if len(found) > 1:
        raise CommandError(f"{name} could be {' or '.join(model.source for model in found)}. Give one of those.")
    return found[0]


def _names(model: StoredModel, options: Options) -> list[str]:
    listed = options.config.models.items()
    return [name for name, each in listed if source_of(each.adapter or each.model) == model.source]


def _label(model: StoredModel, options: Options) -> str:
    names = _names(model, options)
    return printable(f"{model.source} ({', '.join(names)})" if names else model.source)


def _size(nbytes: int) -> str:
    if nbytes >= 1e9:
        return f"{nbytes / 1e9:.1f} GB"
    return f"{nbytes / 1e6:.1f} MB" if nbytes else "-"
