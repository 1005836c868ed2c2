"""The fields that chat, completions and responses share."""

from dataclasses import replace

from pydantic import Field

from app.protocols.common.options import SamplingFields
from app.protocols.common.wire import Body, CacheSalt, Integer, ModelName
from engine import Sampling


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = Field(False, description="With include_usage: usage so far, in every chunk.")

    def wants_usage(self, last: bool) -> bool:
        return self.include_usage and (last or self.continuous_usage_stats)


class SamplingOptions(SamplingFields):
    """What is left out comes from the model's generation_config.json."""

    model: ModelName = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions.model_validate({})
    include_stop_str_in_output: bool = Field(False, description="The same as no_stop_trim.")
    min_tokens: Integer = 0
    cache_salt: CacheSalt = ""

    def sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        include_stop = self.include_stop_str_in_output or self.no_stop_trim
        return replace(super().sampling(max_tokens, logprobs), min_tokens=self.min_tokens, include_stop=include_stop)
