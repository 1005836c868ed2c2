"""Rotary position frequencies. The runner turns them into each step's angles, so no graph holds a table."""

from typing import Literal

import numpy as np
from pydantic import AliasChoices, Field

from engine.arrays import Floats
from engine.model_config import Config, Unimplemented


class RopeConfig(Config):
    rope_type: Literal["default", "linear", "llama3", "proportional"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: float | None = None
    partial_rotary_factor: float = 1
    factor: float = 1
    original_max_position_embeddings: int = 8192
    low_freq_factor: float = 1
    high_freq_factor: float = 4

    def frequencies(self, head_size: int, theta: float) -> Floats:
        """Radians per position for each of a head's `head_size / 2` pairs. Older configs state `theta` elsewhere."""
        result = (self.rope_theta or theta) ** -(np.arange(0, head_size, 2) / head_size)
        if self.rope_type == "proportional":
            result[int(self.partial_rotary_factor * head_size // 2) :] = 0
        elif self.partial_rotary_factor != 1:
            raise Unimplemented("partial_rotary_factor", self.partial_rotary_factor)
        if self.rope_type == "llama3":
            # Slow pairs are stretched by `factor`, fast ones are kept, and those between are blended.
            turns = self.original_max_position_embeddings * result / (2 * np.pi)
            kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
            result *= kept + (1 - kept) / self.factor
        elif self.rope_type != "default":
            result /= self.factor
        return np.asarray(result, np.float32)
