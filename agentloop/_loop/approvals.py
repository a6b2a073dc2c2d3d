"""Which calls wait for a person, and what the person decided."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic_core import ValidationError

from agentloop import _log
from agentloop._loop.history import History
from agentloop._loop.run import Run
from agentloop._redaction import describe
from agentloop._tools import outcomes
from agentloop._tools.tool import Tool
from agentloop._types.callbacks import resolved
from agentloop._types.context import Context
from agentloop._types.exceptions import CannotResume
from agentloop._types.messages import AssistantMessage, ToolCall
from agentloop._types.schemas import problems


async def hold_for_approval(run: Run, message: AssistantMessage) -> AssistantMessage:
    """Mark the calls that need approval. The mark is stored with them, so it is decided once."""
    calls = []
    for call in message.tool_calls:
        tool, held = run.tools.get(call.name), False
        if tool and tool.needs_approval and call.id not in run.decided and call.malformed is None:
            try:
                held = await needs_approval(tool, call, run.context())
            except ValidationError as error:
                # Not worth a person's time. It is failed now, since a second look might pass it.
                run.decided[call.id] = outcomes.invalid_arguments(call, problems(error))
        calls.append(call if held == call.needs_approval else replace(call, needs_approval=held))
    return message if tuple(calls) == message.tool_calls else replace(message, tool_calls=calls)


async def needs_approval(tool: Tool, call: ToolCall, context: Context) -> bool:
    """Raises ValidationError for invalid arguments. In any other doubt, a person is asked."""
    if tool.needs_approval is False:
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
            raise
        _log.warning("approval_predicate_failed", tool=tool.name, error=describe(error))
        return True


def check_approvals(approvals: Mapping[str, bool | str], history: History) -> None:
    """A decision on a call that is settled already is allowed, and ignored."""
    if not isinstance(approvals, Mapping):
        raise TypeError("approvals is a dict, such as {call.id: True for call in result.pending}.")
    if not approvals:
        return
    known = {
        call.id
        for message in history.closed
        if isinstance(message, AssistantMessage)
        for call in message.tool_calls
        if call.needs_approval
    }
    for id, decision in approvals.items():
        if id not in known:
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
