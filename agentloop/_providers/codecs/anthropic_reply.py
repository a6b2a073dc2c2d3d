"""Decodes replies from Anthropic Messages."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agentloop._providers.codecs.decoder import (
    ReplyBuilder,
    ReplyDecoder,
    count,
    reported_cost,
    string,
)
from agentloop._providers.codecs.request import EncodedRequest, Target
from agentloop._providers.errors import AttemptError
from agentloop._providers.json_bytes import loads_strictly
from agentloop._types.calls import Reply
from agentloop._types.events import TextDelta, ThinkingDelta
from agentloop._types.messages import FinishReason
from agentloop._types.usage import Usage

_CUT_SHORT = {
    "max_tokens": FinishReason.LENGTH,
    "model_context_window_exceeded": FinishReason.LENGTH,
    "refusal": FinishReason.REFUSAL,
}
_SEARCH_RESULT = "web_search_tool_result"
_THINKING = ("thinking", "redacted_thinking")
# For each type of delta: the field with its text, and the block's field that it extends.
_EXTENDS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "signature"),
    "input_json_delta": ("partial_json", "input"),
}


class Decoder(ReplyDecoder):
    def __init__(self, target: Target, request: EncodedRequest) -> None:
        super().__init__(target, request)
        self._earlier: list[dict[str, Any]] = []
        """The blocks before a pause."""
        self._has_text = False
        self._restart()

    def _restart(self) -> None:
        self.done = False
        self._blocks: dict[int, dict[str, Any]] = {}
        self._fragments: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._counters: dict[str, Any] = {}
        self._stop: str | None = None

    def body(self, body: dict[str, Any]) -> None:
        self._blocks = dict(enumerate(body["content"] or ()))
        self.identify(body.get("id"), body.get("model"))
        self._read_finish(body, body)

    def event(self, event: dict[str, Any]) -> None:
        kind = event.get("type")
        if kind == "content_block_delta":
            delta = event["delta"]
            if names := _EXTENDS.get(delta.get("type")):
                self._extend(event["index"], names[1], string(delta[names[0]]))
            elif delta.get("type") == "citations_delta":
                block = self._blocks[event["index"]]
                block["citations"] = block.get("citations") or []
                block["citations"].append(delta["citation"])
        elif kind == "content_block_start":
            block = self._blocks[event["index"]] = event["content_block"]
            if block.get("type") == _SEARCH_RESULT:
                self.gap_is_due = self._has_text
            for name in ("text", "thinking"):
                self._extend(event["index"], name, string(block.get(name) or ""))
        elif kind == "message_start":
            self._read_finish({}, event["message"])
            self.identify(event["message"].get("id"), event["message"].get("model"))
        elif kind == "message_delta":
            self._read_finish(event.get("delta") or {}, event)
        elif kind == "message_stop":
            for (index, name), fragments in self._fragments.items():
                self._blocks.setdefault(index, {"type": name})[name] = "".join(fragments)
            self.done = True

    def continuation(self) -> bytes | None:
        if self._stop != "pause_turn":
            return None
        self._earlier += self._blocks.values()
        self.paused_usage = self._total_usage()
        self._restart()
        blocks = [_with_parsed_input(block) for block in self._earlier if _is_replayable(block)]
        message = [{"role": "assistant", "content": blocks}] if blocks else []
        return self.request.followed_by(message)

    def reply(self) -> Reply:
        usage = self._total_usage()
        if self._stop == "schema_enforcement_failed":
            failure = AttemptError("invalid_response", "The provider failed to enforce the schema.")
            failure.usage = usage
            raise failure
        builder = ReplyBuilder()
        blocks = [*self._earlier, *self._blocks.values()]
        unanswered = False
        for block in blocks:
            kind = block["type"]
            if kind == "text":
                cited = [each for each in block.get("citations") or () if each.get("url")]
                builder.text(string(block["text"]), {"citations": cited} if cited else None)
                for citation in cited:
                    builder.cite(citation["url"], citation.get("title"))
            elif kind == "server_tool_use" and not _is_answered(block, blocks):
                unanswered = True  # the API refuses it in a later request
                continue
            elif kind == "tool_use":
                builder.call(block.get("name"), block.get("input"), block.get("id"))
            else:
                builder.thinking.append(block.get("thinking") or "")
                if kind == _SEARCH_RESULT:
                    builder.searched()
                if unanswered and kind in _THINKING and _ends_in_thinking(builder):
                    continue  # it also refuses thinking blocks that have become neighbours
                if _is_replayable(block):
                    builder.opaque(_with_parsed_input(block))
            unanswered = False
        cut_short = _CUT_SHORT.get(self._stop or "")
        announced_calls = self._stop == "tool_use"
        return builder.reply(self.target, cut_short, usage, self.request.digest, announced_calls)

    def progress(self) -> tuple[Usage, Iterable[str]]:
        written = ["".join(v) for (_, name), v in self._fragments.items() if name != "signature"]
        return _usage(self._counters), () if self._stop else written

    def _total_usage(self) -> Usage:
        usage = _usage(self._counters)
        return usage if self.paused_usage is None else self.paused_usage + usage

    def _extend(self, index: int, name: str, fragment: str) -> None:
        if fragment:
            self._fragments[index, name].append(fragment)
            if name == "text":
                if self.gap_is_due:
                    self.stream_gap()
                self._has_text = True
                self.deltas.append(TextDelta(fragment))
            elif name == "thinking":
                self.deltas.append(ThinkingDelta(fragment))

    def _read_finish(self, stop: dict[str, Any], counted: dict[str, Any]) -> None:
        self._stop = stop.get("stop_reason") or self._stop
        counters = counted.get("usage") or {}
        self._counters |= {name: value for name, value in counters.items() if value is not None}


def _is_answered(call: dict[str, Any], blocks: list[dict[str, Any]]) -> bool:
    return any(block.get("tool_use_id") == call.get("id") for block in blocks if block is not call)


def _ends_in_thinking(builder: ReplyBuilder) -> bool:
    return any(p.kind == "opaque" and p.value["type"] in _THINKING for p in builder.parts[-1:])


def _is_replayable(block: dict[str, Any]) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip())
    return block["type"] != "thinking" or bool(block.get("signature"))


def _with_parsed_input(block: dict[str, Any]) -> dict[str, Any]:
    """A server-side tool's input is streamed as text, but must be sent back as an object."""
    if not isinstance(block.get("input"), str):
        return block
    try:
        return block | {"input": loads_strictly(block["input"])}
    except ValueError:
        return block | {"input": {}}


def _usage(usage: dict[str, Any]) -> Usage:
    read = count(usage, "cache_read_input_tokens")
    written = count(usage, "cache_creation_input_tokens")
    return Usage(
        model_calls=1,
        input_tokens=count(usage, "input_tokens") + read + written,
        output_tokens=count(usage, "output_tokens"),
        cached_tokens=read,
        cache_write_tokens=written,
        reasoning_tokens=count(usage.get("output_tokens_details"), "thinking_tokens"),
        cost=reported_cost(usage),
    )
