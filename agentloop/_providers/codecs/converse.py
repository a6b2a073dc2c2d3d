"""Encodes requests for Bedrock's Converse. The URL names the model and selects streaming."""

import dataclasses
import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from agentloop._providers.codecs import media, schemas
from agentloop._providers.codecs.anthropic import claude_settings
from agentloop._providers.codecs.converse_reply import Decoder
from agentloop._providers.codecs.history import (
    CONTINUE,
    AnsweredCall,
    Items,
    MessageEncoders,
    encode_history,
)
from agentloop._providers.codecs.provider_state import ReplyPart
from agentloop._providers.codecs.request import (
    EncodedRequest,
    Target,
    encode_tools,
    join_body,
    legal_name,
)
from agentloop._providers.json_bytes import dumps, loads
from agentloop._types.calls import CallArgs, ToolSpec
from agentloop._types.content import Content, Document, Image, Part
from agentloop._types.messages import AssistantMessage

__all__ = ["Decoder", "encode"]

_CACHES = re.compile(r"\.nova-|claude-(?!v\d|instant|3-(haiku|sonnet|opus|5-sonnet))")
_CACHE_POINT = {"cachePoint": {"type": "default"}}
_OFFICE = "application/vnd.openxmlformats-officedocument."
_FORMATS = {kind: kind.removeprefix("image/") for kind in media.WEB_IMAGES} | {
    media.PDF: "pdf",
    "application/msword": "doc",
    "application/vnd.ms-excel": "xls",
    _OFFICE + "wordprocessingml.document": "docx",
    _OFFICE + "spreadsheetml.sheet": "xlsx",
}
_THREE_LEVELS = {"minimal": "low", "xhigh": "high", "max": "high"}
_NO_CALLS = "Do not call any tool now. Answer in words."
_NO_TOOLS = {
    "toolSpec": {
        "name": "unavailable",
        "description": "No tool is available now. Do not call this.",
        "inputSchema": {"json": {"type": "object", "properties": {}}},
    }
}

# Quotes inside text are escaped, so these bytes can only be the messages' own structure.
_USER = b'{"role":"user","content":['
_RESULTS = _USER + b'{"toolResult":'
_DOCUMENT = b'{"document":{"name":"'
_DOCUMENT_NAME = re.compile(re.escape(_DOCUMENT) + rb'[^"]*')
_OK = {"role": "assistant", "content": [{"text": "OK."}]}
_CONTINUE = dumps({"role": "user", "content": [{"text": CONTINUE}]})
_FILLERS = dict.fromkeys(
    [("start", "assistant"), ("assistant", "assistant"), ("assistant", "end")], _CONTINUE
)


def encode(args: CallArgs, target: Target) -> EncodedRequest:
    claude, options = "claude" in target.model, dict(target.options)
    # Other models apply a schema to every reply, so they would never call a tool.
    schema = (
        args.output_schema if target.accepts_schema(args) and (claude or not args.tools) else None
    )
    schema = schema and schemas.strict_form(schema, "anthropic")
    instructions = schemas.instructions_with_schema(args, bool(schema))
    declared = encode_tools(args, target, _declaration)
    digest = hashlib.blake2b(dumps(instructions) + declared, digest_size=12)
    history = encode_history(args.messages, target, _ENCODERS, _FILLERS, digest)

    choice, stream = target.tool_choice(args), target.stream
    output: dict[str, Any] = {}
    if claude:
        own = claude_settings(args, target, history.tool_loop_start)
        limit, temperature = own.pop("max_tokens"), own.pop("temperature", None)
        stream = bool(own.pop("stream"))
    else:
        limit, temperature, own = args.max_tokens, target.temperature(args), {}
        if effort := target.effort(args):
            own = _reasoning(target.model, effort)
            output = {} if own or effort == "none" else {"effort": effort}
    if schema:
        described = {"name": "output", "schema": dumps(schema).decode()}
        output["textFormat"] = {"type": "json_schema", "structure": {"jsonSchema": described}}

    # Converse has no choice of "none", and needs tools to be declared once the history has calls.
    tools = [*loads(b"[%b]" % declared), *(options.pop("tools", None) or ())]
    if not tools or choice == "none":
        if not any(body.startswith(_RESULTS) for body in history.bodies):
            tools = tools if claude else []  # Claude's cache and thinking depend on them
        else:
            tools = tools or [_NO_TOOLS]
        if tools and claude:
            own["tool_choice"] = {"type": "none"}
        elif tools:
            instructions = "\n\n".join(filter(None, [instructions, _NO_CALLS]))
    config: dict[str, Any] = {"tools": tools}
    if choice not in (None, "auto", "none"):
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}

    caches = "cache_control" not in target.dropped and _CACHES.search(target.model)
    if instructions and "system_role" in target.dropped:
        history.bodies.insert(0, dumps({"role": "user", "content": [{"text": instructions}]}))
        instructions = None
    bodies = _alternating(history.bodies, claude)
    # A cache point is refused after a document, and Nova refuses one beside a tool's result.
    last = bodies[-1] if bodies else b""
    if caches and last and _DOCUMENT not in last and (claude or not last.startswith(_RESULTS)):
        bodies[-1] = b"%b,%b]}" % (last[:-2], dumps(_CACHE_POINT))
    inference = {"maxTokens": limit, "temperature": temperature and min(temperature, 1.0)}
    fields = {
        "system": instructions and [{"text": instructions}, *([_CACHE_POINT] if caches else [])],
        "inferenceConfig": {k: v for k, v in inference.items() if v is not None} or None,
        "toolConfig": config if tools else None,
        "outputConfig": output or None,
        "additionalModelRequestFields": own or None,
    }
    target = dataclasses.replace(target, options=options) if target.options else target
    body = join_body(fields, target, b"", "messages", bodies)
    return EncodedRequest(body, digest.hexdigest(), stream=stream)


def _reasoning(model: str, effort: str) -> dict[str, Any]:
    """Converse passes a model's own fields through, and each family has different ones."""
    level = _THREE_LEVELS.get(effort, effort)
    if ".nova-" in model:
        enabled = {"type": "enabled", "maxReasoningEffort": level}
        return {} if effort == "none" else {"reasoningConfig": enabled}
    if "qwen" in model:
        return {"reasoning_config": level}
    if re.search(r"gpt-oss|deepseek|zai\.", model):
        return {"reasoning_effort": level}
    return {"reasoning": {"effort": effort}} if re.search(r"gpt-\d|grok", model) else {}


def _alternating(bodies: list[bytes], claude: bool) -> list[bytes]:
    """Merge or separate neighbouring user messages, and make the documents' names unique."""
    turns: list[bytes] = []
    names: Counter[bytes] = Counter()

    def numbered(match: re.Match[bytes]) -> bytes:
        names[name := match[0].lower()] += 1
        return match[0] if names[name] == 1 else b"%b (%d)" % (match[0], names[name])

    for body in bodies:
        if not body.startswith(_USER):
            turns.append(body)
            continue
        if _DOCUMENT in body:
            body = _DOCUMENT_NAME.sub(numbered, body)
        if not (turns and turns[-1].startswith(_USER)):
            turns.append(body)
        elif turns[-1].startswith(_RESULTS) and (not claude or _DOCUMENT in body):
            turns += [dumps(_OK), body]  # most models need results to be alone in their message
        else:
            turns[-1] = b"%b,%b" % (turns[-1][:-2], body[len(_USER) :])
    return turns


def _declaration(tool: ToolSpec, schema: dict[str, Any]) -> dict[str, Any]:
    described = {"description": tool.description} if tool.description.strip() else {}
    return {"toolSpec": {"name": tool.name, **described, "inputSchema": {"json": schema}}}


def _accepts(part: Image | Document) -> bool:
    return not part.url and media.media_type(part) in _FORMATS


def _block(part: Part) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    kind = media.media_type(part)
    file = {"format": _FORMATS[kind], "source": {"bytes": media.base64_of(part)}}
    if kind in media.WEB_IMAGES:
        return {"image": file}
    given = part.name if isinstance(part, Document) else None
    name = " ".join(re.findall(r"[A-Za-z0-9-]+", (given or "")[:150])) or "document"
    return {"document": {"name": name, **file}}


def _user(content: Content, target: Target) -> Items:
    blocks = [_block(part) for part in media.sendable(content, _accepts)]
    if not any("text" in block for block in blocks) and any("document" in b for b in blocks):
        blocks.insert(0, {"text": "Attached:"})  # a document must come with text
    return [{"role": "user", "content": blocks}] if blocks else []


def _assistant(
    message: AssistantMessage, reply_parts: Sequence[ReplyPart], ids: Sequence[str], target: Target
) -> Items:
    blocks: Items = []
    for kind, value, _ in reply_parts:
        if kind == "opaque":
            blocks.append(value)
        elif kind == "call":
            call = message.tool_calls[value]
            use = {"toolUseId": ids[value], "name": legal_name(call.name), "input": call.arguments}
            blocks.append({"toolUse": use})
        elif value.strip():
            blocks.append({"text": value})
    return [{"role": "assistant", "content": blocks}]


def _results(answers: Sequence[AnsweredCall], target: Target) -> Items:
    claude = "claude" in target.model
    has_status = claude or ".nova-" in target.model
    blocks: Items = []
    attached: list[Part] = []
    for id, call, result in answers:
        content: Items = (
            [{"text": "The call failed."}] if result.is_error and not has_status else []
        )
        for part in media.sendable(result.content, _accepts):
            block = _block(part)
            if claude or "text" in block or (has_status and "image" in block):
                content.append(block)
            else:
                attached += [f"Attached by {legal_name(call.name)}, in call {id}:", part]
        if not any("text" in block for block in content):
            content.insert(0, {"text": result.error_type or "(no text)"})
        status = {"status": "error"} if result.is_error and has_status else {}
        blocks.append({"toolResult": {"toolUseId": id, "content": content, **status}})
    files = [_OK, *_user(attached, target)] if attached else []
    return [{"role": "user", "content": blocks}, *files]


_ENCODERS = MessageEncoders(
    user=_user,
    assistant=_assistant,
    results=_results,
    valid_id=re.compile(r"[A-Za-z0-9_.:-]{1,64}"),
)
