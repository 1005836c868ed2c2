"""The model families, by `model_type` in config.json."""

from collections.abc import Mapping

from engine.config import Options
from engine.errors import StartupError
from engine.models.family import Family
from engine.models.files import ModelFiles
from engine.models.gemma3.family import Gemma3, Gemma3Text
from engine.models.gemma4.family import Gemma4
from engine.models.genai.family import CONFIG, Genai
from engine.models.llama.family import Llama
from engine.models.smolvlm.family import SmolVLM

FAMILIES: Mapping[str, type[Family]] = {
    "gemma4": Gemma4,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3Text,
    "idefics3": SmolVLM,
    "llama": Llama,
}


def open_family(options: Options) -> Family:
    files = ModelFiles(options.model, options.hub_token)
    if files.has(CONFIG):
        return Genai(files, files.read_json(CONFIG), options)
    config = files.read_json("config.json")
    if (kind := str(config.get("model_type"))) not in FAMILIES:
        raise StartupError(
            f"{files.name} has the architecture {kind!r}, which is not implemented. "
            f"Set Options.model to a model whose model_type is one of: {', '.join(FAMILIES)}."
        )
    if config.get("quantization_config"):
        raise StartupError(f"{files.name} has a quantization_config, which is not implemented. Use the original model.")
    return FAMILIES[kind](files, config, options)
