import contextlib
import io
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import filelock
import httpx
import pytest
from openai.types.chat import ChatCompletion
from PIL import Image

from app.cli import batch, doctor_probes
from app.cli.connection import Connection
from app.cli.run import ChatClient, chat
from app.cli.terminal import show
from engine import Engine, GenerationFailed, Overloaded
from engine.runner.draft_runner import DraftRunner
from tests.media import makers
from tests.media.makers import LOW, saved, tones, video
from tests.models.cases import RECORDED
from tests.pooling.cases import RECORDED as POOLING
from tests.support.documents import SAMPLES, docx, paragraph
from tests.support.hub import files_of, running_hub
from tests.support.loading import load
from tests.support.paths import CACHE, POCKET, ROOT
from tests.support.server import free_port, serve

MODEL, MEDIA = str(POCKET / "model"), POCKET / "media"


def test_version(run):
    assert run("--version").stdout == f"gemma-server {metadata.version('gemma-server')}\n"


def test_download_prints_the_folder_or_one_plain_message(run, clean_folder):
    assert run("download", "--model", MODEL, GEMMA_MODEL="outranked").stdout.strip() == MODEL
    broken = shutil.copytree(MODEL, clean_folder / "broken", ignore=shutil.ignore_patterns("config.json"))
    result = run("download", "--model", str(broken))
    assert (result.exit_code, result.stdout) == (1, "")
    assert "config.json" in result.stderr


def test_a_taken_port_is_reported_before_the_model_is_fetched(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", str(taken.getsockname()[1]), "--model", "./missing")
    assert result.exit_code == 1
    assert "Choose another --port" in result.stderr


def test_an_empty_key_stops_a_server_but_not_a_download(run):
    result = run("serve", "--port", "0", "--model", MODEL, GEMMA_API_KEY="")
    assert (result.exit_code, result.stderr[:22]) == (1, "GEMMA_API_KEY is named")
    assert run("download", "--model", MODEL, GEMMA_API_KEY="").exit_code == 0


def rows(report):
    cells = [line.strip("| ").split(" | ") for line in report.splitlines() if line.startswith("|")]
    return {row[0]: row[1:] for row in cells}


@pytest.mark.slow
def test_doctor_reports_every_probe_and_no_secret(run, free_drafts):
    Path(".env").write_text("CUDA_CACHE_DISABLE=1")
    result = run(
        "doctor",
        "--model",
        MODEL,
        GEMMA_API_KEY="hunter2",
        HF_TOKEN="hunter3",
        GEMMA_DRAFT_MODEL=str(POCKET / "drafter"),
    )
    table = rows(result.stdout)
    assert [table[name][::2] for name in ("text", "color")] == [["ok", "'The sum is 7.'"], ["ok", "'red'"]]
    assert [table[name][0] for name in ("word", "speech")] == ["WRONG", "WRONG"], "it knows only colors and tones"
    assert result.exit_code == 1 and "an answer was wrong" in result.stdout
    assert all("tokens/s" in table[name][1] for name in ("prefill", "decode", "4 at once"))
    assert table["decoder"][0] in ("cpu", "gpu")
    assert table["acceptance"][0] == "ok"
    assert int(re.search(r"counting: (\d+)% of \d+ draft tokens accepted", table["acceptance"][1])[1]) > 80
    assert "tuned" in result.stdout.partition("### First-start check")[2].partition("###")[0]
    assert "CUDA_CACHE_DISABLE has no effect in .env" in result.stdout
    assert table["GEMMA_API_KEY"] == table["HF_TOKEN"] == ["(set)"]
    assert "hunter" not in result.output


@pytest.mark.slow
def test_doctor_calls_a_drafter_that_never_hits_wrong(cache_dir, free_drafts, monkeypatch):
    monkeypatch.setattr(DraftRunner, "draft", lambda self, streams, count: [[0] * count for _ in streams])
    with load(cache_dir, draft_model=str(POCKET / "drafter")) as engine:
        outcome = doctor_probes.probes(engine)["acceptance"]()
    assert outcome.result == "WRONG" and "prose: 0% of" in outcome.speed


def test_doctor_goes_on_after_a_failed_probe(run, pocket, monkeypatch):
    def submit(request, real=pocket.submit):
        if getattr(request.prompt.messages[0].parts[0], "kind", None) == "image":
            raise GenerationFailed("The encoder broke.")
        return real(request)

    monkeypatch.setattr(Engine, "load", lambda options: contextlib.nullcontext(pocket))
    monkeypatch.setattr(pocket, "submit", submit)
    result = run("doctor")
    assert result.exit_code == 1 and "color: The encoder broke." in result.stdout
    assert [rows(result.stdout)[name][0] for name in ("color", "speech")] == ["FAILED", "WRONG"]


@pytest.mark.slow
def test_doctor_compares_the_default_model_with_its_record(run, pocket, reference, monkeypatch):
    """The pocket model and transformers' answer stand in for them."""
    case = next(case for case in reference.values() if case["messages"][0]["content"] == "What is 3 plus 4?")
    monkeypatch.setattr(doctor_probes, "DEFAULT_MODEL", MODEL)
    monkeypatch.setattr(doctor_probes, "RECORDED_MESSAGE", "What is 3 plus 4?")
    monkeypatch.setattr(doctor_probes, "RECORDED_PROMPT", case["prompt_ids"])
    monkeypatch.setattr(doctor_probes, "RECORDED_REPLY", case["reply_ids"])
    result = run("doctor", "--model", MODEL, GEMMA_ENABLE_VISION="0", GEMMA_ENABLE_AUDIO="0")
    assert (rows(result.stdout)["recorded ids"][0], result.exit_code) == ("ok", 0)
    for name in ("RECORDED_PROMPT", "RECORDED_REPLY"):
        with monkeypatch.context() as patch:
            patch.setattr(doctor_probes, name, getattr(doctor_probes, name)[::-1])
            assert doctor_probes.probes(pocket)["recorded ids"]().result == "WRONG"


@pytest.mark.hub
def test_real_weights_read_doctors_word(smolvlm, cache_dir):
    with load(cache_dir, smolvlm, vision=True, config={"image_tokens": 64}) as engine:
        assert doctor_probes.probes(engine)["word"]().result == "ok"


def test_doctor_still_describes_the_machine_when_start_up_fails(run):
    result = run("doctor", GEMMA_DECODER="fast")
    assert result.exit_code == 1
    assert {"CUDA", "Wheels", "Memory"} <= rows(result.stdout).keys()
    assert "GEMMA_DECODER is 'fast'" in result.stdout
    assert "Traceback" not in result.output


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGINT")
@pytest.mark.slow
def test_serve_listens_on_loopback_and_a_second_ctrl_c_does_not_wait(clean_folder):
    (clean_folder / ".env").write_text("GEMMA_ENABLE_AUDIO=False\r\nGEMMA_CACHE_DIR=cache\r\n", encoding="utf-16")
    (clean_folder / "engine_config.json").write_text('{"shutdown_seconds": 3600, "max_context": 64}')
    port = free_port()
    command = [sys.executable, "-c", "from app.cli import cli; cli()", "serve", "--port", str(port), "--model", MODEL]
    command += ["--context", "500", "--no-vision"]
    process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, stderr=subprocess.PIPE, text=True)
    try:
        assert any(f"running on http://127.0.0.1:{port}" in line for line in process.stderr)
        with socket.create_connection(("127.0.0.1", port)) as unfinished:
            unfinished.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
            health = httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).json()
            assert health["components"].keys() == {"embed_tokens", "decoder"}
            (card,) = httpx.get(f"http://127.0.0.1:{port}/v1/models", trust_env=False).json()["data"]
            assert card["max_model_len"] == 500
            process.send_signal(signal.SIGINT)
            assert any("Press Ctrl+C again" in line for line in process.stderr)
            time.sleep(0.5)
            assert process.poll() is None
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()
    finally:
        process.kill()
        process.communicate()


def test_the_gpu_report_is_written_to_a_file_or_its_failure_is_one_message(run, monkeypatch, clean_folder):
    for device, lack in (("cuda.Cuda", "no driver"), ("webgpu.WebGpu", "no adapter")):
        found = SimpleNamespace(works=False, detail=lack)
        monkeypatch.setattr(f"engine.runtime.devices.{device}.detect", lambda _, found=found: found)
    result = run("doctor", "--gpu-report")
    assert (result.exit_code, result.stderr) == (1, "There is no GPU to report on: no driver; no adapter.\n")
    monkeypatch.setattr("engine.write_gpu_report", Path.touch)
    assert Path(run("doctor", "--gpu-report").stdout.strip()).samefile(clean_folder / "gpu-report.json")


def test_run_loads_the_model_that_is_named_and_writes_only_the_answer(run):
    arguments = "run", "--model", MODEL, "--temperature", 0, "--think", "Say hello", "in Japanese."
    result = run(*arguments, GEMMA_CACHE_DIR=str(CACHE), GEMMA_URL="outranked://")
    assert (result.exit_code, result.stdout, result.stderr.strip()[-9:]) == (0, "こんにちは 🙂\n", "Use kana.")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_run_reads_piped_text(ask, encoding):
    assert ask(input="What is 3 plus 4?\r\n".encode(encoding)).stdout == "The sum is 7.\n"


def test_run_tells_files_by_their_content(ask):
    shutil.copy(MEDIA / "red-top.png", "picture.txt")
    shutil.copy(MEDIA / "low-high.wav", "sound.mp4")
    assert ask("-f", "picture.txt", "-f", MEDIA / "blue-left.png", "What colors are these?").stdout == "red then blue\n"
    assert ask("-f", "sound.mp4", "What is this?").stdout == "low high\n"
    assert ask("What color is this?", input=video([makers.picture()])).stdout == "red\n"
    assert ask("What color is this?", input=(MEDIA / "blue-left.png").read_bytes()).stdout == "blue\n"


@pytest.mark.slow
def test_run_names_the_option_that_leaves_a_soundtrack_out(ask):
    Path("long.mp4").write_bytes(video([makers.picture()], sound=tones(LOW, seconds=200, rate=8000), rate=8000))
    assert "Add --no-soundtrack" in ask("-f", "long.mp4", "What color is this?").stderr
    assert ask("-f", "long.mp4", "--no-soundtrack", "What color is this?").stdout == "red\n"


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIC"])
def test_a_piped_picture_needs_no_name(ask, format):
    picture = saved(Image.new("RGB", (96, 96), (30, 30, 220)), format)
    assert ask("What color is this?", input=picture).stdout == "blue\n"


def test_files_piped_text_and_the_prompt_reach_the_model_in_that_order(run, host, pocket, submitted):
    Path("code.ts").write_text("let filed;", encoding="utf-16")
    result = run("run", "--url", host(), "--max-tokens", 1, "-s", "Be brief.", "-f", "code.ts", "Why?", input="piped\n")
    prompt = pocket.detokenize(pocket.tokenize(submitted[0].prompt))
    assert re.search(r"Be brief\..*let filed;.*piped\n\nWhy\?", prompt, re.S)
    assert "cut short" in result.stderr


def test_run_reads_word_files_and_legacy_text(run, host, pocket, submitted):
    Path("a.docx").write_bytes(docx(paragraph("Moored")))
    run("run", "--url", host(), "--max-tokens", 1, "-f", "a.docx", input=(SAMPLES / "from-excel.csv").read_bytes())
    prompt = pocket.detokenize(pocket.tokenize(submitted[0].prompt))
    assert re.search(r"Moored.*Möbelpolitur;Köln;12 €", prompt, re.S)


def test_run_names_the_cause_of_a_failure(run, ask, host):
    Path("cut.png").write_bytes((MEDIA / "red-top.png").read_bytes()[:60])
    Path("padded.txt").write_bytes(b"A fixed-width export\0\0\n")
    Path("cut.mp4").write_bytes(b"\0\0\0\x10ftypisom\0\0\0\0")
    shutil.make_archive("report", "zip", MEDIA)
    locked = host(api_key="plum")
    for result, cause in [
        (ask("-f", MEDIA / "red-top.png", "-f", "cut.png", "Hi"), "cut.png: "),
        (ask("-f", "padded.txt", "Hi"), "padded.txt: it is not a PDF, a Word"),
        (ask("-f", Path("report.zip").rename("a.docx"), "Hi"), "a.docx: it is not a PDF, a Word"),
        (ask("-f", "cut.mp4", "Hi"), "cut.mp4: the file is truncated"),
        (ask("-f", "missing.png", "Hi"), "Cannot read missing.png"),
        (ask(input=""), "nothing to answer"),
        (ask(input=b"caf\xe9 noir" * 1000 + b"\0"), "Standard input: it is not"),
        (ask("--model", MODEL, "Hi"), "Give --model one of: model."),
        (run("run", "--url", "ftp://localhost", "Hi"), "Give the server's address"),
        (run("run", "--url", locked, "Hi", GEMMA_API_KEY="prüne"), "printable ASCII"),
        (run("run", "--url", locked, "Hi"), "Set GEMMA_API_KEY"),
    ]:
        assert (result.exit_code, result.stdout) == (1, "")
        assert cause in result.stderr
    assert run("run", "--url", locked.removeprefix("http://"), "Hi", GEMMA_API_KEY="plum").exit_code == 0


@pytest.mark.parametrize(
    ("media_type", "status", "out", "err"),
    [("text/event-stream", 0, "a\u2028b\n", ""), ("text/html", 1, "", "did not answer with an event stream")],
)
def test_run_reads_any_event_stream_and_nothing_else(run, monkeypatch, media_type, status, out, err):
    body = ': ping\r\n\r\ndata:{"type": "response.output_text.delta",\r\ndata: "delta": "a\u2028b"}\r\n\r\n'
    body += 'data: {"type": "response.completed", "response": {"status": "completed"}}\n\ndata: [DONE]\n\n'
    reply = httpx.Response(200, text=body, headers={"content-type": media_type})
    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", lambda self, request: reply)
    result = run("run", "--url", "http://server.test", "Hi")
    assert (result.exit_code, result.stdout) == (status, out)
    assert err in result.stderr


def test_a_chat_remembers_and_outlives_a_refused_file(server, clean_folder, monkeypatch, capsys):
    Path("bad file").write_bytes(b"\0" * 100)
    shutil.copy(MEDIA / "red-top.png", "a b.png")
    typed = ["My name is Chen.", "/file 'bad file'", "What is this?", '"""', "What is my name?", '"""', "/clear"]
    typed += [r"/file a\ b.png", "What color is this?"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    conversation = ChatClient(Connection(httpx.URL(server.url), None), {"temperature": 0})
    chat(conversation, [])
    out, err = capsys.readouterr()
    assert re.sub(r">>> |\.\.\. ", "", out).split("\n\n") == ["Hello, Chen.", "Your name is Chen.", "red", ""]
    assert "bad file: " in err
    assert len(conversation.turns) == 1


@pytest.mark.parametrize("terminal", [True, False])
def test_a_reply_cannot_drive_the_terminal_and_a_pipe_gets_it_exactly(terminal, capsysbinary, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    show(text := "a\x1b[2J\x9b\tb\r\n")
    assert capsysbinary.readouterr().out.decode() == ("a\ufffd[2J\ufffd\tb\n" if terminal else text)


def line(name, question, **more):
    body = {"messages": [{"role": "user", "content": question}], "temperature": 0, **more}
    return json.dumps({"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body})


def sums(count):
    return "".join(line(f"{n}", f"What is {n % 10} plus 0?") + "\n" for n in range(count))


def results():
    return [json.loads(text) for text in Path("out").read_text().splitlines()]


def answers():
    good = [result for result in results() if not result["error"]]
    replies = [ChatCompletion.model_validate(result["response"]["body"]) for result in good]
    return sorted(
        (int(one["custom_id"]), got.choices[0].message.content) for one, got in zip(good, replies, strict=True)
    )


def right(count):
    return [(n, f"The sum is {n % 10}.") for n in range(count)]


def test_every_line_of_a_batch_gets_one_result_however_often_it_runs(run, server):
    bad = {
        "{not json": "not valid JSON",
        "[1]": "should be an object",
        line("0", "Again"): "Line 1 has the same custom_id",
        line("a", "Hi", stream=True): "cannot stream",
        line("b", "Hi", temperature=9): "temperature",
        line("c", "Hi").replace("/v1/chat/completions", "/flush_cache"): "url",
        line("d", "café").replace(r"\u00e9", "\udce9"): "not UTF-8",
    }
    Path("in").write_bytes((sums(2) + "\n" + "\n".join(bad)).encode(errors="surrogateescape"))
    summary = "7 failed.\nThe first was line 4: The line is not valid JSON: key must be a string at "
    summary += "column 2. Write each request as one object on one line.\n"
    for counts in ("2 answered", "0 answered, 2 kept from an earlier run"):
        result = run("batch", "in", "out", "--url", server.url)
        assert (result.exit_code, result.stderr, answers()) == (1, f"out: {counts}, {summary}", right(2))
        errors = sorted((one["error"]["line"], one["error"]["message"]) for one in results() if one["error"])
        assert [number for number, _ in errors] == list(range(4, 11))
        assert all(cause in message for cause, (_, message) in zip(bad.values(), errors, strict=True))


def test_a_batch_resumes_after_a_torn_line_and_an_edit_of_its_requests(run, server, clean_folder):
    Path("in").write_text(sums(3))
    run("batch", "in", "out", "--url", server.url)
    before = results()
    Path("out").write_bytes(Path("out").read_bytes()[:-40])
    Path("in").write_text(sums(4).replace('": ', '":'), encoding="utf-16", newline="\r\n")
    assert run("batch", "in", "out", "--url", server.url).exit_code == 0
    assert (results()[:2], answers()) == (before[:2], right(4))
    assert sorted(path.name for path in clean_folder.iterdir()) == ["in", "out"]


def test_a_batch_leaves_alone_a_file_that_is_not_its_own(run, server):
    def refusal():
        before = Path("out").read_bytes()
        result = run("batch", "in", "out", "--url", server.url)
        assert (result.exit_code, Path("out").read_bytes()) == (1, before)
        return result.stderr

    Path("in").write_text(sums(1))
    run("batch", "in", "out", "--url", server.url)
    with filelock.FileLock("out.lock"):
        assert "Another batch" in refusal()
    Path("in").write_text(line("0", "Another question"))
    assert "has since been changed" in refusal()
    for text in (sums(1), "My only notes"):
        Path("out").write_text(text)
        assert "is not a result" in refusal()


def refusal_to_resume(run, *arguments, **env):
    before = Path("out").read_bytes()
    result = run("batch", "in", "out", *arguments, GEMMA_CACHE_DIR=str(CACHE), **env)
    assert (result.exit_code, Path("out").read_bytes()) == (1, before)
    return result.stderr


@pytest.mark.slow
def test_a_batch_does_not_resume_with_another_adapter(run):
    base, settings = RECORDED / "gemma3", {"GEMMA_PRECISION": "fp32"}
    Path("in").write_text(line("0", "Hi", max_tokens=2) + "\n{a failure, which a refusal keeps too\n")
    run("batch", "in", "out", "--model", base, GEMMA_CACHE_DIR=str(CACHE), **settings)
    Path("in").write_text(line("0", "Hi", max_tokens=2) + "\n" + line("1", "Ho", max_tokens=2))
    refusal = refusal_to_resume(run, "--model", base, GEMMA_ADAPTER=str(RECORDED / "adapter-gemma3"), **settings)
    assert "answered by gemma3, but this run has other weights or another adapter" in refusal
    assert run("batch", "in", "out", "--model", base, GEMMA_CACHE_DIR=str(CACHE), **settings).exit_code == 0
    assert len(results()) == 2


def test_a_finished_batch_is_not_passed_off_as_another_models(run, host, pocket, monkeypatch):
    Path("in").write_text(sums(1))
    run("batch", "in", "out", "--url", url := host())
    monkeypatch.setattr(pocket, "info", replace(pocket.info, fingerprint="another"))
    assert "other weights" in refusal_to_resume(run, "--url", url)
    monkeypatch.setattr(pocket, "info", replace(pocket.info, name="another"))
    assert "answered by model, but this run has another" in refusal_to_resume(run, "--url", url)


def test_a_batch_resumes_only_with_the_one_of_several_models_that_began_it(run, server, monkeypatch):
    monkeypatch.setattr(Connection, "models", lambda self: {"base": "1", "model": "2"})
    Path("in").write_text(sums(1))
    assert run("batch", "in", "out", "--url", server.url, "--model", "model").exit_code == 0
    for other in (["--model", "base"], []):
        assert "answered by model, but this run has base" in refusal_to_resume(run, "--url", server.url, *other)
    assert run("batch", "in", "out", "--url", server.url, "--model", "model").exit_code == 0


def test_cut_off_replies_are_named_and_replaced_only_under_a_higher_limit(run, server):
    def write(limit, question="What is 1 plus 0?"):
        body = {"input": question, "temperature": 0, "max_output_tokens": limit}
        response = json.dumps({"custom_id": "r", "url": "/v1/responses", "body": body})
        Path("in").write_text(f"{sums(1)}{line('1', question, max_tokens=limit)}\n{response}")

    write(2)
    summary = "out: 1 answered, 2 cut off, 0 failed.\nCut off by max_tokens or by the end of the context: 1, r.\n"
    assert run("batch", "in", "out", "--url", server.url).stderr.startswith(summary)
    before = results()
    again = run("batch", "in", "out", "--url", server.url)
    summary = summary.replace("1 answered", "0 answered, 1 kept from an earlier run")
    assert (again.exit_code, again.stderr[: len(summary)], results()) == (0, summary, before)
    write(2, "Another question")
    assert "has since been changed" in refusal_to_resume(run, "--url", server.url)
    write(20)
    summary = "out: 2 answered, 1 kept from an earlier run, 0 failed.\n"
    assert run("batch", "in", "out", "--url", server.url).stderr == summary
    kept, *replaced = results()
    assert kept in before and len(replaced) == 2
    assert all("The sum is 1." in json.dumps(result) for result in replaced)


@pytest.mark.slow
def test_a_batch_reads_the_users_paths_but_a_server_does_not(run, server):
    def about(path):
        return [{"type": "image_url", "image_url": {"url": str(path)}}, {"type": "text", "text": "What color is this?"}]

    shutil.copy(MEDIA / "blue-left.png", "a.png")
    paths = ["a.png", MEDIA / "red-top.png", "missing.png"]
    Path("in").write_text("\n".join(line(str(number), about(path)) for number, path in enumerate(paths)))
    assert "0 answered, 3 failed" in run("batch", "in", "out", "--url", server.url).stderr
    result = run("batch", "in", "out", "--model", MODEL, GEMMA_CACHE_DIR=str(CACHE), GEMMA_ENABLE_AUDIO="0")
    assert answers() == [(0, "blue"), (1, "red")]
    assert f"there is no file {Path.cwd() / 'missing.png'}" in result.stderr


def test_the_first_releases_results_resume_on_their_model(run, server):
    first = Path(__file__).with_name("batch-v1.jsonl").read_bytes()
    Path("in").write_text(sums(4))
    Path("out").write_bytes(first.replace(b'"model": "model"', b'"model": "another"'))
    assert "answered by another, but this run has model" in refusal_to_resume(run, "--url", server.url)
    Path("out").write_bytes(first)
    assert run("batch", "in", "out", "--url", server.url).exit_code == 0
    assert answers() == right(4)
    assert Path("out").read_bytes().splitlines()[:2] == first.splitlines()[1:]


def test_a_batch_stops_when_the_server_changes_its_model(run, host, pocket, monkeypatch):
    submit = pocket.asubmit

    def swapped(request):
        monkeypatch.setattr(pocket, "info", replace(pocket.info, name="another"))
        return submit(request)

    monkeypatch.setattr(pocket, "asubmit", swapped)
    Path("in").write_text(sums(2))
    result = run("batch", "in", "out", "--url", host())
    assert (result.exit_code, results()) == (1, [])
    assert "now answers with another model, another" in result.stderr


@pytest.mark.slow
def test_a_batch_of_embeddings_is_bound_to_the_embedding_model_alone(run):
    def search(model, embedder):
        env = {"GEMMA_EMBEDDING_MODEL": POOLING / embedder, "GEMMA_RERANK_MODEL": POOLING / "bert-rerank"}
        env |= {"GEMMA_PRECISION": "fp32", "GEMMA_CACHE_DIR": CACHE, "GEMMA_MODEL": RECORDED / model}
        return run("batch", "in", "out", **{name: str(value) for name, value in env.items()})

    bodies = {"/v1/embeddings": {"input": "a"}, "/v1/rerank": {"query": "a", "documents": ["b"]}}
    Path("in").write_text("\n".join(json.dumps({"custom_id": url, "url": url, "body": bodies[url]}) for url in bodies))
    assert search("llama-tied", "bert").exit_code == search("llama-sharded", "bert").exit_code == 0
    assert "answered by bert, but" in search("llama-tied", "roberta").stderr


def test_a_batch_waits_for_a_full_server_and_stops_for_a_wrong_key(run, host, pocket, monkeypatch):
    refusals, submit = [Overloaded("Full.")] * 3, pocket.asubmit

    async def crowded(request):
        if refusals:
            raise refusals.pop()
        return await submit(request)

    monkeypatch.setattr(pocket, "asubmit", crowded)
    monkeypatch.setattr(batch, "RETRY_SECONDS", 0)
    Path("in").write_text(sums(2))
    url = host(api_key="plum")
    assert "Set GEMMA_API_KEY" in run("batch", "in", "out", "--url", url).stderr
    assert not Path("out").exists()
    assert run("batch", "in", "out", "--url", url, GEMMA_API_KEY="plum").exit_code == 0
    assert (refusals, answers()) == ([], right(2))


@pytest.mark.slow
def test_a_killed_batch_loses_and_repeats_nothing(run, server):
    Path("in").write_text(sums(40))
    command = [sys.executable, "-c", "from app.cli import cli; cli()", "batch", "in", "out", "--concurrency", "1"]
    with subprocess.Popen([*command, "--url", server.url], env=os.environ | {"PYTHONPATH": str(ROOT)}) as process:
        while not Path("out").exists() or Path("out").read_bytes().count(b"\n") < 3:
            assert process.poll() is None
            time.sleep(0.005)
        process.kill()
    before = results()
    assert len(before) < 40
    assert run("batch", "in", "out", "--url", server.url).exit_code == 0
    assert (results()[: len(before)], answers()) == (before, right(40))


@pytest.mark.slow
def test_a_batch_that_names_a_listed_model_by_its_hub_id_resumes(run, clean_folder):
    with running_hub(clean_folder / "hub") as hub:
        hub.push("owner/small", files_of(RECORDED / "llama-tied"))
        config = {"models": {"small": {"model": "owner/small", "precision": "fp32"}}}
        with serve(config, GEMMA_ENABLE_VISION=False, GEMMA_ENABLE_AUDIO=False, **hub.variables()) as server:
            Path("in").write_text(line("0", "Hi", model="owner/small", max_tokens=1))
            for more in ([], [], ["--model", "owner/small"]):
                assert run("batch", "in", "out", "--url", server.url, *more).exit_code == 0
    response = results()[0]["response"]
    assert response["body"]["model"] == "small" and response["fingerprint"]
