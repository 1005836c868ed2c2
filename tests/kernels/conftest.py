"""Every variant, in every way that this machine can run it."""

import contextlib
import math
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np
import onnx_ir as ir
import pytest

import hatch_build
from engine import kernels
from engine.layers.builder import Builder
from engine.layers.chain import attribute_bytes
from engine.runtime.session import Session
from tests.support.paths import CACHE
from tests.support.skips import need, on_x86_linux

HERE = Path(__file__).parent
SOURCES = [HERE / "driver.c", *(path for path in hatch_build.SOURCES.glob("*.c") if path.stem not in ("ort", "pool"))]
X86 = ["portable", "avx2", "avx-vnni", "avx512-vnni"]
WAYS = [f"native {name}" for name in (*X86, "neon-dotprod")] + [f"sanitized {name}" for name in X86]
WAYS += ["threaded avx2", "qemu neon-dotprod"]
VNNI = ["avx_vnni", "avx512_vnni"]


def empty_results(operator, inputs, attributes):
    rows = inputs[0].shape[:-1]
    if operator == "Shortlist":
        return [np.empty((*rows, attributes["size"]), dtype) for dtype in (np.float32, np.int32)]
    if operator in ("Linear", "Mlp"):
        widths = attributes["widths"][2:] if operator == "Mlp" else attributes["widths"]
        return [np.empty((*rows, width), np.float32) for width in widths]
    if operator == "Lookup":
        width, size = inputs[2].shape[1] * 32, attributes.get("size")
        return [np.empty((*inputs[0].shape, *((width // size, size) if size else (width,))), np.float32)]
    if operator == "Select":
        count = len(inputs[1]) if len(inputs) > 1 else inputs[0].shape[1]
        return [np.empty((1, count, attributes.get("size") or math.prod(inputs[0].shape[2:])), np.float32)]
    return [np.empty_like(inputs[0])]


class Native:
    """Through ONNX Runtime. Calling it gives an operator's results. An input that it writes to is changed in place."""

    def __init__(self, variant):
        self.variant = variant

    def __call__(self, operator, *inputs, **attributes):
        b = Builder(kernels=kernels.Kernels(kernels.installed()[0], self.variant, ""))
        feed = {f"x{n}": x for n, x in enumerate(inputs) if x is not None}
        ports = {name: b.input(name, ir.DataType.from_numpy(x.dtype), x.shape) for name, x in feed.items()}
        results = empty_results(operator, inputs, attributes)
        operands = (ports.get(f"x{n}") for n in range(len(inputs)))
        for n, value in enumerate(b.kernel(operator, *operands, outputs=len(results), **attributes)):
            b.output(f"y{n}", value, ir.DataType.from_numpy(results[n].dtype))
        graph = replace(b.finish(), kernels=b.kernels)
        return list(Session(operator, graph, threads=2).run_all(feed).values())


class Driven:
    """The same through driver.c."""

    def __init__(self, command, variant):
        self.command, self.variant = command, variant

    def __call__(self, operator, *inputs, **attributes):
        data = attribute_bytes(attributes)
        for x in [*inputs, *[None] * 12][:12]:
            data += (
                struct.pack("q", -1) if x is None else np.array([x.ndim, *x.shape], np.int64).tobytes() + x.tobytes()
            )
        done = subprocess.run([*self.command, operator, self.variant], input=data, capture_output=True)
        if done.returncode or done.stderr:
            raise RuntimeError(done.stderr.decode())
        results, at = empty_results(operator, inputs, attributes), 0
        for x in (*results, *(x for x in inputs if x is not None and x.dtype != np.uint8)):
            x[...] = np.frombuffer(done.stdout, x.dtype, x.size, at).reshape(x.shape)
            at += x.nbytes
        return results


@contextlib.contextmanager
def _all_cores():
    """A worker has cores of its own, but the others are waiting for this."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def built_once(name, build):
    """The driver that `build` leaves in its folder. All workers of a run share it."""
    folder = CACHE / "drivers" / name
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "lock"):
        if not (folder / "driver").exists():
            with _all_cores():
                build(folder)
    return folder / "driver"


def built_with_gcc(name, sources, flags, extras):
    on_x86_linux()
    need(shutil.which("gcc") and Path("/usr/include/simde").is_dir(), "gcc and libsimde-dev")
    if "avx2" not in kernels.installed()[1]:
        pytest.skip("They need a CPU that runs the avx2 kernels.")
    gcc = ["gcc", "-O1", "-fexpensive-optimizations", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", *flags]
    gcc += [f"-I{hatch_build.SOURCES}", "-DUNROLLED="]  # Unrolled loops take several times as long to instrument.
    # gcc fuses across statements, which the library's compiler does not. That would change how heads are rounded.
    extras |= {"encoder_attention": ["-ffp-contract=off"]}

    def build(folder):
        jobs = [subprocess.Popen([*gcc, *extras.get(each.stem, ()), "-c", each], cwd=folder) for each in sources]
        assert not any([job.wait() for job in jobs])  # noqa: C419  Wait for all of them.
        subprocess.run([*gcc, *folder.glob("*.o"), "-lm", "-o", folder / "driver"], check=True)

    return built_once(name, build)


@pytest.fixture(scope="session")
def sanitized():
    """Under the address and undefined-behavior sanitizers, with SIMDe in place of the VNNI instructions."""
    flags = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    flags += ["--param=asan-instrumentation-with-call-threshold=0"]  # Checks that are calls compile twice as fast.
    extras = {"driver": ["-DEMULATED"]} | dict.fromkeys(VNNI, ("-include", HERE / "emulated.h"))
    return [built_with_gcc("sanitized", SOURCES, flags, extras)]


@pytest.fixture(scope="session")
def threaded():
    """On several threads, under ThreadSanitizer. The VNNI variants, which share avx2's code, are left out."""
    sources = [source for source in SOURCES if source.stem not in VNNI]
    driver = built_with_gcc("threaded", sources, ["-fsanitize=thread"], {"variants": [f"-D{n}=avx2" for n in VNNI]})
    return ["env", "TSAN_OPTIONS=atexit_sleep_ms=0", driver]


@pytest.fixture(scope="session")
def qemu():
    """The driver for AArch64, compiled as the library is."""
    on_x86_linux()
    root = Path("/usr/aarch64-linux-gnu")
    need(shutil.which("qemu-aarch64") and root.is_dir(), "qemu-user and libc6-arm64-cross")
    zig = [sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-linux-gnu.2.17", *hatch_build.FLAGS, "-Werror"]
    zig += ["-s", f"-I{hatch_build.SOURCES}", *SOURCES, "-o", "driver"]
    return ["qemu-aarch64", "-L", root, built_once("arm", lambda folder: subprocess.run(zig, cwd=folder, check=True))]


@pytest.fixture(params=[way if way.startswith("native") else pytest.param(way, marks=pytest.mark.slow) for way in WAYS])
def run(request):
    way, variant = request.param.split()
    if way != "native":
        return Driven(request.getfixturevalue(way), variant)
    if variant not in kernels.installed()[1]:
        pytest.skip(f"They need a CPU that runs the {variant} kernels.")
    return Native(variant)


@pytest.fixture
def portable():
    return Native("portable")
