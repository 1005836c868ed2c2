"""POST /tokenize and /detokenize, in vLLM's shape."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import dropwhile
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange, Exchange
from app.protocols.common.foreign_fields import IN_A_PROMPT
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import Body, CacheSalt, TokenIds
from app.protocols.openai.chat_request import ChatFields
from app.protocols.openai.guides import GuideOptions
from engine import Component, InvalidRequest, PoolingEngine, RawPrompt

router = protocol_router()

_MODEL = "The embedding or reranking model's name chooses its tokenizer. Any other means a chat model."
_THREADS = ThreadPoolExecutor(2, "app-tokenize")

T = TypeVar("T")


class TokenizeRequest(GuideOptions, ChatFields):
    """Either `prompt`, or `messages` with whatever else decides a chat's prompt."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Rain is"}]})
    foreign = IN_A_PROMPT

    model: str | None = Field(None, description=_MODEL)
    prompt: str | None = None
    add_special_tokens: bool = Field(True, description="False: `prompt` gets no leading BOS token.")
    return_token_strs: bool = False
    cache_salt: CacheSalt = ""


class Tokenized(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int
    token_strs: list[str] | None


class DetokenizeRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"tokens": [2, 300, 400]}]})

    model: str | None = Field(None, description=_MODEL)
    tokens: TokenIds
    skip_special_tokens: bool = False


class Detokenized(BaseModel):
    prompt: str


@router.post("/v1/tokenize", include_in_schema=False)
@router.post("/tokenize")
async def tokenize(body: TokenizeRequest, exchange: CurrentExchange) -> Tokenized:
    """The ids that the model would see. Media in `messages` are expanded; a placeholder in `prompt` stays one id."""
    if (body.prompt is None) == (not body.messages):
        raise InvalidRequest("Send either prompt or messages.", "prompt")
    if component := named_component(exchange.models, body.model):
        return await _counting(exchange, _tokenize_for_pooling, exchange.models.pooling, component, body)
    engine = await exchange.use(body.model)
    if body.prompt is None:
        ids = await exchange.tokenize(await exchange.off_loop(body.chat), body.media(), body.guide(), body.cache_salt)
    else:  # Not as a whole RawPrompt, which would want a file for each placeholder.
        bos = await exchange.tokenize(RawPrompt(""), body.media()) if body.add_special_tokens else []
        ids = [*bos, *dropwhile(bos.__contains__, await _counting(exchange, engine.encode, body.prompt))]
    spellings = None
    if body.return_token_strs:
        spellings = await _counting(exchange, lambda: [engine.detokenize([id]) for id in ids])
    return Tokenized(tokens=ids, count=len(ids), max_model_len=engine.info.context, token_strs=spellings)


@router.post("/v1/detokenize", include_in_schema=False)
@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, exchange: CurrentExchange) -> Detokenized:
    """The text that the ids spell."""
    component = named_component(exchange.models, body.model)
    tokenizer = exchange.models.pooling.pooling_tokenizer(component) if component else await exchange.use(body.model)
    return Detokenized(prompt=await _counting(exchange, tokenizer.detokenize, body.tokens, body.skip_special_tokens))


async def _counting(exchange: Exchange, work: Callable[..., T], *arguments: object) -> T:
    return await exchange.while_connected(asyncio.wrap_future(_THREADS.submit(work, *arguments)))


def _tokenize_for_pooling(engine: PoolingEngine, component: Component, body: TokenizeRequest) -> Tokenized:
    if body.prompt is None:
        raise InvalidRequest(f"The {component} model takes no messages. Send its text as prompt.", "messages")
    tokenizer = engine.pooling_tokenizer(component)
    ids = tokenizer.tokenize(body.prompt, body.add_special_tokens)
    spellings = [tokenizer.detokenize([id]) for id in ids] if body.return_token_strs else None
    context = engine.pooling_info[component].context
    return Tokenized(tokens=ids, count=len(ids), max_model_len=context, token_strs=spellings)
