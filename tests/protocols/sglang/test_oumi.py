"""Oumi's own SGLang client. Opt in by setting OUMI_PYTHON to the Python of an environment that has `oumi`."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.server import serve

NEEDS = "Install oumi in an environment of its own, and set OUMI_PYTHON as docs/development/protocols.md says."
pytestmark = [pytest.mark.hub, pytest.mark.skipif("OUMI_PYTHON" not in os.environ, reason=NEEDS)]


def run_oumi(server, model, **cases):
    script = Path(__file__).with_name("oumi_client.py")
    command = [os.environ["OUMI_PYTHON"], script, f"{server.url}/generate", model, json.dumps(cases)]
    private = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    done = subprocess.run(command, env=os.environ | private, cwd=server.log_path.parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_text_on_smollm(smollm_server, smollm):
    ask = {"text": "What is the capital of France?", "max_new_tokens": 60}
    city = {"type": "string", "maxLength": 20}
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"], "additionalProperties": False}
    answers = run_oumi(
        smollm_server,
        smollm,
        plain=ask,
        cut=ask | {"max_new_tokens": 2},
        stop=ask | {"stop_strings": [" is"]},
        schema=ask | {"guide": {"json": schema}},
        regex=ask | {"guide": {"regex": r"The capital of France is [A-Z][a-z]+\."}},
        choice=ask | {"guide": {"choice": ["Paris", "Lima"]}},
    )
    print(answers)
    assert "Paris" in answers["plain"]["text"]
    assert answers["cut"]["finish_reason"] == "length"
    assert answers["stop"] == {"text": answers["plain"]["text"].partition(" is")[0], "finish_reason": "stop"}
    assert list(json.loads(answers["schema"]["text"])) == ["city"]
    assert re.fullmatch(r"The capital of France is [A-Z][a-z]+\.", answers["regex"]["text"])
    assert answers["choice"]["text"] in ('"Paris"', '"Lima"')


def test_an_image_on_smolvlm(smolvlm, cache_dir, tmp_path):
    sign = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(sign).text((256, 256), "GARDEN", "black", ImageFont.load_default(96), "mm")
    sign.save(tmp_path / "sign.png")
    case = {"text": "What word is written here?", "image": str(tmp_path / "sign.png"), "max_new_tokens": 20}
    with serve({"image_tokens": 64}, GEMMA_MODEL=smolvlm, GEMMA_CACHE_DIR=cache_dir) as server:
        answers = run_oumi(server, smolvlm, sign=case)
    print(answers)
    assert "garden" in answers["sign"]["text"].lower()
