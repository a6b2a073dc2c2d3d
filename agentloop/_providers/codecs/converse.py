"""Encodes requests for Bedrock's Converse. The URL names the model and selects streaming."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from agentloop._providers.codecs import media, schemas
from agentloop._providers.codecs.anthropic import claude_settings
from agentloop._providers.codecs.converse_reply import Decoder
from agentloop._providers.codecs.history import (
    CONTINUE,
    AnsweredCall,
    Body,
    EncodedHistory,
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


def encode(args: CallArgs, target: Target) -> EncodedRequest:
    claude, options = "claude" in target.model, dict(target.options)
    # Other models apply a schema to every reply, so they would never call a tool.
    schema = (
        args.output_schema if target.accepts_schema(args) and (claude or not args.tools) else None
    )
    schema = schema and schemas.strict_form(schema, "anthropic")
    instructions = schemas.instructions_with_schema(args, bool(schema))
    declared = encode_tools(args, target, _declaration)
    history = _History.of(args.messages, target, _ENCODERS, dumps(instructions) + declared)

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
        if history.has_results:
            tools = tools or [_NO_TOOLS]
        elif not claude:  # Claude's cache and thinking depend on the tools
            tools = []
        if tools and claude:
            own["tool_choice"] = {"type": "none"}
        elif tools:
            instructions = "\n\n".join(filter(None, [instructions, _NO_CALLS]))
    config: dict[str, Any] = {"tools": tools}
    if choice not in (None, "auto", "none"):
        config["toolChoice"] = {"any": {}} if choice == "required" else {"tool": {"name": choice}}

    caches = "cache_control" not in target.dropped and _CACHES.search(target.model)
    if instructions and "system_role" in target.dropped:
        history.prepend(instructions)
        instructions = None
    # A cache point is refused after a document, and Nova refuses one beside a tool's result.
    accepts_point = not history.last_has_document and (claude or history.last != "results")
    if caches and history.pieces and accepts_point:
        history.add_blocks((b"%b]}" % dumps(_CACHE_POINT),))
    inference = {"maxTokens": limit, "temperature": temperature and min(temperature, 1.0)}
    fields = {
        "system": instructions and [{"text": instructions}, *([_CACHE_POINT] if caches else [])],
        "inferenceConfig": {k: v for k, v in inference.items() if v is not None} or None,
        "toolConfig": config if tools else None,
        "outputConfig": output or None,
        "additionalModelRequestFields": own or None,
    }
    target = dataclasses.replace(target, options=options) if target.options else target
    body = join_body(fields, target, b"", "messages", history.pieces)
    return EncodedRequest(body, history.digest, stream=stream)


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


class _History(EncodedHistory):
    """Merges or separates neighbouring user messages, and makes the documents' names unique."""

    last = "assistant"
    """What the last message starts with: "assistant", "user" or "results"."""
    last_has_document = has_results = False
    _names: Counter[bytes] | None = None
    """Replaced instead of changed, because copies of a history share it."""

    def add(self, bodies: Iterable[Body]) -> None:
        for body in bodies:
            self._add(body)

    def _add(self, body: Body) -> None:
        if not body[0].startswith(_USER):
            self.last, self.last_has_document = "assistant", any(_DOCUMENT in p for p in body)
            super().add([body])
            return
        kind = "results" if body[0].startswith(_RESULTS) else "user"
        self.has_results |= kind == "results"
        if has_document := any(_DOCUMENT in piece for piece in body[::2]):
            body = self._with_unique_names(body)
        if self.last == "results" and (has_document or "claude" not in self._target.model):
            self._add((dumps(_OK),))  # most models need results to be alone in their message
        if self.last == "assistant":
            self.last, self.last_has_document = kind, has_document
            super().add([body])
        else:
            self.last_has_document |= has_document
            self.add_blocks((body[0].removeprefix(_USER), *body[1:]))

    def add_blocks(self, blocks: Body) -> None:
        """Reopen the last message, for blocks that close it again."""
        self.pieces[-2] = self.pieces[-2][:-2]
        super().add([blocks])

    def prepend(self, text: str) -> None:
        """Put text at the start of the first message, which is always a user's."""
        block = dumps({"text": text})
        if self.pieces:
            self.pieces[0] = b"%b%b,%b" % (_USER, block, self.pieces[0].removeprefix(_USER))
        else:
            self._add((b"%b%b]}" % (_USER, block),))

    def _with_unique_names(self, body: Body) -> Body:
        names = self._names = Counter(self._names)

        def numbered(match: re.Match[bytes]) -> bytes:
            names[name := match[0].lower()] += 1
            return match[0] if names[name] == 1 else b"%b (%d)" % (match[0], names[name])

        pieces = list(body)
        pieces[::2] = [_DOCUMENT_NAME.sub(numbered, piece) for piece in body[::2]]
        return tuple(pieces)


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
    fillers=prompt_fillers({"role": "user", "content": [{"text": CONTINUE}]}),
    valid_id=re.compile(r"[A-Za-z0-9_.:-]{1,64}"),
)
