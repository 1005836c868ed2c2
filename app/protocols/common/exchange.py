"""One HTTP request's dealings with the engine. Whatever it starts there ends when the request does."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Annotated, TypeVar

import fastapi
from fastapi import Depends, Response
from pydantic import BaseModel
from pydantic_core import to_json

from app.manager import ModelManager
from app.protocols.common.disconnect import while_connected
from app.protocols.common.errors import error_body, explain, with_field_names
from app.protocols.common.headers import NOTICE_HEADER
from app.protocols.common.memory import Holding, off_loop
from app.protocols.common.streaming import SSE_WITH_DONE, Framing, Item, Stream
from app.settings import as_variables
from engine import (
    Chat,
    Delta,
    Engine,
    Event,
    Generation,
    Guide,
    InvalidRequest,
    MediaOptions,
    RawPrompt,
    Request,
    TooLarge,
)

_NOTICE_CHARACTERS = 2000  # Proxies refuse a response whose headers pass 4 KB.
MAX_LOGPROBS = 1 << 20
"""In one response: each token's own, and its alternatives'."""
_LOGPROB_BYTES = 256
_INLINE_LOGPROBS = 4096

T = TypeVar("T")


class Exchange:
    engine: Engine
    """Once `use` has given it."""

    def __init__(self, http: fastapi.Request) -> None:
        self.http = http
        self.models: ModelManager = http.app.state.models
        self.id: str = http.state.request_id
        self.holding: Holding = http.state.holding
        self.generations: list[Generation] = []
        self.notices: list[str] = []
        """What the protocol itself left out."""
        self.first_event_time: float | None = None
        self.cleanup = contextlib.ExitStack()
        """It closes once the response has been sent, a streamed one too."""
        self.reasoning_tokens = 0
        self._completion_tokens: Counter[int] = Counter()  # By choice.
        self._n = 1
        self._logprobs = self._reply_logprobs = 0  # Those that count against the limit, and those of all replies.

    async def use(self, name: str | None) -> Engine:
        """The model that a request names, which stays loaded until the response has been sent."""
        use = self.cleanup.enter_context(self.models.use(self.models.names.find(name)))
        self.engine = use.result() if use.done() else await self.while_connected(use)
        return self.engine

    async def off_loop(self, work: Callable[..., T], *arguments: object) -> T:
        return await off_loop(self.holding.nbytes, work, *arguments)

    async def while_connected(self, work: Awaitable[T]) -> T:
        return await while_connected(self.http.receive, work)

    async def tokenize(
        self, prompt: Chat | RawPrompt, media: MediaOptions, guide: Guide | None = None, cache_salt: str = ""
    ) -> list[int]:
        request = Request(prompt, guide=guide, cache_salt=cache_salt)
        return await self.while_connected(self.engine.atokenize(request, media))

    async def submit(self, *requests: Request, fields: Mapping[str, str] | None = None) -> None:
        """Have all of them admitted, before any byte of the response, so that a refusal is a real status.

        `fields` has the caller's names for the sampling values that the engine names otherwise.
        """
        self._n = requests[0].n

        async def admit() -> None:
            for request in requests:
                self.generations.append(generation := await self.engine.asubmit(request))
                self._hold_logprobs(_prompt_logprobs(request, generation))

        try:
            await self.while_connected(admit())
        except InvalidRequest as error:
            raise with_field_names(error, fields or {}) from None

    def _hold_logprobs(self, count: int) -> None:
        self._logprobs += count
        if self._logprobs > MAX_LOGPROBS:
            raise TooLarge(
                f"The response would hold over {MAX_LOGPROBS:,} log-probabilities, which is the limit. Ask for fewer "
                "alternatives at each token, fewer choices or fewer prompts."
            )
        if count:
            self.holding.add(count * _LOGPROB_BYTES)

    def batch_ids(self, count: int) -> list[str]:
        """An id for each prompt of a batch, if the server can hold that many."""
        config = self.engine.options.config
        room = config.max_running + config.max_waiting
        if count > room:  # A 503 would invite retries that can never succeed.
            raise InvalidRequest(f"The batch has {count} prompts, and the server holds {room} at once. Split it.")
        return [self.id] if count == 1 else [f"{self.id}-{index}" for index in range(count)]

    @property
    def prompt_tokens(self) -> int:
        return sum(generation.prompt_tokens for generation in self.generations)

    @property
    def cached_tokens(self) -> int:
        return sum(generation.cached_tokens for generation in self.generations)

    @property
    def completion_tokens(self) -> int:
        """In the events so far."""
        return self._completion_tokens.total()

    async def events(self) -> AsyncIterator[Event]:
        """In a batch, choice `i` of prompt `p` has the index `p * n + i`."""
        async for event in self.generations[0] if len(self.generations) == 1 else self._merged():
            self.first_event_time = self.first_event_time or time.monotonic()
            if isinstance(event, Delta):
                self._completion_tokens[event.index] += len(event.tokens)
                for token in event.tokens:
                    if token.logprob is not None:
                        self._reply_logprobs += 1 + len(token.top)
            else:
                self._completion_tokens[event.index] = event.completion_tokens
                self.reasoning_tokens += event.reasoning_tokens
            yield event

    async def _merged(self) -> AsyncIterator[Event]:
        readers = [aiter(generation) for generation in self.generations]
        reads = {asyncio.ensure_future(anext(reader, None)): place for place, reader in enumerate(readers)}
        try:
            while reads:
                done, _ = await asyncio.wait(reads, return_when=asyncio.FIRST_COMPLETED)
                for read in done:
                    place = reads.pop(read)
                    if (event := read.result()) is not None:
                        reads[asyncio.ensure_future(anext(readers[place], None))] = place
                        yield replace(event, index=place * self._n + event.index)
        finally:
            for read in reads:
                if not read.cancel() and not read.cancelled():
                    read.exception()  # Marks it as seen: one failure is enough to report.

    async def whole(self, build: Callable[[list[Event]], BaseModel]) -> Response:
        """Wait for every choice, and answer with what `build` makes of their events."""

        async def gather() -> list[Event]:
            events, held = [], 0
            async for event in self.events():
                events.append(event)
                self._hold_logprobs(self._reply_logprobs - held)
                held = self._reply_logprobs
            return events

        events = await self.while_connected(gather())
        return await self.respond_with(lambda: build(events))

    async def respond_with(self, build: Callable[[], BaseModel]) -> Response:
        return self.respond(await self.while_connected(self.off_loop(lambda: to_json(build()))))

    def respond(self, content: str | bytes, media_type: str = "application/json") -> Response:
        return Response(content, headers=self._headers(), media_type=media_type)

    def stream(
        self,
        items: AsyncIterator[Item],
        framing: Framing = SSE_WITH_DONE,
        failure: Callable[[Exception], BaseModel] | None = None,
    ) -> Response:
        return Stream(items, framing, failure or self._failure, self._headers(), self._frame)

    async def _frame(self, frame: Callable[[Item], str], item: Item) -> str:
        """One item may hold all of the log-probabilities so far."""
        if self._logprobs + self._reply_logprobs <= _INLINE_LOGPROBS:
            return frame(item)
        return await self.off_loop(frame, item)

    def _failure(self, error: Exception) -> BaseModel:
        return error_body(self.http.scope, *explain(error))

    def _headers(self) -> dict[str, str]:
        texts = [*self.notices, *(text for generation in self.generations for text in generation.notices)]
        notices = as_variables(" ".join(dict.fromkeys(texts))).encode("unicode_escape").decode()
        if len(notices) > _NOTICE_CHARACTERS:
            notices = notices[:_NOTICE_CHARACTERS] + " ... and more."
        return {NOTICE_HEADER: notices} if notices else {}


def _prompt_logprobs(request: Request, generation: Generation) -> int:
    sampling = request.sampling
    if sampling.prompt_logprobs is None:
        return 0
    copies = request.n if isinstance(request.prompt, RawPrompt) else 1  # Each choice repeats a raw prompt's.
    return copies * max(generation.prompt_tokens - sampling.prompt_logprobs_start, 0) * (1 + sampling.prompt_logprobs)


async def _open(http: fastapi.Request) -> AsyncIterator[Exchange]:
    exchange = Exchange(http)
    try:
        yield exchange
    finally:  # FastAPI gets here once the response has been sent or has failed, a streamed one too.
        for generation in exchange.generations:
            generation.cancel()
        http.state.token_counts.add(exchange.prompt_tokens, exchange.cached_tokens, exchange.completion_tokens)
        exchange.cleanup.close()


CurrentExchange = Annotated[Exchange, Depends(_open)]
