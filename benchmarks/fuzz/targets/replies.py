"""What a provider sends: each API's replies, the two framings of a stream, and headers."""

import functools
import json
import math
import os
from pathlib import Path

import httpx

from agentloop import (
    CallArgs,
    Client,
    ModelError,
    Provider,
    ToolResult,
    ToolResultMessage,
    UserMessage,
    dump_messages,
    get_response,
    load_messages,
)
from tests.providers import aws, wire
from tests.providers.server import as_events

APIS = [*wire.APIS, "bedrock"]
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
    providers={api: Provider(api=api, base_url="http://127.0.0.1", api_key="k") for api in APIS},
    http=httpx.AsyncClient(transport=httpx.MockTransport(lambda request: answers[0]())),
    max_attempts=1,
)
JSON = {"content-type": "application/json"}
SSE = {"content-type": "text/event-stream"}
FRAMES = {"content-type": "application/vnd.amazon.eventstream"}


def answer_with(status, headers, body, size=2**16):
    answers[:] = [lambda: httpx.Response(status, headers=headers, content=_chunks(body, size))]


@functools.cache
def plain_reply(api):
    return json.dumps(wire.text_body(api)).encode()


async def send(api, history):
    answer_with(200, JSON, plain_reply(api))
    await get_response(history, model=f"{api}:m", client=CLIENT)


async def decode(api, *answer):
    """The message in an answer, or None if that is a ModelError."""
    replies = []

    async def keep(args: CallArgs, send):
        replies.append(await send(args))
        return replies[-1]

    answer_with(*answer)
    client = CLIENT.replace(around_request=keep)
    try:
        await get_response("Hi", model=f"{api}:m", client=client, on_event=lambda e: e.to_json())
    except ModelError:
        return None
    return replies[-1].message


def history_with(message):
    results = [
        ToolResult(tool_call_id=call.id, tool=call.name, content="ok")
        for call in message.tool_calls
    ]
    return (UserMessage("Hi"), message, ToolResultMessage(results) if results else UserMessage("?"))


def _framed(line):
    """A line `TYPE PAYLOAD` as a frame with valid checksums, which a fuzzer cannot guess."""
    name, _, payload = line.partition(b" ")
    name = name[:200].decode("ascii", "ignore")
    kind = "exception" if name.endswith("Exception") else "event"
    return aws.frame({":message-type": kind, f":{kind}-type": name}, payload)


async def decoder(api, data):
    """Any reply is a ModelError, or a message that can be stored and sent back."""
    mode, body = data[0] if data else 0, data[1:]
    headers = SSE if mode & 8 else JSON
    if mode & 8 and api == "bedrock":
        headers, body = FRAMES, b"".join(map(_framed, body.splitlines()))
    if message := await decode(api, STATUSES[mode % 8], headers, body, 61 if mode & 16 else 2**16):
        history = history_with(message)
        assert load_messages(dump_messages(history)) == history
        await send(api, history)


def _converse_stream():
    thinking = [{"reasoningContent": {"text": "Hm"}}, {"reasoningContent": {"signature": "S"}}]
    call = [{"toolUse": {"toolUseId": "c", "name": "f"}}, {"toolUse": {"input": '{"a": 1}'}}]
    events = aws.events(thinking, [{"text": "a"}, {"text": "b"}], call, stop="tool_use")
    return [f"{name} {json.dumps(each[name])}".encode() for each in events for name in each]


def decoder_seeds(api):
    def streamed(*events):
        return b"\x08" + b"".join(as_events(*events).chunks)

    bodies = [wire.text_body(api), wire.thinking_calls(api), ERROR]
    yield from (mode + json.dumps(body).encode() for body in bodies for mode in (b"\0", b"\6"))
    if api == "bedrock":
        yield b"\x08" + b"\n".join(_converse_stream())
        yield b'\x08throttlingException {"message": "Slow down"}'
        return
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


async def _check_cuts(api, headers, body):
    """The text does not depend on where the bytes were cut."""
    sizes = len(body) or 1, 1 + sum(body[:9]) % 7 + len(body) // 500
    whole, cut = [await decode(api, 200, headers, body, size) for size in sizes]
    assert (whole and whole.text) == (cut and cut.text), (whole, cut)


async def sse(data):
    await _check_cuts("openai-chat", SSE, data)


def sse_seeds():
    stream = b"".join(as_events(*wire.text_events("openai-chat", "a", "é")).chunks)
    yield stream
    yield b"\xef\xbb\xbf: c\nid: 1\n" + stream.replace(b"\n", b"\r\n").replace(b"[{", b"[\ndata: {")
    yield b"event: error\r\ndata: a\r\ndata: b\r\n\r\n: c\n{}\n\n"


async def aws_frames(data):
    """The bytes as they are, and then as frames' headers and payloads with valid checksums."""
    await _check_cuts("bedrock", FRAMES, data)
    parts = (part.partition(b"\xfe") for part in data.split(b"\xff"))
    frames = (aws.frame({}, payload, headers) for headers, _, payload in parts)
    await _check_cuts("bedrock", FRAMES, b"".join(frames))


def aws_frame_seeds():
    frames = [_framed(line) for line in _converse_stream()]
    error = {":message-type": "error", ":error-code": "Busy", ":error-message": "Later"}
    yield b"".join(frames)
    for some in frames, [aws.frame(error, b"", b"\1a\4\0\0\0\1\1b\0\1c\6\0\1x")]:
        ends = [12 + int.from_bytes(frame[4:8]) for frame in some]
        yield b"\xff".join(f[12:at] + b"\xfe" + f[at:-4] for f, at in zip(some, ends, strict=True))


async def headers(data):
    """Any headers give a reply, or a ModelError whose wait is a usable number."""
    mode, fields = sum(data[:1]), [line.partition(b":")[::2] for line in data[1:].splitlines()]
    api = APIS[mode // 8 % len(APIS)]
    answer_with(status := (*STATUSES[4:], 301, 401, 413, 503)[mode % 8], fields, plain_reply(api))
    try:
        await get_response("Hi", model=f"{api}:m", client=CLIENT)
    except ModelError as error:
        assert error.retry_after is None or 0 <= error.retry_after < math.inf
    else:
        assert status == 200


def header_seeds():
    for fields in (
        b"retry-after:1.5\nretry-after-ms:20\nx-should-retry:true\nx-request-id:r1",
        b"retry-after:Wed, 21 Oct 2015 07:28:00 GMT\nx-amzn-errortype:ThrottlingException:a",
        b"location:/v2?key=k\ncontent-type:text/html; charset=utf-8\ncontent-encoding:gzip",
    ):
        yield from (bytes([mode]) + fields for mode in (0, 2, 4, 39))


TARGETS = {
    **{
        api: (functools.partial(decoder, api), functools.partial(decoder_seeds, api))
        for api in APIS
    },
    "sse": (sse, sse_seeds),
    "aws-frames": (aws_frames, aws_frame_seeds),
    "headers": (headers, header_seeds),
}
