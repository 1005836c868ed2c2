"""Names for the NumPy types that pass between the engine's parts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Feed = dict[str, NDArray[Any]]
"""A graph's inputs, by name."""
