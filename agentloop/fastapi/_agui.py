"""A run's events in the AG-UI protocol.

AG-UI has no event that retracts text. So this keeps a copy of the client's list of messages, and
after a discarded attempt it sends a snapshot of the list without that attempt.
"""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias

from fastapi.sse import format_sse_event
from starlette.background import BackgroundTask

from agentloop._loop.handle import EventStream
from agentloop._types.events import (
    Discarded,
    Event,
    RunFinished,
    StepStarted,
    TextDelta,
    ThinkingDelta,
    ToolFinished,
    ToolStarted,
)
from agentloop._types.exceptions import RunStopped
from agentloop._types.messages import ToolCall, ToolResult
from agentloop._types.results import RunResult
from agentloop._types.stops import ORDINARY, StopReason
from agentloop.fastapi._bodies import AGUIDecision, AGUIRequest
from agentloop.fastapi._problems import Problem, problem_for, to_json
from agentloop.fastapi._response import RunResponse
from agentloop.fastapi._visibility import Show, Shown, visible_outcome, visible_result

_Json: TypeAlias = dict[str, Any]

_PROTOCOL_VERSION = "1.0"
_DECISION = AGUIDecision.model_json_schema()


class AGUIResponse(RunResponse):
    """A `RunResponse` that sends AG-UI events, for the chat front ends built on that protocol.

    Args:
        events: `agent.stream(body.prompt, body.history)`, or a stored conversation's
            `stream(body.prompt, approvals=body.approvals)`.
        body: The request that this answers.
        show: What the client sees besides text, tool names and outcomes.
        heartbeat: Seconds of silence after which a comment is sent.
        status_code: The status of a run that begins.
        headers: More response headers.
        background: Runs once the stream has ended.
    """

    def __init__(
        self,
        events: EventStream[Any],
        body: AGUIRequest,
        *,
        show: Show = (),
        heartbeat: float = 15,
        status_code: int = 200,
        headers: Mapping[str, str] | None = None,
        background: BackgroundTask | None = None,
    ) -> None:
        super().__init__(
            events,
            show=show,
            heartbeat=heartbeat,
            status_code=status_code,
            headers=headers,
            background=background,
        )
        if not isinstance(body, AGUIRequest):
            raise TypeError(f"body is a {type(body).__name__}. Annotate it as an AGUIRequest.")
        self._translator = _Translator(body, self._shown)

    def _encode(self, event: Event) -> bytes:
        return self._frames(self._translator.translate(event))

    def _encode_problem(self, problem: Problem) -> bytes:
        return self._frames(self._translator.fail(problem))

    def _frames(self, events: Iterable[_Json]) -> bytes:
        events = (*self._translator.begin(), *events)
        return b"".join(format_sse_event(data_str=to_json(event)) for event in events)


class _Translator:
    """Turns one run's events into AG-UI events."""

    def __init__(self, body: AGUIRequest, shown: Shown) -> None:
        self._shown = shown
        self._ids = {"threadId": body.thread_id, "runId": body.run_id}
        self._messages = [m.model_dump(by_alias=True, exclude_unset=True) for m in body.messages]
        self._announced = {call.id for m in body.messages for call in m.tool_calls or ()}
        self._versioned = body.protocol_version is not None
        """A client from before 1.0 declares no version, and rejects unknown outcomes."""
        self._started = self._model_called = False
        self._reply: _Json | None = None
        """This step's assistant message."""
        self._open: _Json | None = None
        """The reply or the reasoning that is being streamed."""
        self._pieces: list[str] = []

    def begin(self) -> Iterator[_Json]:
        if not self._started:
            self._started = True
            yield {"type": "RUN_STARTED", **self._ids, "protocolVersion": _PROTOCOL_VERSION}

    def translate(self, event: Event) -> Iterator[_Json]:
        match event:
            case TextDelta(text) if text:
                yield from self._write(self._current_reply(), "TEXT_MESSAGE", text)
            case ThinkingDelta(text) if text and "thinking" in self._shown:
                reasoning = self._open if self._open is not self._reply else None
                yield from self._write(
                    reasoning or self._add("reasoning"), "REASONING_MESSAGE", text
                )
            case StepStarted():
                yield from self._close()
                self._reply, self._model_called = None, True
            case Discarded():
                yield from self._close()
                if self._reply:
                    self._messages = [m for m in self._messages if m is not self._reply]
                    self._reply = None
                    yield {"type": "MESSAGES_SNAPSHOT", "messages": self._messages}
            case ToolStarted(call):
                yield from self._announce(call)
            case ToolFinished(result=result):
                yield self._tool_result(result)
            case RunFinished(run):
                yield from self._finish(run)

    def fail(self, problem: Problem) -> Iterator[_Json]:
        yield from self._close()
        message = problem.get("error", problem["detail"])
        yield {"type": "RUN_ERROR", "message": message, "code": problem["code"]}

    def _add(self, role: str, **fields: str) -> _Json:
        self._messages.append({"id": str(uuid.uuid4()), "role": role, **fields})
        return self._messages[-1]

    def _current_reply(self) -> _Json:
        self._reply = self._reply or self._add("assistant")
        return self._reply

    def _write(self, message: _Json, kind: str, text: str) -> Iterator[_Json]:
        id = message["id"]
        if self._open is not message:
            yield from self._close()
            self._open = message
            if message["role"] == "reasoning":
                yield {"type": "REASONING_START", "messageId": id}
            yield {"type": f"{kind}_START", "messageId": id, "role": message["role"]}
        self._pieces.append(text)
        yield {"type": f"{kind}_CONTENT", "messageId": id, "delta": text}

    def _close(self) -> Iterator[_Json]:
        if message := self._open:
            message["content"] = message.get("content", "") + "".join(self._pieces)
            self._open, self._pieces = None, []
            if message["role"] == "reasoning":
                yield {"type": "REASONING_MESSAGE_END", "messageId": message["id"]}
                yield {"type": "REASONING_END", "messageId": message["id"]}
            else:
                yield {"type": "TEXT_MESSAGE_END", "messageId": message["id"]}

    def _announce(self, call: ToolCall) -> Iterator[_Json]:
        yield from self._close()
        if call.id in self._announced:  # it was shown when it was held for approval
            return
        self._announced.add(call.id)
        reply = self._current_reply()
        arguments = to_json(call.arguments if "arguments" in self._shown else {})
        function = {"name": call.name, "arguments": arguments}
        calls = reply.setdefault("toolCalls", [])
        calls.append({"id": call.id, "type": "function", "function": function})
        yield {
            "type": "TOOL_CALL_START",
            "toolCallId": call.id,
            "toolCallName": call.name,
            "parentMessageId": reply["id"],
        }
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call.id, "delta": arguments}
        yield {"type": "TOOL_CALL_END", "toolCallId": call.id}

    def _tool_result(self, result: ToolResult) -> _Json:
        visible = visible_outcome(result, self._shown)
        content = visible.get("result", visible.get("error", visible["outcome"]))
        fields = {"toolCallId": result.tool_call_id, "content": content}
        id = self._add("tool", **fields)["id"]
        return {"type": "TOOL_CALL_RESULT", "messageId": id, "role": "tool", **fields}

    def _finish(self, result: RunResult[Any]) -> Iterator[_Json]:
        if result.stop_reason not in ORDINARY:
            stopped = RunStopped(result.stop_reason, result.error)
            yield from self.fail(problem_for(stopped, self._shown))
            return
        # A request that is sent again gets the stored answer, which the client may have missed.
        stored = result.stop_reason is StopReason.COMPLETED and not self._model_called
        if stored and result.text not in ("", *(m.get("content") for m in self._messages[-1:])):
            yield from self._write(self._current_reply(), "TEXT_MESSAGE", result.text)
        yield from self._close()
        visible = visible_result(result, self._shown)
        finished = {"type": "RUN_FINISHED", **self._ids, "result": visible}
        for call in result.pending:
            yield from self._announce(call)
        if result.pending:
            interrupts = [_interrupt(call) for call in result.pending]
            finished["outcome"] = {"type": "interrupt", "interrupts": interrupts}
        elif result.stop_reason is not StopReason.COMPLETED and self._versioned:
            finished["outcome"] = {"type": "cancelled"}
        yield finished


def _interrupt(call: ToolCall) -> _Json:
    return {
        "id": call.id,
        "reason": "tool_call",
        "message": f"Approve {call.name}?",
        "toolCallId": call.id,
        "responseSchema": _DECISION,
    }
