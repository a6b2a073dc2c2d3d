"""Parses a provider's error into its kind, and whether and when to retry."""

import re
from collections.abc import Mapping
from typing import Any

from agentloop._backoff import parse_retry_after, parse_seconds
from agentloop._providers.json_bytes import dumps
from agentloop._types.usage import Usage

_MAX_TEXT = 8_000

# An error's codes decide its kind first, then its text, then its HTTP status.
_BY_CODE = {
    "invalid_tool_call": "tool_use_failed",
    "context_overflow": "context_length_exceeded exceed_context_size_error",
    "quota": "insufficient_quota credit_balance_exhausted organization_spend_limit_exceeded "
    "project_spend_limit_exceeded organization_usage_limit_exceeded billing_not_active "
    "billing_hard_limit_reached billing_error enforced_spend_limit_reached "
    "contract_spend_limit_reached",
    "auth": "invalid_api_key api_key_invalid authentication_error permission_error "
    "unauthenticated permission_denied",
    "not_found": "model_not_found not_found_error",
}
_OVERFLOW = re.compile(
    r"maximum context length|exceeds the context window|exceed the configured limit"
    r"|prompt is too long|input is too long|exceed context limit|maximum prompt length"
    r"|input token count.{0,80}exceeds the maximum|reduce the length of the messages"
    r"|exceeds the available context size|longer than the maximum model length"
)
_BY_WORDS = {
    "quota": re.compile(
        r"credit balance is too low|insufficient (balance|credits)|specified .{0,20}usage limits"
        r"|\blimit: 0(?![.,]?\d)"
    ),
    "auth": re.compile(r"api key not valid|api key expired"),
    "invalid_request": re.compile(r"requires moderation|input was flagged"),  # OpenRouter's 403
}
# An error inside a stream has no HTTP status, so its code implies one.
_STATUS_OF_CODE = {
    code: status
    for status, codes in {
        400: "invalid_request_error invalid_argument invalid_prompt content_filter bio_policy "
        "invalid_image image_too_large image_content_policy_violation failed_precondition",
        404: "not_found",
        413: "request_too_large",
        429: "rate_limit_error rate_limit_exceeded slow_down resource_exhausted too_many_requests",
        500: "api_error server_error internal internal_error internal_server_error",
        503: "overloaded_error server_is_overloaded unavailable unavailable_error",
        504: "timeout_error deadline_exceeded",
    }.items()
    for code in codes.split()
}
_BY_STATUS = {
    401: "auth",
    402: "quota",
    403: "auth",
    404: "not_found",
    407: "auth",
    408: "timeout",
    409: "server",
    429: "rate_limit",
    498: "overloaded",
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}
# llama.cpp answers 500 when its chat template cannot render a request.
_PERMANENT_500 = re.compile(r"jinja|chat template|raise_exception|roles must alternate")


class AttemptError(Exception):
    """A failed attempt. Its text may contain secrets, so it never leaves this package."""

    def __init__(self, kind: str, text: str, *, retryable: bool | None = None) -> None:
        self.kind = kind
        self.text = text
        self.retryable = retryable
        self.status: int | None = None
        self.retry_after: float | None = None
        self.request_id: str | None = None
        self.usage = Usage()


def parse_error(
    body: Any,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
    default_status: int = 500,
) -> AttemptError:
    """Parse an error body. `default_status` applies if no status is given or implied."""
    headers = headers or {}
    error = _innermost_error(body)
    details = error.get("details")
    details = [d for d in (details if isinstance(details, list) else [details]) if type(d) is dict]
    named = [error.get(key) for key in ("code", "type", "status")]
    named += [detail.get(key) for detail in details for key in ("error_code", "reason")]
    codes = [code.lower() for code in named if isinstance(code, str)]
    text = _text(error)
    status = status or _status_in_body(error)
    implied = status or next(
        (_STATUS_OF_CODE[c] for c in codes if c in _STATUS_OF_CODE), default_status
    )
    wait = parse_retry_after(headers)

    failure = AttemptError(_kind(implied, codes, text.lower()), text)
    if implied == 402 and wait is not None:  # OpenRouter: credit is held by requests in flight
        failure.kind = "rate_limit"
    elif implied == 429 and b"PerDay" in dumps(details):
        failure.kind = "quota"
    elif failure.kind == "rate_limit" and "request too large" in text.lower():
        failure.retryable = False
    elif implied in (501, 505) or (implied == 500 and _PERMANENT_500.search(text.lower())):
        failure.kind = "invalid_request"
    if (hint := headers.get("x-should-retry")) in ("true", "false"):
        permanent = failure.kind in ("auth", "quota", "context_overflow", "invalid_tool_call")
        failure.retryable = hint == "true" and not permanent
    failure.status = status
    failure.retry_after = wait if wait is not None else _wait_in_details(details)
    if isinstance(body, dict) and isinstance(body.get("request_id"), str):
        failure.request_id = body["request_id"]
    return failure


def _kind(status: int, codes: list[str], words: str) -> str:
    for kind, known in _BY_CODE.items():
        if not set(known.split()).isdisjoint(codes):
            return kind
    if _OVERFLOW.search(words):
        return "context_overflow"
    for kind, pattern in _BY_WORDS.items():
        if pattern.search(words):
            return kind
    return _BY_STATUS.get(status, "server" if status >= 500 else "invalid_request")


def _innermost_error(body: Any) -> dict[str, Any]:
    if isinstance(body, list) and body:
        body = body[0]
    while isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"]
    return body if isinstance(body, dict) else {"message": body}


def _text(error: dict[str, Any]) -> str:
    message = error.get("message") or error.get("error") or error.get("detail")
    if not message and any(error.values()):
        message = error
    text = _as_text(message or "The provider gave no reason.")
    if isinstance(param := error.get("param"), str) and param not in text:
        text += f" (in {param})"
    if isinstance(metadata := error.get("metadata"), dict) and metadata.get("raw"):
        text += f": {_as_text(metadata['raw'])}"
    if error.get("failed_generation"):
        text += f"\nThe model wrote: {_as_text(error['failed_generation'])}"
    return text


def _as_text(value: Any) -> str:
    return (value if isinstance(value, str) else dumps(value).decode()).strip()[:_MAX_TEXT]


def _status_in_body(error: dict[str, Any]) -> int | None:
    for key in ("status_code", "code", "status"):
        if re.fullmatch(r"[45][0-9][0-9]", str(error.get(key))):
            return int(error[key])
    return None


def _wait_in_details(details: list[dict[str, Any]]) -> float | None:
    delays = (str(detail["retryDelay"]) for detail in details if "retryDelay" in detail)
    return parse_seconds(next(delays, "").removesuffix("s"))
