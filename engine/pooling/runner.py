"""One run of a pooling model: some inputs in, a row for each out."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.arrays import Floats
from engine.errors import StartupError
from engine.layers.attention.backend import BLOCK_SIZE
from engine.pooling.pooler import Pooler
from engine.pooling.tokenizer import Input
from engine.runtime.session import Session

_TEXT_PORTS = {"input_ids", "token_type_ids", "position_ids", "attention_mask"}


class PoolingRunner:
    def __init__(self, session: Session, pooler: Pooler) -> None:
        self.session, self.pooler = session, pooler
        self.pads = "spans" not in session.inputs
        """Whether each input of a run costs as much as the longest."""
        self._no_media: dict[str, NDArray[Any]] = {}
        for name in session.inputs.keys() - _TEXT_PORTS if self.pads else ():
            width = session.inputs[name].shape[-1]
            if not name.endswith("_features") or not isinstance(width, int):
                raise StartupError(f"The {session.name} model's export wants {name}. Choose an encoder's export.")
            self._no_media[name] = np.zeros((0, width), np.float32)

    def run(self, inputs: Sequence[Input]) -> Floats:
        lengths = np.array([len(input) for input in inputs])
        real = np.arange(lengths.max()) < lengths[:, None]
        texts, positions = real.nonzero()
        feed = {
            "input_ids": np.concatenate([input.ids for input in inputs]),
            "token_type_ids": np.concatenate([input.types for input in inputs]),
            "position_ids": positions,
        }
        firsts = lengths.cumsum() - lengths
        if self.pads:
            feed = {name: _padded(values, real) for name, values in feed.items()} | {"attention_mask": real}
        else:
            pages = -(-lengths // BLOCK_SIZE)
            first_pages = pages.cumsum() - pages
            page = [size for size in self.session.inputs["cache"].shape if isinstance(size, int)]
            feed = {name: values[None] for name, values in feed.items()} | {
                "cache": np.empty((pages.sum(), *page), np.float16),
                "slots": first_pages[texts] * BLOCK_SIZE + positions,
                "spans": np.stack([lengths, 0 * lengths, lengths, firsts], axis=1),
                "table": first_pages[:, None] + np.arange(pages.max()),
                "firsts": firsts,
            }
        feed = {name: values for name, values in feed.items() if name in self.session.inputs} | self._no_media
        output = self.session.run(feed).astype(np.float32, copy=False)
        if not self.pooler.modes:
            return output
        states = np.split(output[real] if self.pads else output[0], firsts[1:])
        return self.pooler.pool(states, [input.prompt for input in inputs])


def _padded(values: NDArray[Any], real: NDArray[np.bool]) -> NDArray[Any]:
    whole = np.zeros(real.shape, np.int64)
    whole[real] = values
    return whole
