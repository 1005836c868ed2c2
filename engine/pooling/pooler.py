"""From the states of a text's tokens to one vector."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from engine.arrays import Floats

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Each takes [tokens, width], and the position of the first of them.
_MODES: Mapping[Mode, Callable[[Floats, int], Floats]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states, first: np.average(states, 0, np.arange(len(states), dtype=np.float32) + first + 1),
    "lasttoken": lambda states, _: states[-1],
}


class Projection(NamedTuple):
    weight: Floats
    """[outputs, inputs]"""
    bias: Floats
    tanh: bool


@dataclass(frozen=True)
class Pooler:
    modes: tuple[Mode, ...] = ()
    """Their results are joined end to end. None, for a graph that pools by itself."""
    include_prompt: bool = True
    layers: tuple[Projection, ...] = ()
    normalize: bool = True
    """Whether the model's vectors have unit length. It is left to the caller, who may shorten them first."""

    def pool(self, states: Sequence[Floats], prompts: Sequence[int]) -> Floats:
        """Each text's [tokens, width], and how many of those tokens are its prompt, to [texts, dimensions]."""
        firsts = [0 if self.include_prompt else prompt for prompt in prompts]
        x: Floats = np.array(
            [
                np.concatenate([_MODES[mode](text[first:], first) for mode in self.modes])
                for text, first in zip(states, firsts, strict=True)
            ]
        )
        for layer in self.layers:
            x = np.einsum("ti,oi->to", x, layer.weight) + layer.bias  # `@` would wake BLAS's threads, which then spin.
            x = np.tanh(x) if layer.tanh else x
        return x


def normalized(vectors: Floats) -> Floats:
    unit: Floats = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return unit
