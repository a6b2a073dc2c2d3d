"""Which calls must wait for a person, and whether a person's decisions are valid."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic_core import ValidationError

from agentloop import _log
from agentloop._loop.history import History
from agentloop._loop.plan import Step
from agentloop._redaction import describe
from agentloop._tools import outcomes
from agentloop._tools.tool import Tool
from agentloop._types.callbacks import resolved
from agentloop._types.context import Context
from agentloop._types.events import ToolFinished
from agentloop._types.exceptions import CannotResume
from agentloop._types.messages import AssistantMessage, ToolCall
from agentloop._types.schemas import problems


async def hold_calls(
    message: AssistantMessage, tools: Mapping[str, Tool], context: Context
) -> tuple[AssistantMessage, dict[str, ToolFinished]]:
    """Mark the calls that need approval. The mark is stored with them, so it is decided once.

    Also returns the outcomes of those whose arguments are invalid. They fail now, because a
    second validation might let them through with no approval.
    """
    calls, invalid = [], {}
    for call in message.tool_calls:
        held = await _needs_approval(tools.get(call.name), call, context)
        if isinstance(held, ToolFinished):
            invalid[call.id], held = held, False
        calls.append(call if held == call.needs_approval else replace(call, needs_approval=held))
    same = tuple(calls) == message.tool_calls
    return message if same else replace(message, tool_calls=calls), invalid


async def reopen(
    step: Step, history: History, approvals: Mapping[str, bool | str], context: Context
) -> Step:
    """A step that an earlier run left open, with the decisions on it and its recovered calls."""
    pending = {call.id for call in history.pending}
    recovered = [call for call in history.open_calls if call.id not in pending]
    refused = {}
    for call in recovered:
        # A history that was edited, or that predates the tool's rule, must not bypass an approval.
        tool = step.declared.get(call.name)
        unapproved = tool and tool.idempotent and call.id not in history.approved
        if unapproved and await _needs_approval(tool, call, context):
            refused[call.id] = outcomes.interrupted(call, tool)
    return replace(step, decisions=approvals, refused=refused, recovered={c.id for c in recovered})


async def _needs_approval(
    tool: Tool | None, call: ToolCall, context: Context
) -> bool | ToolFinished:
    """A call with invalid arguments gets its outcome instead. In any other doubt, ask a person."""
    if tool is None or tool.needs_approval is False or call.malformed is not None:
        return False
    arguments = None
    try:
        arguments = tool._validate(call.arguments)
        if tool.needs_approval is True:
            return True
        context = replace(context, call_id=call.id)
        return bool(await resolved(tool.needs_approval(arguments, context)))
    except Exception as error:
        if arguments is None and isinstance(error, ValidationError):
            return outcomes.invalid_arguments(call, problems(error))
        _log.warning("approval_predicate_failed", tool=tool.name, error=describe(error))
        return True


def check_offered(
    approvals: Mapping[str, bool | str], history: History, declared: Mapping[str, Tool]
) -> None:
    for call in history.pending:
        if approvals.get(call.id) is True and call.name not in declared:
            raise CannotResume(
                f"Call {call.id!r:.80} cannot be approved in this run, because prepare does not "
                f"offer the tool {call.name!r:.80}. The call is still pending. Resume with deps "
                "that allow the tool, or deny the call."
            )


def check_approvals(approvals: Mapping[str, bool | str], history: History) -> None:
    """A decision on a call that already has its result is allowed, and ignored."""
    if not isinstance(approvals, Mapping):
        raise TypeError("approvals must be a dict, such as {call.id: True}.")
    for id, decision in approvals.items():
        if id not in history.held:
            waiting = ", ".join(repr(call.id) for call in history.pending) or "none"
            raise CannotResume(
                f"No call with the id {id!r:.80} was held for approval in this conversation. "
                f"Use the ids in result.pending (now: {waiting})."
            )
        if not isinstance(decision, bool | str):
            raise TypeError(
                f"The decision on {id!r} is a {type(decision).__name__}. "
                "Pass True to approve, or False or a reason to deny."
            )
