import json
import shutil
import sys
from pathlib import Path

import pytest
from tqdm import tqdm

from app.cli.connection import Connection
from tests.media.makers import HIGH, LOW, tones, wav
from tests.support.paths import POCKET

MEDIA = POCKET / "media"
TWO_PHRASES = wav(tones(LOW, 0, 0, 0, HIGH))


@pytest.fixture
def transcribe(run, server):
    return lambda *arguments, **more: run("transcribe", "--url", server.url, *arguments, **more)


@pytest.mark.parametrize("format", ["text", "srt", "vtt", "verbose_json"])
def test_it_writes_what_the_route_does(transcribe, server, format):
    reply = server.http.post("/v1/audio/transcriptions", files={"file": TWO_PHRASES}, data={"response_format": format})
    Path("a.wav").write_bytes(TWO_PHRASES)
    result = transcribe("-" if format == "text" else "a.wav", "--format", format, input=TWO_PHRASES)
    assert result.stdout == reply.text.removesuffix("\n") + "\n"
    assert "high" in result.stdout


def test_it_names_a_file_that_it_cannot_hear(transcribe):
    result = transcribe(MEDIA / "red-top.png")
    assert (result.exit_code, result.stdout, result.stderr[:13]) == (1, "", "red-top.png: ")


def test_ctrl_c_leaves_the_finished_cues_and_a_second_run_starts_that_file_again(transcribe, monkeypatch):
    def interrupted(*arguments, real=Connection.events, **request):
        yield next(real(*arguments, **request))
        raise KeyboardInterrupt

    Path("a.wav").write_bytes(TWO_PHRASES)
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "events", interrupted)
        cut = transcribe("a.wav", "--format", "srt")
        transcribe("a.wav", "--format", "srt", "--output", "subs")
    assert cut.exit_code == 130 and cut.stdout.endswith("\nlow\n\n")
    assert {path.name: path.read_text() for path in Path("subs").iterdir()} == {"a.srt.part": cut.stdout}
    transcribe("a.wav", "--format", "srt", "--output", "subs")
    (whole,) = Path("subs").iterdir()
    assert whole.name == "a.srt" and whole.read_text().startswith(f"{cut.stdout}2\n")


@pytest.mark.parametrize("format", ["text", "json"])
def test_several_recordings_give_json_lines(transcribe, format):
    result = transcribe(MEDIA / "middle.wav", "gone.wav", MEDIA / "low-high.wav", "--format", format)
    first, gone, last = map(json.loads, result.stdout.splitlines())
    assert (result.exit_code, first["text"], last["text"]) == (1, "middle", "low high")
    assert gone == {"file": "gone.wav", "error": "Cannot read gone.wav: No such file or directory."}


def test_a_folder_gets_a_file_for_each_and_loses_none_of_its_own(transcribe):
    Path("middle.txt").write_text("Corrected.")
    result = transcribe(MEDIA / "middle.wav", MEDIA / "red-top.png", MEDIA / "low-high.wav", "--output", ".")
    written = {path.name: path.read_text() for path in Path().iterdir()}
    assert (result.exit_code, written) == (1, {"middle.txt": "Corrected.", "low-high.txt": "low high\n"})
    assert "middle.txt exists" in result.stderr and "red-top.png: " in result.stderr
    assert "1 done, 1 kept from an earlier run, 1 failed." in result.stderr


def test_ctrl_c_says_how_many_are_done(transcribe, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("app.cli.transcribe._seconds", interrupt)
    Path("middle.txt").touch()
    result = transcribe(MEDIA / "middle.wav", MEDIA / "low-high.wav", "--output", ".")
    assert result.exit_code == 130 and "with 1 of 2 done. Run the same command again" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("a.wav b/A.mp3 --output out", "would both be written to"),
        ("a.wav b.wav --format srt", "Add --output FOLDER"),
        ("a.wav --output a.txt", "--output takes a folder"),
        ("a.wav -", "Give - alone"),
        ("a.wav --model ./missing", "Cannot read a.wav"),
    ],
)
def test_it_refuses_before_it_loads_a_model(run, clean_folder, arguments, cause):
    result = run("transcribe", *arguments.split(), GEMMA_MODEL="./missing")
    assert (result.exit_code, list(clean_folder.iterdir())) == (1, [])
    assert cause in result.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="Windows allows no such name")
def test_a_name_cannot_drive_the_terminal_from_the_progress_bar(transcribe, monkeypatch):
    monkeypatch.setattr("app.cli.transcribe.tqdm", lambda disable, **options: tqdm(**options))
    result = transcribe(shutil.copy(MEDIA / "middle.wav", "a\x1b[2J.wav"))
    assert "a\ufffd[2J.wav" in result.stderr and "\x1b" not in result.stderr
