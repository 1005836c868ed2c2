"""The socket: who gets a session, and the limits that end one."""

import asyncio
import contextlib
from collections.abc import Sized

from fastapi import APIRouter, WebSocket, WebSocketDisconnect
from starlette.exceptions import HTTPException

from app.manager import ModelManager
from app.protocols.common.errors import CodedError, error_response, validated
from app.protocols.common.memory import INLINE_BYTES, off_loop
from app.protocols.common.wire import parse_json
from app.protocols.openai.realtime.events import ClientEvent, EventQueue, error_fields, event_json
from app.protocols.openai.realtime.session import RealtimeSession
from app.server.middleware.body import check_shape
from engine import Engine, EngineError, InvalidRequest, TooLarge

MAX_SESSIONS = 32
MAX_EVENT_BYTES = 15 << 20  # At 16 MiB uvicorn closes the socket.
MAX_UNSENT_BYTES = 32 << 20
IDLE_SECONDS = 300.0
_MOST_UNHANDLED = 4096
_POLICY_VIOLATION = 1008

router = APIRouter()


@router.websocket("/v1/realtime")
async def realtime(socket: WebSocket) -> None:
    state = socket.app.state
    if len(state.sockets) >= MAX_SESSIONS:
        message = f"The server already has {MAX_SESSIONS} realtime sessions. Retry when one has closed."
        return await socket.send_denial_response(error_response(socket.scope, 503, message))
    state.sockets.add(id(socket))
    refusal: EngineError | None
    try:
        # Never the subprotocol that carries the key.
        await socket.accept("realtime" if "realtime" in socket.scope.get("subprotocols", ()) else None)
        models: ModelManager = state.models
        with models.use(models.names.find(socket.query_params.get("model")), lasting=True) as engine:
            refusal = await _serve(socket, engine, min(MAX_EVENT_BYTES, int(state.settings.max_body_mb * 2**20)))
    except EngineError as error:
        refusal = error
    finally:
        state.sockets.remove(id(socket))
    if refusal:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError, TimeoutError):
            async with asyncio.timeout(1):
                fields = error_fields(refusal)
                await socket.send_text(event_json("error", error=fields))
                await socket.close(_POLICY_VIOLATION, fields["code"])
    return None


class _Inbox:
    """Events wait here while one is handled, so that the socket is still read and a client that leaves is noticed."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[bytes] = asyncio.Queue(_MOST_UNHANDLED)
        self._size, self._shrunk = 0, asyncio.Event()
        self.handling = True
        self.responses: Sized = ()
        """A session that is at work, on an event or on these, does not expire."""

    async def put(self, raw: bytes) -> None:
        while self._size > MAX_EVENT_BYTES:
            self._shrunk.clear()
            await self._shrunk.wait()
        self._size += len(raw)
        await self._queue.put(raw)

    async def next(self) -> bytes:
        self.handling = False
        raw = await self._queue.get()
        self.handling = True
        self._size -= len(raw)
        self._shrunk.set()
        return raw


async def _serve(socket: WebSocket, engine: asyncio.Future[Engine], most_bytes: int) -> CodedError | None:
    """Events that come while the model loads wait in the inbox."""
    inbox = _Inbox()
    reader = asyncio.create_task(_read(socket, inbox))
    session = asyncio.create_task(_run_session(socket, engine, inbox, most_bytes))
    try:
        await asyncio.wait((reader, session), return_when=asyncio.FIRST_COMPLETED)
    finally:
        reader.cancel()
        session.cancel()
    if reader.done():
        await asyncio.wait([session])  # So that its responses are counted in the log's line.
        return reader.result()
    return session.result()


async def _run_session(socket: WebSocket, engine: asyncio.Future[Engine], inbox: _Inbox, most_bytes: int) -> CodedError:
    events, transcribing = EventQueue(), socket.query_params.get("intent") == "transcription"
    models, token_counts = socket.app.state.models, socket.state.token_counts
    session = RealtimeSession(await engine, models, events, token_counts, transcribing)
    inbox.responses = session.responses
    tasks = asyncio.create_task(_write(socket, events)), asyncio.create_task(session.transcribe())
    try:
        while events.size <= MAX_UNSENT_BYTES:
            await _handle(session, await inbox.next(), events, most_bytes)
            await asyncio.sleep(0)  # A burst of events would otherwise keep the loop from everybody else.
        return CodedError("client_too_slow", "The client has stopped reading its events.")
    finally:
        session.close()
        for task in tasks:
            task.cancel()


async def _write(socket: WebSocket, events: EventQueue) -> None:
    with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # The socket has closed, which `_read` sees too.
        while True:
            await socket.send_text(await events.next())


async def _read(socket: WebSocket, inbox: _Inbox) -> CodedError | None:
    """Until the client leaves, or has been idle too long."""
    while True:
        try:
            async with asyncio.timeout(IDLE_SECONDS):
                message = await socket.receive()
        except TimeoutError:
            if inbox.handling or inbox.responses:
                continue
            return CodedError("session_expired", f"No event came for {IDLE_SECONDS:g} s. Connect again.")
        if message["type"] == "websocket.disconnect":
            return None
        await inbox.put(message.get("bytes") or (message.get("text") or "").encode())
        del message  # An idle session would keep its last event.


async def _handle(session: RealtimeSession, raw: bytes, events: EventQueue, most_bytes: int) -> None:
    size, data = len(raw), None
    try:
        if size > most_bytes:
            raise TooLarge(f"The event has {size:,} bytes; the limit is {most_bytes:,}. Send it in parts.")
        if size < INLINE_BYTES:
            event = validated(ClientEvent, data := _parsed(raw))
        else:
            data = await off_loop(size, _parsed, raw)
            event = await off_loop(size, validated, ClientEvent, data)
        await session.handle(event, size)
    except Exception as error:
        cause = data.get("event_id") if data else None
        event_id = cause[:512] if isinstance(cause, str) else None
        events.send("error", error=error_fields(error) | {"event_id": event_id})


def _parsed(raw: bytes) -> dict[str, object]:
    try:
        check_shape(raw)
        data = parse_json(raw)
    except HTTPException as error:
        raise InvalidRequest(error.detail) from None
    except ValueError as error:
        raise CodedError("invalid_json", f"The event is {error}. Audio goes in input_audio_buffer.append.") from None
    if not isinstance(data, dict):
        raise CodedError("invalid_json", "An event must be a JSON object.")
    return data
