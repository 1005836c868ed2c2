"""Tells whoever names a model as Ollama does, such as gemma4:e2b, what to write instead."""

import re

from engine.config import DEFAULT_MODEL
from engine.errors import StartupError

_HUB_IDS = {
    "gemma4:latest": DEFAULT_MODEL,
    "gemma4:e2b": DEFAULT_MODEL,
    "gemma4:e4b": "google/gemma-4-E4B-it",
    "gemma3:latest": "google/gemma-3-4b-it",
    **{f"gemma3:{size}": f"google/gemma-3-{size}-it" for size in ("270m", "1b", "4b", "12b", "27b")},
}
SUPPORTED_MODELS = "docs/models.md lists the models that this server runs."


def looks_like_ollamas(name: str) -> str:
    advice = "Use a folder, or a hub id such as owner/name."
    return f"{name} looks like Ollama's name for a model. {advice} {SUPPORTED_MODELS}"


def refuse_ollama_name(name: str) -> None:
    model, _, tag = name.lower().partition(":")
    size = tag.partition("-")[0] or "latest"  # The rest names a quantization.
    if hub_id := _HUB_IDS.get(f"{model}:{size}"):
        raise StartupError(f"{name} is Ollama's name for a model. Use its hub id: {hub_id}\n{SUPPORTED_MODELS}")
    if re.fullmatch(r"\w[\w.-]+(/[\w.-]+){0,2}:[\w.-]+", name):
        raise StartupError(looks_like_ollamas(name))
