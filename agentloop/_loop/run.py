"""One run's mutable state, and its result."""

import asyncio
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from agentloop._loop.history import History
from agentloop._loop.ledger import Ledger
from agentloop._loop.limits import Budget, Limits
from agentloop._loop.records import RunRecord
from agentloop._loop.repeats import Repeats, Repetition
from agentloop._loop.settings import Settings
from agentloop._tools.caller import Caller
from agentloop._tools.step import Step
from agentloop._tools.tool import Tool
from agentloop._types.calls import CallArgs, Emit
from agentloop._types.context import Attempt, Context, Scope, Wrappers
from agentloop._types.events import ToolFinished
from agentloop._types.messages import ToolCall, ToolResult, ToolResultMessage, UserMessage
from agentloop._types.results import RunResult
from agentloop._types.severity import Severity
from agentloop._types.stops import Failure, StopReason
from agentloop._types.store import Lease


@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """What a run is asked to do."""

    prompt: UserMessage | None = None
    approvals: Mapping[str, bool | str] = field(default_factory=dict)
    deps: Any = None
    limits: Limits | None = None
    emit: Emit | None = None
    tools_allowed: bool = True
    parent: Scope | None = None
    """The run that this one is nested in."""
    run_id: str | None = None
    """Asked again with the same id, a stored run goes on with its counts and its one prompt."""


class Run:
    def __init__(
        self,
        settings: Settings,
        request: Request,
        history: History,
        state: dict[object, Any],
        lease: Lease | None = None,
        earlier: RunRecord | None = None,
    ) -> None:
        """`earlier` is the stored record of this same run, if it is being picked up."""
        self.settings = settings
        self.request = request
        self.history = history
        self.emit = request.emit
        parent, limits = request.parent, request.limits or settings.limits
        # Weakly, or every run, with its deps, would wait for the cycle collector.
        counts = partial(Run._counts, weakref.proxy(self))
        self.ledger = Ledger(history, lease, counts, parent.confirm if parent else None)

        above = parent.budget if parent and isinstance(parent.budget, Budget) else None
        self.budget = Budget(limits, asyncio.get_running_loop().time(), above)
        if earlier:
            self.budget.carry_over(earlier.steps, earlier.usage, earlier.seconds)
        wrappers: Wrappers = settings.client._wrappers
        self.scope = Scope(
            run_id=earlier.id if earlier else request.run_id or os.urandom(8).hex(),
            client=settings.client,
            budget=self.budget,
            wrappers=parent.wrappers if parent and wrappers == Wrappers() else wrappers,
            state=state,
            confirm=self.ledger.confirm,
            depth=parent.depth + 1 if parent else 0,
        )
        self.repeats = Repeats(limits.repeats)
        self.repetition = Repetition()
        self._caller = Caller(
            errors=settings.errors,
            breaker=settings.breaker,
            max_result_chars=settings.max_result_chars,
            deadline=self.budget.deadline,
        )

        self.call_args: CallArgs = settings.call_args
        """The next request before `prepare`, short of the history from `seen` on."""
        self.seen = 0
        self.tools: Mapping[str, Tool] = settings.tools
        """Those that the last request declared."""
        self.decided: dict[str, ToolFinished] = {}
        """Outcomes of the open step that are known without running its calls, by call id."""
        self.step: Step | None = None
        self.prompted = bool(earlier and earlier.prompted)
        self.called_tools = bool(earlier and earlier.called_tools)
        self.streaming = False
        self.attempts: tuple[Attempt, ...] = ()
        self.text = ""
        self.output: Any = None
        self.ending: StopReason | None = None
        """Set once there is nothing to ask the model: it has answered, or a person must."""
        self.stop_reason: StopReason | None = None
        self.error: Failure | None = None
        self.ended = False
        if earlier and earlier.stop_reason not in (None, StopReason.COMPLETED):
            # Its caller died before hearing of the stop. To go on would be to overrule it.
            self.stop_reason, self.error, self.ended = earlier.stop_reason, earlier.error, True

    def context(self) -> Context:
        return Context(
            deps=self.request.deps,
            usage=self.budget.usage,
            attempts=self.attempts,
            _scope=self.scope,
        )

    def begin_step(self) -> bool:
        """Whether the model may be asked. No subclass can overrule an ending or a limit."""
        self.step, self.repetition = None, Repetition(warning=self.repetition.warning)
        # dealt with, even if by overruling them
        self.stop_reason, self.error = self.ending or self.budget.reserve_step(), None
        return self.stop_reason is None

    def stop(self, reason: StopReason, error: Failure | None = None) -> bool:
        self.stop_reason, self.error = reason, error
        return False

    async def call_tools(
        self, calls: Sequence[ToolCall], approved: frozenset[str] = frozenset()
    ) -> ToolResultMessage:
        """Run the open step's calls, but for those whose outcome is `decided` already."""
        self.called_tools = True
        self.step = step = Step(
            calls=calls,
            tools=self.tools,
            parallel=self.settings.parallel_tools,
            decided=self.decided,
            held={call.id for call in self.history.pending}.difference(approved, self.decided),
            caller=self._caller,
            ledger=self.ledger,
            context=self.context(),
            emit=self.emit,
            wrapper=self.scope.wrappers.tool,
        )
        await step.run()
        self.ledger.raise_if_broken()  # a sub-agent may have been the one to find out
        self.repetition = self.repeats.observe(step.finished.values(), self.tools)
        if self.history.open_calls:
            self.ending = StopReason.AWAITING_APPROVAL
        return self.history.step_results()

    def is_unfixable(self, result: ToolResult) -> bool:
        """By the recorded severity, or else by name. An optional tool is withdrawn instead."""
        severity = result.severity
        if severity is None and result.error_type:
            severity = self.settings.errors._severity_by_name(result.error_type, result.tool)
        tool = self.tools.get(result.tool)
        return severity is Severity.UNFIXABLE and not (tool and tool.optional)

    def failure_of(self, result: ToolResult) -> Failure:
        outcome = self.step and self.step.finished.get(result.tool_call_id)
        if outcome and outcome.error:
            return outcome.error
        return Failure(
            tool=result.tool,
            error_type=result.error_type or "",
            message=result.content if isinstance(result.content, str) else "",
            severity=Severity.UNFIXABLE,
            rule="the result was recorded with an unfixable error",
        )

    def result(self) -> RunResult[Any]:
        self.stop_reason = self.stop_reason or self.ending or StopReason.STOPPED
        return RunResult(
            stop_reason=self.stop_reason,
            text=self.text,
            messages=self.history.messages,
            usage=self.budget.usage,
            attempts=self.attempts,
            error=self.error,
            pending=self.history.pending,
            _output=self.output,
        )

    def _counts(self) -> RunRecord:
        return RunRecord(
            id=self.scope.run_id,
            steps=self.budget.steps,
            usage=self.budget.usage,
            seconds=round(self.budget.seconds, 3),
            prompted=self.prompted,
            called_tools=self.called_tools,
            ended=self.ended,
            stop_reason=self.stop_reason if self.ended else None,
            error=self.error if self.ended else None,
        )
