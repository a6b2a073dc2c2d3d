"""What a failed tool says: its redaction, and the verdict on it."""

import logging

import httpx

from agentloop import ErrorRegistry
from agentloop._redaction import redact

REGISTRY = ErrorRegistry()
REQUEST = httpx.Request("GET", "http://127.0.0.1/orders/7?key=abc")
logged = []


class Keeping(logging.Handler):
    def emit(self, record):
        logged.append(record.getMessage())


def redaction(data):
    text = data.decode(errors="surrogateescape")
    cleaned = redact(f"https://bob:hunter2@db.example/?key=hunter2 {text}", limit=2**20)
    assert "hunter2" not in cleaned or "hunter2" in text


def verdicts(data):
    """An argument, and on the next line a message or a response's body.

    `classify` logs its own exceptions in place of raising them, so the log must stay empty.
    """
    logger = logging.getLogger("agentloop")
    logger.setLevel(logging.WARNING)
    logger.handlers = [Keeping()]
    argument, _, body = data.partition(b"\n")
    text, status = body.decode(errors="surrogateescape"), (400, 401, 403, 429, 503)[len(data) % 5]
    response = httpx.Response(status, content=body, request=REQUEST)
    refusal = httpx.HTTPStatusError("Refused", request=REQUEST, response=response)
    for error in RuntimeError(text), OSError(text), refusal:
        arguments = {"query": argument.decode(errors="surrogateescape"), "order": 7}
        verdict = REGISTRY.classify(error, tool="search", arguments=arguments)
        assert verdict.retry_after is None or verdict.retry_after >= 0
    assert not logged, logged


SECRETS = [
    b"postgres://u:p@h/db?password=x&a=b Authorization: Bearer abc.def api_key='k'",
    b'{"token": "sk-abcdefghijklmnopqrstuvwx"} PWD={a;b}; -----BEGIN PRIVATE KEY-----\nab',
    b'Traceback (most recent call last):\n  File "a.py", line 1\nValueError: eyJa.eyJb.c',
]
FAILURES = [
    b"cats\nSearch failed: 401 Unauthorized for url 'https://api.example/v1?q=cats'",
    b'7\n{"error": {"code": "rate_limit_exceeded", "message": "Retry after 20 seconds"}}',
    b"http://[::1]:80/a\nconnect ECONNREFUSED [::1]:80; getaddrinfo ENOTFOUND db.example",
    b'SELECT * FROM t\nERROR: relation "t" does not exist (SQLSTATE 42P01)',
    b"/tmp/a b\n[Errno 13] Permission denied: '/tmp/a b'. Set the API_KEY environment variable",
    b"ls -l\n" + SECRETS[2],
]
TARGETS = {"redaction": (redaction, lambda: SECRETS), "verdicts": (verdicts, lambda: FAILURES)}
