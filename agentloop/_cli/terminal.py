"""Writing to a terminal or a pipe. All output passes through here, with controls escaped."""

import os
import re
import time
import unicodedata
from enum import StrEnum
from typing import Self, TextIO

# C0 and C1 controls but tab and newline; line separators; what reorders or hides text; surrogates.
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ufeff"
    "\ud800-\udfff\U000e0000-\U000e007f]"
)
_PIECES = re.compile(r"\n| +|[^ \n]+")
_LABEL_WIDTH = 9
_MAX_WIDTH = 110


class Style(StrEnum):
    PLAIN = ""
    BOLD = "1"
    DIM = "2"
    RED = "31"
    GREEN = "32"
    YELLOW = "33"
    CYAN = "36"


def escape_controls(text: str) -> str:
    """Replace each character that a terminal would interpret with its escape sequence."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


class Terminal:
    """Rows of `label │ text`. Text stays right of the bar, so it cannot imitate another row."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._colour = stream.isatty() and not os.environ.get("NO_COLOR")
        self._colour &= os.environ.get("TERM") != "dumb"
        self._bar = "│".encode(stream.encoding, "ignore").decode(stream.encoding) or "|"
        columns = os.get_terminal_size(stream.fileno()).columns if stream.isatty() else 0
        self._columns = min(max(columns, 30), _MAX_WIDTH) - 1 if columns else None
        self._label: str | None = None  # of the row that is open
        self._margin = self._buffered = ""
        self._style = Style.PLAIN
        self._width = self._used = 0

    def line(self, text: str = "", style: Style = Style.PLAIN, *, wrap: bool = True) -> None:
        """Write text outside the rows."""
        self.end_row()
        self._open("", "", style, 0)
        if not wrap:
            self._width = 0
        self._add(text)
        self.end_row()

    def row(self, label: str, text: str, label_style: Style, style: Style = Style.PLAIN) -> None:
        """Write a whole row."""
        self.end_row()
        self.stream(label, text, label_style, style)
        self.end_row()

    def stream(self, label: str, text: str, label_style: Style, style: Style = Style.PLAIN) -> None:
        """Add to the open row if it has this label, or else start one."""
        if self._label != label:
            self.end_row()
            bar = f" {self._styled(self._bar, Style.DIM)} "
            self._write(self._styled(label.rjust(_LABEL_WIDTH), label_style) + bar)
            self._open(label, " " * _LABEL_WIDTH + bar, style, _LABEL_WIDTH + 3)
        self._add(text)

    def end_row(self) -> None:
        if self._label is not None:
            last, self._buffered, self._label = self._buffered.rstrip(), "", None
            self._write(self._layout(last) + "\n")

    def question(self, text: str) -> None:
        """Leave the cursor after the text, for an answer."""
        self.end_row()
        self._write(" " * (_LABEL_WIDTH + 3) + self._styled(escape_controls(text), Style.BOLD))

    def _open(self, label: str, margin: str, style: Style, indent: int) -> None:
        self._label, self._margin, self._style = label, margin, style
        self._width, self._used = (self._columns - indent if self._columns else 0), 0

    def _add(self, text: str) -> None:
        """Trailing whitespace is buffered, and so is a word that may have to wrap to a new line."""
        text = self._buffered + text
        ready = text.rstrip()
        if self._width and ready == text:
            last_word = text[-self._width :].replace("\n", " ").rpartition(" ")[2]
            if len(last_word) < self._width:
                ready = text.removesuffix(last_word).rstrip()
        self._buffered = text[len(ready) :]
        self._write(self._layout(ready))

    def _layout(self, text: str) -> str:
        text = escape_controls(text)
        lines = self._wrap(text.replace("\t", "    ")) if self._width else text.split("\n")
        return f"\n{self._margin}".join(self._styled(line, self._style) for line in lines)

    def _wrap(self, text: str) -> list[str]:
        lines = [""]
        for piece in _PIECES.findall(text):
            width = sum(map(_cells, piece))
            if piece == "\n" or width <= self._width < self._used + width:
                lines[-1], self._used = lines[-1].rstrip(" "), 0
                lines.append("")
                piece = piece.strip(" \n")
            for character in piece:
                if self._used + _cells(character) > self._width:
                    lines.append("")
                    self._used = 0
                lines[-1] += character
                self._used += _cells(character)
        return lines

    def _styled(self, text: str, style: Style) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if self._colour and style and text else text

    def _write(self, text: str) -> None:
        encoding = self._stream.encoding
        self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        self._stream.flush()


class ProgressLine:
    """A count that is redrawn in place on a terminal, and printed every few seconds to a pipe."""

    def __init__(self, stream: TextIO, total: int, unit: str) -> None:
        self._stream, self._total, self._unit = stream, total, unit
        self._in_place = stream.isatty()
        self._done = self._drawn = 0
        self._next_update = 0.0

    def __enter__(self) -> Self:
        self._update()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._erase()

    def advance(self) -> None:
        self._done += 1
        if time.monotonic() >= self._next_update or self._done == self._total:
            self._update()

    def warn(self, text: str) -> None:
        self._erase()
        Terminal(self._stream).line(" ".join(text.splitlines()), Style.YELLOW)

    def _update(self) -> None:
        self._next_update = time.monotonic() + (0.1 if self._in_place else 5)
        text = f"Read {self._done:,} of {max(self._done, self._total):,} {self._unit}"
        if self._in_place:
            self._drawn = len(text)
        print(text, end="\r" if self._in_place else "\n", file=self._stream, flush=True)

    def _erase(self) -> None:
        if self._drawn:
            print(" " * self._drawn, end="\r", file=self._stream, flush=True)
            self._drawn = 0


def _cells(character: str) -> int:
    if unicodedata.combining(character):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1
