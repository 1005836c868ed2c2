from dataclasses import fields
from pathlib import Path

import pytest

from app.settings import Settings, as_variables
from engine import EngineConfig, Options, StartupError

pytestmark = pytest.mark.usefixtures("clean_folder")


def read(text, encoding="utf-8", **environment):
    Path(".env").write_bytes(text.encode(encoding))
    return Settings.read(environment)


def test_with_nothing_set_the_engine_gets_its_defaults():
    assert Settings.read({}).options() == Options()


def test_every_variable_reaches_the_engine(clean_folder):
    Path("placed.json").write_text('{"text": "GPU"}')
    variables = {
        "GEMMA_MODEL": "some/model",
        "GEMMA_ENABLE_VISION": "False",
        "GEMMA_ENABLE_AUDIO": "0",
        "GEMMA_ENABLE_THINKING": "YES",
        "GEMMA_ENGINE_CONFIG": "placed.json",
        "GEMMA_PRECISION": "Q4F16",
        "GEMMA_DECODER": " Published ",
        "GEMMA_REQUIRE_GPU": '"true"',
        "GEMMA_CACHE_DIR": "~/derived",
        "GEMMA_MEDIA_DIR": str(clean_folder),
        "GEMMA_ALLOW_PRIVATE_URLS": "on",
        "ACCESS_TOKEN": "second",
        "GEMMA_EMBEDDING_MODEL": "some/embedder",
        "GEMMA_EMBEDDING_TRUNCATE": "true",
        "GEMMA_RERANK_MODEL": "some/reranker",
        "GEMMA_SERVED_NAME": "gemma",
        "GEMMA_ADAPTER": "~/tuned",
    }
    assert Settings.read(variables).options() == Options(
        model="some/model",
        vision=False,
        audio=False,
        thinking=True,
        precision="q4f16",
        decoder="published",
        require_gpu=True,
        cache_dir=Path.home() / "derived",
        media_dir=clean_folder,
        allow_private_urls=True,
        hub_token="second",
        config=EngineConfig(text="gpu"),
        embedding_model="some/embedder",
        embedding_truncate=True,
        rerank_model="some/reranker",
        served_name="gemma",
        adapter=str(Path.home()) + "/tuned",
    )
    assert Settings.read(variables | {"HF_TOKEN": "first"}).options().hub_token == "first"


def test_the_config_file_is_found_in_the_working_folder_and_a_named_one_must_exist():
    Path("engine_config.json").write_text('{"max_running": 3}', encoding="utf-16")
    assert Settings.read({}).options().config.max_running == 3
    Path("engine_config.json").write_text('{"max_running": 3}  // For the laptop.')
    with pytest.raises(StartupError, match=r"line 1 column 21.*no comments"):
        Settings.read({}).options()
    with pytest.raises(StartupError, match=r"gone\.json"):
        Settings.read({"GEMMA_ENGINE_CONFIG": "gone.json"}).options()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_env_files_as_people_save_them(encoding, newline):
    lines = [
        "GEMMA_ENABLE_AUDIO=False",
        "# Caf\xe9, with GEMMA_MODEL left out",
        "DATABASE_URL=postgres://db/app",
        "another program's line",
        "",
        "export gemma_enable_vision = 0  # no pictures",
        "GEMMA_API_KEY='a#b$c d'",
        "GEMMA_PRECISION=",
        'GEMMA_MEDIA_DIR=""',
        r"GEMMA_MODEL=C:\new\table",
    ]
    expected = Settings(enable_audio=False, enable_vision=False, api_key="a#b$c d", model=r"C:\new\table")
    assert read(newline.join(lines), encoding) == expected


def test_the_environment_outranks_the_file_unless_it_is_empty():
    settings = read("GEMMA_MODEL=saved\nGEMMA_API_KEY=${SECRET}", GEMMA_MODEL="given", GEMMA_API_KEY="", SECRET="s")
    assert (settings.model, settings.api_key) == ("given", "s")


def test_lines_that_only_mention_a_key_set_none():
    lines = [
        "# GEMMA_API_KEY=off",
        "#GEMMA_API_KEY=off",
        "# OLD_GEMMA_API_KEY=off",
        "OTHER=1 # or `GEMMA_API_KEY=x`, or GEMMA_API_KEY=y",
        "VITE_GEMMA_API_KEY=theirs",
        "GEMINI_API_KEY=theirs",
        "GEMMA_API_BASE=http://localhost",
        'DOCKER_FLAGS="-e GEMMA_API_KEY=theirs"',
        "GEMMA_API_KEY= # fill this in",
    ]
    assert read("\n".join(lines)) == Settings()


def test_a_key_may_start_with_a_hash_and_outlives_an_empty_template_line():
    assert read("GEMMA_API_KEY=\nGEMMA_API_KEY=#plum").api_key == "#plum"


def test_a_link_to_a_missing_env_file_is_an_error():
    Path(".env").symlink_to("unmounted/secrets")
    with pytest.raises(StartupError, match=r"Cannot read \.env"):
        Settings.read({})


def test_settings_that_are_given_take_nothing_from_around_them(monkeypatch):
    monkeypatch.setenv("GEMMA_MODEL", "given")
    Path(".env").write_text("GEMMA_API_KEY=plum")
    assert (Settings().model, Settings().api_key) == (Options().model, None)
    assert (Settings.read().model, Settings.read().api_key) == ("given", "plum")


def test_every_option_that_the_engine_names_is_shown_as_its_variable():
    assert as_variables("Set Options.audio or Options.hub_token.") == "Set GEMMA_ENABLE_AUDIO or HF_TOKEN."
    assert "Options" not in as_variables(" ".join(f"Options.{field.name}" for field in fields(Options)))


def test_a_folder_named_env_is_not_read():
    Path(".env").mkdir()
    assert Settings.read({}) == Settings()


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("GEMMA_ENABLE_AUDIO=nope", "GEMMA_ENABLE_AUDIO in .env is 'nope': it should be true or false"),
        ("GEMMA_PRECISION=int4", "'q4f16'"),
        ("GEMMA_MEDIA_DIR=gone", "no such folder"),
        ("GEMMA_MAX_BODY_MB=0", "greater than 0"),
        ("GEMMA_CORS_ORIGINS=localhost:3000", "such as http://localhost:3000"),
        ("GEMMA_ALLOWED_HOSTS=http://box.example", "no scheme or port"),
        (r'GEMMA_MODEL="C:\new\table"', "Windows path"),
        ("GEMMA_API_KEY=hunter2\xe9", "printable ASCII"),
        ("GEMMA_API_KEY=${hunter2}", "hunter2 is not set"),
        ("GEMMA_API_KEY: hunter2", "line 3: write it as GEMMA_API_KEY=value"),
        ("GEMMA_API_KEY:hunter2", "line 3"),
        ("set GEMMA_API_KEY=hunter2", "line 3"),
        ('$env:GEMMA_API_KEY="hunter2"', "line 3"),
        ('GEMMA_API_KEY="hunter2', "line 3"),
        ('OTHER="unclosed\nGEMMA_API_KEY="hunter2"', "line 4"),
        ("HF_TOKEN=abcGEMMA_API_KEY=hunter2", "line 3: GEMMA_API_KEY is joined"),
        ("OTHER=GEMMA_API_KEY=hunter2", "is joined"),
        ("HF_TOKEN=abc_GEMMA_API_KEY=hunter2", "is joined"),
        ("OTHER=abcgemma_api_key = hunter2", "is joined"),
        ("OTHER='a b'export GEMMA_API_KEY=hunter2", "is joined"),
        ('# Or "tuned"GEMMA_API_KEY=hunter2', "is joined"),
        ("OTHER=a#b export GEMMA_API_KEY=hunter2", "is joined"),
        ('OTHER="a b"GEMMA_API_KEY=hunter2', "is joined"),
        ("# The end.GEMMA_API_KEY=hunter2", "is joined"),
        ("OTHER=1 # a noteGEMMA_API_KEY=hunter2", "is joined"),
        ("GEMMA_API_KEY=hunter2GEMMA_DECODER=tuned", "GEMMA_DECODER is joined"),
        ("GEMMA_API_KEY=hunter2\n\nGEMMA_API_KEY=", "line 5: an empty GEMMA_API_KEY follows"),
        ("GEMMA_API_KEY=\nhunter2", "line 4: if this is the value"),
        ("SECRET=\nGEMMA_API_KEY=${SECRET}", "SECRET is not set"),
        ("GEMMA_APIKEY=hunter2", "would start without a key"),
        ("GEMA_API_KEY=hunter2", "would start without a key"),
        ("GEMMA_API_KEY_FILE=hunter2", "would start without a key"),
        ("GEMMA_API_KEY=hunter2".encode("utf-16-le").decode(), "mixes encodings"),
    ],
)
def test_a_wrong_line_is_named_and_a_key_is_not_repeated(line, complaint):
    with pytest.raises(StartupError) as caught:
        read(f"OTHER_PROGRAM=1\n\n{line}\n")
    assert complaint in str(caught.value)
    assert "hunter2" not in str(caught.value).replace(complaint, "")


@pytest.mark.parametrize("text", ["http://A.test:3000/, https://b.test:443", '["http://a.test:3000","https://b.test"]'])
def test_origins_are_spelled_as_browsers_do(text):
    assert Settings.read({"GEMMA_CORS_ORIGINS": text}).cors_origins == ("http://a.test:3000", "https://b.test")


def test_names_without_effect_are_pointed_out(logged):
    read("GEMMA_MODLE=x\nHF_HOME=/data\nOTHER=1", GEMMA_SERVICE_PORT="80")
    assert logged() == [
        "GEMMA_MODLE is not a setting and has no effect. Did you mean GEMMA_MODEL?",
        "HF_HOME has no effect in .env. Set it in the environment.",
    ]
