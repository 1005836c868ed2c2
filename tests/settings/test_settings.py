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
        "ACCESS_TOKEN": "hf_second",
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
        hub_token="hf_second",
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


def test_the_environment_outranks_the_file_unless_it_is_empty(monkeypatch):
    monkeypatch.setenv("SECRET", "s")
    settings = read("GEMMA_MODEL=saved\nSECRET=saved\nGEMMA_API_KEY=${SECRET}", GEMMA_MODEL="given", GEMMA_API_KEY="")
    assert (settings.model, settings.api_key) == ("given", "s")


def test_single_quotes_keep_a_dollar_sign():
    assert read("OTHER=$HOME\n\nexport GEMMA_API_KEY = 'pa$word'").api_key == "pa$word"


@pytest.mark.parametrize(
    "line",
    [
        "# GEMMA_API_KEY=off",
        "#GEMMA_API_KEY=off",
        "# Example:GEMMA_MODEL=foo",
        "OTHER=1 # or `GEMMA_API_KEY=x`, or GEMMA_API_KEY=y",
        "VITE_GEMMA_API_KEY=theirs",
        "GEMINI_API_KEY=theirs",
        "GEMMA_API_BASE=http://localhost",
        "spring.access_token=abc",
        "spring.gemma_model=abc",
        "HF_TOKEN",
        "GEMMA_MODEL",
        "HF_TOKEN=${NOT_SET}",
        "ACCESS_TOKEN=${NOT_SET}",
        'DOCKER_FLAGS="-e GEMMA_MODEL=theirs"',
        'HELP="To choose a model,\nset GEMMA_MODEL."',
        "another program's line # GEMMA_MODEL",
    ],
)
def test_lines_that_set_nothing_of_ours_are_passed_over(line):
    assert read(f"{line}\nGEMMA_SERVED_NAME=read") == Settings(served_name="read")


@pytest.mark.parametrize("value", ["", " ", '""', "' '"])
def test_an_empty_key_in_the_environment_stops_only_a_server(value):
    with pytest.raises(StartupError, match="GEMMA_API_KEY is named in the environment but has no value"):
        Settings.read({"GEMMA_API_KEY": value})
    assert Settings.read({"GEMMA_API_KEY": value}, serving=False).api_key is None


@pytest.mark.parametrize(
    "line",
    [
        "GEMMA_API_KEY=",
        "GEMMA_API_KEY",
        'export gemma_api_key=""',
        "GEMMA_API_KEY= # fill this in",
        "GEMMA_API_KEY=${NOT_SET:-}",
        "SECRET=\nGEMMA_API_KEY=${SECRET}",
        "GEMMA_API_KEY=\nhunter2",
        "GEMMA_API_KEY=hunter2\n\nGEMMA_API_KEY=",
        # What `echo >>` makes of a file whose last line has no end.
        "HF_TOKEN=abcGEMMA_API_KEY=hunter2",
        "HF_TOKEN=abc_GEMMA_API_KEY=hunter2",
        "OTHER=abcgemma_api_key = hunter2",
        "OTHER=a#b export GEMMA_API_KEY=hunter2",
        "GEMMA_PRECISION=q4GEMMA_API_KEY=hunter2",
    ],
)
def test_a_file_that_names_the_key_must_give_one(line):
    with pytest.raises(StartupError, match=r"GEMMA_API_KEY is named in \.env but has no value") as caught:
        read(f"OTHER_PROGRAM=1\n{line}\n")
    assert "hunter2" not in str(caught.value)


def test_an_empty_key_in_the_file_is_filled_by_the_environment():
    assert read("GEMMA_API_KEY=", GEMMA_API_KEY="plum").api_key == "plum"


@pytest.mark.parametrize("secret", ["ghp_abc123", "eyJhbGciOi.hf_x.y", "caf\xe9", "two\nlines", "hf_ and more"])
def test_another_programs_access_token_is_neither_used_nor_judged(secret):
    assert read(f'ACCESS_TOKEN="{secret}"').options().hub_token is None
    assert read("ACCESS_TOKEN=hf_ours", ACCESS_TOKEN=secret).options().hub_token == "hf_ours"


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
    names = {field.name for field in fields(Options)} - {"allow_any_path"}  # No server may be given that one.
    assert "Options" not in as_variables(" ".join(f"Options.{name}" for name in names))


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
        ("GEMMA_API_KEY=${hunter2}", "GEMMA_API_KEY refers to a variable that is not set"),
        ("GEMMA_ADAPTER=${NOT_SET}", "GEMMA_ADAPTER refers to a variable that is not set"),
        ("hunter2=x\nGEMMA_API_KEY=$hunter2", "Write ${NAME} to use a variable"),
        ('GEMMA_API_KEY="$(cat hunter2)"', "put the value in single quotes"),
        ("GEMMA_API_KEY: hunter2", "write GEMMA_API_KEY=value"),
        ("GEMMA_API_KEY:hunter2", "write GEMMA_API_KEY=value"),
        ('GEMMA_API_KEY=old\nGEMMA_API_KEY="hunter2', "write GEMMA_API_KEY=value"),
        ('OTHER="a b"GEMMA_API_KEY=hunter2', "write GEMMA_API_KEY=value"),
        ("set GEMMA_ADAPTER=tuned", "write GEMMA_ADAPTER=value"),
        ('$env:GEMMA_MODEL="tuned"', "write GEMMA_MODEL=value"),
        ('OTHER="unclosed\nGEMMA_MODEL="tuned"', "write GEMMA_MODEL=value"),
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


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("GEMMA_ADAPTOR", "GEMMA_ADAPTER"),
        ("GEMMA_ADAPTER_PATH", "GEMMA_ADAPTER"),
        ("GEMMA_MODLE", "GEMMA_MODEL"),
        ("GEMMA_MODEL_NAME", "GEMMA_MODEL"),
        ("GEMMA_VISION", "GEMMA_ENABLE_VISION"),
        ("GEMMA_ALLOWED_HOST", "GEMMA_ALLOWED_HOSTS"),
        ("GEMMA_APIKEY", "GEMMA_API_KEY"),
        ("GEMMA_API_KEY_FILE", "GEMMA_API_KEY"),
        ("GEMA_API_KEY", "GEMMA_API_KEY"),
        ("GEMA_ADAPTOR", "GEMMA_ADAPTER"),
        ("GEMMA4_MODEL", "GEMMA_MODEL"),
        ("GEMMAADAPTER", "GEMMA_ADAPTER"),
        ("GEMMA-ADAPTER", "GEMMA_ADAPTER"),
        ("GEMMA_LORA", None),
        ("GEMMA_ENV_FILE", None),
    ],
)
def test_a_misspelled_name_is_refused(name, meant):
    guess = f" Did you mean {meant}?" if meant else ""
    for where, text, environment in (("the environment", "", {name: "hunter2"}), (".env", f"{name}=hunter2", {})):
        with pytest.raises(StartupError) as caught:
            read(text, **environment)
        assert str(caught.value).startswith(f"{name} in {where} is not a setting.{guess} Correct or remove it.")
        assert "hunter2" not in str(caught.value)


def test_case_counts_in_the_environment():
    with pytest.raises(StartupError, match="Did you mean GEMMA_ADAPTER"):
        Settings.read({"gemma_adapter": "tuned"})


@pytest.mark.parametrize("service", ["gemma", "gemma-server", "gemma-model", "gemma-api-key"])
def test_what_kubernetes_sets_for_a_service_is_passed_over(service):
    links = {
        "SERVICE_HOST": "10.0.0.11",
        "SERVICE_PORT": "8000",
        "SERVICE_PORT_HTTP_API": "8000",
        "PORT": "tcp://10.0.0.11:8000",
        "PORT_8000_TCP": "tcp://10.0.0.11:8000",
        "PORT_8000_TCP_PROTO": "tcp",
        "PORT_8000_TCP_PORT": "8000",
        "PORT_8000_UDP_ADDR": "10.0.0.11",
    }
    prefix = service.upper().replace("-", "_")
    assert Settings.read({f"{prefix}_{name}": value for name, value in links.items()}) == Settings()


def test_clients_variables_and_other_products_are_passed_over():
    names = "GEMMA4_URL GEMMA_BASE_URL GEMMA_API_URL GEMMA_HOST GAMMA_API_KEY GEMINI_EMBEDDING_MODEL GEM_HOME GPT_MODEL"
    assert Settings.read(dict.fromkeys(names.split(), "theirs")) == Settings()


def test_names_without_effect_are_pointed_out(logged):
    read("HF_HOME=/data\nHF_TOKEN=hf_x\nOTHER=1")
    assert logged() == ["HF_HOME has no effect in .env. Set it in the environment."]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ('{"max_contxt": 64}', "Did you mean max_context.$"),
        ('{"models": {"a": {"model": "owner/a", "Adaptor": "owner/b"}}}', "Did you mean adapter.$"),
        ('{"zebra": 1}', "The keys are text, "),
    ],
)
def test_an_unknown_key_gets_the_closest_one_or_else_all(text, advice):
    Path("engine_config.json").write_text(text)
    with pytest.raises(StartupError, match=advice):
        Settings.read({}).options()
