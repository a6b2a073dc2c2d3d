"""Converts the value that a tool returned to content for the model. This never fails.

The tool has already had its effect, so an error here would make the model repeat it. Whatever JSON
cannot represent is replaced, where it stands, by the most that can safely be said about it.
"""

import base64
import contextlib
import dataclasses
import gc
import inspect
import json
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import date, datetime
from decimal import Decimal
from itertools import repeat
from operator import length_hint
from typing import Any
from uuid import UUID

from pydantic_core import to_json, to_jsonable_python

from agentloop import _log
from agentloop._redaction import describe, redact, redact_advice
from agentloop._redaction.patterns import HIDDEN
from agentloop._types.content import Content, Document, Image, Part
from agentloop._types.results import jsonable

MAX_VALUES = 100_000
MAX_SECONDS = 2
"""With MAX_VALUES, this bounds the work on an endless iterator or a dense graph of objects."""
MAX_BINARY_BYTES = 1024
_MAX_DEPTH, _MAX_OBJECT_DEPTH, _MAX_OBJECT_TEXT = 100, 3, 20_000
_COMMON_SCALARS = frozenset({date, datetime, Decimal, UUID})
_PLAIN = frozenset({dict, list, str, int, float, bool, type(None), date, datetime, Decimal})
_MAX_PLAIN_DEPTH = 12
_MAX_BITS = 2000
"""str(int) has a digit limit, and takes quadratic time."""
_CREDENTIAL = (
    r"(?i)passw|passphrase|secret|credential|cookie|authoriz|bearer|private|token(?!s)"
    r"|(api|access|signing|session|license)[_-]?key|(\b|_)(pass|pwd?|key|auth|pin|salt|jwt|otp)$"
)


def result_content(value: object) -> Content:
    try:
        if isinstance(value, str):
            return str.__str__(value)  # an enum that is a string is shown as its value
        if isinstance(value, Image | Document):
            return (value,)
        if isinstance(value, list | tuple) and any(
            map(isinstance, value, repeat(Image | Document))
        ):
            return [p for v in value for p in ([v] if isinstance(v, Part) else _json_parts(v))]
    except Exception:  # a lazy proxy can raise even in isinstance
        pass
    parts = _json_parts(value)
    return parts[0] if len(parts) == 1 and isinstance(parts[0], str) else parts


def json_value(value: object, limit: int, kind: str, tool: str) -> tuple[Any, ...]:
    """A copy as JSON values, in a tuple. If its JSON is over the limit, the tuple is empty."""
    text = str(_json_parts(value)[0])
    if len(text) > limit:
        _log.warning(f"{kind}_too_large", tool=tool, characters=len(text), limit=limit)
        return ()
    return (json.loads(text, parse_constant=lambda _: None),)


def json_copy(value: object) -> Any:
    """As JSON values, for a value that is still to be used. Iterators are left unread."""

    def unwrap(part: object) -> Any:
        try:
            return _unwrap(part)
        except Exception:
            return str(part)

    try:
        return json.loads(json.dumps(value, default=unwrap), parse_constant=lambda _: None)
    except (TypeError, ValueError, RecursionError):  # a cycle, or keys such as dates
        return jsonable(value)


def _json_parts(value: object) -> list[Part]:
    """The value as JSON text, followed by the images and documents that were inside it."""
    try:
        if _is_plain(value):
            return [to_json(value, fallback=_unwrap).decode()]
    except Exception:  # a lone surrogate, or a model that cannot be serialised
        pass
    try:
        return [_to_text(value)]
    except Exception:
        converter = _Converter()
        return [_to_text(converter.convert(value, 0)), *converter.attachments]


def _is_plain(value: Any) -> bool:
    """Whether pydantic's fast `to_json` may have it. That would read an endless iterator forever.

    `gc.get_referents` lists the members of all the lists and dicts of one level in a single call.
    """
    level = [value]
    for _ in range(_MAX_PLAIN_DEPTH):
        if others := set(map(type, level)) - _PLAIN:
            if not all(hasattr(kind, "__pydantic_serializer__") for kind in others):
                return False
            level = [member for member in level if type(member) not in others]
        if max(map(int.bit_length, filter(int.__instancecheck__, level)), default=0) > _MAX_BITS:
            return False
        if sum(map(length_hint, filter(gc.is_tracked, level))) > MAX_VALUES:
            return False  # a list may hold itself many times over
        if not (level := gc.get_referents(*level)):
            return True
    return False


def _to_text(value: object) -> str:
    text = _encode(value)  # it may have a lone surrogate, as in a file name that is not UTF-8
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _unwrap(value: Any) -> Any:
    """One level of a value that is plainly data. It raises for any other, and consumes nothing."""
    kind = type(value)
    if kind in _COMMON_SCALARS or hasattr(kind, "__pydantic_serializer__"):
        return to_jsonable_python(value, fallback=_unwrap)
    if isinstance(value, Iterator):
        raise TypeError
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode()
    if dataclasses.is_dataclass(kind):
        if isinstance(value, Image | Document):
            value.data.decode()  # binary data is attached instead
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if kind.__module__.startswith("pandas") and hasattr(kind, "to_json"):
        return json.loads(value.to_json(date_format="iso", double_precision=15))  # with its labels
    for method in "tolist", "_asdict":  # NumPy, and database rows
        if hasattr(kind, method):
            return getattr(value, method)()
    if hasattr(kind, "keys"):
        return dict(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    try:
        return to_jsonable_python(value)  # enums, sets, URLs and the like
    except Exception:
        if not isinstance(value, Collection):
            raise
    return list(value)


_encode: Callable[[object], str] = json.JSONEncoder(
    ensure_ascii=False, separators=(",", ":"), default=_unwrap
).encode


class _Converter:
    """Converts any value to JSON values, one at a time, so that a bad one spoils no other.

    `objects` counts the arbitrary objects that a value is inside. Their author never chose to show
    them, so credentials in them are hidden.
    """

    def __init__(self) -> None:
        self.attachments: list[Part] = []
        self._ancestors: set[int] = set()
        self._values_left, self._deadline = MAX_VALUES, time.monotonic() + MAX_SECONDS

    def convert(self, value: Any, objects: int) -> Any:
        self._values_left -= 1
        if id(value) in self._ancestors:
            return "<circular reference>"
        if len(self._ancestors) >= _MAX_DEPTH:
            return "<nested too deeply>"
        self._ancestors.add(id(value))
        try:
            return self._convert(value, objects)
        except Exception:
            return f"<{type(value).__name__}>"
        finally:
            self._ancestors.remove(id(value))

    def _convert(self, value: Any, objects: int) -> Any:
        if isinstance(value, str):
            return redact_advice(value, _MAX_OBJECT_TEXT) if objects else str.__str__(value)
        if isinstance(value, int) and value.bit_length() > _MAX_BITS:
            bits = value.bit_length()
            return str(Decimal(value)) if bits < 100_000 else f"<an integer of {bits:,} bits>"
        if value is None or issubclass(type(value), int | float):
            return value
        if isinstance(value, dict):
            return self._members(value.items(), objects)
        if isinstance(value, list | tuple) or (isinstance(value, Iterator) and not objects):
            return [self.convert(item, objects) for item in self._read(value)]
        # An attribute may be a client or a stream, where even keys() or iteration does I/O.
        is_client = hasattr(type(value), "keys") and not isinstance(value, Collection)
        if objects and (is_client or dataclasses.is_dataclass(type(value))):
            return self._object(value, objects + 1)
        with contextlib.suppress(Exception):
            return self.convert(_unwrap(value), objects)
        if isinstance(value, bytes | bytearray | memoryview):
            data = bytes(value)
            start = base64.b64encode(data[:MAX_BINARY_BYTES]).decode()
            return f"<{len(data):,} bytes, base64: {start}{'...' * (len(data) > MAX_BINARY_BYTES)}>"
        if isinstance(value, Image | Document):
            self.attachments.append(value)
            return f"<attachment {len(self.attachments)}: {value.media_type}>"
        if hasattr(type(value), "model_fields"):
            return self._members(_model_fields(value), objects)
        if isinstance(value, Iterable) and not objects:
            return [self.convert(item, objects) for item in self._read(value)]
        return self._object(value, objects + 1)

    def _read(self, values: Iterable[Any], note: Callable[[str], Any] = str) -> Iterator[Any]:
        """The items that can be read, and then a note if some could not."""
        try:
            for item in values:
                if self._values_left <= 0 or time.monotonic() > self._deadline:
                    yield note("<the rest is left out>")
                    return
                yield item
        except Exception as error:
            yield note(f"<the rest could not be read: {describe(error)}>")

    def _members(self, pairs: Iterable[tuple[Any, Any]], objects: int) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for key, member in self._read(pairs, lambda note: ("...", note)):
            name = key if type(key) is str else self.convert(key, objects)
            name = name if isinstance(name, str) else _encode(name)
            hidden = objects and member is not None and re.search(_CREDENTIAL, name)
            name += f" ({len(members) + 1})" if name in members else ""
            members[name] = HIDDEN if hidden else self.convert(member, objects)
        return members

    def _object(self, value: Any, objects: int) -> Any:
        """Its public attributes, or else its own text. No property is read: it could do I/O."""
        kind: Any = type(value)
        if objects > _MAX_OBJECT_DEPTH or inspect.ismodule(value) or callable(value):
            return f"<{kind.__name__}>"
        state: Any = object.__getstate__(value)  # its __dict__, or that and its slots
        own, slots = state if isinstance(state, tuple) else (state, None)
        attributes = (own or {}) | (slots or {})
        public = [(name, v) for name, v in attributes.items() if not name.startswith("_")]
        has_str, has_repr = kind.__str__ is not object.__str__, kind.__repr__ is not object.__repr__
        if (has_str and len(public) < 2) or (has_repr and not public):  # an id, for example
            with contextlib.suppress(Exception):
                text = describe(value) if isinstance(value, BaseException) else str(value)
                for name, secret in attributes.items():
                    dumped = name.startswith("_") and re.search(rf"\b{re.escape(name)}\b", text)
                    hide = dumped or re.search(_CREDENTIAL, name)
                    if hide and secret and isinstance(secret, str):
                        text = text.replace(secret, HIDDEN)
                return redact(text, _MAX_OBJECT_TEXT)
        return self._members(public, objects) or f"<{kind.__name__}>"


def _model_fields(model: Any) -> Iterator[tuple[str, Any]]:
    """A pydantic model's fields, each serialised as the model says if that is possible."""
    for name in [*type(model).model_fields, *(model.model_extra or ())]:
        try:
            yield from model.model_dump(mode="json", by_alias=True, include={name}).items()
        except Exception:
            yield name, getattr(model, name)
