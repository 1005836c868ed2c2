"""Getting a model from a folder that is damaged or made of links."""

import os
import shutil

import pytest

from engine import StartupError
from tests.support.loading import answer, copy_of_pocket, load, notes_after_lookup


@pytest.mark.parametrize("damage", ["missing", "empty", "halved"])
@pytest.mark.parametrize(
    "name",
    ["config.json", "tokenizer.json", "onnx/decoder_model_merged_q4.onnx", "onnx/decoder_model_merged_q4.onnx_data"],
)
def test_a_damaged_file_is_named(tmp_path, name, damage):
    file = copy_of_pocket(tmp_path) / name
    content = file.read_bytes()
    file.unlink()
    if damage != "missing":
        file.write_bytes(content[: len(content) // 2 * (damage == "halved")])
    with pytest.raises(StartupError, match=f"(?s){name}.* again") as caught:
        load(tmp_path, tmp_path / "model", precision="q4")
    assert "Delete" not in str(caught.value), "a folder may hold the only copy"


@pytest.mark.parametrize("kernels", ["auto", "stock"])
@pytest.mark.slow
def test_a_folder_of_hard_links_keeps_the_tuned_decoder(tmp_path, kernels):
    linked = shutil.copytree(copy_of_pocket(tmp_path), tmp_path / "linked", copy_function=os.link)
    with load(tmp_path, linked, config={"kernels": kernels}) as engine:
        assert (engine.info.decoder, len(notes_after_lookup(engine)), answer(engine)) == ("tuned", 1, "The sum is 7.")
