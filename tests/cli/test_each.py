import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from app.cli import each
from tests.support.paths import POCKET

RED, BLUE = POCKET / "media" / "red-top.png", POCKET / "media" / "blue-left.png"
COLOR = {"type": "object", "properties": {"color": {"enum": ["red", "blue"]}}, "required": ["color"]}


def fill(files):
    for name, source in files.items():
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, Path("in", name))


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def texts(lines):
    return [(Path(line["file"]).as_posix(), line.get("text")) for line in lines]


def test_every_visible_file_gets_a_line_in_the_order_of_their_names(ask):
    fill({"c.png": RED, "a/z.png": BLUE, ".hidden.png": RED, ".git/a.png": RED, "Thumbs.db": RED})
    Path("in/b.png").write_bytes(RED.read_bytes()[:60])
    Path("in/empty").touch()
    result = ask("What color is this?", "--each", "in")
    lines = parsed(result.stdout)
    assert texts(lines) == [("in/a/z.png", "blue"), ("in/b.png", None), ("in/c.png", "red"), ("in/empty", None)]
    assert [list(line) for line in lines[:2]] == [["file", "text"], ["file", "error"]]
    assert lines[1]["error"].startswith("b.png: the file is truncated")
    assert result.exit_code == 1 and "2 answered, 2 failed" in result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems allow no such names")
def test_odd_names_come_back_exactly_and_cannot_drive_the_terminal(ask, monkeypatch):
    names = ["-", "a\x1b[2J\x9b\n", "caf\udce9", "日本"]
    fill(dict.fromkeys(names, RED))
    monkeypatch.chdir("in")
    os.mkfifo("\x1b[2Jpipe")
    Path("\x1b[2Jloop").symlink_to(".")
    result = ask("What color is this?", "--each", ".")
    loop, pipe, *lines = parsed(result.stdout)
    assert texts(lines) == [(name, "red") for name in names]
    assert "not a plain file" in loop["error"] and "not a plain file" in pipe["error"]
    assert "日本" in result.stdout and not {"\x1b", "\x9b"} & set(result.output)


def test_with_output_it_asks_only_what_is_left_and_refuses_another_question(run, host, submitted):
    def ask(prompt="What color is this?", folder="in"):
        return run("run", prompt, "--each", folder, "--output", output, "--temperature", 0, GEMMA_URL=url)

    url, output = host(), Path("in/out")
    fill({"a.png": RED})
    ask()
    first = output.read_text()
    output.write_text(first + first[:20])
    fill({"b.png": BLUE})
    assert (ask().stdout, ask(folder=Path("in").resolve()).exit_code, len(submitted)) == ("", 0, 2)
    assert texts(parsed(whole := output.read_text())) == [("in/a.png", "red"), ("in/b.png", "blue")]
    assert "0 answered, 2 kept from an earlier run, 0 failed." in ask().stderr
    refusal = ask("What is this?").stderr
    assert "the prompt or the options have changed" in refusal and "another --output" in refusal
    fill({"a.png": BLUE})
    assert "a.png' has changed" in ask().stderr
    assert output.read_text() == whole
    output.write_text(notes := '{"file": "my own"}')
    assert ("is not a result" in ask().stderr, output.read_text()) == (True, notes)


def test_a_cut_off_reply_is_marked_and_a_higher_limit_replaces_only_it(run, host, submitted):
    def ask(limit):
        return run("run", "--each", "in", "--output", "out", "--max-tokens", limit, *common)

    common = "What color is this?", "--temperature", 0, "--url", host()
    fill({"a.png": RED})
    Path("in/b.txt").write_text("Hello")
    assert "1 answered, 1 cut off, 0 failed" in ask(3).stderr
    assert {line.get("cut_off_at") for line in parsed(Path("out").read_text())} == {None, 3}
    assert ("b.txt" in ask(3).stderr, len(submitted)) == (True, 2)
    assert (ask(50).stderr, len(submitted)) == ("out: 1 answered, 1 kept from an earlier run, 0 failed.\n", 3)
    assert len(parsed(Path("out").read_text())) == 2
    whole = Path("out").read_text()
    longest = max(line["tokens"] for line in parsed(whole))
    assert "2 kept" in ask(longest).stderr
    assert f"longer reply than --max-tokens {longest - 1} allows" in ask(longest - 1).stderr
    assert (Path("out").read_text(), len(submitted)) == (whole, 3)
    Path("out").write_text(whole.replace('"tokens"', '"absent"'))
    assert "2 kept" in ask(longest).stderr and "longer reply" in ask(1).stderr


@pytest.mark.parametrize(("output", "advice"), [(["--output", "out"], "again to resume"), ([], "with --output")])
def test_ctrl_c_says_how_many_are_done(ask, monkeypatch, output, advice):
    def interrupt_at_the_second(self, item):
        if item.number == 2:
            signal.raise_signal(signal.SIGINT)
        return request(self, item)

    request = each.Folder.request
    monkeypatch.setattr(each.Folder, "request", interrupt_at_the_second)
    monkeypatch.setattr("app.cli.commands._EACH_CONCURRENCY", 1)
    fill({"a.png": RED, "b.png": RED, "c.png": RED})
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores the signal.
    try:
        result = ask("What color is this?", "--each", "in", *output)
    finally:
        signal.signal(signal.SIGINT, before)
    assert result.exit_code == 130 and "Interrupted with 1 of 3 done." in result.stderr and advice in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_schema_binds_the_answer(ask, encoding):
    fill({"a.png": RED})
    Path("in/schema.json").write_text(json.dumps(COLOR | {"additionalProperties": False}), encoding=encoding)
    (line,) = parsed(ask("What color is this?", "--each", "in", "--schema", "in/schema.json").stdout)
    assert json.loads(line["text"]) == {"color": "red"}


def test_json_that_is_cut_off_is_a_failure(ask):
    fill({"a.png": RED})
    Path("schema.json").write_text(json.dumps(COLOR))
    for more in (["--each", "in"], ["--file", RED]):
        result = ask("What color is this?", "--schema", "schema.json", "--max-tokens", 2, *more)
        assert result.exit_code == 1 and "in the middle of its JSON" in result.stderr


def test_a_fault_that_every_file_would_meet_is_one_message(ask, monkeypatch):
    fill({"a.png": RED, "one/b.png": RED, "none/.hidden": RED})
    monkeypatch.setattr(each, "MOST_FILES", 1)
    for name, text in {"cut": "{", "list": "[]", "unique": '{"type": "array", "uniqueItems": true}'}.items():
        Path(name).write_text(text)
    for arguments, cause in [
        ("Hi --each in/a.png", "is not a folder"),
        ("Hi --each in/none", "holds no files"),
        ("Hi --each in", "holds over 1 files"),
        ("--each in/one", "needs a prompt"),
        ("Hi --output out", "--output is for --each"),
        ("Hi --each in/one --schema cut", "cut is not valid JSON"),
        ("Hi --each in/one --schema list", "must hold a JSON Schema"),
        ("Hi --each in/one --schema unique", "--schema at # cannot be used"),
    ]:
        result = ask(*arguments.split())
        assert (result.exit_code, result.stdout) == (1, "")
        assert cause in result.stderr
