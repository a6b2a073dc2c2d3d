"""A client's open HTTP connections, kept separately for each event loop that uses it.

httpx's pool scans all its connections on every request, so its cost grows with their square.
Here each pool holds one connection, and each server's idle pools are kept on a stack.
"""

import asyncio
import contextlib
import functools
import importlib.util
import os
import ssl
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Awaitable
from typing import Any, Literal, TypeAlias
from urllib.request import getproxies

import anyio
import httpx

from agentloop._types.exceptions import missing_extra

Http: TypeAlias = Literal["httpx", "aiohttp"] | httpx.AsyncClient | None
Origin: TypeAlias = tuple[str, str, int | None]

KEEP_ALIVE = 30.0
_LIMITS = httpx.Limits(
    max_connections=None, max_keepalive_connections=None, keepalive_expiry=KEEP_ALIVE
)


class Pool:
    """A transport, and a client over it for the requests that need one."""

    __slots__ = ("_client", "_transport", "idle_since")

    def __init__(self, aiohttp: bool, secure: bool, proxied: bool) -> None:
        client: Any = httpx.AsyncClient
        transport: Any = httpx.AsyncHTTPTransport
        if aiohttp:
            from httpx_aiohttp import AiohttpTransport, HttpxAiohttpClient

            client, transport = HttpxAiohttpClient, AiohttpTransport
        trust = os.getenv("SSL_CERT_FILE"), os.getenv("SSL_CERT_DIR")
        settings = {"verify": _ssl_context(trust if secure else None), "limits": _LIMITS}
        # Only a client knows which hosts the environment's proxies apply to.
        self._client: httpx.AsyncClient | None = client(**settings) if proxied else None
        self._transport: Any = None if proxied else transport(**settings)
        self.idle_since = 0.0

    def send(self, request: httpx.Request, auth: httpx.Auth | None) -> Awaitable[httpx.Response]:
        if auth is None and self._transport is not None:
            return self._transport.handle_async_request(request)  # type: ignore[no-any-return]
        if self._client is None:
            self._client = httpx.AsyncClient(transport=self._transport)
        return self._client.send(request, stream=True, auth=auth)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await (self._client or self._transport).aclose()


class Pools:
    """The pools of one event loop."""

    def __init__(self, aiohttp: bool, still_open: set["Pools"]) -> None:
        self._still_open = still_open
        still_open.add(self)
        self._aiohttp = aiohttp
        self._proxied = not {"http", "https", "all"}.isdisjoint(getproxies())
        self._all: set[Pool] = set()
        self._idle: dict[Origin, deque[Pool]] = {}
        self._shared: dict[bool, Pool] = {}
        self._next_sweep = time.monotonic() + KEEP_ALIVE
        self.closed = False

    async def take(self, origin: Origin) -> Pool:
        secure = origin[0] == "https"
        if self._aiohttp:  # aiohttp's own pool scales, so one is shared
            if secure not in self._shared:
                self._shared[secure] = self._new(secure)
            return self._shared[secure]
        if time.monotonic() > self._next_sweep:
            await self._close_expired()
        idle = self._idle.get(origin)
        return idle.pop() if idle else self._new(secure)

    def give_back(self, origin: Origin, pool: Pool) -> None:
        if not self._aiohttp and not self.closed:
            pool.idle_since = time.monotonic()
            self._idle.setdefault(origin, deque()).append(pool)

    async def discard(self, pool: Pool) -> None:
        """Close a pool. After a cancellation, httpx can keep a connection that it never reuses."""
        if not self._aiohttp:
            self._all.discard(pool)
            await pool.aclose()

    async def aclose(self) -> None:
        self.closed = True
        self._idle.clear()
        while self._all:
            await self._all.pop().aclose()
        self._still_open.discard(self)

    def start_closing(self) -> None:
        if not self.closed:
            self._closing = asyncio.create_task(self.aclose())

    def disown(self) -> None:
        """In a forked child: leave the parent's connections open, and never use them."""
        self.closed = True
        _INHERITED.extend(self._all)
        self._all.clear()

    def _new(self, secure: bool) -> Pool:
        pool = Pool(self._aiohttp, secure, self._proxied)
        self._all.add(pool)
        return pool

    async def _close_expired(self) -> None:
        """Close the connections that have been idle for longer than `KEEP_ALIVE`."""
        now = time.monotonic()
        self._next_sweep = now + KEEP_ALIVE
        for idle in list(self._idle.values()):
            while idle and idle[0].idle_since < now - KEEP_ALIVE:
                await self.discard(idle.popleft())
        self._idle = {origin: idle for origin, idle in self._idle.items() if idle}


class Connections:
    """The connections that copies of a client share. They close with it or with their loop."""

    def __init__(self, http: Http) -> None:
        if not isinstance(http, httpx.AsyncClient) and http not in (None, "httpx", "aiohttp"):
            raise ValueError(
                f'http must be "httpx", "aiohttp" or an httpx.AsyncClient, not {http!r}.'
            )
        if http == "aiohttp" and importlib.util.find_spec("httpx_aiohttp") is None:
            raise missing_extra("aiohttp", 'Client(http="aiohttp")')
        self.borrowed = http if isinstance(http, httpx.AsyncClient) else None
        self._aiohttp = http == "aiohttp"
        self.uses_httpx_transport = not (self._aiohttp or self.borrowed)
        self._loops: dict[asyncio.AbstractEventLoop, Pools] = {}
        weakref.finalize(self, _close_abandoned, self._loops).atexit = False

    async def pools(self) -> Pools:
        loop = asyncio.get_running_loop()
        pools = self._loops.get(loop)
        if pools is None or pools.closed:
            forget_closed(self._loops)
            if loop not in _OPEN:
                forget_closed(_OPEN)
                _OPEN[loop] = set(), _close_at_shutdown(loop)
                await anext(_OPEN[loop][1])
            pools = self._loops[loop] = Pools(self._aiohttp, _OPEN[loop][0])
        return pools

    async def aclose(self) -> None:
        if pools := self._loops.pop(asyncio.get_running_loop(), None):
            await pools.aclose()


def forget_closed(by_loop: dict[asyncio.AbstractEventLoop, Any]) -> None:
    for loop in list(by_loop):
        if loop.is_closed():
            by_loop.pop(loop, None)


# Pools stay here until they are fully closed, so that their sockets are never left to the garbage
# collector, and a close that the loop's shutdown cancels is finished afterwards.
_OPEN: dict[asyncio.AbstractEventLoop, tuple[set[Pools], AsyncGenerator[None, None]]] = {}
_INHERITED: list[Pool] = []
"""Kept from the garbage collector, which would close them under the parent."""


def _disown_inherited_pools() -> None:
    for still_open, _ in _OPEN.values():
        for pools in still_open:
            pools.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_inherited_pools)


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    """An event loop closes its suspended generators last, once its tasks have ended."""
    try:
        yield
    finally:
        if not loop.is_closed():
            for pools in list(_OPEN.pop(loop)[0]):
                await pools.aclose()


def _close_abandoned(by_loop: dict[asyncio.AbstractEventLoop, Pools]) -> None:
    """Close the pools of a client that was garbage collected. This may run in any thread."""
    for loop, pools in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(pools.start_closing)


@functools.lru_cache(maxsize=4)
def _ssl_context(trust: tuple[str | None, str | None] | None) -> ssl.SSLContext:
    # Loading certificates is slow, so plain HTTP gets a context with no certificates.
    return httpx.create_ssl_context() if trust else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
