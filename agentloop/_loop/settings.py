"""An agent's settings, checked and ready for the loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from agentloop._loop.limits import Limits
from agentloop._retry.strategy import RetryStrategy
from agentloop._taxonomy.registry import ErrorRegistry
from agentloop._tools.breaker import CircuitBreaker
from agentloop._tools.tool import Tool
from agentloop._types.callbacks import MaybeAwaitable, resolved
from agentloop._types.calls import CallArgs, Model, WebSearch
from agentloop._types.content import Content
from agentloop._types.context import Context
from agentloop._types.scope import Models, scope_of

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
    read_output: Callable[[str], Any] | None
    """From an accepted text to its output, if the strategy only validates a type."""
    limits: Limits
    fallback: tuple[str | Model, ...]
    parallel_tools: bool
    max_result_chars: int | None
    prepare: tuple[Prepare, ...]
    check_prompt: CheckPrompt | None
    models: Models

    async def instructions_for(self, context: Context) -> str | None:
        given = self.instructions
        text = await resolved(given(context)) if callable(given) else given
        if not isinstance(text, str | None):
            raise TypeError(f"instructions returned {type(text).__name__}. Return a string.")
        return text

    async def prepared(self, call_args: CallArgs) -> tuple[CallArgs, Mapping[str, Tool]]:
        """The request after the `prepare` functions, and the tools that it declares."""
        for prepare in self.prepare:
            context, call_args = call_args.context, await resolved(prepare(call_args))
            if not isinstance(call_args, CallArgs):
                raise TypeError(
                    f"The prepare function {prepare!r} returned {type(call_args).__name__}. "
                    "Return call_args, or call_args.replace(...)."
                )
            if scope_of(call_args.context) is None:
                call_args = call_args.replace(context=context)
        if call_args.tools is self.call_args.tools:
            return call_args, self.tools
        local = [t for t in call_args.tools if type(t) is not WebSearch]
        found = (t if isinstance(t, Tool) else self.tools.get(t.name) for t in local)
        return call_args, {tool.name: tool for tool in found if tool}
