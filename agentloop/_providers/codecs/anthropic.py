"""Encodes requests for Anthropic Messages."""

import re
from collections.abc import Sequence
from typing import Any

from agentloop._providers.codecs import media, schemas
from agentloop._providers.codecs.anthropic_reply import Decoder
from agentloop._providers.codecs.history import (
    CONTINUE,
    AnsweredCall,
    EncodedHistory,
    EncodedMessage,
    Items,
    MessageEncoders,
    prompt_fillers,
)
from agentloop._providers.codecs.provider_state import ReplyPart
from agentloop._providers.codecs.request import (
    EncodedRequest,
    Target,
    encode_tools,
    join_body,
    legal_name,
)
from agentloop._providers.json_bytes import dumps
from agentloop._types.calls import CallArgs, ToolSpec
from agentloop._types.content import Content, Document, Image, Part
from agentloop._types.messages import AssistantMessage

__all__ = ["Decoder", "encode"]

DEFAULT_MAX_TOKENS = 16_384
_MAX_TOKENS_OF_ANY_MODEL = 4_096
_MAX_UNSTREAMED_TOKENS = 21_333  # more may take over ten minutes, and idle sockets get closed
_MIN_BUDGET = 1_024
_BUDGETS = {"minimal": 1_024, "low": 2_048, "medium": 8_192, "high": 16_384}
_MAX_BUDGET = 24_576
# Models up to 4.5 think within a budget. An unknown model is assumed to be newer.
_USES_BUDGET = re.compile(r"claude-(3|\w+-4([-.][0-5])?([-@]\d{8}|-latest|-v\d|$))")
_THINKS_BY_DEFAULT = re.compile(r"claude-[a-z]+-([5-9]|\d\d)\b")
_SEARCH = dumps({"type": "web_search_20250305", "name": "web_search"})
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}


def encode(args: CallArgs, target: Target) -> EncodedRequest:
    # A search's citations cannot be combined with an enforced schema.
    schema = args.output_schema if target.accepts_schema(args) and not target.search else None
    schema = schema and schemas.strict_form(schema, "anthropic")
    instructions = schemas.instructions_with_schema(args, bool(schema))
    tools = encode_tools(args, target, _declaration)
    if target.search:
        tools = b",".join(filter(None, [tools, _SEARCH]))
    # Thinking is signed together with the instructions, the tools and every message before it.
    history = EncodedHistory.of(args.messages, target, _ENCODERS, dumps(instructions) + tools)

    # One mark caches the history. The one in `system` is shared by conversations.
    cache = {} if "cache_control" in target.dropped else {"cache_control": {"type": "ephemeral"}}
    fields: dict[str, Any] = {"model": target.model, **cache}
    if target.vendor.cloud:  # the URL names the model, and only a block can have a mark
        fields = {"anthropic_version": "vertex-2023-10-16"}
        if cache and history.pieces:
            history.pieces[-2] = b"%b,%b]}" % (history.pieces[-2][:-3], dumps(cache)[1:])
    fields |= claude_settings(args, target, history.tool_loop_start)
    fields["system"] = instructions and [{"type": "text", "text": instructions, **cache}]
    if choice := target.tool_choice(args):
        named = {"type": "tool", "name": choice}
        fields["tool_choice"] = {"type": _CHOICES[choice]} if choice in _CHOICES else named
    if schema:
        form = {"type": "json_schema", "schema": schema}
        fields["output_config"] = {**fields.get("output_config", {}), "format": form}
    body = join_body(fields, target, tools, "messages", history.pieces)
    return EncodedRequest(body, history.digest, stream=bool(fields["stream"]))


def claude_settings(
    args: CallArgs, target: Target, tool_loop_start: EncodedMessage | None
) -> dict[str, Any]:
    """`max_tokens`, `stream`, the fields for thinking, and `temperature`, on any API."""
    small = "default_max_tokens" in target.dropped
    default = _MAX_TOKENS_OF_ANY_MODEL if small else DEFAULT_MAX_TOKENS
    fields: dict[str, Any] = {"max_tokens": args.max_tokens or default}
    if effort := target.effort(args):
        if args.max_tokens is None and not small and effort in ("high", "xhigh", "max"):
            fields["max_tokens"] = 32_000
        choice = target.tool_choice(args)
        fields |= _thinking(effort, fields["max_tokens"], choice, target, tool_loop_start)
    fields["stream"] = target.stream or fields["max_tokens"] > _MAX_UNSTREAMED_TOKENS or None
    if args.max_tokens is None and not small and _THINKS_BY_DEFAULT.search(target.model):
        # Most replies are far shorter, so this room for thinking is no reason to stream.
        fields["max_tokens"] = 64_000 if fields["stream"] else 32_000
    temperature = target.temperature(args)
    if temperature is not None and ("thinking" not in fields or effort == "none"):
        fields["temperature"] = min(temperature, 1.0)
    return fields


def _thinking(
    effort: str,
    max_tokens: int,
    choice: str | None,
    target: Target,
    tool_loop_start: EncodedMessage | None,
) -> dict[str, Any]:
    if effort == "none":
        return {"thinking": {"type": "disabled"}}
    if not _USES_BUDGET.search(target.model):
        level = "low" if effort == "minimal" else effort
        return {
            "thinking": {"type": "adaptive", "display": "summarized"},
            "output_config": {"effort": level},
        }
    budget = min(_BUDGETS.get(effort, _MAX_BUDGET), max_tokens * 3 // 4)
    # The API refuses a budget with a forced tool, or in a tool loop that began without one.
    begun_without = tool_loop_start is not None and tool_loop_start.bound_to is None
    if budget < _MIN_BUDGET or choice not in (None, "auto", "none") or begun_without:
        return {}
    return {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _declaration(tool: ToolSpec, schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "input_schema": schema}


def _accepts(part: Image | Document) -> bool:
    return media.media_type(part) in (*media.WEB_IMAGES, media.PDF)


def _blocks(content: Content) -> Items:
    return [_block(part) for part in media.sendable(content, _accepts)]


def _block(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    kind = media.media_type(part)
    source = {"type": "base64", "media_type": kind, "data": media.base64_of(part)}
    block: dict[str, Any] = {
        "type": "document" if kind == media.PDF else "image",
        "source": {"type": "url", "url": part.url} if part.url else source,
    }
    if kind == media.PDF and isinstance(part, Document) and part.name:
        block["title"] = part.name
    return block


def _user(content: Content, target: Target) -> Items:
    blocks = _blocks(content)
    return [{"role": "user", "content": blocks}] if blocks else []


def _assistant(
    message: AssistantMessage, reply_parts: Sequence[ReplyPart], ids: Sequence[str], target: Target
) -> Items:
    blocks: Items = []
    for kind, value, fields in reply_parts:
        if kind == "opaque":
            blocks.append(value)
        elif kind == "call":
            call = message.tool_calls[value]
            name = legal_name(call.name)
            blocks.append(
                {"type": "tool_use", "id": ids[value], "name": name, "input": call.arguments}
            )
        elif value.strip():
            blocks.append({"type": "text", "text": value, **fields})
    return [{"role": "assistant", "content": blocks}]


def _results(answers: Sequence[AnsweredCall], target: Target) -> Items:
    blocks = []
    for id, _, result in answers:
        block: dict[str, Any] = {"type": "tool_result", "tool_use_id": id}
        text = result.content
        if content := (text if text.strip() else "") if isinstance(text, str) else _blocks(text):
            block["content"] = content
        if result.is_error:
            block |= {
                "content": content or result.error_type or "The call failed.",
                "is_error": True,
            }
        blocks.append(block)
    return [{"role": "user", "content": blocks}]


_ENCODERS = MessageEncoders(
    user=_user,
    assistant=_assistant,
    results=_results,
    # Merging two replies instead would put thinking after text.
    fillers=prompt_fillers({"role": "user", "content": [{"type": "text", "text": CONTINUE}]}),
    valid_id=re.compile(r"[A-Za-z0-9_-]+"),
)
