"""The body of /generate. In a batch, most fields take one value for all prompts or a list with one for each."""

from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import ConfigDict, Field

from app.protocols.common.foreign_fields import IN_A_REQUEST
from app.protocols.common.logprobs import Scored
from app.protocols.common.media_fields import MediaFields
from app.protocols.common.options import SamplingFields
from app.protocols.common.wire import (
    MODALITIES,
    CacheSalt,
    GuideSchema,
    Integer,
    Items,
    ModelName,
    Number,
    TokenIds,
    first,
    only_guide,
    raw_prompts,
)
from engine import Engine, Guide, InvalidRequest, Media, Modality, RawPrompt, Request, Sampling

T = TypeVar("T")

RequestId = Annotated[str, Field(pattern=r"^[ -~]{1,200}$")]  # It goes into the log.
MediaData = str | Items[str | Items[str] | None]


class SamplingParams(SamplingFields):
    """The defaults are SGLang's, not the model's."""

    max_new_tokens: Integer = 128
    min_new_tokens: Integer = 0
    temperature: Number = 1.0
    top_p: Number = 1.0
    top_k: Integer = -1
    min_p: Number = 0.0
    repetition_penalty: Number = 1.0
    n: Integer = 1
    json_schema: GuideSchema = Field(None, description="A JSON schema, usually as a string.")
    regex: str | None = None
    ebnf: str | None = None
    sampling_seed: Integer | None = Field(None, description="It outranks seed.")

    def translate(self, logprobs: int | None, scored: Scored | None) -> Sampling:
        return replace(
            self.sampling(self.max_new_tokens, logprobs),
            min_tokens=self.min_new_tokens,
            seed=first(self.sampling_seed, self.seed),
            prompt_logprobs=logprobs if scored else None,
            prompt_logprobs_start=scored.first if scored else 0,
        )

    def guide(self) -> Guide | None:
        guides = [] if self.json_schema is None else [Guide("json", self.json_schema, "sampling_params.json_schema")]
        guides += [Guide("regex", self.regex, "sampling_params.regex")] if self.regex else []
        guides += [Guide("grammar", self.ebnf, "sampling_params.ebnf")] if self.ebnf else []
        return only_guide(guides)


class GenerateRequest(MediaFields):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"text": "Rain is", "sampling_params": {"max_new_tokens": 32}}]}
    )
    foreign = IN_A_REQUEST
    sampling_object = "sampling_params"
    refused = {
        "token_ids_logprob": "use top_logprobs_num",
        "session_params": "send the whole prompt, and its prefix is taken from the cache",
    }

    model: ModelName = None
    text: str | Items[str] | None = Field(None, description="A finished prompt, with a placeholder per media file.")
    input_ids: TokenIds | Items[TokenIds] | None = None
    image_data: MediaData | None = Field(None, description="URLs, data URIs, bare base64 or paths in GEMMA_MEDIA_DIR.")
    audio_data: MediaData | None = None
    video_data: MediaData | None = None
    sampling_params: SamplingParams | Items[SamplingParams] = SamplingParams.model_validate({})
    rid: RequestId | Items[RequestId] | None = Field(None, description="The id that /abort_request takes.")
    stream: bool = False
    return_logprob: bool | Items[bool] = False
    top_logprobs_num: Integer | Items[Integer] = 0
    logprob_start_len: Integer | Items[Integer] = Field(
        -1, description="With return_logprob, the prompt is scored from this position on. -1 scores none of it."
    )
    cache_salt: CacheSalt | Items[CacheSalt] = ""
    extra_key: CacheSalt | Items[CacheSalt] = Field("", description="It is appended to cache_salt.")

    @property
    def is_batch(self) -> bool:
        return isinstance(self.text, list) or bool(self.input_ids and isinstance(self.input_ids[0], list))

    def prompts(self) -> list[str | tuple[int, ...]]:
        if self.text is not None and self.input_ids is None:
            return raw_prompts(self.text, "text")
        if self.input_ids is not None and self.text is None:
            return raw_prompts(self.input_ids, "input_ids")
        raise InvalidRequest("Send either text or input_ids.", "text")

    def scored(self, engine: Engine, prompts: list[str | tuple[int, ...]]) -> list[Scored | None]:
        starts = _each(self.logprob_start_len, len(prompts), "logprob_start_len")
        if min(starts) < -1:
            raise InvalidRequest("logprob_start_len must be a position in the prompt, or -1.", "logprob_start_len")
        return [
            None if start == -1 or top is None else Scored.of(engine, prompt, start)
            for prompt, start, top in zip(prompts, starts, self._logprobs(len(prompts)), strict=True)
        ]

    def translate(
        self, prompts: list[str | tuple[int, ...]], ids: list[str], scored: list[Scored | None]
    ) -> list[Request]:
        count = len(prompts)
        if isinstance(self.rid, str) and self.is_batch:
            ids = [f"{self.rid}_{index}" for index in range(count)]
        elif self.rid:
            ids = _each(self.rid, count, "rid")
        settings = _each(self.sampling_params, count, "sampling_params")
        if len({params.n for params in settings}) > 1:
            raise InvalidRequest("sampling_params.n must be the same for every prompt of a batch.", "sampling_params")
        samplings = map(SamplingParams.translate, settings, self._logprobs(count), scored)
        salts = map(str.__add__, _each(self.cache_salt, count, "cache_salt"), _each(self.extra_key, count, "extra_key"))
        return [
            Request(RawPrompt(prompt, media), sampling, params.guide(), self.media(), params.n, id, salt)
            for prompt, media, params, sampling, id, salt in zip(
                prompts, self._attached(count), settings, samplings, ids, salts, strict=True
            )
        ]

    def _logprobs(self, count: int) -> list[int | None]:
        wanted = _each(self.return_logprob, count, "return_logprob")
        tops = _each(self.top_logprobs_num, count, "top_logprobs_num")
        return [top if on else None for on, top in zip(wanted, tops, strict=True)]

    def _attached(self, count: int) -> list[tuple[Media, ...]]:
        media: list[tuple[Media, ...]] = [()] * count
        for kind in MODALITIES:
            name = f"{kind}_data"
            data = getattr(self, name) or None
            for index, own in enumerate(_each(data, count, name) if self.is_batch else [data]):
                media[index] += _flat(kind, own, f"{name}[{index}]" if self.is_batch and own is not data else name)
        return media


def _each(value: T | list[T], count: int, name: str) -> list[T]:
    if not isinstance(value, list):
        return [value] * count
    if len(value) != count:
        raise InvalidRequest(f"{name} has {len(value)} entries for {count} prompts. Send one for each prompt.", name)
    return value


def _flat(kind: Modality, data: Any, where: str) -> tuple[Media, ...]:
    if isinstance(data, list):
        return tuple(media for index, item in enumerate(data) for media in _flat(kind, item, f"{where}[{index}]"))
    return () if data is None else (Media(kind, data, where),)
