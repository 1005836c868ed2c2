"""The texts whose vectors and scores record.py records."""

from pathlib import Path

RECORDED = Path(__file__).parent / "recorded"

EMBEDDERS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "e5": "intfloat/e5-small-v2"}
EXPORT = "Xenova/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

QUERY = "When does the ferry leave?"
TEXTS = [
    "The ferry leaves the harbor at seven.",
    "Knead the dough for ten minutes, and leave it to rise in a warm place.",
    "Boats to the island sail every morning, unless there is fog.",
    "",
    "def add(a, b):\n    return a + b",
    "Le train pour Genève part à huit heures. 火车八点开。 🙂",
    "Tickets cost four dollars, and children ride for free.",
    "A compiler turns source code into instructions that a processor can run. " * 45,  # Too long for any of them.
]
LONG_QUERY, BESIDE_IT = TEXTS[-1][:800], [QUERY, TEXTS[-1][:400], TEXTS[-1][:1200]]
