"""Feeds one HTTP response to a decoder as it arrives, within size and time limits."""

import re
import sys
import time
import zlib
from collections.abc import AsyncGenerator
from typing import Any

import anyio
import httpx

from agentloop._providers.codecs.decoder import ReplyDecoder
from agentloop._providers.errors import AttemptError, parse_error
from agentloop._providers.framings import Framing
from agentloop._providers.json_bytes import loads
from agentloop._types.calls import Emit

MAX_REPLY_BYTES = 64 * 2**20
DECODE_ERRORS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""The exceptions that a decoder raises on JSON of the wrong shape."""

_MAX_ERROR_BYTES = 2**18
_INFLATE_STEP = 2**16
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_DRAIN_SECONDS = 0.25
_KEEP_ALIVE = re.compile(rb'\s*(\{\s*"type"\s*:\s*"(ping|keep.?alive)"|$)')

Chunks = AsyncGenerator[bytes, None]


async def read_response(
    response: httpx.Response,
    framing: type[Framing],
    decoder: ReplyDecoder,
    emit: Emit | None,
    timeout: float,
) -> None:
    """Raise `AttemptError` unless the reply is complete. Exceptions from `emit` propagate."""
    headers = {name.lower(): value for name, value in response.headers.raw}  # for speed
    chunks = _chunks(response, headers)
    try:
        if not 200 <= response.status_code < 300:
            raise await _error_response(response, chunks, timeout)
        if framing.content_type in headers.get(b"content-type", b"").lower():
            await _read_events(chunks, framing(), decoder, emit, timeout)
            return
        body = await _read_body(chunks, timeout)
        if framing.start.match(body):  # a stream with the wrong content type
            await _read_events(_sliced(body), framing(), decoder, emit, timeout)
            return
        try:
            decoder.body(_raise_if_error(loads(body)))
        except DECODE_ERRORS:
            raise _invalid_format(body) from None
    finally:
        await chunks.aclose()


def transport_error(error: Exception) -> AttemptError | None:
    """Convert an exception from the HTTP library. Returns None for any other exception."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, httpx.TimeoutException | TimeoutError):
        failure = AttemptError("timeout", f"The request timed out ({text}).")
        failure.interrupted = not isinstance(error, httpx.ConnectTimeout | httpx.PoolTimeout)
        return failure
    if isinstance(error, httpx.DecodingError):
        return AttemptError("invalid_response", text)
    aiohttp = sys.modules.get("aiohttp")
    if isinstance(error, httpx.RequestError | OSError) or (
        aiohttp and isinstance(error, aiohttp.ClientError | aiohttp.http.HttpProcessingError)
    ):
        permanent = isinstance(error, httpx.LocalProtocolError) or "CERTIFICATE_VERIFY" in text
        return AttemptError(
            "connection", f"The connection failed ({text}).", retryable=not permanent
        )
    return None


def _invalid_format(data: bytes) -> AttemptError:
    start = data[:4000].decode("utf-8", "replace").strip() or "(nothing)"
    return AttemptError("invalid_response", f"The reply is not in this API's format: {start}")


async def _read_events(
    chunks: Chunks, parser: Framing, decoder: ReplyDecoder, emit: Emit | None, timeout: float
) -> None:
    deltas, decode = decoder.deltas, decoder.event
    last_progress = time.monotonic()
    closed = False
    while not decoder.done and not closed:
        try:
            chunk = await anext(chunks, None)
        except AttemptError as failure:
            if failure.kind == "connection":
                raise AttemptError(
                    "incomplete_stream", f"The stream was interrupted. {failure.text}"
                ) from None
            raise
        closed = chunk is None
        events = parser.close() if chunk is None else parser.feed(chunk)
        for data in events:
            try:
                decode(_raise_if_error(loads(data)))
            except DECODE_ERRORS:
                _handle_non_event(data, decoder, closed)
            if deltas:
                if emit is not None:
                    for delta in deltas:
                        await emit(delta)
                deltas.clear()
            if decoder.done:
                break
        # Keep-alives satisfy the socket's timeout, but they are not progress.
        if events and not all(map(_KEEP_ALIVE.match, events)):
            last_progress = time.monotonic()
        elif not closed and time.monotonic() - last_progress > timeout:
            raise AttemptError("timeout", f"The stream stalled for {timeout:g} s.")
    if not decoder.is_complete():
        raise AttemptError("incomplete_stream", "The stream ended before the reply was complete.")
    if not closed:
        await _drain(chunks)


def _handle_non_event(data: bytes, decoder: ReplyDecoder, closed: bool) -> None:
    data = data.strip()
    if data == b"[DONE]":
        decoder.on_end_marker()
    elif data.startswith(b'{"error":'):  # an error event whose data is plain text
        raise parse_error(data[9:].removesuffix(b"}").decode("utf-8", "replace")) from None
    elif closed and not b"[DONE]".startswith(data):
        raise AttemptError(
            "incomplete_stream", "The stream ended in the middle of an event."
        ) from None
    elif data and not closed:
        raise _invalid_format(data) from None


def _raise_if_error(payload: Any) -> Any:
    if type(payload) is list and len(payload) == 1:
        payload = payload[0]
    if payload.get("error") or payload.get("type") == "error" or payload.get("object") == "error":
        raise parse_error(payload)
    return payload


async def _drain(chunks: Chunks) -> None:
    """Read the response to its end, so that its connection can be reused."""
    with anyio.move_on_after(_DRAIN_SECONDS):
        try:
            async for _ in chunks:
                pass
        except AttemptError:
            pass


async def _error_response(response: httpx.Response, chunks: Chunks, timeout: float) -> AttemptError:
    status = response.status_code
    if status < 400:
        where = response.headers.get("location", "another address")
        text = (
            f"The server redirected to {where}. Redirects are not followed, because that would "
            "expose your API key. Set the base URL to the new address."
        )
        return parse_error(text, status)
    try:
        data = await _read_body(chunks, timeout, _MAX_ERROR_BYTES)
    except AttemptError:
        data = b""  # the status still says what happened
    try:
        return parse_error(loads(data.removeprefix(b"data:")), status, response.headers)
    except DECODE_ERRORS:
        return parse_error(data.decode("utf-8", "replace"), status, response.headers)


async def _read_body(chunks: Chunks, timeout: float, max_bytes: int = MAX_REPLY_BYTES) -> bytes:
    body = bytearray()
    started = time.monotonic()
    async for chunk in chunks:
        body += chunk
        if len(body) > max_bytes:
            break
        if time.monotonic() - started > timeout:
            raise AttemptError("timeout", f"The reply was still incomplete after {timeout:g} s.")
    return bytes(body)


async def _sliced(body: bytes) -> Chunks:
    for start in range(0, len(body), _INFLATE_STEP):
        yield body[start : start + _INFLATE_STEP]


async def _chunks(response: httpx.Response, headers: dict[bytes, bytes]) -> Chunks:
    """Yield the body, decompressed in small steps. httpx would decompress without a size limit."""
    source: Any = response.stream
    inflater = None
    encoding = headers.get(b"content-encoding", b"").decode("latin-1").lower()
    length = headers.get(b"content-length", b"")
    if length.isdigit() and float(length) > MAX_REPLY_BYTES:
        raise _too_large()
    if response.is_stream_consumed:  # by a mock, an event hook or an auth flow
        source = _sliced(response.content)
    elif encoding in ("gzip", "x-gzip", "deflate"):
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    elif encoding not in ("identity", ""):
        raise AttemptError(
            "invalid_response", f"The reply has an unsupported encoding: {encoding}."
        )
    remaining = MAX_REPLY_BYTES
    try:
        async for raw in source:
            while raw:
                chunk, raw = raw, b""
                if inflater is not None:
                    if inflater.eof:  # gzip may come as several members
                        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
                    chunk = inflater.decompress(chunk, _INFLATE_STEP)
                    raw = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                remaining -= len(chunk)
                if remaining < 0:
                    raise _too_large()
                yield chunk
        if inflater is not None:
            yield inflater.flush()
    except zlib.error:
        raise AttemptError("invalid_response", "The reply's compression is corrupt.") from None
    except Exception as error:
        if failure := transport_error(error):
            raise failure from None
        raise


def _too_large() -> AttemptError:
    return AttemptError(
        "response_too_large", f"The reply is over the limit of {MAX_REPLY_BYTES >> 20} MiB."
    )
