"""Round a matrix to MatMulNBits' blocks."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Floats
from engine.runtime import host

BLOCK = 32

_AT_ONCE = 4096  # Blocks, which then stay in a core's own cache.
_LEAST_SCALE = 1e-7
_STEPS = 14.1, 14.55, 15, 15.45, 15.9, 16.35
"""How many steps a block's range may span at 4 bits. Past 15 its extremes are clipped, to the gain of the rest.
On normal weights these six come within 1.5% of the error that a hundred reach."""
_ON_GRID = 2**-7
"""How far from its grid a weight may lie, as a share of the block's largest: bfloat16's rounding, twice."""
_LEAST_GAP = 1 / 8 - 2 * _ON_GRID
"""Between two levels of a grid, as a share of the block's largest weight."""


def quantize(rows: Floats, bits: int) -> tuple[NDArray[np.uint8], Floats, NDArray[np.uint8]]:
    """[outputs, inputs] to codes, scales and zero points. 7 bits are stored as 8."""
    codes, scales, zeros = _in_parts(rows, partial(_round, bits=bits, grid=bits == 4 and on_grid(rows[:16])))
    shape = len(rows), -1
    return _packed(codes.reshape(*shape, BLOCK), bits), scales.reshape(shape), _packed(zeros.reshape(shape), bits)


def quantize_symmetric(rows: Floats, bits: int) -> tuple[NDArray[np.uint8], Floats]:
    """Codes and scales for a zero point in the middle. It is for 8 bits, or for 4 if the rows lie on a grid."""
    codes, scales = _in_parts(rows, _round_to_signed_grid if bits == 4 else _round_to_signed_byte)
    return _packed(codes.reshape(len(rows), -1, BLOCK), bits), scales.reshape(len(rows), -1)


def on_grid(rows: Floats) -> bool:
    """Whether each block is one step times integers from -8 to 7, as quantization-aware training leaves it."""
    x = np.ascontiguousarray(_blocks(rows).T)
    scales, zeros = _best(x, _grids(x))
    return bool(x.any() and (np.abs(_levels(x, scales, zeros, 15) * scales - x) <= _ON_GRID * np.abs(x).max(0)).all())


def exactly_on_grid(rows: Floats) -> bool:
    """Whether any two of a block's weights, and zero, are either equal or about a step apart.

    Rounding to bfloat16 treats equal weights alike. A fine-tune parts them, even if it stays as near to the grid.
    """
    ordered = np.sort(_blocks(rows), axis=1)
    least_gap = _LEAST_GAP * np.maximum(-ordered[:, :1], ordered[:, -1:])
    return not any(((gaps > 0) & (gaps < least_gap)).any() for gaps in (np.diff(ordered, axis=1), np.abs(ordered)))


def _blocks(rows: Floats) -> Floats:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(-1, BLOCK)


def _in_parts(rows: Floats, round_blocks: Callable[[Floats], tuple[NDArray[Any], ...]]) -> list[NDArray[Any]]:
    blocks = _blocks(rows)
    parts = np.array_split(blocks, -(-len(blocks) // _AT_ONCE))
    with ThreadPoolExecutor(min(host.cores(), len(parts))) as pool:
        return [np.concatenate(each) for each in zip(*pool.map(round_blocks, parts), strict=True)]


def _round_to_signed_grid(blocks: Floats) -> tuple[NDArray[np.uint8], Floats]:
    """The same values as with zero points: where that is 7, a negative scale mirrors the codes."""
    codes, scales, zeros = _round(blocks, 4, grid=True)
    mirrored = zeros == 7
    return np.where(mirrored[:, None], 15 - codes, codes), np.where(mirrored, -scales, scales)


def _round_to_signed_byte(blocks: Floats) -> tuple[NDArray[np.uint8], Floats]:
    scales = np.maximum(np.abs(blocks).max(axis=1) / 127, _LEAST_SCALE).astype(np.float16).astype(np.float32)
    return (np.rint(blocks / scales[:, None]).clip(-128, 127) + 128).astype(np.uint8), scales


def _round(blocks: Floats, bits: int, grid: bool) -> tuple[NDArray[np.uint8], Floats, NDArray[np.uint8]]:
    x = np.ascontiguousarray(blocks.T)  # [BLOCK, blocks], so that reductions run across vectors.
    top = 2**bits - 1
    if bits > 4:
        scales, zeros = next(_spans(x, [top], top))
    else:
        scales, zeros = _best(x, _grids(x) if grid else _spans(x, _STEPS, top))
    # The scales are rounded first, so that the codes also fit them once they are stored in half precision.
    scales = scales.astype(np.float16).astype(np.float32)
    return (_levels(x, scales, zeros, top) + zeros).T.astype(np.uint8, order="C"), scales, zeros.astype(np.uint8)


def _spans(x: Floats, steps: Iterable[float], top: int) -> Iterator[tuple[Floats, Floats]]:
    """Scales and zero points that center each block's range, zero included."""
    low, high = x.min(axis=0, initial=0), x.max(axis=0, initial=0)
    for count in steps:
        scales = np.maximum((high - low) / count, _LEAST_SCALE)
        yield scales, np.rint(top / 2 - (low + high) / 2 / scales).clip(0, top)


def _grids(x: Floats) -> Iterator[tuple[Floats, Floats]]:
    """A block's largest weight is 1 to 8 steps. The step may be negative, which puts the 8 on the positive side."""
    low, high = x.min(axis=0), x.max(axis=0)
    zeros = np.where(high > -low, np.float32(7), np.float32(8))
    return ((np.maximum(np.maximum(high, -low) / count, _LEAST_SCALE), zeros) for count in range(8, 0, -1))


def _best(x: Floats, trials: Iterable[tuple[Floats, Floats]]) -> tuple[Floats, Floats]:
    """For each block, the 4-bit trial of least error, once its scale is refined by least squares."""
    best = np.full((3, x.shape[1]), np.inf, np.float32)
    for scales, zeros in trials:
        levels = _levels(x, scales, zeros, 15)
        refined = np.einsum("ij,ij->j", x, levels) / np.maximum(np.einsum("ij,ij->j", levels, levels), 1)
        levels *= refined
        levels -= x
        errors = np.einsum("ij,ij->j", levels, levels)
        np.copyto(best, (errors, np.maximum(refined, _LEAST_SCALE), zeros), where=errors < best[0])
    return best[1], best[2]


def _levels(x: Floats, scales: Floats, zeros: Floats, top: int) -> Floats:
    levels: Floats = x / scales
    np.rint(levels, out=levels)
    np.maximum(levels, -zeros, out=levels)
    return np.minimum(levels, top - zeros, out=levels)


def _packed(codes: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    if bits > 4:
        return codes
    packed = codes[..., ::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed
