"""POST /tokenize and /detokenize, in vLLM's shape."""

from itertools import dropwhile

from pydantic import BaseModel, ConfigDict, Field

from app.protocols.common.exchange import CurrentExchange
from app.protocols.common.foreign_fields import IN_A_PROMPT
from app.protocols.common.pooling import named_component
from app.protocols.common.router import protocol_router
from app.protocols.common.wire import Body, CacheSalt, TokenIds
from app.protocols.openai.chat_request import ChatFields
from app.protocols.openai.guides import GuideOptions
from engine import Component, Engine, InvalidRequest, RawPrompt

router = protocol_router()

_MODEL = "The embedding or reranking model's name chooses its tokenizer. Any other is the chat model's."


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
    engine = exchange.engine
    if (body.prompt is None) == (not body.messages):
        raise InvalidRequest("Send either prompt or messages.", "prompt")
    if component := named_component(engine, body.model):
        return await exchange.off_loop(_tokenize_for_pooling, engine, component, body)
    if body.prompt is None:
        ids = await exchange.tokenize(await exchange.off_loop(body.chat), body.media(), body.guide(), body.cache_salt)
    else:  # Not as a whole RawPrompt, which would want a file for each placeholder.
        bos = await exchange.tokenize(RawPrompt(""), body.media()) if body.add_special_tokens else []
        ids = [*bos, *dropwhile(bos.__contains__, await exchange.off_loop(engine.encode, body.prompt))]
    spellings = None
    if body.return_token_strs:
        spellings = await exchange.off_loop(lambda: [engine.detokenize([id]) for id in ids])
    return Tokenized(tokens=ids, count=len(ids), max_model_len=engine.info.context, token_strs=spellings)


@router.post("/v1/detokenize", include_in_schema=False)
@router.post("/detokenize")
async def detokenize(body: DetokenizeRequest, exchange: CurrentExchange) -> Detokenized:
    """The text that the ids spell."""
    engine = exchange.engine
    component = named_component(engine, body.model)
    tokenizer = engine.pooling_tokenizer(component) if component else engine
    return Detokenized(prompt=await exchange.off_loop(tokenizer.detokenize, body.tokens, body.skip_special_tokens))


def _tokenize_for_pooling(engine: Engine, component: Component, body: TokenizeRequest) -> Tokenized:
    if body.prompt is None:
        raise InvalidRequest(f"The {component} model takes no messages. Send its text as prompt.", "messages")
    tokenizer = engine.pooling_tokenizer(component)
    ids = tokenizer.tokenize(body.prompt, body.add_special_tokens)
    spellings = [tokenizer.detokenize([id]) for id in ids] if body.return_token_strs else None
    context = engine.info.pooling[component].context
    return Tokenized(tokens=ids, count=len(ids), max_model_len=context, token_strs=spellings)
