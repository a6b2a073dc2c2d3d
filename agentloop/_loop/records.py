"""The stored form of a conversation: a list of records, each one JSON object.

{"v": 1, "message": {...}}    a message, as in a dump
{"v": 1, "result": {...}}     one tool result of the open step
{"v": 1, "approved": "id"}    a held call is about to run
{"v": 1, "run": {...}}        a run's counts so far; a later one for the same id replaces it
"""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from agentloop._loop.history import Approved, Entry, History, RunRecord
from agentloop._types.exceptions import StoreError
from agentloop._types.messages import ToolResult
from agentloop._types.serialise import (
    message_from_dict,
    message_to_dict,
    result_from_dict,
    result_to_dict,
)
from agentloop._types.severity import Severity
from agentloop._types.stops import Failure, StopReason
from agentloop._types.usage import Usage

VERSION = 1
_QUICK_CHARS = 100_000


def encode(entry: Entry) -> str:
    body: dict[str, Any]
    if isinstance(entry, RunRecord):
        fields = {name: getattr(entry, name) for name in entry.__slots__}
        error = entry.error and entry.error.to_dict()
        body = {"run": fields | {"usage": asdict(entry.usage), "error": error}}
    elif isinstance(entry, Approved):
        body = {"approved": entry.call_id}
    elif isinstance(entry, ToolResult):
        body = {"result": result_to_dict(entry)}
    else:
        body = {"message": message_to_dict(entry)}
    return json.dumps({"v": VERSION, **body}, separators=(",", ":"))


async def replay_async(id: str, records: Sequence[str]) -> History:
    """`replay`, in a thread if the conversation is long enough to hold up the event loop."""
    if sum(map(len, records)) < _QUICK_CHARS:
        return replay(id, records)
    return await asyncio.to_thread(replay, id, records)


def replay(id: str, records: Sequence[str]) -> History:
    stored = History()
    for index, record in enumerate(records):
        try:
            data = json.loads(record)
            if data["v"] != VERSION:
                raise StoreError(
                    f"Conversation {id!r} is stored in format version {data['v']!r}, and this "
                    f"agentloop reads version {VERSION}. Upgrade agentloop to open it."
                )
            _apply(data, stored)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise StoreError(
                f"Record {index} of conversation {id!r} is damaged, or is from a newer agentloop "
                f"({error}). Nothing was changed. Upgrade, or restore it from a backup."
            ) from None
    return stored


def _apply(data: dict[str, Any], stored: History) -> None:
    if "message" in data:
        stored.add(message_from_dict(data["message"]))
    elif "result" in data:
        stored.add(result_from_dict(data["result"]))
    elif "approved" in data:
        stored.add(Approved(data["approved"]))
    else:
        fields = data["run"]
        reason, error = fields["stop_reason"], fields["error"]
        fields["usage"] = Usage(**_known(Usage, fields["usage"]))
        fields["stop_reason"] = reason and StopReason(reason)
        if error:
            error["severity"] = Severity(error["severity"])
            fields["error"] = Failure(**_known(Failure, error))
        stored.add(RunRecord(**_known(RunRecord, fields)))


def _known(kind: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Values gain fields, and during a deploy old workers read what new ones wrote."""
    return {name: fields[name] for name in kind.__dataclass_fields__ if name in fields}
