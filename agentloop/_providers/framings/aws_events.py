"""Parses AWS's binary event stream, in linear time.

A frame is its total length, its headers' length and a CRC32 of those two, then the headers, the
payload and a CRC32 of all before it. botocore has a parser, but a bearer key needs no botocore.
"""

import re
import struct
from zlib import crc32

from agentloop._providers.errors import AttemptError
from agentloop._providers.json_bytes import dumps

_PRELUDE = struct.Struct(">III")
# The size of a header's value, by its type. Bytes (6) and strings (7) state their own.
_SIZES = {0: 0, 1: 0, 2: 1, 3: 2, 4: 4, 5: 8, 8: 8, 9: 16}


class EventParser:
    """Returns each event as `{"<its type>": payload}`."""

    content_type = b"amazon.eventstream"
    start = re.compile(rb"\x00")

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._last_headers = self._opening = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        buffer, events, at = self._buffer, [], 0
        buffer += chunk
        while len(buffer) - at >= _PRELUDE.size:
            length, headers_length, checksum = _PRELUDE.unpack_from(buffer, at)
            if checksum != crc32(buffer[at : at + 8]) or length < headers_length + 16:
                raise _damaged()
            if len(buffer) - at < length:
                break
            frame, at = bytes(buffer[at : at + length]), at + length
            if crc32(frame[:-4]) != int.from_bytes(frame[-4:]):
                raise _damaged()
            end = _PRELUDE.size + headers_length
            events.append(self._event(frame[_PRELUDE.size : end], frame[end:-4]))
        del buffer[:at]
        return events

    def close(self) -> list[bytes]:
        if self._buffer:
            raise AttemptError("incomplete_stream", "The stream ended in the middle of an event.")
        return []

    def _event(self, encoded: bytes, payload: bytes) -> bytes:
        if encoded != self._last_headers or not self._opening:  # deltas all have the same headers
            headers = _text_headers(encoded)
            if headers.get(":message-type") in ("exception", "error"):
                return _error(headers, payload)
            self._last_headers = encoded
            self._opening = b"{%b:" % dumps(headers.get(":event-type", ""))
        return self._opening + (payload or b"{}") + b"}"


def _error(headers: dict[str, str], payload: bytes) -> bytes:
    code = dumps(headers.get(":exception-type") or headers.get(":error-code"))
    if (payload := payload.strip()).startswith(b'{"'):
        return b'{"error":{"code":%b,%b}' % (code, payload[1:])
    text = headers.get(":error-message") or payload.decode("utf-8", "replace")
    return b'{"error":{"code":%b,"message":%b}}' % (code, dumps(text))


def _text_headers(data: bytes) -> dict[str, str]:
    headers, at = {}, 0
    try:
        while at < len(data):
            end = at + 1 + data[at]
            name, kind, at = data[at + 1 : end], data[end], end + 1
            if kind in (6, 7):
                start, at = at + 2, at + 2 + int.from_bytes(data[at : at + 2])
                headers[name.decode("latin-1")] = data[start:at].decode("utf-8", "replace")
            else:
                at += _SIZES[kind]
    except LookupError:
        raise _damaged() from None
    return headers


def _damaged() -> AttemptError:
    return AttemptError("invalid_response", "The reply is not a valid AWS event stream.")
