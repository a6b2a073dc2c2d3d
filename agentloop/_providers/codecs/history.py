"""Encodes a history for one API. Each message is encoded once, and caches its bytes."""

import hashlib
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from agentloop._providers.codecs.provider_state import ReplyPart, replayable, restore_parts
from agentloop._providers.codecs.request import STATE, Target
from agentloop._providers.json_bytes import dumps
from agentloop._types.content import Content
from agentloop._types.exceptions import InvalidHistory
from agentloop._types.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    UserMessage,
    is_blank,
    memo,
)

Items: TypeAlias = list[dict[str, Any]]
AnsweredCall: TypeAlias = tuple[str, ToolCall, ToolResult]
"""A call's id on the wire, the call, and its result."""
Fillers: TypeAlias = Mapping[tuple[str, str], bytes]
"""The message to insert between two roles that the API does not allow to be adjacent."""

CONTINUE = "Continue."
_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,40}")
_NINE_CHAR_ID = re.compile(r"[A-Za-z0-9]{9}")
_LETTERS = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


@dataclass(frozen=True, slots=True, kw_only=True)
class MessageEncoders:
    """How one API encodes each kind of message."""

    user: Callable[[Content, Target], Items]
    assistant: Callable[[AssistantMessage, Sequence[ReplyPart], Sequence[str], Target], Items]
    results: Callable[[Sequence[AnsweredCall], Target], Items]
    valid_id: re.Pattern[str] = re.compile(r".+")
    """Matches the server's own call ids that can be sent back to it."""


@dataclass(slots=True)
class EncodedMessage:
    """A message in its wire format."""

    role: str
    body: bytes
    ids: tuple[str, ...] = ()
    calls: Sequence[ToolCall] = ()
    bound_to: str | None = None
    """The digest of the request that produced it. Its thinking is valid only after that."""
    after: "EncodedMessage | None" = None
    digest: bytes = b""


@dataclass(slots=True)
class EncodedHistory:
    bodies: list[bytes]
    tool_loop_start: EncodedMessage | None
    """If the history ends in a sequence of tool steps, the first reply of that sequence."""


def encode_history(
    messages: Sequence[Message],
    target: Target,
    encoders: MessageEncoders,
    fillers: Fillers,
    digest: "hashlib.blake2b | None" = None,
) -> EncodedHistory:
    """Encode each message. With `digest`, strip thinking that was signed for another prefix."""
    stateless = STATE in target.dropped
    vendor = target.vendor
    key = f"{vendor.base_url} {vendor.wire} {vendor.cloud} {target.provider}:{target.model}"
    if stateless:
        key += " stateless"
    bodies: list[bytes] = []
    used_ids: set[str] = set()
    reply: EncodedMessage | None = None
    tool_loop_start: EncodedMessage | None = None
    role = "start"
    for message in messages:
        turn = memo(message).get(key)
        if turn is None or (turn.after is not None and turn.after is not reply):
            turn = memo(message)[key] = _encode_message(message, reply, target, encoders, stateless)
        if not turn.body:
            continue
        if fillers and (filler := fillers.get((role, turn.role))):
            bodies.append(filler)
        role = turn.role
        if role == "assistant":
            stale = bool(digest and turn.bound_to and turn.bound_to != digest.hexdigest())
            reused = not used_ids.isdisjoint(turn.ids)
            if stale or reused:
                cache, variant = memo(message), (key, stale, reused)
                if variant not in cache:
                    cache[variant] = _encode_message(
                        message, None, target, encoders, stale or stateless, reused
                    )
                turn = cache[variant]
            used_ids.update(turn.ids)
            reply = turn
            tool_loop_start = (tool_loop_start or turn) if turn.calls else None
        if digest is not None:
            if not turn.digest:
                turn.digest = hashlib.sha256(turn.body).digest()[:16]
            digest.update(turn.digest)
        bodies.append(turn.body)
    if filler := fillers.get((role, "end")):
        bodies.append(filler)
    return EncodedHistory(bodies, tool_loop_start)


def _encode_message(
    message: Message,
    reply: EncodedMessage | None,
    target: Target,
    encoders: MessageEncoders,
    stateless: bool,
    reused: bool = False,
) -> EncodedMessage:
    if isinstance(message, UserMessage):
        return EncodedMessage("user", _join_items(encoders.user(message.content, target)))
    if isinstance(message, ToolResultMessage):
        results = {result.tool_call_id: result for result in message.results}
        if reply is None or results.keys() != {call.id for call in reply.calls}:
            raise InvalidHistory(
                "A ToolResultMessage does not answer the calls of the message before it. "
                "When you trim a history, keep or drop a step's calls and results together."
            )
        pairs = zip(reply.ids, reply.calls, strict=True)
        items = encoders.results([(id, call, results[call.id]) for id, call in pairs], target)
        role = "user" if len(items) > 1 and items[-1].get("role") == "user" else "results"
        return EncodedMessage(role, _join_items(items), after=reply)
    if is_blank(message):
        return EncodedMessage("assistant", b"")
    ids = _call_ids(message, target, encoders, reused)
    data = None if stateless else replayable(message, target.provider, target.model)
    if data and data.get("cloud") != target.vendor.cloud:
        data = None
    items = encoders.assistant(message, restore_parts(message, data), ids, target)
    bound_to = data.get("after") if data else None
    return EncodedMessage("assistant", _join_items(items), ids, message.tool_calls, bound_to)


def _join_items(items: Items) -> bytes:
    return b",".join(map(dumps, items))


def _call_ids(
    message: AssistantMessage, target: Target, encoders: MessageEncoders, reused: bool
) -> tuple[str, ...]:
    calls, strict = message.tool_calls, target.vendor.strict_history
    if not reused and message.state and message.state.provider == target.provider:
        legal = _NINE_CHAR_ID if strict else encoders.valid_id
        ids = tuple(
            call.provider_id
            if call.provider_id and legal.fullmatch(call.provider_id)
            else _legal_id(call.id, strict)
            for call in calls
        )
        if len(set(ids)) == len(ids):
            return ids
    return tuple(_legal_id(call.id, strict) for call in calls)


def _legal_id(id: str, nine_chars: bool) -> str:
    if (_NINE_CHAR_ID if nine_chars else _PORTABLE_ID).fullmatch(id):
        return id
    digest = hashlib.sha256(id.encode("utf-8", "surrogatepass")).digest()
    if nine_chars:
        return "".join(_LETTERS[byte % len(_LETTERS)] for byte in digest[:9])
    return "call_" + digest[:12].hex()
