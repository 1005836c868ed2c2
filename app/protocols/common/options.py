"""The sampling and thinking fields that several protocols share."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field

from app.protocols.common.foreign_fields import IN_A_REQUEST
from app.protocols.common.wire import Body, Integer, Items, LogitBias, Number, first, stop_strings
from engine import Chat, Sampling

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_THINKS: dict[str, bool | Literal["auto"]] = {"enabled": True, "adaptive": "auto", "disabled": False}


class SamplingFields(Body):
    """Those that OpenAI's, Ollama's and SGLang's routes spell alike."""

    foreign = IN_A_REQUEST
    has_sampling = True

    temperature: Number | None = None
    top_p: Number | None = None
    top_k: Integer | None = Field(None, description="0 and -1 switch it off.")
    min_p: Number | None = None
    presence_penalty: Number = 0.0
    frequency_penalty: Number = 0.0
    repetition_penalty: Number | None = None
    logit_bias: LogitBias = {}
    seed: Integer | None = None
    stop: str | Items[str] = []
    stop_token_ids: Items[Integer] = []
    no_stop_trim: bool = Field(False, description="Keep the matched stop string in the text.")
    ignore_eos: bool = False
    skip_special_tokens: bool = Field(True, description="False leaves a raw prompt's reply unparsed.")

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        return Sampling(
            max_tokens=max_tokens,
            max_tokens_must_fit=False,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=self.repetition_penalty,
            logit_bias=self.logit_bias,
            seed=self.seed,
            stop=stop_strings(self.stop),
            stop_token_ids=tuple(self.stop_token_ids),
            include_stop=self.no_stop_trim,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=logprobs,
        )


class TemplateArguments(Body):
    """The chat template's variables."""

    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None
    preserve_thinking: bool | None = Field(None, description="Keep the thoughts before earlier turns' tool calls.")


class Reasoning(Body):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: Integer | None = None
    summary: str | None = Field(None, description="In a response, any value but `none` repeats the thought as one.")
    generate_summary: str | None = Field(None, description="The same as summary.")
    context: str | None = Field(None, description="`all_turns` is the same as preserve_thinking.")


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"] = "enabled"
    budget_tokens: Integer | None = None
    display: Literal["summarized", "updates", "titles", "omitted"] = Field(
        "summarized", description="In Anthropic's protocol, `omitted` hides the thought; the others show all of it."
    )


class ThinkingOptions(Body):
    """Where switches disagree, the one listed first wins. With none, GEMMA_ENABLE_THINKING decides."""

    chat_template_kwargs: TemplateArguments | None = None
    enable_thinking: bool | None = None
    think: bool | Effort | None = None
    thinking: bool | Thinking | None = None
    reasoning_effort: Effort | None = Field(None, description="Any value but `none` switches thinking on.")
    reasoning: Reasoning | None = None
    thinking_token_budget: Integer | None = Field(
        None, description="The most tokens to spend on thinking; -1 for no limit."
    )
    max_thinking_tokens: Integer | None = Field(None, description="The same as thinking_token_budget.")

    def with_thinking(self, chat: Chat) -> Chat:
        variables: dict[str, Any] = {}
        if self.reasoning and self.reasoning.context == "all_turns":
            variables["preserve_thinking"] = True
        if self.chat_template_kwargs:
            variables |= self.chat_template_kwargs.model_dump(exclude_none=True)
        return replace(chat, thinking=self.thinks(), thinking_budget=self._budget(), template_variables=variables)

    def thinks(self) -> bool | Literal["auto"] | None:
        effort = first(self.reasoning_effort, self.reasoning.effort if self.reasoning else None)
        return first(
            self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None,
            self.enable_thinking,
            self.think != "none" if isinstance(self.think, str) else self.think,
            _THINKS[self.thinking.type] if isinstance(self.thinking, Thinking) else self.thinking,
            effort != "none" if effort else None,
            self.reasoning.enabled if self.reasoning else None,
        )

    def _budget(self) -> int | None:
        budget = first(
            self.thinking_token_budget,
            self.max_thinking_tokens,
            self.thinking.budget_tokens if isinstance(self.thinking, Thinking) else None,
            self.reasoning.max_tokens if self.reasoning else None,
        )
        return None if budget == -1 else budget
