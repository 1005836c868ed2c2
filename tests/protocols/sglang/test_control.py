from dataclasses import replace

from fastapi.testclient import TestClient

from app import create_app
from app.settings import Settings


def test_server_info_names_the_decoders_back_end(pocket, monkeypatch):
    with TestClient(create_app(Settings(), pocket)) as client:
        assert client.get("/server_info").json()["device"] == "cpu"
        decoder = replace(pocket.info.components["decoder"], device="gpu", backend="webgpu")
        monkeypatch.setattr(pocket, "info", replace(pocket.info, components={"decoder": decoder}))
        assert client.get("/server_info").json()["device"] == "webgpu"
