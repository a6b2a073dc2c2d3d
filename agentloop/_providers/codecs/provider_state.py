"""The format of `ProviderState.data`: the order of a reply's parts, and the opaque ones.

    {"of": checksum, "after": digest, "cloud": name, "parts": [[kind, value, fields], ...]}

A "text" part stores only its length and a "call" only its index, so the message is the only source
of both. An "opaque" part is the provider's own JSON. `fields` are sent back with the part. Once the
message's text or calls are replaced, the checksum no longer matches and nothing is replayed.
`cloud` is present if the reply came through one, because a model's own API refuses that state.
"""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from agentloop._types.messages import AssistantMessage, ToolCall


class ReplyPart(NamedTuple):
    """A part of a reply: "text" and a string, "call" and an index, or "opaque" and JSON."""

    kind: str
    value: Any
    fields: Mapping[str, Any] = {}


@functools.lru_cache(maxsize=64)
def call_part(index: int) -> ReplyPart:
    """A call with no fields. Nearly every step has one, and looking it up beats building it."""
    return ReplyPart("call", index)


def state_data(
    reply_parts: Sequence[ReplyPart],
    text: str,
    calls: Sequence[ToolCall],
    digest: str | None,
    cloud: str | None,
) -> dict[str, Any] | None:
    for part in reply_parts:
        if part.fields or part.kind == "opaque":
            break
    else:
        return None
    parts = [
        [kind, len(value) if kind == "text" else value, dict(fields)]
        for kind, value, fields in reply_parts
    ]
    data = {"of": _checksum(text, calls), "after": digest, "parts": parts}
    return data | {"cloud": cloud} if cloud else data


def replayable(message: AssistantMessage, provider: str, model: str) -> dict[str, Any] | None:
    state = message.state
    if state is None or state.data is None or (state.provider, state.model) != (provider, model):
        return None
    data = state.data
    if isinstance(data, dict) and data.get("of") == _checksum(message.text, message.tool_calls):
        return data if _matches_message(data.get("parts"), message) else None
    return None


def _matches_message(parts: object, message: AssistantMessage) -> bool:
    """Whether these parts cover the message. A dump may have been edited or damaged."""
    length = calls = 0
    for part in parts if isinstance(parts, list) else [None]:
        match part:
            case ["text", int(size), dict()] if size >= 0:
                length += size
            case ["call", int(index), dict()] if index == calls:
                calls += 1
            case ["opaque", dict(), dict()]:
                pass
            case _:
                return False
    return (length, calls) == (len(message.text), len(message.tool_calls))


def restore_parts(message: AssistantMessage, data: dict[str, Any] | None) -> list[ReplyPart]:
    if data is None:
        calls = list(map(call_part, range(len(message.tool_calls))))
        return [ReplyPart("text", message.text), *calls] if message.text.strip() else calls
    reply_parts, start = [], 0
    for kind, value, fields in data["parts"]:
        if kind == "text":
            end = start + value
            value, start = message.text[start:end], end
        reply_parts.append(ReplyPart(kind, value, fields))
    return reply_parts


def _checksum(text: str, calls: Sequence[ToolCall]) -> int:
    whole = "\0".join([text, *(call.name for call in calls)])
    return zlib.crc32(whole.encode("utf-8", "surrogatepass"))
