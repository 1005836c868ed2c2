"""Logits to tokens to text: sampling, grammars and stop rules."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from engine.core.choice import Choice
from engine.errors import InvalidRequest, StartupError
from engine.request import Chat, RawPrompt, Request, Sampling, Tool
from engine.sampling.sampler import Sampler
from engine.sampling.settings import check_chat, check_sampling, read_defaults, with_defaults
from engine.structured_output.chats import begun_json, with_schema
from engine.structured_output.grammars import Compiled, Grammars
from engine.structured_output.rules import Constraints, Rules
from engine.text.chat_format import ChatFormat
from engine.text.output_processor import OutputProcessor
from engine.text.reply_parser import ReplyParser
from engine.text.tokenizer import Tokenizer


class Decoding:
    """One model's way of choosing tokens. All requests' threads share it."""

    def __init__(
        self, tokenizer: Tokenizer, chat_format: ChatFormat, generation_config: Mapping[str, Any], vocab_size: int
    ) -> None:
        """`vocab_size` is the width of the logits, which may differ from the tokenizer's size."""
        self.defaults = read_defaults(generation_config)
        self._tokenizer, self._format = tokenizer, chat_format
        self._width, self._size = vocab_size, min(vocab_size, tokenizer.size)
        stated = generation_config.get("eos_token_id")
        ends = {*(stated if isinstance(stated, list) else [stated]), *chat_format.stop_ids}
        self._ends = frozenset(id for id in ends if isinstance(id, int) and 0 <= id < self._size)
        if not self._ends:
            raise StartupError("The model names no stop token. Set eos_token_id in its generation_config.json.")
        self._grammars = Grammars(tokenizer, chat_format, self._ends, self._size)

    def check(self, request: Request) -> None:
        """The checks that cost nothing. Raises InvalidRequest."""
        check_sampling(request.sampling, self._size)
        if isinstance(request.prompt, Chat):
            check_chat(request.prompt)
            if request.sampling.max_tokens == 0 and request.sampling.prompt_logprobs is None:
                raise InvalidRequest("max_tokens must be a whole number of 1 or more, not 0.", "max_tokens")
        if request.sampling.min_tokens and len({*request.sampling.stop_token_ids, *self._ends}) >= self._size:
            raise InvalidRequest("Every token is a stop token, so min_tokens cannot be met.", "stop_token_ids")

    def prompt(self, request: Request) -> Chat | RawPrompt:
        """With the guide's schema, if the model must read it. It compiles the guide. Raises InvalidRequest."""
        if isinstance(request.prompt, Chat) and request.guide and (schema := self._grammars.guide(request.guide).shown):
            return with_schema(request.prompt, schema)
        return request.prompt

    def choices(self, request: Request, prompt_ids: list[int], max_tokens: int) -> list[Choice]:
        """Compiles the request's grammars, so keep it off the core's thread. Raises InvalidRequest."""
        sampling, constraints = with_defaults(request, self.defaults), self._constraints(request)
        tools = request.prompt.tools if isinstance(request.prompt, Chat) else None
        if isinstance(request.prompt, Chat) and not (request.guide or sampling.ignore_eos):
            sampling = replace(sampling, stop=(*sampling.stop, *self._format.stop_strings))
        spelled = not sampling.skip_special_tokens
        # A guide describes the whole text, and the space after a half-written message is the message's own.
        fresh = isinstance(request.prompt, Chat) and not (request.prompt.continue_final_message or request.guide)
        choices = []
        for index in range(request.n):
            parser = self._format.parser(prompt_ids, tools, spelled)
            parser.lead = self._format.lead if fresh else ""
            verbatim = ReplyParser(self._tokenizer, spell_controls=True) if spelled and tools is None else None
            sampler, rules = Sampler(sampling, prompt_ids, index, self._size), Rules(constraints, parser)
            output = OutputProcessor(index, sampling, self._tokenizer, parser, verbatim)
            choices.append(Choice(sampling, max_tokens, self._tokenizer, self._ends, sampler, rules, output))
        return choices

    def warm_up(self) -> None:
        request = Request(RawPrompt(""), Sampling(temperature=1, logprobs=1))
        self.choices(request, [], 1)[0].advance(np.zeros(self._width, np.float32))

    def notices(self, request: Request) -> tuple[str, ...]:
        """What the request's schemas ask for and no grammar enforces. The grammars are cached, so it costs little."""
        return tuple(notice for grammar in self._compiled(request) if grammar for notice in grammar.notices)

    def _compiled(self, request: Request) -> tuple[Compiled | None, Compiled | None]:
        """The grammars of the answer and of a call."""
        answer, chat = self._grammars.guide(request.guide) if request.guide else None, request.prompt
        if not isinstance(chat, Chat) or not (tools := _callable(chat)):
            return answer, None
        # Beside a guide even a loose call needs a grammar: a broken one would come back as text that breaks the guide.
        bound = _must_call(chat) or answer is not None or any(tool.strict for tool in tools)
        return answer, self._grammars.calls(tools, _must_call(chat)) if bound else None

    def _constraints(self, request: Request) -> Constraints:
        answer, call = (grammar.matcher if grammar else None for grammar in self._compiled(request))
        constraints, chat = Constraints(self._format.markers, self._ends, answer, call), request.prompt
        if not isinstance(chat, Chat):
            return constraints
        if request.guide and request.guide.kind == "json" and (begun := begun_json(chat)):
            constraints = replace(constraints, answer=self._grammars.resumed(request.guide, begun))
        several = chat.parallel_tool_calls and chat.required_tool is None
        max_calls = 0 if not _callable(chat) else None if several else 1
        return replace(
            constraints, max_calls=max_calls, must_call=_must_call(chat), thinking_budget=chat.thinking_budget
        )


def _callable(chat: Chat) -> list[Tool]:
    if chat.required_tool is not None:
        return [tool for tool in chat.tools if tool.name == chat.required_tool]
    return [] if chat.tool_choice == "none" else list(chat.tools)


def _must_call(chat: Chat) -> bool:
    return chat.required_tool is not None or chat.tool_choice == "required"
