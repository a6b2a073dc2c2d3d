"""`ToolExecutor`: validates, runs and retries a tool call, and returns its outcome.

After a transient failure:

    idempotent=True    the call is repeated here, with backoff, and the model is not asked
    idempotent=None    the model is told, and its next call of the tool waits for the backoff
    idempotent=False   the call may have taken effect, so the failure is unfixable

A transient failure that has used up its tries is unfixable.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from pydantic_core import ValidationError

from agentloop import _log
from agentloop._backoff import MAX_WAIT, backoff
from agentloop._redaction import describe, redact_advice
from agentloop._taxonomy.registry import ErrorRegistry
from agentloop._tools import outcomes
from agentloop._tools.breaker import CircuitBreaker
from agentloop._tools.invocation import Invocation, ThreadSlot, invoke
from agentloop._tools.tool import Tool
from agentloop._types.context import Context
from agentloop._types.events import ToolFinished
from agentloop._types.exceptions import RunStopped
from agentloop._types.messages import ToolCall
from agentloop._types.schemas import problems
from agentloop._types.severity import Severity, Verdict
from agentloop._types.stops import Failure

Starting: TypeAlias = Callable[[ToolCall], Awaitable[None]]


@dataclass(slots=True)
class _RetryState:
    """The retry state of one tool in one run."""

    used: int = 0
    """Consecutive earlier steps in which the tool failed transiently and never succeeded."""
    not_before: float = 0
    withdrawn: Failure | None = None
    failed_in_step: bool = False


@dataclass(slots=True)
class ToolExecutor:
    """Executes one run's tool calls."""

    errors: ErrorRegistry
    breaker: CircuitBreaker | None
    max_result_chars: int | None
    deadline: float
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    _tries: dict[str, _RetryState] = field(default_factory=dict)
    """Of the tools that have failed."""
    _succeeded_in_step: set[str] = field(default_factory=set)

    async def call(
        self,
        tools: Mapping[str, Tool],
        call: ToolCall,
        context: Context,
        starting: Starting,
        recovered: bool,
    ) -> ToolFinished:
        """`starting` is awaited before each try, and may raise to prevent it."""
        tool, failures = tools[call.name], 0
        if self._tries and (refusal := self.refusal(call)):
            return refusal
        while True:
            outcome, invocation = await self._try_once(tool, call, context, starting)
            if not outcome.result.is_error:
                self._succeeded_in_step.add(call.name)
                return outcome
            if invocation is None and (recovered or failures):
                outcome = outcomes.after_earlier_try(outcome)
            # A thread that timed out may still be running, so its call is not repeated.
            finished = invocation and not (invocation.timed_out and tool._threaded)
            failures += 1
            repeatable = bool(finished) and tool.idempotent is True
            if concluded := self._conclude(tools, outcome, failures, repeatable=repeatable):
                return concluded

    def accept(self, tools: Mapping[str, Tool], call: ToolCall, value: object) -> ToolFinished:
        """The outcome of an external call, given its value or exception."""
        given = (
            Invocation(exception=value) if isinstance(value, BaseException) else Invocation(value)
        )
        outcome = _mark_if_unknown(tools[call.name], *self._outcome(tools[call.name], call, given))
        return self._conclude(tools, outcome, 1, repeatable=False) or outcome

    def refusal(self, call: ToolCall) -> ToolFinished | None:
        """The outcome of a call whose tool has been withdrawn."""
        tries = self._tries.get(call.name)
        return outcomes.withdrawn(call, tries.withdrawn) if tries and tries.withdrawn else None

    def _conclude(
        self, tools: Mapping[str, Tool], outcome: ToolFinished, failures: int, *, repeatable: bool
    ) -> ToolFinished | None:
        """What the model is told after a try, or None if the call is to be tried again."""
        call, failure = outcome.call, outcome.error
        if failure is None:
            if not outcome.result.is_error:
                self._succeeded_in_step.add(call.name)
            return outcome
        tries = self._tries.setdefault(call.name, _RetryState())
        if failure.severity is Severity.TRANSIENT:
            earlier = 0 if repeatable or call.name in self._succeeded_in_step else tries.used
            failure = self._schedule_retry(tries, failure, failures + earlier)
        if failure.severity is Severity.TRANSIENT:
            tries.failed_in_step |= not repeatable
            note = outcomes.TEMPORARY.format(call.name)
            return None if repeatable else outcomes.failed(call, failure, note)
        if failure.severity is Severity.UNFIXABLE and self._withdraw(
            tools, tools[call.name], failure
        ):
            return outcomes.withdrawn(call, failure)
        return outcomes.failed(call, failure)

    def end_step(self) -> None:
        for name, tries in self._tries.items():
            tries.used = 0 if name in self._succeeded_in_step else tries.used + tries.failed_in_step
            tries.failed_in_step = False
        self._succeeded_in_step.clear()

    async def _try_once(
        self, tool: Tool, call: ToolCall, context: Context, starting: Starting
    ) -> tuple[ToolFinished, Invocation | None]:
        """Returns the outcome and the invocation, which is None if the function was not called."""
        try:
            valid = tool._validate(call.arguments)  # each try gets a fresh copy of the arguments
        except ValidationError as error:
            return outcomes.invalid_arguments(call, problems(error)), None
        except Exception as error:  # from one of the user's validators
            return outcomes.failed(call, self._classify(tool, call, error)[0]), None

        circuit = self.breaker._circuit(tool.name, context) if self.breaker else None
        if circuit and (refusal := circuit.refusal()):
            return outcomes.failed(call, refusal), None
        tries = self._tries.get(tool.name)
        if tries and (wait := tries.not_before - self.loop.time()) > 0:
            await asyncio.sleep(wait)
        if slot := ThreadSlot() if tool._threaded else None:
            await slot.acquire()  # the timeout starts after this
        reported = None
        try:
            if circuit and (refusal := circuit.admit()):  # it may have opened during either wait
                return outcomes.failed(call, refusal), None
            await starting(call)
            invocation = await invoke(self.loop, tool, valid, context, slot)
            outcome, may_have_run = self._outcome(tool, call, invocation)
            reported = None if invocation.interrupted else outcome
        finally:
            if circuit:
                circuit.report(reported)
            if slot:
                slot.release()
        return _mark_if_unknown(tool, outcome, may_have_run), invocation

    def _outcome(
        self, tool: Tool, call: ToolCall, invocation: Invocation
    ) -> tuple[ToolFinished, bool]:
        """The outcome, and whether the call may have taken effect."""
        if invocation.interrupted:
            return outcomes.interrupted(call, tool), True
        if invocation.timed_out:
            error = TimeoutError(f"no result after {tool.timeout:g} s. It {outcomes.MAY_HAVE_RUN}.")
            verdict = self.errors._classify_timeout(error, tool.name, call.arguments)
            advice = "If it needs longer, raise its tool(timeout=)."
            failure = replace(_failure_from(tool, error, verdict), advice=advice)
            return outcomes.failed(call, failure), True
        if invocation.exception is not None:
            failure, unknown = self._classify(tool, call, invocation.exception)
            return outcomes.failed(call, failure), unknown or failure.severity is Severity.TRANSIENT
        return outcomes.succeeded(call, tool, invocation.value, self.max_result_chars), True

    def _classify(self, tool: Tool, call: ToolCall, error: BaseException) -> tuple[Failure, bool]:
        """The failure, and whether the call's outcome is unknown."""
        inner = error.error if isinstance(error, RunStopped) else None
        if inner and inner.severity is Severity.UNFIXABLE:
            rule = f"its agent stopped on the tool {inner.tool!r}, where {inner.rule}"
            return replace(inner, tool=tool.name, rule=rule), False
        verdict = self.errors.classify(error, tool=tool.name, arguments=call.arguments)
        return _failure_from(tool, error, verdict), verdict.outcome_unknown

    def _schedule_retry(self, tries: _RetryState, failure: Failure, used: int) -> Failure:
        """Set the time of the next try, or make the failure unfixable."""
        now = self.loop.time()
        delay = failure.retry_after or 0
        if used >= self.errors.tries:
            return _make_unfixable(
                failure, f"{outcomes.OUT_OF_TRIES} {used} of {self.errors.tries}"
            )
        if delay > MAX_WAIT:
            return _make_unfixable(failure, f"its retry delay, {delay:g} s, is over {MAX_WAIT} s")
        if delay and now + delay > self.deadline:
            return _make_unfixable(failure, f"a {delay:g} s wait would pass the run's deadline")
        wait = backoff(self.errors.backoff, used) if failure.retry_after is None else delay
        tries.not_before = max(tries.not_before, now + wait)
        fields = {"tool": failure.tool, "error": failure.message, "rule": failure.rule}
        _log.info("tool_backoff", **fields, tries_used=used, seconds=round(wait, 3))
        return failure

    def _withdraw(self, tools: Mapping[str, Tool], tool: Tool, failure: Failure) -> bool:
        """Withdraw an optional tool, or one judged only by error text if another is left."""
        gone = {tool.name, *(name for name, tries in self._tries.items() if tries.withdrawn)}
        if not (tool.optional or (failure.from_text and tools.keys() - gone)):
            return False
        self._tries[tool.name].withdrawn = failure
        _log.warning("tool_withdrawn", tool=tool.name, error=failure.message, rule=failure.rule)
        return True


def _failure_from(tool: Tool, error: BaseException, verdict: Verdict) -> Failure:
    kind = type(error).__name__
    other = "UNFIXABLE" if verdict.severity is Severity.FIXABLE else "FIXABLE"
    return Failure(
        tool=tool.name,
        error_type=kind,
        message=describe(error) if verdict.message is None else redact_advice(verdict.message),
        severity=verdict.severity,
        rule=verdict.rule,
        retry_after=verdict.retry_after,
        advice=verdict.advice
        or f"For another verdict, call errors.register({kind!r}, Severity.{other}, "
        f"tool={tool.name!r}) on the agent's ErrorRegistry.",
        recognised=verdict.recognised,
        from_text=verdict.from_text,
        exception=error,
    )


def _mark_if_unknown(tool: Tool, outcome: ToolFinished, may_have_run: bool) -> ToolFinished:
    """A failed call that must not happen twice ends the run if it may have taken effect."""
    failure, once = outcome.error, tool.idempotent is False
    if not (once and may_have_run and failure) or failure.severity is Severity.UNFIXABLE:
        return outcome
    why = f"the call {outcomes.MAY_HAVE_RUN}, and the tool is declared idempotent=False"
    unknown = replace(
        _make_unfixable(failure, why),
        message=f"{failure.message}\nThe call {outcomes.MAY_HAVE_RUN}. Do not repeat it.",
        advice="Find out whether it took effect, then call resume().",
    )
    return outcomes.failed(outcome.call, unknown)


def _make_unfixable(failure: Failure, why: str) -> Failure:
    return replace(failure, severity=Severity.UNFIXABLE, rule=f"{failure.rule}; {why}")
