"""`gemma-server transcribe`: recordings to text or subtitles."""

import contextlib
import functools
import io
import json
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO

import av
from tqdm import tqdm

from app.cli.connection import Connection, ServerError
from app.cli.files import STDIN, opened, read
from app.cli.terminal import CommandError, json_line, printable, remark, remark_interrupted, show, tally

_SUFFIXES = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json", "verbose_json": ".json"}


class Transcriber:
    def __init__(self, connect: Callable[[], Connection], fields: dict[str, str]) -> None:
        """`fields` are those of the route's form. No model is loaded until a recording has been opened."""
        self._connect, self._fields, self._format = functools.cache(connect), fields, fields["response_format"]

    def run(self, paths: Sequence[Path], folder: Path | None) -> bool:
        """True if no recording failed."""
        if folder is None and len(paths) == 1:
            streams_to_terminal = sys.stdout.isatty() and "json" not in self._format
            self._transcribe(paths[0], show, with_bar=not streams_to_terminal)
            return True
        self._check(paths, folder)
        kept = failed = 0
        for finished, path in enumerate(paths):
            try:
                if folder is None:
                    self._print(path)
                elif not self._save(path, folder / self._name(path)):
                    kept += 1
            except KeyboardInterrupt:
                remark_interrupted(finished - failed, len(paths), resumable=folder is not None)
                raise
            except ServerError:
                raise
            except CommandError as error:
                failed += 1
                if folder:
                    remark(str(error))
                else:
                    show(json_line({"file": str(path), "error": str(error)}))
        remark(tally(f"{len(paths) - kept - failed} done", kept, failed))
        return not failed

    def _check(self, paths: Sequence[Path], folder: Path | None) -> None:
        if STDIN in paths:
            raise CommandError("Standard input has no name for its transcript. Give - alone, without --output.")
        if folder is None:
            if self._format in ("srt", "vtt"):
                raise CommandError("Each recording's subtitles need a file of their own. Add --output FOLDER.")
            return
        names = [self._name(path).casefold() for path in paths]  # Many file systems ignore case.
        name, count = Counter(names).most_common(1)[0]
        if count > 1:
            first, second, *_ = (path for path, each in zip(paths, names, strict=True) if each == name)
            raise CommandError(
                f"{first} and {second} would both be written to {folder / self._name(first)}. "
                "Rename one, or transcribe it into another folder."
            )
        if folder.suffix == _SUFFIXES[self._format] and not folder.is_dir():
            raise CommandError(f"--output takes a folder. To write one file, leave it out and add > {folder}")

    def _name(self, path: Path) -> str:
        return path.stem + _SUFFIXES[self._format]

    def _print(self, path: Path) -> None:
        pieces: list[str] = []
        self._transcribe(path, pieces.append)
        content = "".join(pieces).removesuffix("\n")
        show(json_line({"file": str(path)} | ({"text": content} if self._format == "text" else json.loads(content))))

    def _save(self, path: Path, target: Path) -> bool:
        """False if it exists. Only a whole transcript gets the target's name, so a second run knows what is left."""
        partial = target.with_name(f"{target.name}.part")
        try:
            if target.exists():
                remark(f"{target} exists, so {path} is skipped. Delete it to transcribe that again.")
                return False
            target.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("w", encoding="utf-8", newline="") as file:
                try:
                    self._transcribe(path, lambda text: print(text, end="", file=file, flush=True))
                finally:
                    if not file.tell():
                        file.close()
                        partial.unlink()
            partial.rename(target)
        except OSError as error:
            raise CommandError(f"Cannot write {target}: {error.strerror}.") from error
        return True

    def _transcribe(self, path: Path, write: Callable[[str], object], with_bar: bool = True) -> None:
        """Writes each phrase as it is finished."""
        last = ""
        with _recording(path) as file:
            connection = self._connect()
            try:
                for last in filter(None, self._pieces(connection, path, file, with_bar)):
                    write(last)
            except ServerError:
                raise
            except CommandError as error:
                raise CommandError(f"{path.name}: {str(error).removeprefix('file: ')}") from error
            finally:
                if last and not last.endswith("\n"):
                    write("\n")
        if not last:
            write("\n")

    def _pieces(self, connection: Connection, path: Path, file: IO[bytes], with_bar: bool) -> Iterator[str]:
        total, length = _seconds(file), 0
        file.seek(0)
        form = connection.with_model(self._fields | {"progress": "true"})
        events = connection.events("/v1/audio/transcriptions", data=form, files={"file": ("recording", file)})
        title = " ".join(printable(path.name).split())
        with tqdm(total=total or None, unit="s", desc=title, disable=None if with_bar else True) as bar:
            for event in events:
                if event["type"] == "transcript.progress":
                    bar.update(min(int(event["seconds"]), total or math.inf) - bar.n)
                    length += len(delta := event.get("delta", ""))
                    yield delta
                elif event["type"] == "transcript.file":
                    bar.update(max(total - bar.n, 0))  # The recording may end in silence.
                    break
            else:
                raise CommandError("The server stopped before the transcript was complete.")
        if notice := event.get("notice"):
            remark(f"{path.name}: {notice}")
        yield event["content"][length:]


@contextlib.contextmanager
def _recording(path: Path) -> Iterator[IO[bytes]]:
    """A file is sent from the disk. Only what comes through a pipe is held in memory."""
    with opened(path) if os.path.isfile(path) else io.BytesIO(read(path)) as file:  # noqa: PTH113 (it never raises)
        yield file


def _seconds(file: IO[bytes]) -> int:
    """For the progress bar: 0 if the length is unknown, and for some formats a guess."""
    try:  # With no protocol, a playlist cannot make FFmpeg open what it names.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="replace") as container:
            return math.ceil((container.duration or 0) / av.time_base)
    except (av.FFmpegError, OSError, ValueError):
        return 0
