"""Limits the size of a server's replies. The SDK limits only the events of an HTTP stream.

A reply that is too large is replaced by a JSON-RPC error, so that only its own call fails.
"""

import codecs
import json
import re
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import httpx2
from mcp import types

from agentloop import _log

MAX_REPLY_BYTES = 32 * 1024 * 1024
"""The SDK's default for an event, 1 MiB, is less than one screenshot."""
MAX_ERROR_BODY_BYTES = 256 * 1024

LINE_LIMITED_UTF_8 = "agentloop_mcp_utf_8"
"""UTF-8 with a limit on each line. The decoder is the SDK's only hook into a process's output."""

# A reply's id comes either before its result or after it.
_ID = rb'"id": ?(-?\d{1,20}|"[\w.-]{1,100}")'
_VERSION = rb'"jsonrpc": ?"2\.0"'
_ID_FIRST = rb'\s*\{ ?(?:%b, ?)?%b, ?(?:%b, ?)?"(?:result|error)"' % (_VERSION, _ID, _VERSION)
_ID_LAST = rb'\s*\{ ?(?:%b, ?)?"(?:result|error)".*, ?%b(?:, ?%b)? ?\}\s*' % (
    _VERSION,
    _ID,
    _VERSION,
)
_END_BYTES = 200


def _too_large(request_id: Any) -> str:
    message = (
        f"The reply was discarded, because it is over the {MAX_REPLY_BYTES:,} byte limit. "
        "The call may have taken effect. Ask for less data."
    )
    error = {"code": types.INTERNAL_ERROR, "message": message}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error})


async def limit_body(response: httpx2.Response) -> None:
    """An httpx2 response hook that limits the body's size after decompression."""
    if not (response.is_success and is_event_stream(response)):
        response.stream = _LimitedBody(response)
        response.headers.pop("content-encoding", None)  # the new stream is already decoded


def is_event_stream(response: httpx2.Response) -> bool:
    content_type: str = response.headers.get("content-type", "")
    return content_type.lower().startswith("text/event-stream")


class _LimitedBody(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response) -> None:
        self._source = httpx2.Response(
            response.status_code,
            headers=response.headers.copy(),
            stream=response.stream,
            request=response.request,
        )

    async def __aiter__(self) -> AsyncIterator[bytes]:
        is_success = self._source.is_success
        limit = MAX_REPLY_BYTES if is_success else MAX_ERROR_BODY_BYTES
        body = bytearray()
        async with aclosing(self._source.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > limit:
                    # The SDK matches an error with no id to the request that it answers.
                    body = bytearray(_too_large(None).encode()) if is_success else body[:limit]
                    break
        yield bytes(body)

    async def aclose(self) -> None:
        await self._source.aclose()


class _LineDecoder(codecs.IncrementalDecoder):
    """Returns whole lines. Of a line that is too long, it keeps only the two ends, for the id."""

    def __init__(self, errors: str = "strict") -> None:
        super().__init__(errors)
        self._line = bytearray()
        self._too_long = False

    def decode(self, input: Any, final: bool = False) -> str:
        *ended, rest = bytes(input).split(b"\n")
        return "".join(self._add(piece) + self._end_line() for piece in ended) + self._add(rest)

    def _add(self, piece: bytes) -> str:
        self._line += piece
        is_first_excess = not self._too_long and len(self._line) > MAX_REPLY_BYTES
        self._too_long |= is_first_excess
        if self._too_long:
            del self._line[_END_BYTES:-_END_BYTES]
        if not is_first_excess:
            return ""
        _log.warning("mcp_line_discarded", max_bytes=MAX_REPLY_BYTES)
        return self._error_line(re.match(_ID_FIRST, self._line))

    def _end_line(self) -> str:
        line, too_long = self._line, self._too_long
        self._line, self._too_long = bytearray(), False
        if too_long:
            return self._error_line(re.fullmatch(_ID_LAST, line))
        return line.decode(errors=self.errors) + "\n"

    @staticmethod
    def _error_line(found: re.Match[bytes] | None) -> str:
        if found is None:
            return ""
        text = found[1].decode()
        return _too_large(text.strip('"') if text.startswith('"') else int(text)) + "\n"


def _find_codec(name: str) -> codecs.CodecInfo | None:
    if name != LINE_LIMITED_UTF_8:
        return None
    utf_8 = codecs.lookup("utf-8")
    return codecs.CodecInfo(utf_8.encode, utf_8.decode, incrementaldecoder=_LineDecoder, name=name)


codecs.register(_find_codec)
