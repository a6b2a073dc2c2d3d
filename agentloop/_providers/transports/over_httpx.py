"""The default transport, and the one over a user's own httpx or httpx2 client.

httpx's pool scans all its connections on every request, so its cost grows with their square.
Here each pool holds one connection, and each server's idle pools are kept on a stack.
"""

import functools
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from socket import socket
from typing import Any, TypeAlias
from urllib.request import getproxies

import anyio
import httpx

from agentloop._providers.transports import (
    CONNECT_SECONDS,
    KEEP_ALIVE,
    WRITE_STEP,
    HttpRequest,
    HttpResponse,
    library_of,
    ssl_context,
)

Origin: TypeAlias = tuple[str, str, int | None]
Pool: TypeAlias = httpx.AsyncHTTPTransport | httpx.AsyncClient

_LIMITS = httpx.Limits(
    max_connections=None, max_keepalive_connections=None, keepalive_expiry=KEEP_ALIVE
)


class HttpxTransport:
    def __init__(self) -> None:
        self._proxied = not {"http", "https", "all"}.isdisjoint(getproxies())
        self._parse = functools.lru_cache(maxsize=256)(_parse)
        self._all: set[Pool] = set()
        self._idle: dict[Origin, deque[tuple[float, Pool]]] = {}
        self._next_sweep = time.monotonic() + KEEP_ALIVE
        self._closed = False

    async def send(self, request: HttpRequest) -> HttpResponse:
        url, origin = self._parse(request.url)
        outgoing = httpx.Request(
            request.method,
            url,
            headers=request.headers,
            content=request.body,
            extensions=_timeouts(request),
        )
        outgoing.stream = _Upload(request)
        if time.monotonic() > self._next_sweep:
            await self._close_expired()
        if idle := self._idle.get(origin):
            pool = idle.pop()[1]
        else:
            # Only a client knows which hosts the environment's proxies apply to.
            kind = httpx.AsyncClient if self._proxied else httpx.AsyncHTTPTransport
            self._all.add(pool := kind(verify=ssl_context(url.scheme == "https"), limits=_LIMITS))
        try:
            if isinstance(pool, httpx.AsyncClient):
                response = await pool.send(outgoing, stream=True)
            else:
                response = await pool.handle_async_request(outgoing)
        except BaseException:
            await self._discard(pool)
            raise
        return HttpxResponse(response, functools.partial(self._release, origin, pool))

    async def aclose(self) -> None:
        self._closed = True
        self._idle.clear()
        while self._all:
            await self._discard(next(iter(self._all)))

    async def _release(self, origin: Origin, pool: Pool, reusable: bool) -> None:
        if reusable and not self._closed:
            self._idle.setdefault(origin, deque()).append((time.monotonic(), pool))
        else:  # after a cancellation, httpx can keep a connection that it never reuses
            await self._discard(pool)

    async def _discard(self, pool: Pool) -> None:
        self._all.discard(pool)
        with anyio.CancelScope(shield=True):
            await pool.aclose()

    async def _close_expired(self) -> None:
        now = time.monotonic()
        self._next_sweep = now + KEEP_ALIVE
        for idle in list(self._idle.values()):
            while idle and idle[0][0] < now - KEEP_ALIVE:
                await self._discard(idle.popleft()[1])
        self._idle = {origin: idle for origin, idle in self._idle.items() if idle}


class BorrowedTransport:
    """Sends with the user's client, which adds its own headers, hooks and auth."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.library = library_of(client, "AsyncClient")

    async def send(self, request: HttpRequest) -> HttpResponse:
        outgoing = self._client.build_request(
            request.method,
            request.url,
            headers=request.headers,
            content=request.body,
            extensions=_timeouts(request),
        )
        auth = self.library.USE_CLIENT_DEFAULT
        if request.auth is not None:  # the other library's has already been applied
            auth = request.auth if isinstance(request.auth, self.library.Auth) else None
        request.sent = True
        try:
            response = await self._client.send(
                outgoing, stream=True, auth=auth, follow_redirects=False
            )
            outgoing = response.request
        finally:
            request.headers = outgoing.headers
        return HttpxResponse(response, None)

    async def aclose(self) -> None:
        """The client is the user's to close."""


class _Upload(httpx.ByteStream):
    """A request's body. httpx reads it only once it has a connection."""

    def __init__(self, request: HttpRequest) -> None:
        super().__init__(request.body)
        self._request = request

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._request.sent, body = True, self._request.body
        for start in range(0, len(body), WRITE_STEP):
            yield body[start : start + WRITE_STEP]


class HttpxResponse(HttpResponse):
    __slots__ = "_chunks", "_ended", "_release", "_response"

    def __init__(self, response: Any, release: Callable[[bool], Awaitable[None]] | None) -> None:
        self.status, self.headers = response.status_code, response.headers.raw
        self._response, self._release, self._ended = response, release, False
        if response.is_stream_consumed:  # by a mock, an event hook or an auth flow
            self.headers = [pair for pair in self.headers if pair[0].lower() != b"content-encoding"]
            self._chunks: AsyncIterator[bytes] = response.aiter_bytes()
        else:
            self._chunks = aiter(response.stream)

    async def read(self) -> bytes:
        async for chunk in self._chunks:
            if chunk:
                return chunk
        self._ended = True
        return b""

    def socket(self) -> socket | None:
        extensions = self._response.extensions
        if extensions.get("http_version") == b"HTTP/1.1" and "network_stream" in extensions:
            return extensions["network_stream"].get_extra_info("socket")  # type: ignore[no-any-return]
        return None

    async def aclose(self) -> None:
        reusable = False
        try:
            if self._ended:
                await self._response.aclose()
                reusable = True
            else:
                with anyio.CancelScope(shield=True):
                    await self._response.aclose()
        finally:
            if self._release:
                await self._release(reusable)


def _parse(url: str) -> tuple[httpx.URL, Origin]:
    parsed = httpx.URL(url)
    return parsed, (parsed.scheme, parsed.host, parsed.port)


def _timeouts(request: HttpRequest) -> dict[str, Any]:
    seconds = request.timeout
    connect = min(seconds or CONNECT_SECONDS, CONNECT_SECONDS)
    return {"timeout": {"connect": connect, "read": seconds, "write": seconds, "pool": seconds}}


def basic_auth(user: str, password: str) -> httpx.Auth:
    return httpx.BasicAuth(user, password)
