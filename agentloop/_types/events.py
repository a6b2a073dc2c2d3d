"""The events that a run emits."""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

from agentloop._types.messages import ToolCall, ToolResult
from agentloop._types.quick_init import quick_init
from agentloop._types.results import RunResult
from agentloop._types.serialise import call_to_dict, result_to_dict
from agentloop._types.stops import Failure


class Event:
    """The base of all events. Later releases may add more, so ignore those you do not know."""

    __slots__ = ()
    type: ClassVar[str]

    def to_dict(self) -> dict[str, Any]:
        """The event as JSON values, with its `type`."""
        return {"type": self.type, **self._fields()}

    def to_json(self) -> str:
        """The event as one line of ASCII JSON."""
        return json.dumps(self.to_dict(), separators=(",", ":"))

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in getattr(self, "__match_args__", ())}


REQUEST_SENT = Event()
"""Tells a run's event log that a provider is being asked. No reader sees it."""


@quick_init
@dataclass(frozen=True, slots=True)
class StepStarted(Event):
    """The model is about to be asked. Steps count from 1."""

    type: ClassVar[str] = "step_started"
    step: int


@quick_init
@dataclass(frozen=True, slots=True)
class TextDelta(Event):
    """The next piece of the model's reply."""

    type: ClassVar[str] = "text_delta"
    text: str


@quick_init
@dataclass(frozen=True, slots=True)
class ThinkingDelta(Event):
    """The next piece of the model's reasoning."""

    type: ClassVar[str] = "thinking_delta"
    text: str


@dataclass(frozen=True, slots=True)
class PartialOutput(Event):
    """The reply's JSON as parsed so far. It is not validated, and `Discarded` voids it."""

    type: ClassVar[str] = "partial_output"
    value: Any


@dataclass(frozen=True, slots=True)
class Discarded(Event):
    """Drop the text streamed for this attempt. `reason` is "rejected" or "cut_off"."""

    type: ClassVar[str] = "discarded"
    reason: str = "rejected"


@quick_init
@dataclass(frozen=True, slots=True)
class ToolStarted(Event):
    """A call is being handled. One comes before every `ToolFinished`, even a skipped call's."""

    type: ClassVar[str] = "tool_started"
    call: ToolCall

    def _fields(self) -> dict[str, Any]:
        return {"call": call_to_dict(self.call)}


@dataclass(frozen=True, slots=True)
class ToolProgress(Event):
    """What a running call passed to `context.progress`, as JSON values. It is not stored."""

    type: ClassVar[str] = "tool_progress"
    call: ToolCall
    data: Any

    def _fields(self) -> dict[str, Any]:
        return {"call": call_to_dict(self.call), "data": self.data}


@quick_init
@dataclass(frozen=True, slots=True, kw_only=True)
class ToolFinished(Event):
    """A call has its result. `error` holds the verdict, if it failed."""

    type: ClassVar[str] = "tool_finished"
    call: ToolCall
    result: ToolResult
    error: Failure | None = field(default=None, repr=False)
    _value: Any = field(default=None, repr=False, compare=False)
    """What a final tool returned."""

    @property
    def exception(self) -> BaseException | None:
        """The live exception, with its traceback. It is not redacted, and never serialised."""
        return self.error.exception if self.error else None

    def _fields(self) -> dict[str, Any]:
        return {
            "call": call_to_dict(self.call),
            "result": result_to_dict(self.result),
            "error": self.error and self.error.to_dict(),
        }


@dataclass(frozen=True, slots=True)
class RunFinished(Event):
    """The last event of a run, unless the run raises an exception."""

    type: ClassVar[str] = "run_finished"
    result: RunResult[Any]

    def _fields(self) -> dict[str, Any]:
        return {"result": self.result.to_dict()}
