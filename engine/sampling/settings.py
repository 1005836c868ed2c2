"""A model's sampling defaults, and the limits on what a request may ask."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from engine.errors import InvalidRequest, StartupError
from engine.request import Chat, Request, Sampling

MAX_LOGPROBS = 20
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_TOOLS = 512

_RANGES: Mapping[str, tuple[float, float]] = {
    "temperature": (0, 2),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 10),
}
_WHOLE_RANGES: Mapping[str, tuple[float, float]] = {
    "top_k": (-1, 2**31 - 1),
    "max_tokens": (0, 2**63 - 1),
    "min_tokens": (0, 2**63 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs_start": (0, 2**64),
    "penalty_window": (1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
}
_NEUTRAL: Mapping[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


def read_defaults(config: Mapping[str, Any]) -> Sampling:
    """As in transformers, a model is greedy unless its generation_config.json asks for sampling."""
    values = {name: neutral if config.get(name) is None else config[name] for name, neutral in _NEUTRAL.items()}
    if not config.get("do_sample", config.get("temperature") is not None):
        values["temperature"] = 0.0
    defaults = Sampling(**values)
    try:
        _check_ranges(defaults)
    except InvalidRequest as error:
        raise StartupError(f"generation_config.json: {error}") from error
    return defaults


def with_defaults(request: Request, defaults: Sampling) -> Sampling:
    sampling = request.sampling
    missing = {name: getattr(defaults, name) for name in _NEUTRAL if getattr(sampling, name) is None}
    wants_chance = request.n > 1 or sampling.seed is not None or not missing.keys() >= {"top_k", "top_p", "min_p"}
    if missing.get("temperature") == 0 and wants_chance:  # A greedy default would make those settings meaningless.
        missing["temperature"] = 1.0
    return replace(sampling, **missing)


def check_sampling(sampling: Sampling, vocab_size: int) -> None:
    _check_ranges(sampling)
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise InvalidRequest(
            f"min_tokens ({sampling.min_tokens}) is above max_tokens ({sampling.max_tokens}). Lower it.", "min_tokens"
        )
    if len(sampling.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in sampling.stop):
        raise InvalidRequest(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters each.", "stop")
    if len(sampling.stop_token_ids) > MAX_STOP_IDS:
        raise InvalidRequest(f"stop_token_ids takes at most {MAX_STOP_IDS} ids.", "stop_token_ids")
    _check_ids("stop_token_ids", sampling.stop_token_ids, vocab_size)
    _check_ids("logit_bias", sampling.logit_bias, vocab_size)
    for bias in sampling.logit_bias.values():
        _check_number("logit_bias", bias, -100, 100)


def check_chat(chat: Chat) -> None:
    if chat.thinking_budget is not None and chat.thinking_budget < 0:
        raise InvalidRequest(f"The thinking budget must be 0 or more, not {chat.thinking_budget}.", "thinking_budget")
    if len(chat.tools) > MAX_TOOLS:
        raise InvalidRequest(f"There are {len(chat.tools)} tools. Send at most {MAX_TOOLS}.", "tools")
    names: set[str] = set()
    for at, tool in enumerate(chat.tools):
        if not _TOOL_NAME.fullmatch(tool.name):
            raise InvalidRequest(f"tools[{at}]: a name is 1 to 128 letters, digits and any of _ - . : /", "tools")
        if tool.name in names:
            raise InvalidRequest(f"tools[{at}]: two tools are named {tool.name!r}. Rename one.", "tools")
        names.add(tool.name)
    if chat.required_tool is not None and chat.required_tool not in names:
        raise InvalidRequest(f"tool_choice names {chat.required_tool[:128]!r}, which is not in tools.", "tool_choice")
    if chat.tool_choice == "required" and not names:
        raise InvalidRequest("tool_choice requires a call, but there are no tools. Send some.", "tool_choice")


def _check_ranges(sampling: Sampling) -> None:
    for name, (low, high) in {**_RANGES, **_WHOLE_RANGES}.items():
        if (value := getattr(sampling, name)) is not None:
            _check_number(name, value, low, high)


def _check_number(name: str, value: object, low: float, high: float) -> None:
    whole = name in _WHOLE_RANGES
    number = isinstance(value, int | float) and not isinstance(value, bool) and low <= value <= high  # NaN fails.
    if not number or (whole and not isinstance(value, int)):
        span = f"from {low} to {high}" if high != 2**63 - 1 else f"of {low} or more"
        raise InvalidRequest(f"{name} must be a {'whole number' if whole else 'number'} {span}, not {value!r}.", name)


def _check_ids(name: str, ids: Iterable[int], vocab_size: int) -> None:
    for id in ids:
        if not isinstance(id, int) or not 0 <= id < vocab_size:
            raise InvalidRequest(f"{name} holds {id!r}. This model's ids run from 0 to {vocab_size - 1}.", name)
