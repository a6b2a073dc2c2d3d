"""The HTTP response inside an exception, wherever its client keeps it. Nothing here does I/O."""

import json
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import islice

from agentloop._backoff import parse_retry_after, parse_seconds
from agentloop._taxonomy.reading import (
    attempt,
    items,
    module_of,
    number,
    read,
    regex,
    stored,
    string,
)

MAX_BODY_CHARS = 16_000

_STATUS = ("status_code", "status", "http_status", "http_code", "statusCode", "HTTPStatusCode")
_HEADERS = ("headers", "http_headers", "HTTPHeaders", "resp_headers", "response_headers")
_BODIES = (
    *("_content", "_body", "body", "http_body", "json_body", "response_body", "resp_body"),
    *("content", "data", "_data", "details", "text", "Error", "errors"),
)
_CODES = (
    *("code", "Code", "error_code", "errorCode", "error", "type", "__type", "reason", "status"),
    *("codeName", "error_type", "errorType", "errorName", "_code"),
)
_NESTS = ("error", "_error", "errors", "Error", "detail", "details", "extensions", "root_cause")


def holders(exc: BaseException) -> list[object]:
    """The exception, then whatever it holds that may describe a response."""
    response = read(exc, "response")
    found = [
        response,
        read(response, "ResponseMetadata"),
        *(stored(exc, name) for name in ("resp", "meta", "http_response", "raw_response")),
        read(exc, "last_attempt", "_result"),  # a retry library gave up on a returned response
    ]
    return [exc, *(holder for holder in found if holder is not None)]


def status(exc: BaseException) -> int | None:
    for holder in holders(exc):
        for name in _STATUS:
            if 100 <= (code := number(read(holder, name)) or 0) < 600:
                return code
    # `code` is a status only in an HTTP error: mail servers and databases count differently.
    names = " ".join(f"{module_of(cls)}.{cls.__name__}" for cls in type(exc).__mro__)
    if regex(r"(?i)http|api|xmlrpc.client.Protocol|TransportServer").search(names):
        for name in ("code", "errcode"):
            if 300 <= (code := number(stored(exc, name)) or 0) < 600:
                return code
    return None


def headers(exc: BaseException) -> dict[str, str]:
    """The response's headers, by lower-case name."""
    found: dict[str, str] = {}
    for holder in holders(exc):
        for name in _HEADERS:
            found |= header_pairs(read(holder, name))
    return found or header_pairs(stored(exc, "resp"))  # httplib2's response is its headers


def header_pairs(source: object) -> dict[str, str]:
    pairs = read(type(source), "items")
    if pairs is None:
        return {}
    found = attempt(
        lambda: {
            string(name).lower(): str(value)[:4_000] for name, value in islice(pairs(source), 100)
        }
    )
    return found or {}


def body(exc: BaseException) -> str:
    """The response's body, if the client has already read it."""
    for holder in holders(exc):
        for name in _BODIES:
            value = stored(holder, name)
            if isinstance(value, dict | list) and value:
                return attempt(_serialised, value) or ""
            if isinstance(value, str | bytes) and value:
                return string(value[:MAX_BODY_CHARS])
    return ""


def codes(exc: BaseException, text: str) -> Iterator[str]:
    """The service's own names for the error, from the exception and from the body `text`."""
    waiting = [(exc, 0), (attempt(json.loads, text) if text[:1] in ("{", "[") else None, 0)]
    while waiting:
        holder, depth = waiting.pop()
        if isinstance(holder, list):
            waiting += [(member, depth + 1) for member in holder[:3] if depth < 5]
        elif holder is exc or isinstance(holder, dict):
            for name in _CODES:
                code = string(stored(holder, name))[:200].rpartition("#")[2]
                if regex(r"[A-Za-z][\w.-]{2,79}").fullmatch(code):
                    yield code
            waiting += [(stored(holder, name), depth + 1) for name in _NESTS if depth < 5]
    yield from regex(r"<Code>([\w.]{3,80})</Code>").findall(text)[:1]


def is_spent(found: Mapping[str, str]) -> bool:
    """Whether the headers say that no request is left in this window."""
    return "0" in (found.get("x-ratelimit-remaining"), found.get("ratelimit-remaining"))


def wait(exc: BaseException, found: Mapping[str, str], text: str) -> float | None:
    """Seconds that the service asked for, in the exception, its headers or its body `text`."""
    own = stored(exc, "retry_after")
    own = stored(exc, "_retry_after") if own is None else own
    own = own.total_seconds() if isinstance(own, timedelta) else own
    for seconds in attempt(parse_seconds, own), parse_retry_after(found):
        if seconds is not None:
            return seconds
    reset = parse_seconds(found.get("x-ratelimit-reset") or found.get("ratelimit-reset"))
    if reset is not None and is_spent(found):
        reset = reset / 1000 if reset > 1e12 else reset
        return max(0.0, reset - time.time()) if reset > 1e9 else reset  # a date, or a delay
    asked = regex(r'"retry_?(?:[aA]fter|[dD]elay)": ?"?(\d{1,9}(?:\.\d+)?)').search(text)
    return float(asked[1]) if asked else None


def _serialised(value: object) -> str:
    text = ""
    for piece in json.JSONEncoder(skipkeys=True, default=_plain).iterencode(value):
        text += piece[:MAX_BODY_CHARS]
        if len(text) > MAX_BODY_CHARS:
            break
    return text


def _plain(value: object) -> object:
    return string(value) or items(value) or None
