"""Every name in released.toml is still there. Each is looked for as a user's program would meet it."""

import importlib
import inspect
import re
import tomllib
from functools import reduce
from importlib import metadata
from pathlib import Path

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError
from rich.text import Text
from typer.testing import CliRunner

from app import create_app
from app.settings import Settings
from engine import Engine, EngineConfig, StartupError
from tests.support.paths import POCKET
from tests.support.waiting import eventually

RELEASED = tomllib.loads(Path(__file__).with_name("released.toml").read_text(encoding="utf-8"))
FITS_NO_FIELD = [[[]]]


def lost_routes(client):
    stored = client.post("/v1/responses", json={"input": "Hi", "max_output_tokens": 1}).json()["id"]
    for route in RELEASED["routes"]:
        if client.request(*route.replace("ID", stored).split()).status_code in (404, 405):
            yield route


def lost_fields(client):
    """The server tolerates a field that it does not know, so only its schema tells."""
    api = client.get("/openapi.json").json()

    def forms(schema):
        if "$ref" in schema:
            schema = api["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        yield schema
        for member in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items")):
            yield from forms(member) if member else ()

    def has(schema, steps, value):
        if steps:
            inner = (form["properties"][steps[0]] for form in forms(schema) if steps[0] in form.get("properties", ()))
            return any(has(each, steps[1:], value) for each in inner)
        return not value or any(value in form.get("enum", [form.get("const")]) for form in forms(schema))

    for group in RELEASED["fields"]:
        for route in group["routes"]:
            bodies = api["paths"][route]["post"]["requestBody"]["content"].values() if route in api["paths"] else ()
            for name in group["names"].split():
                path, _, value = name.partition("=")
                if not any(has(body["schema"], path.split("."), value) for body in bodies):
                    yield f"{name} at {route}"


def lost_form_fields(client):
    files = {"file": (POCKET / "media" / "middle.wav").read_bytes()}
    assert client.post("/v1/audio/transcriptions", files=files).status_code == 200
    for name, wrong in RELEASED["unlisted_form_fields"].items():
        reply = client.post("/v1/audio/transcriptions", files=files, data={name: wrong["value"] * wrong["times"]})
        if reply.status_code != 400:
            yield f"{name} at /v1/audio/transcriptions"


def lost_realtime_fields(client):
    def blamed(event):
        with client.websocket_connect("/v1/realtime") as socket:
            socket.receive_json()
            socket.send_json(event)
            return socket.receive_json().get("error", {}).get("param") or ""

    assert blamed({"type": "no.such.event"}) == "type"
    for type, names in RELEASED["realtime"].items():
        if blamed({"type": type, "session": {}}) == "type":
            yield f"{type} at /v1/realtime"
        for name in names.split():
            event = reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), FITS_NO_FIELD)
            if not blamed({"type": type} | event).startswith(name):
                yield f"{name} in {type}"


def lost_metrics(client):
    def samples():
        return [
            each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
        ]

    client.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})
    eventually(lambda: any(sample.labels.get("outcome") for sample in samples()))
    labels = {sample.name: sample.labels.keys() for sample in samples()}
    for name, *wanted in map(str.split, RELEASED["metrics"]):
        if name not in labels or not labels[name] >= set(wanted):
            yield " ".join([name, *wanted])


def lost_variables():
    for name, values in RELEASED["variables"].items():
        for value in values:
            try:
                settings = Settings.read({name: value})
            except StartupError:
                settings = Settings()
            if settings == Settings():
                yield f"{name}={value}"


def lost_config_keys():
    for key, values in RELEASED["config"].items():
        for value in values:
            try:
                kept = getattr(EngineConfig.model_validate({key: value}), key, None)
            except ValidationError:
                kept = None
            if kept != value:
                yield f"{key}: {value} in engine_config.json"


def lost_flags():
    (script,) = metadata.entry_points(group="console_scripts", name="gemma-server")
    for command, flags in RELEASED["flags"].items():
        shown = CliRunner().invoke(script.load(), [*command.split(), "--help"], env={"COLUMNS": "200"})
        if shown.exit_code:
            yield f"gemma-server {command}"
        lines = [set(re.findall(r"[\w-]+", line)) for line in Text.from_ansi(shown.stdout).plain.splitlines()]
        for flag in flags.split():
            if not any(words >= set(flag.split("=")) for words in lines):
                yield f"gemma-server {command} {flag}"


def lost_python_names(engine):
    for name, *parameters in map(str.split, RELEASED["python"]):
        package, *path = name.split(".")
        found = importlib.import_module(package)
        for step in path:
            found = getattr(engine if found is Engine else found, step, None)
        if found is None:
            yield name
        elif parameters:
            yield from (f"{name}({each})" for each in parameters if each not in inspect.signature(found).parameters)


@pytest.mark.usefixtures("clean_folder")
def test_no_released_name_is_gone(pocket):
    lost = [*lost_variables(), *lost_config_keys(), *lost_flags(), *lost_python_names(pocket)]
    with TestClient(create_app(Settings(), pocket)) as client:
        for look in (lost_routes, lost_fields, lost_form_fields, lost_realtime_fields, lost_metrics):
            lost += look(client)
    assert not lost, "\n".join(["These were released, and are gone:", *lost])
