"""An agent as another agent's tool."""

import dataclasses
from collections.abc import Callable
from typing import Any

from agentloop._loop.conversation import Conversation, start_run
from agentloop._loop.run import RunRequest
from agentloop._loop.settings import Settings
from agentloop._redaction import describe
from agentloop._tools.tool import Tool, ToolOptions, tool
from agentloop._types.context import Context
from agentloop._types.exceptions import FixableError, RunStopped, UnfixableError
from agentloop._types.messages import ToolResultMessage, UserMessage
from agentloop._types.results import RunResult
from agentloop._types.scope import scope_of
from agentloop._types.stops import StopReason

MAX_DEPTH = 5
"""How deeply sub-agents may be nested."""

_NO_APPROVALS = "Give that tool to the parent, or put needs_approval=True on as_tool() instead."


def subagent_tool(
    settings: Settings, conversation: Callable[[], Conversation[Any]], options: ToolOptions
) -> Tool:
    if held := [own.name for own in settings.tools.values() if own.needs_approval]:
        raise ValueError(
            f"A sub-agent cannot wait for a person, and its tool {held[0]!r} needs approval. "
            + _NO_APPROVALS
        )

    async def delegate(task: str, context: Context) -> Any:
        """Hand a task to another agent.

        Args:
            task: What to do, with all that it needs to know. It sees nothing else.
        """
        parent = scope_of(context)
        if parent and parent.depth >= MAX_DEPTH:
            raise FixableError(f"Agents can be nested {MAX_DEPTH} deep at most. Do it yourself.")
        if not task.strip():
            raise FixableError("The task is empty. Say what the agent must do.")
        request = RunRequest(prompt=UserMessage(task), deps=context.deps, parent=parent)
        child = conversation()
        try:
            return _output(await start_run(child, request).result())
        except Exception as error:
            done = [m for m in child.messages if isinstance(m, ToolResultMessage)]
            acted = {r.tool for message in done for r in message.results if not r.is_error} & once
            if isinstance(error, RunStopped) or not acted:
                raise
            raise UnfixableError(
                f"The agent failed after calling {min(acted)!r}, which must not happen twice. "
                + describe(error)
            ) from error

    once = {name for name, own in settings.tools.items() if own.idempotent is False}
    defaults: ToolOptions = {"timeout": None, "idempotent": False if once else None}
    # The child ends each of its own calls in bounded time, so it is never abandoned.
    return dataclasses.replace(tool(delegate, **defaults | options), _grace=None)


def _output(result: RunResult[Any]) -> Any:
    if result.stop_reason is StopReason.AWAITING_APPROVAL:
        raise UnfixableError(f"The sub-agent asked for approval. {_NO_APPROVALS}")
    if result.stop_reason in (StopReason.COMPLETED, StopReason.UNFIXABLE_ERROR):
        return result.output  # an unfixable stop raises here, and the parent keeps its reason
    failure = f" Its last error: {result.error.message}" if result.error else ""
    said = f" It last said: {result.text}" if result.text else ""
    raise FixableError(f"The agent stopped early, as {result.stop_reason}.{failure}{said}")
