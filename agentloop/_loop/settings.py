"""An agent's settings, checked and ready for the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from agentloop._loop.limits import Limits
from agentloop._providers.client import Client
from agentloop._retry.strategy import RetryStrategy
from agentloop._taxonomy.registry import ErrorRegistry
from agentloop._tools.breaker import CircuitBreaker
from agentloop._tools.tool import Tool
from agentloop._types.callbacks import MaybeAwaitable
from agentloop._types.calls import CallArgs, Model
from agentloop._types.context import Context

Prepare: TypeAlias = Callable[[CallArgs], MaybeAwaitable[CallArgs]]
Instructions: TypeAlias = str | Callable[[Context], MaybeAwaitable[str | None]]


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    name: str | None
    call_args: CallArgs
    """What every run's first request starts from."""
    instructions: Instructions | None
    tools: Mapping[str, Tool]
    errors: ErrorRegistry
    breaker: CircuitBreaker | None
    strategy: RetryStrategy[Any] | None
    limits: Limits
    fallback: tuple[str | Model, ...]
    parallel_tools: bool
    max_result_chars: int | None
    prepare: tuple[Prepare, ...]
    client: Client
