"""Reads the attributes of an exception safely: nothing here raises, blocks or is unbounded."""

import re
import reprlib
from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import islice
from traceback import walk_tb
from types import FrameType, TracebackType
from typing import Any, TypeVar

T = TypeVar("T")

MAX_FRAMES = 60

_PRINT_ARGUMENTS = (BaseException.__str__, KeyError.__str__)


@cache
def regex(pattern: str) -> re.Pattern[str]:
    """Compiled at first use, so that a program with no failures never pays for it."""
    return re.compile(pattern)


def call_or_none(function: Callable[..., T], *args: Any) -> T | None:
    """The result of a call into code that is not ours, or None if it raises."""
    try:
        return function(*args)
    except KeyboardInterrupt:
        raise
    except BaseException:  # a property may raise CancelledError, or even SystemExit
        return None


def read(holder: Any, *path: str) -> Any:
    """Follow attributes, or the keys of dicts. None where one is missing."""
    try:
        for name in path:
            if holder is not None:
                is_dict = issubclass(type(holder), dict)
                holder = dict.get(holder, name) if is_dict else getattr(holder, name, None)
    except KeyboardInterrupt:
        raise
    except BaseException:
        return None
    return holder


def stored(holder: object, name: str) -> Any:
    """Like `read`, but runs no property: some warn, and some read from the network."""
    return None if isinstance(getattr(type(holder), name, None), property) else read(holder, name)


def items(value: Any, limit: int = 8) -> list[Any]:
    """The first members of a list or tuple, or values of a dict."""
    if isinstance(value, dict):
        value = dict.values(value)
    elif not isinstance(value, list | tuple):
        return []
    return call_or_none(list, islice(value, limit)) or []


def number(value: object) -> int | None:
    if isinstance(value, str) and len(value) < 10 and value.isdecimal():
        return int(value)
    if isinstance(value, int) and not isinstance(value, bool) and abs(value) < 2**32:
        return int(value)
    return None


def string(value: object) -> str:
    """Text or bytes as plain text. Anything else is empty."""
    if isinstance(value, (bytes, bytearray)):
        return value.decode(errors="replace")
    return str.__str__(value) if isinstance(value, str) else ""


def message(exc: object) -> str:
    """`str(exc)`, unless that would print a huge or deeply nested structure in its arguments."""
    if type(exc).__str__ in _PRINT_ARGUMENTS:
        arguments = items(read(exc, "args"))
        values = list(arguments)
        for value in values:  # the list grows as containers and exceptions are opened
            values += items(read(value, "args") if isinstance(value, BaseException) else value, 300)
            if len(values) > 300 or (isinstance(value, str | bytes) and len(value) > 100_000):
                return ", ".join(ends(string(each), 10_000) or _brief(each) for each in arguments)
    return string(call_or_none(str, exc))


def _brief(value: object) -> str:
    return "" if isinstance(value, BaseException) else call_or_none(_ShortRepr().repr, value) or ""


class _ShortRepr(reprlib.Repr):
    def repr1(self, x: object, level: int) -> str:
        if isinstance(x, BaseException) or (isinstance(x, dict | set) and len(x) > 500):
            return f"{type(x).__name__}(...)"
        return super().repr1(x, min(level, 2))


def ends(text: str, size: int) -> str:
    """The first and last `size` characters."""
    return text if len(text) <= 2 * size else f"{text[:size]}\n{text[-size:]}"


def frames(exc: BaseException) -> list[FrameType]:
    """The innermost frames of the traceback, outermost first."""
    entry = read(exc, "__traceback__")
    walked = walk_tb(entry if isinstance(entry, TracebackType) else None)
    return [frame for frame, _ in deque(walked, maxlen=MAX_FRAMES)]


def module_of(where: type | FrameType) -> str:
    if isinstance(where, FrameType):
        return string(where.f_globals.get("__name__"))
    return string(read(where, "__module__"))


def package_of(where: type | FrameType) -> str:
    return module_of(where).partition(".")[0]
