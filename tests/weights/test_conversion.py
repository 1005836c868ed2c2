"""Converted weights are made once, piece by piece, and made again whenever they cannot be trusted."""

import errno
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from engine import Options, StartupError
from engine.layers.model import ModelBuilder
from engine.models.registry import open_family
from engine.runtime.devices.base import Target
from engine.runtime.devices.cpu import CPU
from engine.runtime.devices.cuda import CUDA
from engine.runtime.session import Session
from engine.weights import matrix, store
from engine.weights.checkpoint import Checkpoint
from engine.weights.converted import Converted
from engine.weights.quantize import quantize, quantize_symmetric
from engine.weights.stamps import Contents
from engine.weights.store import Store
from tests.models.cases import RECORDED
from tests.models.driving import gemma4_folder

NAMES = [f"matrix.{index}.weight" for index in range(16)]


def write(path, seed):
    random = np.random.default_rng(seed)
    tensors = {name: random.standard_normal((256, 512), np.float32).astype(ml_dtypes.bfloat16) for name in NAMES}
    save_file(tensors, path)
    return [tensors[name].astype(np.float32).T for name in NAMES]


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "model.safetensors"
    return path, write(path, 0)


def stored(path, precision="fp32", cache_dir=None):
    b = ModelBuilder(Target(CPU, precision), Converted(Checkpoint([path]), precision), "", 0)
    x = b.input("x", b.dtype, [1, 512, 512])
    for name in NAMES:
        b.output(name, b.linear(x, name.removesuffix(".weight")), b.dtype)
    cache_dir = cache_dir or path.parent
    return Store(cache_dir, "decoder", [path], Contents(cache_dir)).graph(b.model)


def convert(path, **more):
    """The weights as a session sees them."""
    outputs = Session("decoder", stored(path, **more)).run_all({"x": np.eye(512)[None]})
    return [outputs[name][0] for name in NAMES]


def test_it_shows_progress_and_happens_once_when_run_twice_at_once(source, capsys):
    path, expected = source
    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(convert, [path, path]):
            np.testing.assert_array_equal(result, expected)
    assert capsys.readouterr().err.count("Converting decoder:   0%") == 1


@pytest.mark.parametrize("failure", [KeyboardInterrupt, SystemExit])
def test_an_interrupted_one_starts_again(source, monkeypatch, failure):
    def read(self, name, real=Checkpoint.read):
        if name == NAMES[3]:
            raise failure
        return real(self, name)

    path, expected = source
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(Checkpoint, "read", read)
        if failure is SystemExit:  # As if killed: nothing is cleaned up.
            patch.setattr(Path, "unlink", lambda *_, **__: None)
        stored(path)
    np.testing.assert_array_equal(convert(path), expected)
    assert not list(path.parent.glob("weights/*.partial"))


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:100], lambda data: data[:99] + b"!" + data[100:]]
)
def test_a_damaged_entry_is_made_again_whatever_its_date(source, damage):
    path, expected = source
    (file,) = {extent.file for extent in stored(path).extents}
    before = file.stat()
    file.write_bytes(damage(file.read_bytes()))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(convert(path), expected)


def test_a_whole_entry_needs_no_lock_and_so_no_writable_disk(source, monkeypatch):
    path, _ = source
    extents = stored(path).extents
    monkeypatch.setattr(store, "FileLock", None)
    assert stored(path).extents == extents


@pytest.mark.parametrize("disk", ["full", "filling", "unwritable"])
def test_without_a_disk_the_weights_stay_in_memory_and_the_cost_is_named(source, monkeypatch, caplog, disk):
    def fails(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    path, expected = source
    if disk == "full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    elif disk == "filling":
        monkeypatch.setattr(Path, "replace", fails)
    np.testing.assert_array_equal(convert(path, cache_dir=path if disk == "unwritable" else None), expected)
    assert "8 MB of private memory. Set Options.cache_dir" in caplog.text
    assert {file.suffix for file in path.parent.glob("weights/*")} <= {".lock"}


def test_a_changed_checkpoint_is_converted_again(source):
    path, _ = source
    convert(path)
    expected = write(path, 1)
    np.testing.assert_array_equal(convert(path), expected)
    assert len(list(path.parent.glob("weights/*.data"))) == 1


@pytest.mark.parametrize("precision", ["fp32", "bf16", "quantized"])
def test_it_holds_a_piece_at_a_time(source, precision, monkeypatch):
    path, expected = source
    monkeypatch.setattr(matrix, "PIECE", 16384)
    monkeypatch.setattr(store, "_HUGE_PAGE", 16384)
    tracemalloc.start()
    try:
        stored(path, precision)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(weight.nbytes for weight in expected) / 8


def test_a_truncated_checkpoint_is_named(source):
    path, _ = source
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(StartupError, match="truncated"):
        Checkpoint([path])


def restored(weights, bits, symmetric=False):
    codes, scales, *zeros = (quantize_symmetric if symmetric else quantize)(weights, bits)
    zeros = zeros[0] if zeros else np.full(scales.shape, 0x88 if bits == 4 else 0x80, np.uint8)
    if bits == 4:
        codes, zeros = (np.stack([x & 15, x >> 4], -1).reshape(*x.shape[:-1], -1) for x in (codes, zeros))
    levels = codes.astype(np.float32) - zeros[:, : scales.shape[1], None]
    return (levels * scales[..., None]).reshape(len(weights), -1)[:, : weights.shape[1]]


def trained_on_a_grid(rows, width):
    """As GGUF's Q4_0 leaves it, but the largest of a block is any number of steps, of either sign."""
    random, shape = np.random.default_rng(0), (rows, width // 32, 1)
    most = random.integers(1, 9, shape)
    levels = random.integers(-most, np.minimum(most, 7) + 1, (*shape[:2], 32))
    steps = random.uniform(0.002, 0.02, shape) * random.choice([-1, 1], shape)
    return (levels * steps).reshape(rows, width).astype(ml_dtypes.bfloat16)


def test_a_grid_is_recovered_to_within_bfloat16s_rounding():
    weights = trained_on_a_grid(40, 512).astype(np.float32)
    np.testing.assert_allclose(restored(weights, 4), weights, rtol=2**-7)
    np.testing.assert_array_equal(restored(weights, 4, symmetric=True), restored(weights, 4))


def test_without_zero_points_8_bits_are_within_half_a_step():
    weights = np.random.default_rng(0).standard_normal((40, 32), np.float32)
    weights[0] = 0
    steps = np.abs(weights).max(axis=1, keepdims=True) / 127
    assert (np.abs(restored(weights, 8, symmetric=True) - weights) <= 0.501 * steps).all()


def test_the_search_beats_rounding_each_block_over_its_range():
    weights = np.random.default_rng(0).standard_normal((300, 500), np.float32)
    weights[0], weights[1, 32:] = 0, 1
    blocks = weights[2:, :480].reshape(-1, 32)
    steps = np.ptp(blocks, axis=1, keepdims=True) / 15
    zeros = np.rint(-blocks.min(axis=1, keepdims=True) / steps)
    plain = ((np.rint(blocks / steps) + zeros).clip(0, 15) - zeros) * steps - blocks
    errors = restored(weights, 4) - weights
    assert (errors[2:, :480] ** 2).mean() < 0.92 * (plain**2).mean()  # No scales and zero points get below 0.89.
    assert not errors[0].any() and np.abs(errors[1, 32:]).max() < 1e-3


def lightly_tuned(weights, rows=slice(None)):
    """A rank-one change of at most a thousandth of a step, which would pass for bfloat16's rounding."""
    random, tuned = np.random.default_rng(1), weights.astype(np.float32)
    change = np.outer(*(random.uniform(-1, 1, size) for size in weights.shape)) * 2e-6
    tuned[rows] += change[rows]
    assert (tuned.astype(weights.dtype) != weights).any()
    return tuned.astype(weights.dtype)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (None, None),
        ("layers.1.self_attn.q_proj", lambda weights: np.random.default_rng(0).random(weights.shape, np.float32)),
        ("layers.1.self_attn.q_proj", lightly_tuned),
        ("layers.1.per_layer_input_gate", lightly_tuned),
        ("embed_tokens", lambda weights: lightly_tuned(weights, slice(92, 93))),
    ],
    ids=["untouched", "off the grid", "LoRA", "LoRA on a gate", "one token"],
)
def test_only_a_checkpoint_that_is_still_on_its_grid_defaults_to_4_bits(tmp_path, name, change):
    folder = gemma4_folder("gemma4-text", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    for key, tensor in tensors.items():
        if tensor.ndim == 2 and "embed_tokens_per_layer" not in key:
            tensors[key] = trained_on_a_grid(len(tensor), 128)[:, : tensor.shape[1]].copy()
    if name:
        tensors[f"model.{name}.weight"] = change(tensors[f"model.{name}.weight"])
    save_file(tensors, folder / "model.safetensors")
    for _ in range(2):  # The second time, the answer comes from the cache folder.
        family = open_family(Options(str(folder), cache_dir=tmp_path))
        assert family.precision("decoder", CPU) == ("quantized" if name else "q4")
        assert family.precision("decoder", CUDA) == ("q8f16" if name else "q4f16")
        assert family.candidates("decoder", CUDA)[0].target.symmetric and family.can_be_symmetric("q4f16") != bool(name)

    adapter = shutil.copytree(RECORDED / "adapter-text-only", tmp_path / "adapter")
    factors = load_file(file := adapter / "adapter_model.safetensors")
    save_file({key: factor / 1000 for key, factor in factors.items()}, file)  # Recovering the grid would erase it.
    assert (
        open_family(Options(str(folder), cache_dir=tmp_path, adapter=str(adapter))).precision("decoder", CPU)
        == "quantized"
    )
