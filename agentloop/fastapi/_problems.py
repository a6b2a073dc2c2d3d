"""Which status and problem details (RFC 9457) each of agentloop's exceptions becomes."""

import json
import math
from http import HTTPStatus
from typing import Any, TypeAlias

from fastapi import FastAPI, Request, Response

from agentloop import _log
from agentloop._loop.history import History
from agentloop._redaction import describe
from agentloop._types.exceptions import (
    CannotResume,
    ConversationBusy,
    InvalidHistory,
    ModelError,
    ModelErrorKind,
    RetriesExhausted,
    RunStopped,
    StoreError,
)
from agentloop._types.stops import StopReason
from agentloop.fastapi._visibility import Show, Shown, checked, visible_call

Problem: TypeAlias = dict[str, Any]
_Row: TypeAlias = tuple[int, str, str]
"""Status, code and detail. The detail is fixed text, because an exception's own is private."""

_ROWS: dict[type[Exception], _Row] = {
    RunStopped: (422, "stopped", "The run was stopped before it had an answer."),
    ModelError: (502, "model_error", "The model could not be asked."),
    RetriesExhausted: (502, "retries_exhausted", "The model gave no acceptable answer."),
    ConversationBusy: (409, "conversation_busy", "This conversation has a run in progress."),
    StoreError: (503, "store_error", "The conversation could not be read or saved."),
    CannotResume: (422, "cannot_resume", "This conversation has no such call or run to resume."),
    InvalidHistory: (422, "invalid_history", "The messages are not a usable conversation."),
}
EXPECTED = tuple(_ROWS)
_BUG: _Row = 500, "internal_error", "The run failed."

# The provider's own status is never passed on: its 401 and 429 are about us, not our caller.
_UNAVAILABLE: _Row = 503, "model_unavailable", "The model is unavailable. Try again later."
_KINDS: dict[ModelErrorKind, _Row] = {
    ModelErrorKind.RATE_LIMIT: _UNAVAILABLE,
    ModelErrorKind.OVERLOADED: _UNAVAILABLE,
    ModelErrorKind.TIMEOUT: (504, "model_timeout", "The model did not answer in time."),
    ModelErrorKind.CONTEXT_OVERFLOW: (
        413,
        "context_overflow",
        "The conversation is too long for the model. Start a new one.",
    ),
}

# A spent budget is a 4xx, so that clients which retry every 5xx do not spend it again.
_OVER_BUDGET = 422, "The request took more work than one run may do. Ask for less at a time."
_STOPS: dict[StopReason, tuple[int, str]] = {
    StopReason.UNFIXABLE_ERROR: (502, "Something that the agent depends on has failed."),
    StopReason.REPEATED_FAILURE: (502, "The agent kept meeting the same failure."),
    StopReason.NO_PROGRESS: (502, "The agent made no progress."),
    StopReason.TRUNCATED: (502, "The answer was cut off."),
    StopReason.STEP_LIMIT: _OVER_BUDGET,
    StopReason.TOKEN_LIMIT: _OVER_BUDGET,
    StopReason.COST_LIMIT: _OVER_BUDGET,
    StopReason.TIME_LIMIT: (504, "The run's time ran out."),
    StopReason.REFUSED: (422, "The model declined to answer."),
    StopReason.AWAITING_APPROVAL: (409, "A tool call awaits approval."),
}


def add_exception_handlers(app: FastAPI, *, show: Show = ()) -> None:
    """Answer agentloop's exceptions with a fitting status and an `application/problem+json` body.

    This covers `RunStopped`, `ModelError`, `RetriesExhausted`, `ConversationBusy`, `StoreError`,
    `CannotResume` and `InvalidHistory`. A handler that the app has for one of them is kept.

    Args:
        app: The application.
        show: "errors" adds the exception's redacted text, and "arguments" those of pending calls.
    """
    shown = checked(show)

    async def handle(request: Request, error: Exception) -> Response:
        return problem_response(reported(error, shown))

    for kind in EXPECTED:
        app.exception_handlers.setdefault(kind, handle)


def problem(status: int, code: str, detail: str) -> Problem:
    return {"title": HTTPStatus(status).phrase, "status": status, "code": code, "detail": detail}


def problem_of(error: Exception, shown: Shown) -> Problem:
    status, code, detail = next((r for kind, r in _ROWS.items() if isinstance(error, kind)), _BUG)
    wait, more = None, dict[str, Any]()
    if isinstance(error, ConversationBusy):
        wait = error.retry_after
    elif isinstance(error, ModelError):
        status, code, detail = _KINDS.get(error.kind, (status, code, detail))
        wait = error.retry_after if error.retryable else None
    elif isinstance(error, RunStopped):
        code = error.stop_reason.value
        status, detail = _STOPS.get(error.stop_reason, (status, detail))
        wait = error.error.retry_after if error.error else None
        if error.stop_reason is StopReason.AWAITING_APPROVAL:
            more["pending"] = [visible_call(c, shown) for c in History(error.messages).pending]
    if wait is not None and math.isfinite(wait):
        more["retry_after"] = max(1, math.ceil(wait))
        status = 503 if status == 502 else status
    if "errors" in shown:
        more["error"] = describe(error)
    return problem(status, code, detail) | more


def reported(error: Exception, shown: Shown) -> Problem:
    """The problem, once the log has the cause that the client is not told."""
    found = problem_of(error, shown)
    if not isinstance(error, RunStopped):  # the loop has logged that
        log = _log.warning if found["status"] >= 500 else _log.info
        log("request_failed", status=found["status"], code=found["code"], error=describe(error))
    return found


def problem_response(found: Problem) -> Response:
    headers = {"retry-after": str(found["retry_after"])} if "retry_after" in found else None
    return Response(to_json(found), found["status"], headers, "application/problem+json")


_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=str).encode


def to_json(value: object) -> str:
    """One line of ASCII that `JSON.parse` accepts, whatever a model or a tool wrote."""
    try:
        return _encode(value)
    except ValueError:  # NaN or an infinity
        return _encode(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))
