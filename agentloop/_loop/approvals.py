"""What the plan needs to know first: which calls wait for a person, and what was decided."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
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

_DUPLICATE = (
    "it is identical to an earlier call in the same reply. If it really must happen twice, "
    "call it again"
)


async def hold_calls(
    message: AssistantMessage, tools: Mapping[str, Tool], context: Context
) -> tuple[AssistantMessage, dict[str, ToolFinished]]:
    """Mark the calls that need approval. The mark is stored with them, so it is decided once.

    Also returns the outcomes of calls that no person need see: duplicates, and held calls with
    invalid arguments. Those fail now, because a second validation might let them through.
    """
    calls, refused = [], _duplicates(message.tool_calls, tools)
    for call in message.tool_calls:
        held = call.id not in refused and await _needs_approval(tools.get(call.name), call, context)
        if isinstance(held, ToolFinished):
            refused[call.id], held = held, False
        calls.append(call if held == call.needs_approval else replace(call, needs_approval=held))
    same = tuple(calls) == message.tool_calls
    return message if same else replace(message, tool_calls=calls), refused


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


def _duplicates(calls: Sequence[ToolCall], tools: Mapping[str, Tool]) -> dict[str, ToolFinished]:
    """Identical calls of an `idempotent=False` tool in one reply run once."""
    found, seen = {}, list[tuple[str, object]]()
    for call in calls if len(calls) > 1 else ():
        tool = tools.get(call.name)
        if tool and tool.idempotent is False and call.malformed is None:
            with suppress(Exception):  # invalid arguments are reported when the call is executed
                if (identity := (call.name, tool._validate(call.arguments))) in seen:
                    found[call.id] = outcomes.skipped(call, _DUPLICATE)
                else:
                    seen.append(identity)
    return found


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
