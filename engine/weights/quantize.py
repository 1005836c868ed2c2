"""Round a matrix to MatMulNBits' blocks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

BLOCK = 32


def quantize(rows: NDArray[np.float32], bits: int) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.uint8]]:
    """[outputs, inputs] to codes, scales and zero points, each block spanning its own range."""
    top = 2**bits - 1
    blocks = np.pad(rows, ((0, 0), (0, -rows.shape[1] % BLOCK))).reshape(len(rows), -1, BLOCK)
    low, high = blocks.min(axis=2, initial=0), blocks.max(axis=2, initial=0)
    # The scales are rounded first, so that the codes also fit them once they are stored in half precision.
    scales = np.maximum((high - low) / top, 1e-7).astype(np.float16).astype(np.float32)
    zeros = np.clip(np.rint(-low / scales), 0, top)
    codes = np.clip(np.rint(blocks / scales[..., None]) + zeros[..., None], 0, top)
    return _packed(codes, bits), scales, _packed(zeros, bits)


def _packed(numbers: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    codes = numbers.astype(np.uint8)
    if bits == 8:
        return codes
    packed = codes[..., ::2].copy()
    packed[..., : codes.shape[-1] // 2] |= codes[..., 1::2] << 4
    return packed
