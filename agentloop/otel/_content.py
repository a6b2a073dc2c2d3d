"""Converts messages and tool calls to redacted, size-limited GenAI span attributes."""

import json
from collections.abc import Sequence
from typing import Any

from pydantic_core import from_json

from agentloop._redaction import redact
from agentloop._types.calls import CallArgs, Reply
from agentloop._types.content import Content, text_of
from agentloop._types.messages import AssistantMessage, Message, ToolCall, UserMessage, memo
from agentloop.otel._attributes import Attributes, finish_reason

MAX_TEXT_CHARS = 10_000
MAX_HISTORY_CHARS = 100_000
"""Every attempt repeats the history, and a collector drops a whole batch that is too large."""


def of_input(messages: Sequence[Message]) -> Attributes:
    kept: list[str] = []
    size = 0
    for message in reversed(messages):
        cache = memo(message)
        if __name__ not in cache:
            cache[__name__] = _compact_json(_message(message))
        size += len(cache[__name__]) + 1
        if kept and size >= MAX_HISTORY_CHARS:
            break
        kept.append(cache[__name__])
    return {
        "gen_ai.input.messages": f"[{','.join(reversed(kept))}]",
        "agentloop.input.messages_omitted": len(messages) - len(kept) or None,
    }


def of_request(args: CallArgs) -> Attributes:
    instructions = _compact_json(_parts("text", args.instructions)) if args.instructions else None
    return of_input(args.messages) | {"gen_ai.system_instructions": instructions}


def of_reply(reply: Reply) -> Attributes:
    output = _message(reply.message) | {"finish_reason": finish_reason(reply)}
    return {"gen_ai.output.messages": _compact_json([output])}


def of_call(call: ToolCall) -> Attributes:
    return {"gen_ai.tool.call.arguments": _compact_json(_arguments(call))}


def text(content: Content) -> str:
    """A lone surrogate is replaced, since OTLP cannot carry one."""
    return redact(text_of(content), MAX_TEXT_CHARS).encode(errors="replace").decode()


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, UserMessage):
        return {"role": "user", "parts": _parts("text", message.content)}
    if isinstance(message, AssistantMessage):
        texts = _parts("reasoning", message.thinking) + _parts("text", message.text)
        calls = [
            {"type": "tool_call", "id": c.id, "name": text(c.name), "arguments": _arguments(c)}
            for c in message.tool_calls
        ]
        return {"role": "assistant", "parts": texts + calls}
    results = [
        {"type": "tool_call_response", "id": each.tool_call_id, "response": text(each.content)}
        for each in message.results
    ]
    return {"role": "tool", "parts": results}


def _parts(kind: str, content: Content) -> list[dict[str, Any]]:
    return [{"type": kind, "content": text(content)}] if content else []


def _arguments(call: ToolCall) -> Any:
    """Arguments are redacted as JSON text, where a name such as "password" marks its value."""
    try:
        redacted = text(call.malformed or json.dumps(call.arguments, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        return "[not JSON]"
    try:
        return from_json(redacted, allow_inf_nan=False)  # this also limits their depth
    except ValueError:
        return redacted


def _compact_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
