"""The engine's settings: `Options` says what to serve, and `EngineConfig` (engine_config.json) says where and how."""

import difflib
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from engine.errors import StartupError

DEFAULT_MODEL = "onnx-community/gemma-4-E2B-it-ONNX"

DeviceType = Literal["cpu", "gpu"]
GpuBackend = Literal["cuda", "webgpu"]
Component = Literal["embed_tokens", "decoder", "drafter", "vision_encoder", "audio_encoder", "embedding", "rerank"]
KernelVariant = Literal["stock", "avx2", "avx-vnni", "avx512-vnni", "neon-dotprod", "portable"]
Precision = Literal["auto", "q4", "q4f16", "quantized", "fp16", "bf16", "fp32", "q2f16", "q8f16"]


def _lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


_Device = Annotated[DeviceType, BeforeValidator(_lowered)]
_Count = Annotated[int, BeforeValidator(_not_boolean)]
_Amount = Annotated[float, BeforeValidator(_not_boolean)]


def _beside_the_file(name: str, info: ValidationInfo) -> str:
    """A folder is relative to the engine_config.json that names it. Anything else is a hub id."""
    folder = Path(info.context or ".", os.path.expanduser(name))  # noqa: PTH111 (It raises for an unknown user.)
    is_folder = name.startswith((".", "~")) or os.path.isdir(folder)  # noqa: PTH112 (It raises for a long name.)
    return os.path.normpath(folder.absolute()) if is_folder else name


_Source = Annotated[str, BeforeValidator(_stripped), Field(min_length=1), AfterValidator(_beside_the_file)]


class ListedModel(BaseModel):
    """A chat model beside the main one. A switch that is left out is as for that one."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    model: _Source
    adapter: _Source | None = None
    precision: Annotated[Precision, BeforeValidator(_lowered)] = "auto"
    vision: bool | None = None
    audio: bool | None = None


class EngineConfig(BaseModel):
    """Every key is optional. docs/configuration.md describes them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    text: _Device | None = None
    embed: _Device | None = None
    image: _Device | None = None
    audio: _Device | None = None
    embedding: _Device | None = None
    rerank: _Device | None = None
    gpu_backend: Annotated[GpuBackend, BeforeValidator(_lowered)] = "cuda"
    precision: dict[Component, Annotated[Precision, BeforeValidator(_lowered)]] = {}

    gpu_mem_gb: _Amount | None = Field(default=None, gt=0, le=1e6)
    cpu_cache_gb: _Amount | None = Field(default=None, gt=0, le=1e6)
    prefix_cache_mb: _Amount = Field(default=1024, ge=0, le=1e9)
    encoder_cache_mb: _Amount = Field(default=256, ge=0, le=1e9)
    media_memory_mb: _Amount = Field(default=1024, gt=0, le=1e9)
    max_context: _Count | None = Field(default=None, ge=16)
    cache_bucket: _Count = Field(default=2048, ge=16)

    max_running: _Count = Field(default=16, ge=1, le=1024)
    max_waiting: _Count = Field(default=128, ge=0, le=65536)
    prefill_chunk_size: _Count | None = Field(default=None, ge=1, le=8192)
    draft_tokens: _Count = Field(default=8, ge=0, le=32)
    stalled_client_seconds: _Amount = Field(default=300, gt=0, le=1e6)
    shutdown_seconds: _Amount = Field(default=20, ge=0, le=3600)

    threads: _Count | None = Field(default=None, ge=1, le=1024)
    int8_activations: bool = True
    kernels: Annotated[Literal["auto", KernelVariant], BeforeValidator(_lowered)] = "auto"
    image_tokens: _Count | None = Field(default=None, ge=1)

    models: dict[str, ListedModel] = {}
    models_memory_gb: _Amount | None = Field(default=None, gt=0, le=1e6)
    idle_unload_seconds: _Amount | None = Field(default=None, ge=0, le=1e9)

    @field_validator("models")
    @classmethod
    def _distinct_names(cls, models: dict[str, ListedModel]) -> dict[str, ListedModel]:
        seen: dict[str, str] = {}
        for name in models:
            if not re.fullmatch(r"\w[\w.:/@+-]{0,127}", name):
                raise ValueError(f"{name!r} cannot be a name. Use up to 128 letters, digits and any of _ - . : / @ +")
            if (other := seen.setdefault(plain_name(name), name)) != name:
                raise ValueError(
                    f"{other!r} and {name!r} are the same name, since case and :latest are ignored. Rename one"
                )
        return models

    def device(self, component: Component) -> DeviceType | None:
        """Where the user put a component; None leaves it to us."""
        return {
            "embed_tokens": self.embed or "cpu",  # A lookup costs next to nothing there, and its tables are large.
            "decoder": self.text,
            "drafter": self.text,
            "vision_encoder": self.image,
            "audio_encoder": self.audio,
            "embedding": self.embedding,
            "rerank": self.rerank,
        }[component]

    def on_cpu(self) -> "EngineConfig":
        """The same, with every component on the CPU."""
        return self.model_copy(update=dict.fromkeys(("text", "embed", "image", "audio", "embedding", "rerank"), "cpu"))

    @classmethod
    def read(cls, path: Path) -> "EngineConfig":
        try:
            # Given bytes, json tells UTF-8 from UTF-16 (PowerShell's default) and skips a byte order mark.
            data = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
            return cls.model_validate(data, context=path.parent)
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        except ValidationError as error:
            raise StartupError(f"{path}: " + " ".join(_complaint(item) for item in error.errors())) from error
        except (ValueError, RecursionError) as error:
            fix = 'It may have no comments or trailing commas. A minimal file is {"text": "cpu"}.'
            raise StartupError(f"{path} is not valid JSON: {error}. {fix}") from error


def plain_name(name: str) -> str:
    """As in Ollama, case means nothing in a model's name, and neither does the tag `latest`."""
    return name.strip().casefold().removesuffix(":latest")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    if len(set(keys)) < len(keys):
        raise ValueError(f"the key {max(keys, key=keys.count)!r} appears twice")
    return dict(pairs)


def _complaint(item: Any) -> str:
    key = ".".join(str(part) for part in item["loc"])
    if not key:
        return 'it must hold a JSON object, such as {"text": "cpu"}.'
    if item["type"] == "extra_forbidden":
        known = ListedModel.model_fields if len(item["loc"]) > 1 else EngineConfig.model_fields
        if close := difflib.get_close_matches(str(item["loc"][-1]).lower(), known, 1, 0.7):
            return f"unknown key {key!r}. Did you mean {close[0]}?"
        return f"unknown key {key!r}. The keys are {', '.join(known)}."
    if item["type"] == "missing":
        return f"{key} is missing. Give a hub id or a folder."
    if item["type"] == "model_type":
        return f'{key} must be an object, such as {{"model": "HuggingFaceTB/SmolLM2-135M-Instruct"}}.'
    if key == "models":
        return f"models: {item['msg'].removeprefix('Value error, ')}."
    return f"{key} is {item['input']!r}: {item['msg']}."


@dataclass(frozen=True)
class Options:
    """Each field but `allow_any_path` matches one of the server's GEMMA_ variables."""

    model: str = DEFAULT_MODEL
    vision: bool = True
    audio: bool = True
    thinking: bool = False
    precision: Precision = "auto"
    decoder: Literal["auto", "tuned", "published"] = "auto"
    require_gpu: bool = False
    cache_dir: Path = field(default_factory=lambda: platformdirs.user_cache_path("gemma-server"))
    media_dir: Path | None = None
    allow_private_urls: bool = False
    hub_token: str | None = field(default=None, repr=False)
    config: EngineConfig = field(default_factory=EngineConfig)
    embedding_model: str | None = None
    rerank_model: str | None = None
    served_name: str | None = None
    adapter: str | None = None
    embedding_truncate: bool = False
    draft_model: str | None = None
    """None takes the model's own drafter, if it has one. "none" takes no drafter."""
    allow_any_path: bool = False
    """Without a `media_dir`, a request may name any file. It is for the user's own requests."""

    def of_listed(self, name: str) -> "Options":
        """For a model of `config.models`. It takes the settings that are not about the main model's own files."""
        listed = self.config.models[name]
        return replace(
            self,
            model=listed.model,
            adapter=listed.adapter,
            precision=listed.precision,
            vision=self.vision if listed.vision is None else listed.vision,
            audio=self.audio if listed.audio is None else listed.audio,
            served_name=name,
            decoder="auto",
            draft_model="none" if (self.draft_model or "").lower() == "none" else None,
            embedding_model=None,
            rerank_model=None,
            config=self.config.model_copy(update={"precision": {}, "models": {}}),
        )
