from pathlib import Path

ROOT = Path(__file__).parents[2]
POCKET = ROOT / "tests" / "fixtures" / "pocket"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
