"""A client's transports: one for each event loop that uses it, closed however that ends."""

import asyncio
import contextlib
import os
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any

import anyio

from agentloop._providers.transports import Http, Transport, library_of
from agentloop._types.exceptions import missing_extra


class Connections:
    """The connections that copies of a client share. They close with it or with their loop."""

    def __init__(self, http: Http) -> None:
        self.borrowed: Any = http if library_of(http, "AsyncClient") else None
        self._open = _opener(http, self.borrowed)
        self._loops: dict[asyncio.AbstractEventLoop, Transport] = {}
        weakref.finalize(self, _close_abandoned, self._loops).atexit = False

    async def transport(self) -> Transport:
        loop = asyncio.get_running_loop()
        if loop not in _OPEN:
            forget_closed(_OPEN)
            _OPEN[loop] = set(), _close_at_shutdown(loop)
            await anext(_OPEN[loop][1])
        transport = self._loops.get(loop)
        if transport is None or transport not in _OPEN[loop][0]:
            forget_closed(self._loops)
            transport = self._loops[loop] = self._open()
            _OPEN[loop][0].add(transport)
        return transport

    async def aclose(self) -> None:
        if transport := self._loops.pop(asyncio.get_running_loop(), None):
            with anyio.CancelScope(shield=True):
                await _close(transport)


def _opener(http: Http, borrowed: Any) -> Callable[[], Transport]:
    """The library is imported now, because that would stall the event loop at the first request."""
    if http == "aiohttp":
        try:
            from agentloop._providers.transports.over_aiohttp import AiohttpTransport
        except ImportError:
            raise missing_extra("aiohttp", 'Client(http="aiohttp")') from None
        return AiohttpTransport
    if borrowed is None and http not in (None, "httpx"):
        raise ValueError(
            f'http must be "httpx", "aiohttp", an httpx.AsyncClient or an httpx2.AsyncClient, '
            f"not {http!r}."
        )
    from agentloop._providers.transports.over_httpx import BorrowedTransport, HttpxTransport

    return HttpxTransport if borrowed is None else lambda: BorrowedTransport(borrowed)


def forget_closed(by_loop: dict[asyncio.AbstractEventLoop, Any]) -> None:
    for loop in list(by_loop):
        if loop.is_closed():
            by_loop.pop(loop, None)


# A transport stays here until it is fully closed, so that its sockets are never left to the garbage
# collector, and a close that the loop's shutdown cancels is finished afterwards.
_OPEN: dict[asyncio.AbstractEventLoop, tuple[set[Transport], AsyncGenerator[None, None]]] = {}
_CLOSING: set[asyncio.Task[None]] = set()
_INHERITED: list[Transport] = []
"""Kept from the garbage collector, which would close them under the parent."""


async def _close(transport: Transport) -> None:
    entry = _OPEN.get(asyncio.get_running_loop())
    if entry and transport in entry[0]:
        await transport.aclose()
        entry[0].discard(transport)


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    """An event loop closes its suspended generators last, once its tasks have ended."""
    try:
        yield
    finally:
        if not loop.is_closed():
            for transport in list(_OPEN.pop(loop)[0]):
                await transport.aclose()


def _close_abandoned(by_loop: dict[asyncio.AbstractEventLoop, Transport]) -> None:
    """Close the transports of a client that was garbage collected. This may run in any thread."""
    for loop, transport in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_start_closing, loop, transport)


def _start_closing(loop: asyncio.AbstractEventLoop, transport: Transport) -> None:
    if loop in _OPEN and transport in _OPEN[loop][0]:
        _CLOSING.add(task := loop.create_task(_close(transport)))
        task.add_done_callback(_CLOSING.discard)


def _disown_inherited() -> None:
    """In a forked child: leave the parent's connections open, and never use them."""
    for transports, _ in _OPEN.values():
        _INHERITED.extend(transports)
        transports.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_inherited)
