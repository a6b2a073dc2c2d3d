"""Decodes replies from Bedrock's Converse and ConverseStream."""

import base64
from collections.abc import Iterable
from typing import Any

from agentloop._providers.codecs.decoder import ReplyBuilder, ReplyDecoder, count, string
from agentloop._providers.codecs.request import EncodedRequest, Target
from agentloop._providers.errors import AttemptError
from agentloop._types.calls import Reply
from agentloop._types.events import TextDelta, ThinkingDelta
from agentloop._types.messages import FinishReason
from agentloop._types.usage import Usage

_CUT_SHORT = {
    "max_tokens": FinishReason.LENGTH,
    "model_context_window_exceeded": FinishReason.LENGTH,
    "guardrail_intervened": FinishReason.REFUSAL,
    "content_filtered": FinishReason.REFUSAL,
    "refusal": FinishReason.REFUSAL,
}


class _Block:
    """A content block, whole or in fragments."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self.thinking: list[str] = []
        self.signature: list[str] = []
        self.redacted: list[bytes] = []
        self.call: dict[str, Any] | None = None
        self.arguments: list[str] = []


class Decoder(ReplyDecoder):
    def __init__(self, target: Target, request: EncodedRequest) -> None:
        super().__init__(target, request)
        self._blocks: dict[int, _Block] = {}
        self._citations: list[dict[str, Any]] = []
        self._counters: dict[str, Any] | None = None
        self._stop: str | None = None

    def body(self, body: dict[str, Any]) -> None:
        self._stop, self._counters = string(body["stopReason"]), body.get("usage")
        for index, content in enumerate((body["output"].get("message") or {}).get("content") or ()):
            block = self._block(index)
            block.call = content.get("toolUse")
            if reasoning := content.get("reasoningContent"):
                self._read_reasoning(block, reasoning.get("reasoningText") or reasoning)
            cited = content.get("citationsContent") or {}
            self._citations += cited.get("citations") or ()
            block.text = [string(p.get("text") or "") for p in cited.get("content") or [content]]

    def event(self, event: dict[str, Any]) -> None:
        if change := event.get("contentBlockDelta"):
            block, delta = self._block(change.get("contentBlockIndex", 0)), change["delta"]
            if text := delta.get("text"):
                block.text.append(string(text))
                self.deltas.append(TextDelta(text))
            elif call := delta.get("toolUse"):
                block.arguments.append(string(call.get("input") or ""))
            elif reasoning := delta.get("reasoningContent"):
                self._read_reasoning(block, reasoning)
            elif citation := delta.get("citation"):
                self._citations.append(citation)
        elif start := event.get("contentBlockStart"):
            self._block(start.get("contentBlockIndex", 0)).call = start["start"].get("toolUse")
        elif "messageStop" in event:
            self._stop = string(event["messageStop"]["stopReason"])
            self.done = self._counters is not None
        elif "metadata" in event:
            self._counters = event["metadata"].get("usage") or self._counters
            self.done = self._stop is not None

    def is_complete(self) -> bool:
        return self._stop is not None

    def reply(self) -> Reply:
        builder = ReplyBuilder()
        for block in self._blocks.values():
            builder.thinking += block.thinking
            if block.signature:  # reasoning with no signature is not sent back
                signed = {"text": "".join(block.thinking), "signature": "".join(block.signature)}
                builder.opaque({"reasoningContent": {"reasoningText": signed}})
            if block.redacted:
                redacted = base64.b64encode(b"".join(block.redacted)).decode()
                builder.opaque({"reasoningContent": {"redactedContent": redacted}})
            builder.text("".join(block.text))
            if (call := block.call) and call.get("type") != "server_tool_use":
                arguments = "".join(block.arguments) or call.get("input")
                builder.call(call.get("name"), arguments, call.get("toolUseId"))
        for citation in self._citations:
            page = (citation.get("location") or {}).get("web") or {}
            builder.cite(page.get("url"), citation.get("title") or page.get("domain"))
        if self._stop == "malformed_model_output":
            raise AttemptError("invalid_response", "The model's reply was malformed.")
        # Calls that came with a failure must not run. With none, the loop tells the model.
        if self._stop == "malformed_tool_use" and builder.calls:
            raise AttemptError("invalid_tool_call", "The tool call could not be parsed.")
        announced_calls = self._stop in ("tool_use", "malformed_tool_use")
        cut_short, usage = _CUT_SHORT.get(self._stop or ""), _usage(self._counters)
        return builder.reply(self.target, cut_short, usage, self.request.digest, announced_calls)

    def progress(self) -> tuple[Usage, Iterable[str]]:
        blocks = () if self._counters else self._blocks.values()
        return _usage(self._counters), ["".join(b.thinking + b.text + b.arguments) for b in blocks]

    def _block(self, index: int) -> _Block:
        return self._blocks.get(index) or self._blocks.setdefault(index, _Block())

    def _read_reasoning(self, block: _Block, reasoning: dict[str, Any]) -> None:
        if text := reasoning.get("text"):
            block.thinking.append(string(text))
            self.deltas.append(ThinkingDelta(text))
        if signature := reasoning.get("signature"):
            block.signature.append(string(signature))
        if redacted := reasoning.get("redactedContent"):
            block.redacted.append(base64.b64decode(redacted))


def _usage(usage: Any) -> Usage:
    read, written = count(usage, "cacheReadInputTokens"), count(usage, "cacheWriteInputTokens")
    return Usage(
        model_calls=1,
        input_tokens=count(usage, "inputTokens") + read + written,
        output_tokens=count(usage, "outputTokens"),
        cached_tokens=read,
        cache_write_tokens=written,
    )
