"""Keeps the tuned decoder's cache inputs bound from one step to the next."""

import math

import numpy as np
from numpy.typing import NDArray

from engine.kv_cache.buffers import Buffers
from engine.layers.attention import TILE
from engine.runtime.session import Session

_WORTH_TILING = 2 * TILE


class CacheBinding:
    """For some neighboring rows of one set of buffers, which the caller keeps alive."""

    def __init__(self, session: Session, buffers: Buffers, rows: range) -> None:
        self.rows, self.binding = rows, session.binding()
        self._capacity = buffers.capacity.full
        self._views = list(buffers.views(rows.start, len(rows)))
        self._tileable = [index for index in range(len(self._views)) if f"tiles.{index}" in session.inputs]
        self._tiled = False
        for index, (address, shape) in enumerate(self._views):
            self._bind(index, address, shape)
        for name, port in session.inputs.items():
            if name.startswith("empty."):
                self.binding.input_at(name, address, (len(rows), 0, int(port.shape[2] or 0)))
        for index in self._tileable:
            self._bind_tiles(index, 0)

    def arrange(self, length: int, new: int) -> NDArray[np.float32] | None:
        """Bind for a step of `new` positions, ending at `length` in the first row. If it is tiled, give its mask."""
        tiles = math.ceil(length / TILE)
        tiled = bool(self._tileable) and len(self.rows) == new == 1 and _WORTH_TILING < tiles * TILE <= self._capacity
        for index in self._tileable if tiled or self._tiled else ():
            address, shape = self._views[index]
            if tiled:
                self._bind(index, address + (length - 1) * shape[3] * np.float32().itemsize, (1, 1, 1, shape[3]))
                self._bind_tiles(index, tiles)
            else:
                self._bind(index, address, shape)
        self._tiled = tiled
        if not tiled:
            return None
        mask = np.zeros(tiles * TILE, np.float32)
        mask[length:] = -np.inf
        return mask

    def _bind(self, index: int, address: int, shape: tuple[int, ...]) -> None:
        self.binding.input_at(f"past.{index}", address, shape)
        self.binding.output_at(f"present.{index}", address, shape)

    def _bind_tiles(self, index: int, tiles: int) -> None:
        address, shape = self._views[index]
        self.binding.input_at(f"tiles.{index}", address, (tiles, 1, TILE, shape[3]))
