"""The docs' examples work, and their links lead somewhere.

These run, against the pocket model:
- a shell command that uses only `cat`, `echo`, `curl` on a local port, and `gemma-server run`, `transcribe` or `batch`
  without `--model`;
- a Python block that has imports, all from the standard library or `RUNNABLE_IMPORTS`.

The rest would download, install or start something, so they are only checked: their syntax, their GEMMA_ variables and
their gemma-server options.
"""

import ast
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from itertools import dropwhile, groupby, pairwise
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import typer
from fastapi.testclient import TestClient
from markdown_it import MarkdownIt

from app import create_app
from app.cli import cli
from app.settings import Settings
from engine import DEFAULT_MODEL, EngineConfig
from tests.media.makers import MIDDLE, picture, recording, saved, tones, video
from tests.pooling.cases import EMBEDDERS, RECORDED, RERANKER
from tests.support.documents import pdf, written
from tests.support.paths import CACHE, POCKET, ROOT
from tests.support.server import serve

FOLDERS = ("app", "benchmarks", "docs", "engine", "examples", "tests")
FILES = sorted([*ROOT.glob("*.*"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.*"))])
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SHELLS = ("sh", "bash")
RUNNABLE_IMPORTS = {"anthropic", "engine", "ollama", "openai", "pydantic"}
LOCAL_ADDRESS = re.compile(r"(http://)?(localhost|127\.0\.0\.1):\d+")
SMALL_MODELS = {
    DEFAULT_MODEL: POCKET / "model",
    EMBEDDERS["minilm"]: RECORDED / "bert",
    RERANKER: RECORDED / "bert-rerank",
}

# What a page's examples must print or write. This also fails if the rules above stop selecting them.
EXPECTED = {
    "README.md": ["data: [DONE]"],
    "docs/api.md": ['"count":', '"meta_info":'],
    "docs/cli.md": ["--> 00:00:0", '"file": "photos/photo.jpg"', '"custom_id": "a"'],
    "docs/embeddings.md": ['"embedding":[', '"relevance_score":', "'Knead the dough.')"],
    "docs/evaluation.md": ['"token_logprobs":[null,-'],
    "docs/generation.md": [r"\"correct\"", '"reasoning_content":"', "It is sunny in Lima.", "correct="],
    "docs/library.md": ["red\n['The sum is 4.', 'The sum is 5.', 'The sum is 6.']\nこんにちは 🙂", "0 s: low high"],
    "docs/speech.md": ["--> 00:00:0", "middle"],
}


def name(path):
    return path.relative_to(ROOT).as_posix()


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inline(page, *types):
    return [child for token in tokens(page) for child in token.children or () if child.type in types]


def blocks(page):
    """The language and text of each code block."""
    return [(token.info, token.content) for token in tokens(page) if token.type == "fence"]


def split_commands(script):
    """A command ends with the first line that neither is continued nor leaves a quote open."""
    command = ""
    for line in script.splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if not line.endswith("\\\n"):
            if words:
                yield command
            command = ""
    assert not command, f"This command does not end: {command}"


def programs(command):
    """The words of each program in a pipeline or list, without the variables or `uv run` before it."""
    lexer = shlex.shlex(command.replace("\\\n", ""), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    for is_separator, group in groupby(lexer, lambda word: word in ("|", "||", "&", "&&", ";")):
        words = list(dropwhile(lambda word: re.fullmatch(r"uv|run|\w+=.*", word), group))
        if words and not is_separator:
            yield words


def can_run_program(words):
    match words:
        case ["curl", *arguments]:
            return any(map(LOCAL_ADDRESS.match, arguments))
        case ["gemma-server", "run" | "transcribe" | "batch", *arguments]:
            return "--model" not in arguments
    return words[0] in ("cat", "echo")


def can_run_python(code):
    imported = set(re.findall(r"^from (\w+)", code, re.MULTILINE))
    for names in re.findall(r"^import (.+)", code, re.MULTILINE):
        imported.update(re.findall(r"(?:^|, )(\w+)", names))
    return bool(imported) and imported <= RUNNABLE_IMPORTS | sys.stdlib_module_names


def runnable(page):
    for language, text in blocks(page):
        if language == "python" and can_run_python(text):
            yield language, text
        elif language in SHELLS:
            for command in split_commands(text):
                if all(map(can_run_program, programs(command))):
                    yield language, command


def run_shell(command, url):
    if not (shutil.which("bash") and shutil.which("curl")):
        pytest.skip("Install bash and curl.")
    setup = 'curl() { command curl --disable --silent --show-error --fail-with-body "$@"; }\n'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-e", "-o", "pipefail", "-c", setup + command.replace("uv run ", "")],
        env=os.environ | {"GEMMA_URL": url, "PATH": path, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
    )
    failed_midstream = re.search(r'^(data: )?\{"error"|^event: error', done.stdout, re.MULTILINE)
    assert done.returncode == 0 and not failed_midstream, f"{command}\n{done.stdout}\n{done.stderr}"
    print(done.stdout)


def run_examples(page, url):
    for language, text in runnable(page):
        example = LOCAL_ADDRESS.sub(url, text)
        if language == "python":
            for model, folder in SMALL_MODELS.items():
                example = example.replace(model, folder.as_posix())
            exec(example.replace("Options(", "Options(cache_dir=CACHE, "), {"CACHE": CACHE})
        else:
            run_shell(example, url)


def unknown_options(words):
    """The subcommands and options in a gemma-server command that do not exist. Capitals mark a placeholder."""
    command = typer.main.get_command(cli)
    for word in words[1:]:
        subcommands = getattr(command, "commands", {})
        options = [option for each in command.params for option in (*each.opts, *each.secondary_opts)]
        if word in subcommands:
            command = subcommands[word]
        elif re.match(r"--?[a-z]", word):
            if word.partition("=")[0] not in (*options, "--help"):
                yield word
        elif subcommands and word.islower():
            yield word


def unknown_names(page):
    variables = {field.alias for field in Settings.model_fields.values()}
    commands = [span.content for span in inline(page, "code_inline") if span.content.startswith("gemma-server ")]
    for language, text in blocks(page):
        yield from set(re.findall(r"\bGEMMA_\w+", text)) - variables
        if language in SHELLS:
            commands += split_commands(text)
    for command in commands:
        for words in programs(command):
            if words[0] == "gemma-server":
                yield from unknown_options(words)


def anchors(page):
    """The headings' ids, as GitHub makes them."""
    seen = Counter()
    for opening, heading in pairwise(tokens(page)):
        if opening.type == "heading_open":
            text = "".join(child.content for child in heading.children)
            anchor = re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-")
            yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
            seen[anchor] += 1


def leads_somewhere(link, page):
    parts = urlsplit(link)
    if parts.scheme:
        return True
    target = page.parent / unquote(parts.path) if parts.path else page
    if target.is_file() and target.suffix == ".md" and parts.fragment:
        return unquote(parts.fragment) in anchors(target)
    return target.exists()


def broken_links(page):
    links = [token.attrs.get("href") or token.attrs["src"] for token in inline(page, "link_open", "image")]
    return [link for link in links if not leads_somewhere(link, page)]


@pytest.fixture(scope="module")
def url():
    with serve(GEMMA_EMBEDDING_MODEL=RECORDED / "bert", GEMMA_RERANK_MODEL=RECORDED / "bert-rerank") as server:
        yield server.url


@pytest.fixture(scope="module")
def example_files():
    photo = saved(picture("red", "top"), "JPEG")
    speech = tones(0, MIDDLE, 0, rate=48000)
    (request,) = [text for language, text in blocks(ROOT / "docs" / "cli.md") if language == "json"]
    return {
        "photo.jpg": photo,
        "photos/photo.jpg": photo,
        "meeting.wav": (POCKET / "media" / "low-high.wav").read_bytes(),
        "meeting.mp3": recording(speech, 48000, "mp3", "mp3"),
        "talk.mp4": video([picture()] * 3, sound=speech),
        "report.pdf": pdf(written("The ferry leaves at seven.")),
        "notes.txt": b"The ferry leaves at seven.",
        "requests.jsonl": request.encode(),
    }


@pytest.fixture
def folder(clean_folder, example_files, monkeypatch):
    """The working folder, with the files that the examples name."""
    monkeypatch.setenv("no_proxy", "*")
    (clean_folder / "photos").mkdir()
    for file, content in example_files.items():
        (clean_folder / file).write_bytes(content)
    return clean_folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if name(page) in EXPECTED or any(runnable(page))], ids=name)
def test_the_examples_run(page, url, folder, capsys):
    before = set(folder.rglob("*.*"))
    run_examples(page, url)
    created = set(folder.rglob("*.*")) - before
    output = capsys.readouterr().out + "".join(path.read_text(encoding="utf-8") for path in created)
    assert output.strip()
    for text in EXPECTED.get(name(page), ()):
        assert text in output


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_examples_are_valid(page):
    assert not list(unknown_names(page))
    for language, text in blocks(page):
        if language == "python":
            ast.parse(text)
        elif language == "json":
            value = json.loads(text)
            if any(key in EngineConfig.model_fields for key in value):
                EngineConfig.model_validate(value)


def test_every_link_leads_somewhere():
    broken = [f"{name(page)}: {link}" for page in FILES if page.suffix == ".md" for link in broken_links(page)]
    assert not broken, "\n".join(broken)


def test_every_page_that_the_source_names_exists():
    missing = []
    for path in FILES:
        if path.suffix in (".py", ".c", ".h", ".js", ".html", ".toml"):
            links = re.findall(r"(?<![\w/])docs/[\w/-]+\.md(?:#[\w-]+)?", path.read_text(encoding="utf-8"))
            missing += [f"{name(path)}: {link}" for link in links if not leads_somewhere(link, ROOT / "README.md")]
    assert not missing, "\n".join(missing)


@pytest.mark.slow
def test_an_example_that_the_server_refuses_fails(url, folder):
    (page := folder / "page.md").write_text("```sh\ncurl localhost:8000/v1/completions -d '{}' | cat\n```\n")
    with pytest.raises(AssertionError, match="400"):
        run_examples(page, url)


def test_broken_links_and_unknown_names_are_found(tmp_path):
    (page := tmp_path / "page.md").write_text(
        "# A `code` title\n\n[a](#a-code-title) [b](page.md#gone) ![c](gone.png) `gemma-server pull`\n\n"
        "```sh\nGEMMA_MODLE=x uv run gemma-server serve --port 1 \\\n  --prot 2\n```\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.png"]
    assert list(unknown_names(page)) == ["GEMMA_MODLE", "pull", "--prot"]


def test_the_deployment_page_lists_exactly_the_metrics_that_there_are(pocket):
    with TestClient(create_app(Settings(), pocket)) as client:
        served = re.findall(r"^# TYPE gemma_(\w+)(?<!_created) ", client.get("/metrics").text, re.MULTILINE)
    table = (ROOT / "docs" / "deployment.md").read_text(encoding="utf-8").partition("## Metrics")[2]
    names = "".join(row.split("|")[1] for row in table.splitlines() if row.startswith("|"))
    listed = re.findall(r"`(\w+)[`{]", names)
    listed += [f"model_{name}" for name in listed[listed.index("requests_running") : listed.index("cache_bytes") + 1]]
    assert sorted(listed) == sorted(served)
