import atexit
import os
import shutil
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
POCKET = ROOT / "tests" / "fixtures" / "pocket"
POCKET_DRAFTER = POCKET / "drafter"
MEDIA_FILES = ROOT / "tests" / "fixtures" / "media"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

if "TESTS_CACHE_DIR" not in os.environ:  # xdist's workers inherit it.
    os.environ["TESTS_CACHE_DIR"] = tempfile.mkdtemp(prefix="gemma-tests-")
    atexit.register(shutil.rmtree, os.environ["TESTS_CACHE_DIR"], ignore_errors=True)
CACHE = Path(os.environ["TESTS_CACHE_DIR"])
"""One cache folder for a whole run, so that a model is converted and checked once."""
