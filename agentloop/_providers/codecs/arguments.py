"""Parses a tool call's arguments, and repairs them where they have exactly one meaning."""

import json
from typing import Any

from agentloop import _log
from agentloop._providers.json_bytes import fix_surrogates, loads_strictly

_MAX_VALUES = 16
_MAX_ENCODINGS = 3
_DECODER = json.JSONDecoder(strict=False)


def parse_arguments(arguments: Any) -> tuple[dict[str, Any], str | None]:
    """Return the arguments, or else no arguments and the text that could not be parsed."""
    if arguments is None:
        return {}, None
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    if not text or text.isspace():
        return {}, None
    try:
        parsed = loads_strictly(text)
        if parsed is None or isinstance(parsed, dict):
            return parsed or {}, None
    except (ValueError, RecursionError):
        pass
    if (found := only_object(text)) is None:
        return {}, fix_surrogates(text)
    for repair in sorted(found[1]):
        _log.info("call_repaired", repair=repair)
    return found[0], None


def only_object(text: str) -> tuple[dict[str, Any], set[str]] | None:
    """The one object that a series of JSON values contains, and the repairs that it took."""
    repairs: set[str] = set()
    try:
        values = _values(text, repairs, _MAX_ENCODINGS)
    except (ValueError, RecursionError):
        return None
    objects = [value for value in values if value]
    if len({json.dumps(value, sort_keys=True) for value in objects}) > 1:
        return None
    if len(values) > 1:
        repairs.add("repeated_arguments" if len(objects) > 1 else "empty_arguments")
    return (objects[0] if objects else {}), repairs


def _values(text: str, repairs: set[str], encodings_left: int) -> list[dict[str, Any] | None]:
    """Raises ValueError unless every value is an object, null, or a string that encodes those."""
    values: list[dict[str, Any] | None] = []
    text = text.strip()
    for _ in range(_MAX_VALUES):
        if not text:
            return values or [None]
        end = _DECODER.raw_decode(text)[1]
        value, text = loads_strictly(text[:end]), text[end:].lstrip()
        if isinstance(value, str) and encodings_left:
            repairs.add("encoded_twice")
            values += _values(value, repairs, encodings_left - 1)
        elif value is None or isinstance(value, dict):
            values.append(value)
        else:
            break
    raise ValueError("The text is not a short series of JSON objects.")
