"""Random weights that every precision can hold exactly.

A tensor depends only on the seed, its shape and its name in transformers (below `model.language_model.`), so the same
seed gives the same model in every file, and a test can rebuild it in any other framework.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

BLOCK = 32
_ROWS_AT_ONCE = 4096

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class Matrix:
    """weight[row, column] = (code - zero) * scale, with one zero and one scale for each block of a row."""

    codes: Bytes
    """[rows, blocks, BLOCK / 2]: two 4-bit codes a byte, the even column in the low half."""
    zeros: Bytes
    """[rows, blocks], one a byte."""
    scales: NDArray[np.float32]
    """[rows, blocks]"""

    @classmethod
    def stack(cls, parts: Sequence["Matrix"]) -> "Matrix":
        return cls(
            np.concatenate([part.codes for part in parts]),
            np.concatenate([part.zeros for part in parts]),
            np.concatenate([part.scales for part in parts]),
        )

    def quantized(self, bits: int) -> tuple[NDArray[Any], ...]:
        """Codes, scales and zero points as MatMulNBits takes them."""
        if bits == 8:
            return _split(self.codes) << 4, self.scales / 16, self.zeros << 4
        zeros = np.pad(self.zeros, ((0, 0), (0, self.zeros.shape[1] % 2)))
        return self.codes, self.scales, zeros[:, ::2] + (zeros[:, 1::2] << 4)

    def dense(self, dtype: DTypeLike = np.float32) -> NDArray[Any]:
        """[rows, columns]"""
        values = np.empty((*self.scales.shape, BLOCK), dtype)
        for start in range(0, len(values), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            steps = _split(self.codes[rows]).astype(np.float32) - self.zeros[rows, :, None]
            values[rows] = steps * self.scales[rows, :, None]
        return values.reshape(len(values), -1)


def _split(codes: Bytes) -> Bytes:
    apart = np.repeat(codes, 2, axis=-1)
    apart[..., ::2] &= 15
    apart[..., 1::2] >>= 4
    return apart


@dataclass(frozen=True)
class RandomWeights:
    seed: int = 0

    def matrix(self, name: str, rows: int, columns: int) -> Matrix:
        """It keeps a vector's size about as it is."""
        if columns % BLOCK:
            raise ValueError(f"{name} has {columns} columns, which is not a multiple of {BLOCK}.")
        random, blocks = self._random(name), (rows, columns // BLOCK)
        codes = random.integers(0, 2**64, (*blocks, BLOCK // 16), np.uint64).view(np.uint8)
        # code - zero has 4 bits and a scale has 6, so float16 holds their product exactly.
        unit = np.float32(2.0 ** np.round(np.log2(0.21 / columns**0.5 / 48)))
        scales = random.integers(32, 64, blocks, np.uint8) * unit
        return Matrix(codes, random.integers(7, 9, blocks, np.uint8), scales)

    def vector(self, name: str, size: int) -> NDArray[np.float32]:
        """A norm's gain or a layer's scalar: far enough from 1, and from each other, that a mix-up shows."""
        values = self._random(name).uniform(0.6, 1.3, size)
        if "self_attn" in name:
            # Gemma 4 does not scale its scores. Larger gains would make attention so sharp that rounding flips it.
            values *= size**-0.25
        return values.astype(np.float16).astype(np.float32)

    def _random(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])
