"""An agent's settings, checked and ready for the loop."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from agentloop._loop.limits import Limits
from agentloop._retry.strategy import RetryStrategy
from agentloop._taxonomy.registry import ErrorRegistry
from agentloop._tools.breaker import CircuitBreaker
from agentloop._tools.tool import Tool
from agentloop._types.callbacks import MaybeAwaitable
from agentloop._types.calls import CallArgs, Model
from agentloop._types.content import Content
from agentloop._types.context import Context
from agentloop._types.scope import Models

Prepare: TypeAlias = Callable[[CallArgs], MaybeAwaitable[CallArgs]]
CheckPrompt: TypeAlias = Callable[[Content, Context], object]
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
    read_output: Callable[[str], Awaitable[Any]] | None
    """From an accepted text to its output, if the strategy only validates a type."""
    limits: Limits
    fallback: tuple[str | Model, ...]
    parallel_tools: bool
    max_result_chars: int | None
    prepare: tuple[Prepare, ...]
    check_prompt: CheckPrompt | None
    models: Models
