"""Parses server-sent events from bytes, in linear time.

Lines are split as bytes, because text would also split at U+2028, which JSON may contain.
"""

import re

_BOM = b"\xef\xbb\xbf"


class EventParser:
    """Returns each event's data. Errors in non-standard framing come out as `{"error": ...}`."""

    content_type = b"event-stream"
    start = re.compile(rb"(\xef\xbb\xbf)?\s*(data:|event:|:)")

    def __init__(self) -> None:
        self._partial: list[bytes] = []
        self._after_cr = False
        self._data: list[bytes] = []
        self._unframed: list[bytes] = []
        self._is_error = False

    def feed(self, chunk: bytes) -> list[bytes]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        rest = lines.pop() if lines and not chunk.endswith((b"\n", b"\r")) else None
        if self._partial and lines:
            lines[0] = b"".join([*self._partial, lines[0]])
            self._partial.clear()
        if rest is not None:
            self._partial.append(rest)
        events: list[bytes] = []
        data, unframed = self._data, self._unframed
        for line in lines:
            if line.startswith(b"data:"):
                data.append(line[5:])
            elif line:
                self._read_other_line(line)
            elif len(data) == 1 and not (self._is_error or unframed):
                events.append(data.pop())
            elif data or unframed or self._is_error:
                events += self._dispatch()
        return events

    def close(self) -> list[bytes]:
        """Return the last event if no blank line followed it. It may be incomplete."""
        return self.feed(b"\n\n")

    def _read_other_line(self, line: bytes) -> None:
        line = line.removeprefix(_BOM)
        if line.startswith(b"event:"):
            self._is_error = line[6:].strip() == b"error"
        elif line.startswith((b"data:", b"error:")):
            self._is_error |= line.startswith(b"error:")
            self._data.append(line.partition(b":")[2])
        elif self._unframed or line.startswith((b"{", b"[")):  # Gemini's errors
            self._unframed.append(line)

    def _dispatch(self) -> list[bytes]:
        data, unframed = b"\n".join(self._data), b"\n".join(self._unframed)
        if self._is_error and data.strip():
            data = b'{"error":%b}' % data
        self._data.clear()
        self._unframed.clear()
        self._is_error = False
        return [event for event in (data, unframed) if event]
