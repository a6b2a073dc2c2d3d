"""Messages and tool calls as attributes, in the conventions' JSON shapes, redacted and capped."""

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
        known = memo(message)
        if __name__ not in known:
            known[__name__] = _dumped(_message(message))
        size += len(known[__name__]) + 1
        if kept and size >= MAX_HISTORY_CHARS:
            break
        kept.append(known[__name__])
    return {
        "gen_ai.input.messages": f"[{','.join(reversed(kept))}]",
        "agentloop.input.messages_omitted": len(messages) - len(kept) or None,
    }


def of_request(args: CallArgs) -> Attributes:
    instructions = _dumped(_parts("text", args.instructions)) if args.instructions else None
    return of_input(args.messages) | {"gen_ai.system_instructions": instructions}


def of_reply(reply: Reply) -> Attributes:
    said = _message(reply.message) | {"finish_reason": finish_reason(reply)}
    return {"gen_ai.output.messages": _dumped([said])}


def of_call(call: ToolCall) -> Attributes:
    return {"gen_ai.tool.call.arguments": _dumped(_arguments(call))}


def text(content: Content) -> str:
    """A lone surrogate is replaced, since OTLP cannot carry one."""
    return redact(text_of(content), MAX_TEXT_CHARS).encode(errors="replace").decode()


def _message(message: Message) -> dict[str, Any]:
    if isinstance(message, UserMessage):
        return {"role": "user", "parts": _parts("text", message.content)}
    if isinstance(message, AssistantMessage):
        said = _parts("reasoning", message.thinking) + _parts("text", message.text)
        calls = [
            {"type": "tool_call", "id": c.id, "name": text(c.name), "arguments": _arguments(c)}
            for c in message.tool_calls
        ]
        return {"role": "assistant", "parts": said + calls}
    results = [
        {"type": "tool_call_response", "id": each.tool_call_id, "response": text(each.content)}
        for each in message.results
    ]
    return {"role": "tool", "parts": results}


def _parts(kind: str, content: Content) -> list[dict[str, Any]]:
    return [{"type": kind, "content": text(content)}] if content else []


def _arguments(call: ToolCall) -> Any:
    """They are redacted as JSON text, where a name such as "password" marks its value."""
    try:
        written = text(call.malformed or json.dumps(call.arguments, ensure_ascii=False))
    except (TypeError, ValueError, RecursionError):
        return "[not JSON]"
    try:
        return from_json(written, allow_inf_nan=False)  # it bounds their depth too
    except ValueError:
        return written


def _dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
