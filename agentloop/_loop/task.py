"""A run's own task, which turns every kind of cancellation into one.

`Task.cancel()` cuts through shields, and can come twice. So the caller's task only waits. When it
is cancelled, in whatever way, it cancels the run's scope and waits on, until the run has closed its
connection, let the calls that must finish do so, and left a valid history.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, Generic, TypeVar

import anyio

from agentloop import _log
from agentloop._redaction import describe

T = TypeVar("T")

_running: set[asyncio.Task[Any]] = set()  # the event loop holds tasks only weakly


class RunTask(Generic[T]):
    def __init__(
        self,
        run: Callable[[anyio.CancelScope], Awaitable[T]],
        report: Callable[[T], Awaitable[None]] | None = None,
    ) -> None:
        """`run` enters the scope itself, and raises CancelledError if that was cancelled.

        `report` is given the result. Cancelling cuts it short, but the result stands.
        """
        self._scopes = running, reporting = anyio.CancelScope(), anyio.CancelScope()

        async def main() -> T:
            result = await run(running)
            if report and not reporting.cancel_called:
                with reporting:
                    await report(result)
            return result

        self.task = asyncio.get_running_loop().create_task(main(), name="agentloop run")
        _running.add(self.task)
        self.task.add_done_callback(_running.discard)

    async def result(self) -> T:
        try:
            await asyncio.wait((self.task,))
        except asyncio.CancelledError:
            await self.cancel()
            raise
        return self.task.result()

    async def cancel(self) -> None:
        """Return once the run has ended. A cancellation that comes meanwhile is raised then."""
        for scope in self._scopes:
            scope.cancel()
        postponed = None
        with anyio.CancelScope(shield=True):
            while not self.task.done():
                try:
                    await asyncio.wait((self.task,))
                except asyncio.CancelledError as cancellation:
                    postponed = cancellation
        if not self.task.cancelled() and (error := self.task.exception()):
            _log.warning("run_failed_unobserved", error=describe(error))
        if postponed:
            raise postponed
