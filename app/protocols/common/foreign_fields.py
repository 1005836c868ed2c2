"""Fields of another protocol. Clients mix them up, and to ignore one would drop content or a limit without a word."""

from collections.abc import Collection, Mapping
from typing import Any

from engine import InvalidRequest

Json = dict[str, Any]

LIMITS = (
    *("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens"),
    *("max_tokens_to_sample", "maxTokens", "n_predict", "num_predict"),
)
_NO_LIMIT = 2**63 - 1
_NESTS = ("options", "sampling_params", "generation_config", "extra_body")
# Each setting's spellings, with the value at which it does nothing. So does an empty one.
_SETTINGS: Mapping[tuple[str, ...], object] = {
    LIMITS: None,
    ("min_tokens", "min_new_tokens"): 0,
    ("stop", "stop_sequences"): None,
    ("no_stop_trim", "include_stop_str_in_output"): False,
    ("seed", "sampling_seed"): -1,
    ("repetition_penalty", "repeat_penalty"): 1,
    **{(name,): None for name in ("temperature", "top_p", "top_k", "logit_bias", "stop_token_ids")},
    **{(name,): 1 for name in ("n", "best_of", "num_beams", "typical_p", "tfs_z")},
    **{(name,): 0 for name in ("min_p", "presence_penalty", "frequency_penalty", "ignore_eos")},
    **{(name,): 0 for name in ("mirostat", "dry_multiplier", "xtc_probability")},
}

_ATTACHMENTS = ("images", "videos", "audios")
_IN_CONTENT = "put each one in a message's content"

# Each field with its fix, for a route that does not read it.
IN_A_MESSAGE: Mapping[str, str] = {
    **dict.fromkeys((*_ATTACHMENTS, "image", "video", "audio"), _IN_CONTENT),
    **dict.fromkeys(("parts", "files", "attachments", "documents"), _IN_CONTENT),
    "tools": "send them at the top of the body",
    **dict.fromkeys(("tool_calls", "tool_responses"), "send calls and results in this protocol's own form"),
}
IN_A_PROMPT: Mapping[str, str] = {
    **dict.fromkeys(("lora", "lora_path"), "an adapter is merged at start-up, so set GEMMA_ADAPTER"),
    **dict.fromkeys(("messages", "prompt", "input", "suffix"), "send the text in the route's own field, as in /docs"),
    **dict.fromkeys(("system", "instructions", "documents"), "put the text in a message, or in the prompt"),
    **dict.fromkeys((*_ATTACHMENTS, "image_data", "audio_data", "video_data"), f"{_IN_CONTENT}, on a chat route"),
    **dict.fromkeys(("tools", "functions"), "send tools to a chat route"),
    **dict.fromkeys(
        ("enable_thinking", "think"), "use this route's own field for it, as in /docs, or write it into a raw prompt"
    ),
    **dict.fromkeys(("prompt_embeds", "input_embeds"), "send text or token ids"),
    "previous_response_id": "send the whole conversation, or use /v1/responses",
    "truncate_prompt_tokens": "shorten the prompt first",
    "chat_template": "the model's own format is always used, so send a finished prompt to /v1/completions",
}
_GUIDES = (
    *("response_format", "output_format", "format", "structured_outputs", "json_schema", "regex", "ebnf", "grammar"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
IN_A_REQUEST: Mapping[str, str] = {
    **IN_A_PROMPT,
    **dict.fromkeys(_GUIDES, "use this route's own field for structured output, as in /docs"),
    "logprobs": "ask for them with the route's own field, or use /v1/chat/completions",
    "prompt_logprobs": "use /v1/chat/completions or /v1/completions",
    **dict.fromkeys(("cache_salt", "extra_key"), "send cache_salt at the top of the body"),
    **dict.fromkeys(("bad_words", "allowed_token_ids"), "use logit_bias or a grammar, on a route that takes them"),
    **dict.fromkeys(("logits_processors", "custom_logit_processor", "custom_params"), "requests cannot run code"),
    "max_length": "it may count the prompt too, so use the route's own limit on the reply",
    "stop_regex": "use stop strings",
    "structural_tag": "use tools with strict, or a grammar",
    "guided_whitespace_pattern": "whitespace in JSON is always limited",
    "use_beam_search": "there is no beam search",
    "return_hidden_states": "the decoder returns only logits",
}


def refuse_unread(data: Json, fixes: Mapping[str, str], read: Collection[str]) -> None:
    for name, fix in fixes.items():
        if name not in read and data.get(name) and data[name] != {"type": "text"}:
            raise _unread(name, fix)
    for nest, inner in _nests(data).items():
        if nest not in read and (stray := next(filter(inner.get, fixes), None)):
            raise _unread(f"{nest}.{stray}", "move it to the top of the body")


def respelled(data: Json, read: Collection[str]) -> Json:
    """Moves each sampling setting to the name in `read`. A value already there wins; of limits, the least does."""
    data = dict(data)
    nests = _nests(data).values()
    for names, neutral in _SETTINGS.items():
        strays = [(name, data[name]) for name in names if name in data and name not in read]
        strays += [(name, nest[name]) for nest in nests for name in names if nest.get(name) is not None]
        own = [name for name in names if name in read]
        for name, value in strays:
            if value in (neutral, "", [], {}):
                continue
            if not own:
                raise _unread(name, "leave it out")
            target = next((name for name in own if name in data), own[-1])
            data[target] = _least(data.get(target), name, value) if names is LIMITS else data.get(target, value)
    return data


def inherited(old: Json, changes: Json) -> Json:
    """`old` without the sampling settings that `changes` names in any spelling."""
    named = set(changes).union(*_nests(changes).values())
    replaced = {name for names in _SETTINGS if named.intersection(names) for name in names}
    return {name: value for name, value in old.items() if name not in replaced}


def nested(data: Json, nest: str) -> Json:
    """Copies stray sampling settings into the object `nest`, or into each one if there is a list of them."""
    others = [inner for name, inner in _nests(data).items() if name != nest]
    names = [name for names in _SETTINGS for name in names]
    strays = {name: place[name] for place in (*others, data) for name in names if place.get(name) is not None}
    if not strays:
        return data

    def filled(settings: object) -> object:
        """They go one level deeper, where `respelled` finds them and lets the object's own values win."""
        return settings | {nest: strays} if isinstance(settings, dict) else settings

    inner = data.get(nest) or {}
    return data | {nest: [filled(each) for each in inner] if isinstance(inner, list) else filled(inner)}


def _nests(data: Json) -> dict[str, Json]:
    return {name: data[name] for name in _NESTS if isinstance(data.get(name), dict)}


def _least(own: object, name: str, stray: object) -> object:
    """In llama.cpp's and Ollama's spellings, a negative limit is none."""
    if type(stray) is not int or (stray < 0 and not name.endswith("_predict")):
        raise InvalidRequest(f"{name} must be a whole number of 0 or more.", name)
    limit = stray if stray >= 0 else _NO_LIMIT
    if own is None or own == -1:
        return limit
    return min(own, limit) if type(own) is int else own


def _unread(name: str, fix: str) -> InvalidRequest:
    return InvalidRequest(f"{name} is not supported here: {fix}.", name)
