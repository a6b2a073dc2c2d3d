"""A list of conversations for a sidebar, read without opening any of them."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from agentloop._loop.history import Rewind
from agentloop._loop.records import encode, run_from_dict
from agentloop._types.stops import StopReason
from agentloop.stores._database import Row, unescape

TITLE_CHARS = 80
REWIND_TO_START = encode(Rewind(0))

_STRING = r'((?:[^"\\]|\\[^u]|\\u[0-9a-f]{4})*)'
"""The inside of a JSON string, which may have been cut anywhere."""
_RECORDS = "FROM agentloop_records AS r WHERE r.key = c.key"
# The first prompt is the first record, or the one after the last rewind to the very start. Only its
# ends are read, since it may hold a large attachment.
OVERVIEW = f"""
SELECT id, written, CASE WHEN expires > :now THEN 1 ELSE 0 END,
    substr(first, 1, 2000),
    substr(first, CASE WHEN length(first) > 20000 THEN length(first) - 20000 ELSE 1 END),
    (SELECT record {_RECORDS} ORDER BY position DESC LIMIT 1)
FROM (
    SELECT c.*, (SELECT record {_RECORDS} AND position = (
        SELECT coalesce(max(position) + 1, 0) {_RECORDS} AND record = :rewind)) AS first
    FROM (
        SELECT key, id, written, expires FROM agentloop_conversations
        WHERE tenant = :tenant AND written IS NOT NULL
        ORDER BY written DESC, key LIMIT :limit OFFSET :offset) AS c
) AS c ORDER BY written DESC, key"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Overview:
    """One conversation in `store.overview()`."""

    id: str
    title: str
    """The start of its first prompt, on one line."""
    updated: datetime
    running: bool
    stop_reason: StopReason | None
    """Why its last run stopped. None while that runs, or if it raised or its worker died."""


def overview_from(row: Row) -> Overview:
    id, written, running, head, tail, last = row
    reason = None
    with suppress(ValueError, KeyError, TypeError):  # a damaged conversation is still listed
        reason = None if running else run_from_dict(json.loads(last)["run"]).ending
    return Overview(
        id=unescape(id),
        title=" ".join(_first_text(head or "", tail or "").split())[:TITLE_CHARS],
        updated=datetime.fromtimestamp(written, UTC),
        running=bool(running),
        stop_reason=reason,
    )


def _first_text(head: str, tail: str) -> str:
    """The text that starts the prompt, or else the text that follows its attachments."""
    found = re.search(r'"content":\[?"' + _STRING, head) or re.search(r'"\},"' + _STRING, tail)
    return str(json.loads(f'"{found[1]}"')) if found else ""
