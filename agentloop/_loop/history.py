"""A conversation's messages and runs. They only grow, and only the last step has open calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from agentloop._types.exceptions import CannotResume, InvalidHistory
from agentloop._types.messages import (
    AssistantMessage,
    Message,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    new_call_id,
)
from agentloop._types.stops import Failure, StopReason
from agentloop._types.usage import Usage
from agentloop._types.validity import check_history


@dataclass(frozen=True, slots=True)
class Approved:
    """A held call is about to run. If it is found open later, it is interrupted, not pending."""

    call_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRecord:
    """A run's counts so far. A later record with the same id replaces it."""

    id: str
    steps: int
    usage: Usage
    seconds: float
    prompted: bool
    """Its prompt is in the history."""
    called_tools: bool
    ended: bool = False
    """False in the last record of a run whose process died."""
    stop_reason: StopReason | None = None
    """None if it has not ended, or ended with an exception or a cancellation."""
    error: Failure | None = None


Entry: TypeAlias = Message | ToolResult | Approved | RunRecord


class History:
    def __init__(self, messages: Sequence[Message] = ()) -> None:
        self.closed: list[Message] = []
        """Every message except the results of a step that is still open."""
        self.last_calls = AssistantMessage()
        """The latest reply that has tool calls."""
        self.results: dict[str, ToolResult] = {}
        """The results of those calls so far, by call id."""
        self.held: set[str] = set()
        self.approved: set[str] = set()
        self.runs: dict[str, RunRecord] = {}
        """By id. The run that wrote most recently is last."""
        self._ids: set[str] = set()
        for message in messages:
            self.add(message)

    @property
    def messages(self) -> tuple[Message, ...]:
        if self.results and self._is_open:
            return (*self.closed, self.step_results())
        return tuple(self.closed)

    @property
    def open_calls(self) -> tuple[ToolCall, ...]:
        calls = self.last_calls.tool_calls if self._is_open else ()
        return tuple([call for call in calls if call.id not in self.results])

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        return tuple([c for c in self.open_calls if c.needs_approval and c.id not in self.approved])

    @property
    def last_run(self) -> RunRecord | None:
        return next(reversed(self.runs.values()), None)

    @property
    def _is_open(self) -> bool:
        return len(self.results) < len(self.last_calls.tool_calls)

    def usage(self, *, without: str | None = None) -> Usage:
        return sum((run.usage for run in self.runs.values() if run.id != without), Usage())

    def step_results(self) -> ToolResultMessage:
        """The results of the latest step with tool calls, so far, in call order."""
        if not self._is_open and self.closed and isinstance(self.closed[-1], ToolResultMessage):
            return self.closed[-1]
        calls = self.last_calls.tool_calls
        return ToolResultMessage([self.results[c.id] for c in calls if c.id in self.results])

    def run_to_continue(self, run_id: str | None, *, resuming: bool) -> RunRecord | None:
        """The run with this id or, for a resume with no id, the last run if its process died."""
        last = self.last_run
        if run_id is None:
            return last if resuming and last and not last.ended else None
        earlier = self.runs.get(run_id)
        if earlier and earlier.prompted and earlier is not last:
            raise CannotResume(
                "Another run has continued this conversation since this one was interrupted. "
                "Read it from the store, and run one job on it at a time."
            )
        return earlier

    def validate(self, entries: Sequence[Entry]) -> None:
        """Raise `InvalidHistory` if adding these would give a history that cannot be read back."""
        if messages := [entry for entry in entries if isinstance(entry, Message)]:
            self._require_closed()
            check_history(messages, open_end=True, used_ids=self._ids)

    def add(self, entry: Entry) -> None:
        if isinstance(entry, RunRecord):
            self.runs.pop(entry.id, None)
            self.runs[entry.id] = entry
        elif isinstance(entry, Approved):
            self.approved.add(entry.call_id)
        elif isinstance(entry, ToolResult):
            self._add_result(entry)
        elif isinstance(entry, ToolResultMessage):
            for result in entry.results:
                self._add_result(result)
            if not self._is_open:
                self.closed[-1] = entry  # the same object keeps its wire encoding
        else:
            self._require_closed()
            self.closed.append(entry)
            if isinstance(entry, AssistantMessage) and (calls := entry.tool_calls):
                self.last_calls, self.results = entry, {}
                self._ids.update(id for call in calls for id in (call.id, call.provider_id) if id)
                self.held.update(call.id for call in calls if call.needs_approval)

    def with_unique_ids(self, message: AssistantMessage) -> AssistantMessage:
        """The message, with any call id that this conversation has seen before replaced."""
        calls, seen = [], set[str | None]()
        for call in message.tool_calls:
            if not call.id or call.id in self._ids or call.id in seen:
                call = replace(call, id=new_call_id())
            if call.provider_id and (call.provider_id in self._ids or call.provider_id in seen):
                call = replace(call, provider_id=None)
            seen.update((call.id, call.provider_id))
            calls.append(call)
        return message if tuple(calls) == message.tool_calls else replace(message, tool_calls=calls)

    def _require_closed(self) -> None:
        if self._is_open:
            raise InvalidHistory(f"Tool call {self.open_calls[0].id!r} has no result.")

    def _add_result(self, result: ToolResult) -> None:
        id = result.tool_call_id
        if id in self.results or all(call.id != id for call in self.last_calls.tool_calls):
            raise InvalidHistory(f"There is no open tool call {id!r}.")
        self.results[id] = result
        if not self._is_open:
            self.closed.append(self.step_results())
