"""Random-weight models in the published Gemma 4 layout. Their answers are noise; their time and memory are real.

Nothing here imports the engine, because the engine's graph builder is tested against these files.
"""

from benchmarks.standin.folder import write_model
from benchmarks.standin.shape import e2b_config

__all__ = ["e2b_config", "write_model"]
