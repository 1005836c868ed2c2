"""What the request and response models of every protocol are built from."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, model_validator
from pydantic_core import from_json

from app.protocols.common.foreign_fields import nested, refuse_unread, respelled
from engine import Guide, InvalidRequest, Message, Modality, Token, TooLarge, ToolCall

MAX_ITEMS = 16_384
MAX_OBJECTS = 65_536
MAX_QUOTED_VALUES = 262_144
MAX_TOKEN_IDS = 1 << 20
LOWEST_LOGPROB = -9999.0  # OpenAI's value for minus infinity, which JSON cannot spell.
EPOCH = "1970-01-01T00:00:00Z"  # For dates that clients require and that we do not know.
ANY_OBJECT: Mapping[str, Any] = {"type": "object"}
MODALITIES: tuple[Modality, ...] = get_args(Modality)

T = TypeVar("T")


@dataclass
class Allowance:
    """What one body may still cost. Parsing holds the GIL, and every object slows the garbage collector."""

    objects: int = MAX_OBJECTS
    quoted_values: int = MAX_QUOTED_VALUES
    """In JSON that arrives inside strings, where the guard on the body's shape cannot see it."""

    def spend(self, objects: int = 0, quoted_values: int = 0) -> None:
        self.objects -= objects
        self.quoted_values -= quoted_values
        if self.objects < 0:
            raise TooLarge(f"The request holds over {MAX_OBJECTS:,} messages, parts and tools. Send fewer.")
        if self.quoted_values < 0:
            raise TooLarge(f"Tool arguments and schemas hold over {MAX_QUOTED_VALUES:,} values in all. Send less.")


def parse_json(text: str | bytes) -> Any:
    """Unlike the json module, this refuses NaN, lone surrogates and deep nesting, all with a ValueError."""
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        halved = "surrogate" in str(error) or "hex escape" in str(error)
        hint = " (half of a surrogate pair: was a string cut inside a character?)" if halved else ""
        raise ValueError(f"not valid JSON: {error}{hint}") from None


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _finite(value: dict[str, Any]) -> dict[str, Any]:
    try:
        json.dumps(value, allow_nan=False)
    except ValueError:
        raise ValueError("it holds a number that is too large for a float") from None
    return value


def _counted(value: object, info: ValidationInfo) -> object:
    if isinstance(value, str) and info.context:
        info.context.spend(quoted_values=sum(value.count(mark) for mark in ",[{"))
    return value


def _parsed(value: object, info: ValidationInfo) -> object:
    _counted(value, info)
    return parse_json(value.strip() or "{}") if isinstance(value, str) else value


Integer = Annotated[int, Field(ge=-(2**63), lt=2**64), BeforeValidator(_not_boolean)]
Number = Annotated[float, BeforeValidator(_not_boolean)]
Items = Annotated[list[T], Field(max_length=MAX_ITEMS, fail_fast=True)]
TokenIds = Annotated[
    list[Annotated[int, Field(strict=True, ge=0, lt=2**31)]], Field(max_length=MAX_TOKEN_IDS, fail_fast=True)
]
LogitBias = Annotated[dict[Integer, Number], Field(fail_fast=True, description="By token id.")]
JsonObject = Annotated[dict[str, Any], AfterValidator(_finite)]
JsonObjectOrText = Annotated[JsonObject, BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | str)]
Arguments = Annotated[JsonObject | str, BeforeValidator(_counted)]
"""A past call's, for ToolCall.parse. As text they need not be valid JSON."""
GuideSchema = Annotated[JsonObjectOrText | None, BeforeValidator(lambda value: None if value == "" else value)]
"""Clients with a settings form send an empty string for "no guide"."""
ModelName = Annotated[str | None, Field(description="One that /v1/models lists. Any other means the main model.")]
CacheSalt = Annotated[
    str, Field(max_length=1024, description="Only requests with the same salt share cached prefixes.")
]
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]
"""A response field that is left out, not null, when it has no value."""


class Body(BaseModel):
    """A request, or a part of one. Unknown fields are tolerated, and null means the default."""

    model_config = ConfigDict(allow_inf_nan=False)

    refused: ClassVar[Mapping[str, str]] = {}
    """Options that we know and cannot honor, each with the reason. They pass while they are false or empty."""
    foreign: ClassVar[Mapping[str, str]] = {}
    """Fields that some route reads. Those that this one does not are refused in the same way."""
    has_sampling: ClassVar[bool] = False
    """Sampling settings are taken in any protocol's spelling."""
    sampling_object: ClassVar[str | None] = None
    """The field that holds the sampling settings. Those that are sent beside it are moved into it."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: object, info: ValidationInfo) -> object:
        if not isinstance(data, dict):
            return data
        if cls.sampling_object:
            data = nested(data, cls.sampling_object)
        if info.context:
            info.context.spend(objects=1)
        for name, reason in cls.refused.items():
            if data.get(name):
                raise unsupported(name, reason)
        refuse_unread(data, cls.foreign, cls.model_fields)
        given = {name: value for name, value in data.items() if value is not None}
        return respelled(given, cls.model_fields) if cls.has_sampling else given


def unsupported(name: str, reason: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is not supported: {reason}.", name)


def required(value: T | None, where: str) -> T:
    """For a field that only some types of a part need."""
    if value is None:
        raise InvalidRequest(f"{where} is required.", where)
    return value


def first(*values: T | None) -> T | None:
    """The first that was given, among several spellings of one option."""
    return next((value for value in values if value is not None), None)


def stop_strings(stop: str | list[str]) -> tuple[str, ...]:
    return tuple(text for text in ([stop] if isinstance(stop, str) else stop) if text)


def prefilled(messages: Sequence[Message]) -> bool:
    """For protocols in which a last message by the assistant is continued without being asked."""
    return messages[-1].role == "assistant" and not messages[-1].tool_calls


def logprob(token: Token) -> float:
    return LOWEST_LOGPROB if token.logprob is None else max(LOWEST_LOGPROB, token.logprob)


def arguments_text(call: ToolCall) -> str:
    return json.dumps(dict(call.arguments), ensure_ascii=False)


def only_guide(guides: Sequence[Guide]) -> Guide | None:
    if len(guides) > 1:
        names = " and ".join(guide.where for guide in guides)
        raise InvalidRequest(f"{names} each ask for structured output. Send only one of them.", guides[1].where)
    return guides[0] if guides else None


def raw_prompts(value: str | list[str] | list[int] | list[list[int]], where: str) -> list[str | tuple[int, ...]]:
    """One prompt or a batch of them, as text or as ids."""
    if isinstance(value, str):
        return [value]
    if not value:
        raise InvalidRequest(f"{where} is an empty list. Send at least one prompt.", where)
    if ids := tuple(item for item in value if isinstance(item, int)):
        return [ids]
    return [item if isinstance(item, str) else tuple(item) for item in value if not isinstance(item, int)]


def logprob_count(wanted: bool, top: int | None) -> int | None:
    if top and not wanted:
        raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
    return (top or 0) if wanted else None
