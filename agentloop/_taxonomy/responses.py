"""The HTTP exchange inside an exception, wherever its client keeps it. Nothing here does I/O."""

import base64
import json
import time
from collections.abc import Iterator, Mapping
from datetime import timedelta
from itertools import islice
from urllib.parse import unquote_plus

from agentloop._backoff import parse_retry_after, parse_seconds
from agentloop._taxonomy.safe_access import call_or_none, items, number, read, regex, stored, string

MAX_BODY_CHARS = 16_000

_STATUS = (
    *("status_code", "status", "http_status", "http_status_code", "http_code", "statusCode"),
    "HTTPStatusCode",
)
_HEADERS = ("headers", "http_headers", "HTTPHeaders", "resp_headers", "response_headers")
_BODIES = (
    *("_content", "_body", "body", "http_body", "json_body", "response_body", "resp_body"),
    *("content", "data", "_data", "details", "text", "Error", "errors"),
)
_CODES = (
    *("code", "Code", "error_code", "errorCode", "errorName", "codeName", "_code", "__type"),
    *("error", "type", "error_type", "errorType", "reason", "status"),
)
_NESTS = ("error", "_error", "errors", "Error", "detail", "details", "extensions", "root_cause")
_CREDENTIAL_HEADER = r"^authorization|(auth|access|api|private).?token|(?<!idempotency)-key|apikey"
_CREDENTIAL_FIELD = r'(?i)(?:pass\w{0,6}|secret|key|token|otp|pin|code)(?:=|": ?"?)([^&"\s,}]+)'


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
    names = " ".join(f"{cls.__module__}.{cls.__name__}" for cls in type(exc).__mro__)
    if regex(r"(?i)http|api|resend|xmlrpc.client.Protocol|TransportServer").search(names):
        for name in ("code", "errcode"):
            if 300 <= (code := number(stored(exc, name)) or 0) < 600:
                return code
    return None


def headers(exc: BaseException) -> dict[str, str]:
    """The response's headers, by lower-case name."""
    held = (read(holder, name) for holder in holders(exc) for name in _HEADERS)
    found = {k: v for each in held if each is not None for k, v in header_pairs(each).items()}
    return found or header_pairs(stored(exc, "resp"))  # httplib2's response is its headers


def header_pairs(source: object) -> dict[str, str]:
    listed = read(type(source), "items")
    pairs = islice((listed and call_or_none(listed, source)) or (), 100)
    return call_or_none(dict, ((string(k).lower(), str(v)[:4_000]) for k, v in pairs)) or {}


def body(exc: BaseException) -> str:
    """The response's body, if the client has already read it."""
    for holder in holders(exc):
        for name in _BODIES:
            value = stored(holder, name)
            if isinstance(value, dict | list) and value:
                return call_or_none(_serialised, value) or ""
            if isinstance(value, str | bytes) and value:
                return string(value[:MAX_BODY_CHARS])
    return ""


def codes(exc: BaseException, text: str) -> list[str]:
    """The service's own codes, from the exception and the body `text`. The most exact is first."""
    found = [(0, code) for code in regex(r"<Code>([\w.]{3,80})</Code>").findall(text)[:1]]
    holding = [exc, call_or_none(json.loads, text) if text[:1] in ("{", "[") else None]
    for holder in islice(holding, 24):  # the list grows as nested errors are found
        if isinstance(holder, list):
            holding += holder[:3]
        elif holder is exc or isinstance(holder, dict):
            for rank, name in enumerate(_CODES):
                if (value := stored(holder, name)) is None:
                    continue
                code = str(number(value) or string(value)[:200].rpartition("#")[2])
                is_status = regex(r"[1-5]\d\d").fullmatch(code)
                is_phrase = holder is exc and name == "reason" and code.istitle()  # "Forbidden"
                if regex(r"[\w.-]{2,80}").fullmatch(code) and not is_status and not is_phrase:
                    found.append((rank, code))
            nested = (stored(holder, name) for name in _NESTS)
            holding += [each for each in nested if isinstance(each, (dict, list))]
    return list(dict.fromkeys(code for _, code in sorted(found, key=lambda pair: pair[0])))[:8]


def requests(exc: BaseException) -> list[object]:
    """The requests that the exception, or its response, kept."""
    kept = (read(holder, name) for holder in holders(exc) for name in ("request", "request_info"))
    return [request for request in kept if request is not None]


def credentials_sent(exc: BaseException, is_login: bool = False) -> Iterator[tuple[str, str]]:
    """The kind and value of each credential in the request. Fields count if no header does."""
    for request in requests(exc)[:1]:
        sent = header_pairs(read(request, "headers"))
        keys = [value for name, value in sent.items() if regex(_CREDENTIAL_HEADER).search(name)]
        for scheme, _, value in (key.rpartition(" ") for key in keys):
            if scheme.lower() == "basic":
                login = string(call_or_none(base64.b64decode, value))
                yield from (("password", part) for part in login.split(":", 1))
            else:
                yield "key", value
        if is_login or not keys:
            content = stored(request, "_content") or stored(request, "body")
            content = content[:4_000] if isinstance(content, str | bytes) else ""
            fields = f"{str(read(request, 'url'))[:4_000]} {string(content)}"
            for value in regex(_CREDENTIAL_FIELD).findall(fields)[:10]:
                yield "password", unquote_plus(value).strip()


def is_spent(found: Mapping[str, str]) -> bool:
    """Whether the headers say that no request is left in this window."""
    return "0" in (found.get("x-ratelimit-remaining"), found.get("ratelimit-remaining"))


def wait(exc: BaseException, found: Mapping[str, str], text: str) -> float | None:
    """Seconds that the service asked for, in the exception, its headers or its body `text`."""
    own = stored(exc, "retry_after")
    own = stored(exc, "_retry_after") if own is None else own
    own = own.total_seconds() if isinstance(own, timedelta) else own
    for seconds in call_or_none(parse_seconds, own), parse_retry_after(found):
        if seconds is not None:
            return seconds
    reset = parse_seconds(found.get("x-ratelimit-reset") or found.get("ratelimit-reset"))
    if reset is not None and is_spent(found):
        reset = reset / 1000 if reset > 1e12 else reset
        return max(0.0, reset - time.time()) if reset > 1e9 else reset  # a date, or a delay
    asked = regex(r'"retry_?(?:[aA]fter|[dD]elay)": ?"?(\d{1,9}(?:\.\d+)?)').search(text)
    return float(asked[1]) if asked else None


def _serialised(value: object) -> str:
    encoder = json.JSONEncoder(skipkeys=True, default=lambda v: string(v) or items(v) or None)
    pieces = (piece[:2_000] for piece in islice(encoder.iterencode(value), 2_000))
    return "".join(pieces)[:MAX_BODY_CHARS]
