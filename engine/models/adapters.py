"""Finds a PEFT adapter's files, and the model that it belongs to."""

from dataclasses import dataclass

from engine.config import Options
from engine.errors import StartupError
from engine.model_config import Unimplemented
from engine.models.files import ADAPTER_CONFIG, ModelFiles
from engine.weights.checkpoint import Checkpoint
from engine.weights.lora import LoraConfig

_WEIGHTS = "adapter_model.safetensors"


@dataclass(frozen=True)
class Adapter:
    files: ModelFiles
    config: LoraConfig
    weights: Checkpoint

    @classmethod
    def open(cls, files: ModelFiles) -> "Adapter":
        try:
            config = LoraConfig.read(files.read_json(ADAPTER_CONFIG), ADAPTER_CONFIG)
        except Unimplemented as error:
            raise StartupError(
                f"{error.option}. Merge the adapter with PEFT, and set Options.model to the saved folder."
            ) from error
        if not files.offers(_WEIGHTS):
            raise StartupError(
                f"{files.name} has no {_WEIGHTS}. A pickle (adapter_model.bin) can run code, so it is never read. "
                "Save the adapter again with a current PEFT, or with safe_serialization=True."
            )
        return cls(files, config, Checkpoint(files.fetch([_WEIGHTS])))


def model_and_adapter(options: Options) -> tuple[ModelFiles, Adapter | None]:
    """An adapter that is named as the model brings its own base."""
    files = ModelFiles(options.model, options.hub_token)
    if not files.has(ADAPTER_CONFIG) or (files.has("config.json") and any(files.folder.glob("model*.safetensors*"))):
        named = options.adapter and ModelFiles(options.adapter, options.hub_token, "Options.adapter")
        return files, Adapter.open(named) if named else None
    adapter = Adapter.open(files)
    mend = "Set Options.model to its unquantized base, and Options.adapter to the adapter."
    if options.adapter or not (base := adapter.config.base_model_name_or_path):
        raise StartupError(f"Options.model names an adapter, {options.model}. {mend}")
    try:
        files = ModelFiles(base, options.hub_token, f"base_model_name_or_path in {ADAPTER_CONFIG}")
    except StartupError as error:
        raise StartupError(f"{error} {mend}") from error
    if files.read_json("config.json").get("quantization_config"):
        raise StartupError(f"{options.model} was trained on {base}, which is quantized already. {mend}")
    return files, adapter
