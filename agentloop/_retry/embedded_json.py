"""Finds the JSON in a reply that has prose or code fences around it, in linear time."""

import asyncio
import heapq
import json
import re
from collections.abc import Iterator

MAX_CANDIDATES = 64
_MAX_RESCANS = 8
_QUICK_CHARS = 4000

# A JSON string holds no raw line break, so a fence that needs one is never inside a string.
_FENCE = re.compile(r"```[\w+-]{0,16}[ \t]{0,16}\r?\n(.*?)```", re.DOTALL)
_OPENER = re.compile(r"""\{\s*+(?:["'}]|\w++:)|\[\s*+(?:["{\[\]\d-]|true|false|null)""")
_PROSE_BRACKETS = re.compile(r"\[(?: ?|\d{1,3})\]")
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)


async def embedded_json(text: str) -> list[str]:
    """Pieces of the text that may be its JSON, most likely first.

    A value nested in another is never among them, so part of a wrong answer cannot be accepted.
    A long text is searched in a thread, because that could hold up the event loop.
    """
    return _search(text) if len(text) < _QUICK_CHARS else await asyncio.to_thread(_search, text)


def _search(text: str) -> list[str]:
    if _is_json(text):  # so a fence or a bracket is part of some string
        return []
    spans = heapq.nlargest(MAX_CANDIDATES, _bracketed_spans(text), key=len)
    blocks = (block[1].strip() for block in _FENCE.finditer(text))
    return list(dict.fromkeys([*heapq.nlargest(MAX_CANDIDATES, blocks, key=len), *spans]))


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _bracketed_spans(text: str) -> Iterator[str]:
    position, rescans = 0, 0
    while opener := _OPENER.search(text, position):
        start, depth = opener.start(), 0
        for token in _TOKEN.finditer(text, start):
            first = text[token.start()]
            depth += (first in "[{") - (first in "]}")
            if depth == 0:
                position = token.end()
                break
        else:
            # Never closed: JSON that was cut off, or a bracket in prose. Continue from where it
            # stops being JSON.
            rescans += 1
            position = len(text) if rescans > _MAX_RESCANS else _end_of_json(text, start)
        if not _is_prose(text, start, position):
            yield text[start:position]


def _is_prose(text: str, start: int, end: int) -> bool:
    """Whether this is a checkbox, citation or index. After a colon or alone, it is a JSON list."""
    if not _PROSE_BRACKETS.fullmatch(text, start, end):
        return False
    before = text[max(start - 20, 0) : start]
    if text[start:end] == "[]":
        return before[-1:].isalnum()
    alone = before[-1:] in ("", "\n") and text[end : end + 1] in ("", "\r", "\n")
    return not (alone or before.rstrip(" `*").endswith((":", "=")))


def _end_of_json(text: str, start: int) -> int:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except json.JSONDecodeError as error:
        return max(error.pos, start + 1)
    except (ValueError, RecursionError):
        return len(text)
