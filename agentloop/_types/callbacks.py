"""Calls a user's function that may be sync or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from agentloop._types.calls import Emit
from agentloop._types.events import Event

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]
OnEvent: TypeAlias = Callable[[Event], object]


async def resolved(value: MaybeAwaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value


def as_emit(on_event: OnEvent | None) -> Emit | None:
    if on_event is None or inspect.iscoroutinefunction(on_event):
        return on_event
    if not callable(on_event):
        raise TypeError(f"on_event must be a function, not a {type(on_event).__name__}.")

    async def emit(event: Event) -> None:
        outcome = on_event(event)
        if outcome is not None and inspect.isawaitable(outcome):
            await outcome

    return emit
