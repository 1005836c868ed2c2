"""The fastest that some threads can read memory.

A core that follows one stream of addresses leaves bandwidth unused, and the best number of streams differs from CPU to
CPU. So several loops are tried. Each is native code that releases the GIL.
"""

import ctypes
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

Lines = NDArray[np.int64]
"""[cache lines, 8]"""

_LINE_BYTES = 64
_STREAMS = (2, 3, 4, 6, 8)
_LINES_STEP = 24  # Each number of streams divides it.
_TRIES = 3


class Memory:
    def __init__(self, size: int, threads: int) -> None:
        """`size` bytes in all. NumPy asks for huge pages, and writing to them makes them real."""
        lines = max(1, size // (threads * _LINE_BYTES * _LINES_STEP)) * _LINES_STEP
        self._shares = [np.ones((lines, _LINE_BYTES // 8), np.int64) for _ in range(threads)]

    def bandwidth(self) -> float:
        """Bytes a second in the fastest sweep."""
        loops: list[Callable[[Lines], None]] = [_one_stream, _compare_halves]
        loops += [partial(_touch_lines, streams=streams) for streams in _STREAMS]
        seconds = []
        with ThreadPoolExecutor(len(self._shares)) as pool:
            for loop in loops * _TRIES:
                began = time.perf_counter()
                list(pool.map(loop, self._shares))
                seconds.append(time.perf_counter() - began)
        return sum(share.nbytes for share in self._shares) / min(seconds)


def _one_stream(lines: Lines) -> None:
    lines.view(np.int32).max()


def _compare_halves(lines: Lines) -> None:
    """Two streams, in the C library's widest loads. The halves are equal, so it reads them to the end."""
    first, second = np.split(lines, 2)
    library = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None)
    library.memcmp(first.ctypes, second.ctypes, ctypes.c_size_t(first.nbytes))


def _touch_lines(lines: Lines, streams: int) -> None:
    """Reading one word fetches its whole line."""
    np.einsum(",".join("i" * streams) + "->", *np.split(lines[:, 0], streams))
