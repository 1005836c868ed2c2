"""Rotary position frequencies. The runner turns them into each step's angles, so no graph holds a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.errors import StartupError


def frequencies(parameters: Mapping[str, Any], head_size: int) -> NDArray[np.float32]:
    """Radians per position for each of a head's `head_size / 2` pairs, from config.json's rope parameters."""
    kind = parameters.get("rope_type", parameters.get("type", "default"))
    part = parameters.get("partial_rotary_factor", 1.0)
    result = float(parameters["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if kind == "proportional":
        result[int(part * head_size // 2) :] = 0
        result /= parameters.get("factor", 1.0)
    elif part != 1:
        raise StartupError(f"partial_rotary_factor with rope_type {kind!r} is not implemented. Choose another model.")
    elif kind == "linear":
        result /= parameters["factor"]
    elif kind == "llama3":
        # Slow pairs are stretched by `factor`, fast ones are kept, and those between are blended.
        turns = parameters["original_max_position_embeddings"] * result / (2 * np.pi)
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        result *= kept + (1 - kept) / parameters["factor"]
    elif kind != "default":
        raise StartupError(f"rope_type {kind!r} is not implemented. Choose another model.")
    return np.asarray(result, np.float32)
