"""What is fuzzed. Each target takes bytes, and raises only if the library misbehaved."""

import asyncio
import contextlib
import functools
import json
import os
from pathlib import Path

import httpx
from pydantic import BaseModel

from agentloop import (
    CallArgs,
    Client,
    Image,
    InvalidHistory,
    ModelError,
    Provider,
    ToolResult,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    get_response,
    load_messages,
)
from agentloop._providers.framings.sse import EventParser
from agentloop._redaction import redact
from agentloop._retry.output import OutputType
from tests.providers import wire
from tests.providers.server import as_events

LOOP = asyncio.new_event_loop()
STATUSES = (200, 200, 200, 200, 200, 400, 429, 500)
ERROR = {
    "error": {
        "message": "Slow down",
        "code": 429,
        "type": "rate_limit_error",
        "param": "temperature",
        "details": [{"retryDelay": "1s", "reason": "x"}],
        "metadata": {"raw": "x"},
    }
}
answers = []


async def _chunks(body, size):
    for start in range(0, len(body), size):
        yield body[start : start + size]


CLIENT = Client(
    providers={api: Provider(api=api, base_url="http://127.0.0.1") for api in wire.APIS},
    http=httpx.AsyncClient(transport=httpx.MockTransport(lambda request: answers[0]())),
    max_attempts=1,
)


def _answer_with(status, kind, body, size=2**16):
    headers = {"content-type": kind}
    answers[:] = [lambda: httpx.Response(status, headers=headers, content=_chunks(body, size))]


async def _send(api, history):
    _answer_with(200, "application/json", json.dumps(wire.text_body(api)).encode())
    await get_response(history, model=f"{api}:m", client=CLIENT)


async def _decode(api, data):
    replies = []

    async def keep(args: CallArgs, send):
        replies.append(await send(args))
        return replies[-1]

    mode, body = data[0] if data else 0, data[1:]
    kind = "text/event-stream" if mode & 8 else "application/json"
    _answer_with(STATUSES[mode % 8], kind, body, 61 if mode & 16 else 2**16)
    client = CLIENT.replace(around_request=keep)
    try:
        await get_response("Hi", model=f"{api}:m", client=client, on_event=lambda e: e.to_json())
    except ModelError:
        return None
    return replies[-1].message


def _history_with(message):
    results = [
        ToolResult(tool_call_id=call.id, tool=call.name, content="ok")
        for call in message.tool_calls
    ]
    return (UserMessage("Hi"), message, ToolResultMessage(results) if results else UserMessage("?"))


def decoder(api, data):
    """Any reply is a ModelError, or a message that can be stored and sent back."""
    if message := LOOP.run_until_complete(_decode(api, data)):
        history = _history_with(message)
        assert load_messages(dump_messages(history)) == history
        LOOP.run_until_complete(_send(api, history))


def decoder_seeds(api):
    def streamed(*events):
        return b"\x08" + b"".join(as_events(*events).chunks)

    bodies = [wire.text_body(api), wire.thinking_calls(api), ERROR]
    yield from (mode + json.dumps(body).encode() for body in bodies for mode in (b"\0", b"\6"))
    yield streamed(*wire.text_events(api, "<think>a</think>", "b"))
    yield streamed(ERROR)
    if folder := os.environ.get("AGENTLOOP_RECORDINGS"):
        for path in sorted(Path(folder).rglob("*.json")):
            for text in _strings(json.loads(path.read_text())):
                if text.startswith(("data:", "event:", '{"')) and 100 < len(text) < 6000:
                    yield (b"\0" if text[0] == "{" else b"\x08") + text.encode(errors="replace")


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for member in value.values() if isinstance(value, dict) else value:
            yield from _strings(member)


def sse(data):
    """The events do not depend on where the bytes were cut."""

    def events(size):
        parser = EventParser()
        fed = [parser.feed(data[at : at + size]) for at in range(0, len(data), size)]
        return [event for some in (*fed, parser.close()) for event in some]

    assert events(len(data) or 1) == events(1 + sum(data[:1]) % 7)


class Report(BaseModel):
    title: str
    scores: list[float] = []


def prose(data, check=OutputType(Report)):  # noqa: B008
    with contextlib.suppress(ValueError):
        assert isinstance(check(data.decode(errors="surrogateescape")), Report)


def dumps(data):
    """Any dump is refused, or is a history that round-trips and that every API can be sent."""
    try:
        history = load_messages(data)
    except InvalidHistory:
        return
    assert load_messages(dump_messages(history)) == history
    if history:
        with contextlib.suppress(InvalidHistory):  # its last calls are open
            LOOP.run_until_complete(_send(wire.APIS[len(data) % 4], history))


def dump_seeds():
    for api in wire.APIS:
        body = b"\0" + json.dumps(wire.thinking_calls(api)).encode()
        message = LOOP.run_until_complete(_decode(api, body))
        picture = UserMessage(["Look", Image(b"GIF89a")])
        yield dump_messages([*_history_with(message), picture]).encode()


def redaction(data):
    text = data.decode(errors="surrogateescape")
    cleaned = redact(f"https://bob:hunter2@db.example/?key=hunter2 {text}", limit=2**20)
    assert "hunter2" not in cleaned or "hunter2" in text


TARGETS = {
    "sse": (sse, lambda: [b"\xef\xbb\xbfevent: error\r\ndata: a\r\ndata: b\r\n\r\n: c\n{}\n\n"]),
    **{
        api: (functools.partial(decoder, api), functools.partial(decoder_seeds, api))
        for api in wire.APIS
    },
    "prose": (prose, lambda: [b'So [1]: ```json\n{"title": "a\\"}", "scores": [1]}\n``` {"x":']),
    "dumps": (dumps, dump_seeds),
    "redaction": (
        redaction,
        lambda: [
            b"postgres://u:p@h/db?password=x&a=b Authorization: Bearer abc.def api_key='k'",
            b'{"token": "sk-abcdefghijklmnopqrstuvwx"} PWD={a;b}; -----BEGIN PRIVATE KEY-----\nab',
            b'Traceback (most recent call last):\n  File "a.py", line 1\nValueError: eyJa.eyJb.c',
        ],
    ),
}
