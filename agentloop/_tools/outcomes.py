"""Builds the result that the model is shown for each way in which a call can end."""

import difflib
import json
import traceback
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from agentloop import _log
from agentloop._redaction import redact_advice
from agentloop._tools.result_content import json_value, result_content
from agentloop._tools.tool import NAME, Tool
from agentloop._types.content import WithArtifact, clip, text_of
from agentloop._types.events import ToolFinished
from agentloop._types.messages import ToolCall, ToolResult
from agentloop._types.severity import Severity
from agentloop._types.stops import Failure

MAX_ARTIFACT_CHARS = 2_000_000
DENIED, SKIPPED = "Denied", "Skipped"
TEMPORARY = "This error is temporary. Call {} again now, unless repeating it could do harm."
# A stored failure keeps these two facts only as words, so changing either changes the format.
MAY_HAVE_RUN, OUT_OF_TRIES = "may have taken effect", "it still failed on try"
_OUTCOME_UNKNOWN = (
    "this call was stopped before it reported back, so its outcome is unknown. "
    f"It {MAY_HAVE_RUN}: check before repeating it."
)
_LIKELY_BUGS = KeyError, IndexError, AttributeError, NameError, TypeError, AssertionError


def succeeded(call: ToolCall, tool: Tool, value: Any, max_chars: int | None) -> ToolFinished:
    artifact = None
    if type(value) is WithArtifact:
        kept = json_value(value.artifact, MAX_ARTIFACT_CHARS, "artifact", call.name)
        value, artifact = value.content, next(iter(kept), None)
    content = value if type(value) is str else result_content(value)
    if max_chars is not None and not tool.final:  # a final tool's output is restored from this
        content = clip(content, max_chars)
    result = ToolResult(
        tool_call_id=call.id,
        tool=call.name,
        content=content,
        artifact=artifact,
        handoff=tool._handoff,
    )
    return ToolFinished(call=call, result=result, _value=value if tool.final else None)


def failed(call: ToolCall, failure: Failure, note: str = "") -> ToolFinished:
    result = ToolResult(
        tool_call_id=call.id,
        tool=call.name,
        content=f"{failure.message}\n{note}" if note else failure.message,
        is_error=True,
        error_type=failure.error_type,
        severity=failure.severity,
    )
    return ToolFinished(call=call, result=result, error=failure)


def withdrawn(call: ToolCall, failure: Failure) -> ToolFinished:
    note = (
        f"This tool is unavailable for the rest of the run. Do not call {call.name} again. "
        "Continue without it, or tell the user that it failed."
    )
    outcome = failed(call, failure, note)
    return replace(outcome, result=replace(outcome.result, withdrawn=True))


def unknown_tool(call: ToolCall, names: Collection[str]) -> ToolFinished:
    name = call.name[:80]
    near = difflib.get_close_matches(name, names, n=1)
    hint = f"Did you mean {near[0]!r}? " if near else ""
    listing = f"The tools are: {', '.join(names)}. You have no result yet. Call the right tool now."
    listing = listing if names else "No tools are available."
    return _invalid_call(call, "UnknownTool", f"there is no tool named {name!r}. {hint}{listing}")


def invalid_arguments(call: ToolCall, problem: str) -> ToolFinished:
    text = f"{problem.rstrip('.')}. The tool did not run."
    if NAME.fullmatch(call.name):  # otherwise it is not known which tool the model meant
        text += f" You have no result yet. Call {call.name} again now, with corrected arguments."
    return _invalid_call(call, "InvalidArguments", text)


def malformed_arguments(call: ToolCall, text: str) -> ToolFinished:
    try:
        problem = f"found a {type(json.loads(text)).__name__}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    return invalid_arguments(
        call, f"the arguments must be one JSON object ({problem}). You sent: {text[:200]}"
    )


def cut_off(call: ToolCall) -> ToolFinished:
    problem = "your reply was cut off at the token limit. Make fewer or shorter calls"
    return invalid_arguments(call, problem)


def skipped(call: ToolCall, why: str) -> ToolFinished:
    return _error_without_verdict(call, SKIPPED, f"this call did not run, because {why}.")


def interrupted(call: ToolCall, tool: Tool | None) -> ToolFinished:
    """If the call must not happen twice, this ends the run, so that a person can check it."""
    outcome = _error_without_verdict(call, "Interrupted", _OUTCOME_UNKNOWN)
    if tool is None or tool.idempotent is not False:
        return outcome
    failure = Failure(
        tool=call.name,
        error_type="Interrupted",
        message=str(outcome.result.content),
        severity=Severity.UNFIXABLE,
        rule="its run ended during the call, and the tool is declared idempotent=False",
        advice=f"Find out whether call {call.id} took effect. The next resume() continues.",
    )
    return failed(call, failure)


def after_earlier_try(refusal: ToolFinished) -> ToolFinished:
    """A try was refused, but an earlier one may have run, so "it did not run" would be false."""
    call, failure = refusal.call, refusal.error
    if failure is None or failure.severity is not Severity.UNFIXABLE:
        return interrupted(call, None)
    return failed(call, replace(failure, message=f"{failure.error_type}: {_OUTCOME_UNKNOWN}"))


def denied(call: ToolCall, reason: str) -> ToolFinished:
    reason = reason and f"Reason: {reason}"
    return _error_without_verdict(
        call, DENIED, f"this call was not approved, and did not run. {reason}"
    )


def unanswered(call: ToolCall) -> ToolFinished:
    """An external call was handed out, so it may have been carried out."""
    text = "the conversation moved on before this call got a result. Its outcome is unknown."
    return _error_without_verdict(call, "Unanswered", text)


def log_failure(failure: Failure) -> None:
    """Log a failed call. A likely bug in the tool is logged as a warning, with its frames."""
    error, fixable = failure.exception, failure.severity is Severity.FIXABLE
    bug = not failure.recognised or (fixable and type(error) in _LIKELY_BUGS)
    # Source lines and locals are left out, because either may hold a secret.
    frames = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__ if error and bug else None)
        if not frame.f_globals.get("__name__", "").startswith("agentloop._tools.")
    ]
    (_log.warning if bug else _log.info)(
        "tool_failed",
        tool=failure.tool[:80],
        error_type=failure.error_type,
        severity=failure.severity,
        rule=failure.rule,
        error=failure.message,
        frames=(frames if len(frames) <= 40 else [*frames[:10], "...", *frames[-30:]]) or None,
    )


def _invalid_call(call: ToolCall, error_type: str, text: str) -> ToolFinished:
    failure = Failure(
        tool=call.name,
        error_type=error_type,
        message=redact_advice(f"{error_type}: {text}"),
        severity=Severity.FIXABLE,
        rule="the model's call was wrong, so the tool did not run",
    )
    return failed(call, failure)


def _error_without_verdict(call: ToolCall, error_type: str, text: str) -> ToolFinished:
    content = f"{error_type}: {text}".rstrip()
    result = ToolResult(
        tool_call_id=call.id, tool=call.name, content=content, is_error=True, error_type=error_type
    )
    return ToolFinished(call=call, result=result)


def was_transient(failure: Failure) -> bool:
    """Also if the executor has since made it unfixable, which adds a reason to its rule."""
    return (
        failure.severity is Severity.TRANSIENT
        or failure.retry_after is not None  # an open circuit has one too
        or any(f"; {why}" in failure.rule for why in (OUT_OF_TRIES, f"the call {MAY_HAVE_RUN}"))
    )


def is_unknown(result: ToolResult) -> bool:
    return result.is_error and (
        result.error_type in ("Interrupted", "Unanswered")
        or MAY_HAVE_RUN in text_of(result.content)
    )


def did_not_run(result: ToolResult) -> bool:
    not_started = DENIED, SKIPPED, "UnknownTool", "InvalidArguments", "CircuitOpen"
    return result.error_type in not_started and not is_unknown(result)
