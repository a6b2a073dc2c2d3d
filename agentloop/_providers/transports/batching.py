"""Under load, lets a stream's tokens collect in its socket, so that each does not wake the process.

The kernel does the waiting. A socket is not reported as readable while it holds less than its
low-water mark, which is raised after a read and lowered when the next batch is due. So this works
under any HTTP library, and a full batch, or a connection that closes, is read at once.
"""

import asyncio
import platform
import re
import socket

from agentloop._providers.transports import HttpResponse
from agentloop._providers.transports.connections import forget_closed

MIN_STREAMS = 8
"""With fewer streams of text on an event loop, there is little CPU to save."""
BATCH_SECONDS = 0.06
BATCH_BYTES = 2**15
_TICK_SECONDS = 0.01
"""Batches fall due on ticks, so that several streams share a wake-up and none waits behind all."""

# Before 4.18, and on other systems, lowering the mark does not wake a reader.
SUPPORTED = platform.system() == "Linux" and (
    [int(number) for number in re.findall(r"\d+", platform.release())[:2]] >= [4, 18]
)


class _Schedule:
    """One event loop's streams of text, and those that are waiting for each tick."""

    def __init__(self) -> None:
        self.streams = 0
        self._due: dict[int, list[Batches]] = {}

    def add(self, batches: "Batches") -> None:
        loop = asyncio.get_running_loop()
        tick = int((loop.time() + BATCH_SECONDS) / _TICK_SECONDS)
        if tick not in self._due:
            self._due[tick] = []
            loop.call_at(tick * _TICK_SECONDS, self._release, tick)
        self._due[tick].append(batches)

    def _release(self, tick: int) -> None:
        for batches in self._due.pop(tick):
            batches.release()


_schedules: dict[asyncio.AbstractEventLoop, _Schedule] = {}


class Batches:
    """One stream, from its first text. It must be closed before its response is."""

    __slots__ = "_held", "_schedule", "_socket"

    def __init__(self, response: HttpResponse) -> None:
        loop = asyncio.get_running_loop()
        if loop not in _schedules:
            forget_closed(_schedules)
            _schedules[loop] = _Schedule()
        self._schedule = _schedules[loop]
        self._schedule.streams += 1
        self._socket, self._held = response.own_socket(), False

    def hold(self) -> None:
        """Call this after each read."""
        if not self._held and self._socket and self._schedule.streams >= MIN_STREAMS:
            self._held = True
            self._set_mark(BATCH_BYTES)
            self._schedule.add(self)

    def release(self) -> None:
        if self._held:
            self._held = False
            self._set_mark(1)

    def close(self) -> None:
        self.release()
        self._schedule.streams -= 1

    def _set_mark(self, size: int) -> None:
        try:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)  # type: ignore[union-attr]
        except (OSError, ValueError):  # it is closed. uvloop's sockets raise the second
            self._socket = None
            self._held = False
