"""One request's way through any number of limiters."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, NamedTuple

from ._native import Trail

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
ASGIApp = Callable[[Scope, Receive, Send], Awaitable[None]]
Admit = Callable[[Scope], Awaitable[ASGIApp | None]]

_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_ENDS = ("http.response.body", "http.response.pathsend", "websocket.http.response.body", "websocket.accept")
# A hang-up is seen only by reading, so this much of a held request's body may be kept in memory.
_READ_AHEAD = 1 << 20


class Response(NamedTuple):
    """What `refund_if` is shown of a finished response."""

    status: int
    headers: list[tuple[bytes, bytes]]


class Passage:
    """Stands between the server and the application, and is found at `scope["rediswall"]`."""

    __slots__ = ("_receive", "_send", "ahead", "finishing", "headers", "on_finish", "response", "trail")

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.trail: Trail | None = None
        self.headers: dict[bytes, bytes] = {}
        self.on_finish: list[Callable[[Response], Awaitable[None]]] = []
        self._receive = receive
        self._send = send
        self.response: Response | None = None
        self.ahead: deque[asyncio.Future[Message]] | None = None
        self.finishing: asyncio.Future[None] | None = None
        scope["rediswall"] = self

    def receive(self) -> Awaitable[Message]:
        return self.ahead.popleft() if self.ahead else self._receive()

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] in _STARTS:
            headers = [*message.get("headers", ()), *self.headers.items()]
            message = {**message, "headers": headers}
            self.response = Response(message.get("status", 101), headers) if self.on_finish else None
        if self.response and message["type"] in _ENDS and not message.get("more_body"):
            return self._send_last(message, self.response)
        return self._send(message)

    async def _send_last(self, message: Message, response: Response) -> None:
        await self._send(message)
        # A streaming response cancels the task that sent it as soon as it is complete.
        self.finishing = asyncio.ensure_future(self.finish(response))
        await asyncio.shield(self.finishing)

    async def finish(self, response: Response) -> None:
        while self.on_finish:
            await self.on_finish.pop()(response)

    async def hold(self, seconds: float) -> bool:
        """Waits for a leaky bucket. False if the client hangs up first."""
        ahead = self.ahead = self.ahead or deque()
        timer = asyncio.ensure_future(asyncio.sleep(seconds))
        size = 0
        try:
            while size < _READ_AHEAD and not timer.done():
                if not ahead or ahead[-1].done():
                    ahead.append(asyncio.ensure_future(self._receive()))
                reading = ahead[-1]
                await asyncio.wait((timer, reading), return_when=asyncio.FIRST_COMPLETED)
                if reading.done():
                    if reading.result()["type"].endswith(".disconnect"):
                        return False
                    size += len(reading.result().get("body", b"")) + 1024
            await timer
        finally:
            timer.cancel()
        return True


async def enter(app: ASGIApp, scope: Scope, receive: Receive, send: Send, admit: Admit | None = None) -> None:
    """Calls `app`, or what `admit` gives in its place, with a passage in the scope. That is a new one unless
    an outer limiter made it."""
    if "rediswall" in scope:
        return await ((admit and await admit(scope)) or app)(scope, receive, send)
    passage = Passage(scope, receive, send)
    try:
        await ((admit and await admit(scope)) or app)(scope, passage.receive, passage.send)
        if passage.finishing:
            await passage.finishing
    except Exception:
        # Something further out answers this with a 500, which does not pass through here.
        if passage.response is None:
            await passage.finish(Response(500, []))
        raise
    finally:
        for reading in passage.ahead or ():
            reading.cancel()
        del scope["rediswall"]
