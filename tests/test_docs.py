import re
import shutil

import pytest
from fastapi.testclient import TestClient

from app import create_app
from app.settings import Settings
from engine import DEFAULT_MODEL
from tests.pooling.cases import EMBEDDERS, RECORDED, RERANKER
from tests.support.paths import POCKET, ROOT

STAND_INS = {
    DEFAULT_MODEL: POCKET / "model",
    EMBEDDERS["minilm"]: RECORDED / "bert",
    RERANKER: RECORDED / "bert-rerank",
}


@pytest.mark.slow
def test_the_library_examples_run(clean_folder, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(clean_folder))
    shutil.copy(POCKET / "media" / "red-top.png", "photo.png")
    shutil.copy(POCKET / "media" / "low-high.wav", "meeting.wav")
    page = (ROOT / "docs" / "library.md").read_text(encoding="utf-8")
    printed = []
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        assert DEFAULT_MODEL in example
        for name, folder in STAND_INS.items():
            example = example.replace(name, folder.as_posix())
        exec(example, {})
        printed.append(capsys.readouterr().out)
    assert re.fullmatch(r"((Knead the dough|The ferry leaves at seven)\.\s){2}", printed.pop(3))
    assert printed == [
        "The sum is 7.\n",
        "red\nこんにちは 🙂",
        "['The sum is 4.', 'The sum is 5.', 'The sum is 6.']\n",
        "0 s: low high\n",
    ]


def test_the_deployment_page_lists_exactly_the_metrics_that_there_are(pocket):
    with TestClient(create_app(Settings(), pocket)) as client:
        served = re.findall(r"^# TYPE gemma_(\w+)(?<!_created) ", client.get("/metrics").text, re.MULTILINE)
    table = (ROOT / "docs" / "deployment.md").read_text(encoding="utf-8").partition("## Metrics")[2]
    names = "".join(row.split("|")[1] for row in table.splitlines() if row.startswith("|"))
    listed = re.findall(r"`(\w+)[`{]", names)
    listed += [f"model_{name}" for name in listed[listed.index("requests_running") : listed.index("cache_bytes") + 1]]
    assert sorted(listed) == sorted(served)
