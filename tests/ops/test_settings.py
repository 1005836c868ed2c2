from pathlib import Path

import pytest

from app.settings import Settings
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
    )
    assert Settings.read(variables | {"HF_TOKEN": "first"}).options().hub_token == "first"


def test_the_config_file_is_found_in_the_working_folder_and_a_named_one_must_exist():
    Path("engine_config.json").write_text('{"max_running": 3}', encoding="utf-16")
    assert Settings.read({}).options().config.max_running == 3
    with pytest.raises(StartupError, match=r"gone\.json.*GEMMA_ENGINE_CONFIG"):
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
    read("GEMMA_APIKEY=hunter2\nHF_HOME=/data\nOTHER=1", GEMMA_SERVICE_PORT="80")
    assert logged() == [
        "GEMMA_APIKEY is not a setting and has no effect. Did you mean GEMMA_API_KEY?",
        "HF_HOME has no effect in .env. Set it in the environment.",
    ]
