"""Calls a user's function that may be sync or async."""

import inspect
from collections.abc import Awaitable, Callable
from typing import TypeAlias, TypeVar

from agentloop._types.events import Event

T = TypeVar("T")
MaybeAwaitable: TypeAlias = T | Awaitable[T]
OnEvent: TypeAlias = Callable[[Event], object]


async def resolved(value: MaybeAwaitable[T]) -> T:
    return await value if inspect.isawaitable(value) else value
