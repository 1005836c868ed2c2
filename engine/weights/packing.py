"""MatMulNBits' operands to the tiles that our kernels read. engine/kernels/kernels.h has the layout."""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from engine.weights.matrix import Derived, Matrix, Operands, Quantized, row_ranges
from engine.weights.quantize import BLOCK

TILE = 16
_TOP_EXPONENT = 15  # That of the largest float16.


def packed(matrix: Matrix) -> Derived | None:
    """uint8 [tiles, bytes]. None for a matrix that our kernels do not take."""
    if (
        not isinstance(matrix, Quantized)
        or not (read := matrix.read)
        or matrix.bits not in (4, 7, 8)
        or matrix.block % BLOCK
    ):
        return None
    bits, blocks, shared = 4 if matrix.bits == 4 else 8, math.ceil(matrix.inputs / BLOCK), matrix.block // BLOCK
    shape = math.ceil(matrix.outputs / TILE), 4 * TILE + blocks * TILE * ((BLOCK + 1) * bits + 16) // 8
    ranges = list(row_ranges(matrix.outputs, matrix.inputs, TILE))
    key = f"{matrix.key}:tiles{matrix.bits}"
    return Derived(key, shape, ir.DataType.UINT8, lambda: (_pack(read(r), bits, blocks, shared) for r in ranges))


def _pack(operands: Operands, bits: int, blocks: int, shared: int) -> NDArray[np.uint8]:
    """`shared` of our blocks have one scale in the source."""
    codes, scales, zeros = operands
    tiles = math.ceil(len(codes) / TILE)

    def tiled(rows: NDArray[Any]) -> NDArray[Any]:
        """[outputs, blocks, ...] to [tiles, blocks, ..., TILE]"""
        whole = np.pad(rows, [(0, -len(rows) % TILE), *[(0, 0)] * (rows.ndim - 1)]) if len(rows) % TILE else rows
        return np.ascontiguousarray(np.moveaxis(whole.reshape(tiles, TILE, *rows.shape[1:]), 1, -1))

    if zeros is None:
        zeros = np.full(scales.shape, 2 ** (bits - 1), np.uint8)
    elif bits == 4:
        zeros = np.stack([zeros & 15, zeros >> 4], -1).reshape(len(zeros), -1)
    scales, zeros = (tiled(x.repeat(shared, axis=1)[:, :blocks]) for x in (scales.astype(np.float32), zeros))
    words = codes.reshape(len(codes), -1).view("<u4").reshape(len(codes), -1, bits)[:, :blocks]
    if bits == 4:
        zeros = zeros[..., : TILE // 2] | zeros[..., TILE // 2 :] << np.uint8(4)
        for shift, mask in ((8, 0x0000FF00), (4, 0x00F000F0)):  # Nibbles 01234567 become 04152637.
            swapped = (words ^ words >> shift) & mask
            words = words ^ swapped ^ swapped << shift
    # A power of two lifts each output's scales to the top of float16's range. All that matter then keep 11 bits.
    exponents = np.frexp(np.abs(scales).max(axis=1))[1] - _TOP_EXPONENT
    factors = np.ldexp(np.float32(1), exponents.clip(-126))
    parts = tiled(words), (scales / factors[:, None]).astype(np.float16), zeros
    body = np.concatenate([part.reshape(tiles, blocks, -1).view(np.uint8) for part in parts], axis=2)
    return np.concatenate([factors.view(np.uint8), body.reshape(tiles, -1)], axis=1)
