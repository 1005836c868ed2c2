"""config.json and its like, typed. A field whose type is a Literal lists the values that are implemented."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from engine.errors import StartupError

LayerType = Literal["full_attention", "sliding_attention"]


class Unimplemented(StartupError):
    def __init__(self, key: str, value: object, where: str = "config.json") -> None:
        self.option = f"{key} = {value!r} in {where} is not implemented"
        super().__init__(f"{self.option}. Choose another model.")


class Config(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given

    @classmethod
    def read(cls, content: Mapping[str, Any], where: str = "config.json") -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            if fault["type"] in ("literal_error", "none_required"):
                raise Unimplemented(key, fault["input"], where) from error
            raise StartupError(f"Cannot use {key} in {where}: {fault['msg']}. Download the model again.") from error


class TextConfig(Config):
    """What the engine needs to know of any text model."""

    vocab_size: int
    max_position_embeddings: int
    sliding_window: int | None = None
    eos_token_id: int | list[int] | None = None


class ImageProcessorConfig(Config):
    do_resize: Literal[True] = True
    do_pan_and_scan: Literal[False] = False
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | list[float] = 0.5
    image_std: float | list[float] = 0.5
    resample: int | None = None
    do_image_splitting: bool = True
    size: dict[str, int] = {}
    max_image_size: dict[str, int] = {}
