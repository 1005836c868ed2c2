"""Converted weights are made once, piece by piece, and made again whenever they cannot be trusted."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from engine import StartupError
from engine.weights import converted
from engine.weights.checkpoint import Checkpoint
from engine.weights.converted import with_converted

NAMES = [f"matrix.{index}" for index in range(16)]


def write(path, seed):
    random = np.random.default_rng(seed)
    tensors = {name: random.standard_normal((256, 512), np.float32).astype(ml_dtypes.bfloat16) for name in NAMES}
    save_file(tensors, path)
    return [tensors[name].astype(np.float32).T for name in NAMES]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "model.safetensors"
    return path, write(path, 0)


def convert(path):
    def build(weights):
        return [weights.matrix(name).tensor.numpy().copy() for name in NAMES]

    def store(weights):
        return [weights.matrix(name) for name in NAMES]

    with_converted(Checkpoint([path]), "decoder", "fp32", path.parent, store)
    return with_converted(Checkpoint([path]), "decoder", "fp32", path.parent, build)


def test_it_shows_progress_and_happens_once_when_run_twice_at_once(source, capsys):
    path, expected = source
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(convert, [path, path]):
            np.testing.assert_array_equal(result, expected)
    assert capsys.readouterr().err.count("Converting decoder: 0") == 1


def test_an_interrupted_one_starts_again(source):
    path, expected = source

    def interrupted(weights):
        weights.matrix(NAMES[3])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        with_converted(Checkpoint([path]), "decoder", "fp32", path.parent, interrupted)
    np.testing.assert_array_equal(convert(path), expected)


@pytest.mark.parametrize("suffix", ["data", "json"])
def test_a_damaged_entry_is_made_again(source, suffix):
    path, expected = source
    convert(path)
    (file,) = path.parent.glob(f"weights/*.{suffix}")
    file.write_bytes(file.read_bytes()[:100])
    np.testing.assert_array_equal(convert(path), expected)


def test_a_changed_checkpoint_is_converted_again(source):
    path, _ = source
    convert(path)
    expected = write(path, 1)
    np.testing.assert_array_equal(convert(path), expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "quantized"])
def test_it_holds_a_piece_at_a_time(source, precision, monkeypatch):
    path, expected = source
    monkeypatch.setattr(converted, "_PIECE", 16384)
    tracemalloc.start()
    try:
        with_converted(Checkpoint([path]), "decoder", precision, path.parent, lambda w: list(map(w.matrix, NAMES)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(matrix.nbytes for matrix in expected) / 8


def test_a_truncated_checkpoint_is_named(source):
    path, _ = source
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(StartupError, match="truncated"):
        Checkpoint([path])
