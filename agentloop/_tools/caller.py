"""One tool call, from its arguments to its verdict.

After a transient failure:

    idempotent=True    it is repeated here, with backoff, and the model is not asked
    idempotent=None    the model is told, and its next call of the tool waits out the backoff
    idempotent=False   it may have taken effect, so it is unfixable

A transient failure that has used up its tries is unfixable.
"""

import asyncio
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace

from pydantic_core import ValidationError

from agentloop import _log
from agentloop._backoff import MAX_WAIT, backoff
from agentloop._redaction import describe, redact
from agentloop._taxonomy.builtin import timed_out
from agentloop._taxonomy.registry import ErrorRegistry
from agentloop._tools import outcomes
from agentloop._tools.breaker import CircuitBreaker
from agentloop._tools.invoke import Invocation, invoke
from agentloop._tools.threads import Slot
from agentloop._tools.tool import Tool
from agentloop._tools.tries import Tries
from agentloop._types.context import Context
from agentloop._types.events import ToolFinished
from agentloop._types.exceptions import RunStopped
from agentloop._types.messages import ToolCall
from agentloop._types.schemas import problems
from agentloop._types.severity import Severity, Verdict
from agentloop._types.stops import Failure

_WITHDRAWN = "This tool is unavailable for the rest of the run. Go on without it."
_MAY_HAVE_RUN = "The call may have taken effect. Do not repeat it."


@dataclass(slots=True, kw_only=True)
class Caller:
    """Makes one run's tool calls."""

    errors: ErrorRegistry
    breaker: CircuitBreaker | None
    max_result_chars: int | None
    deadline: float
    _tries: defaultdict[str, Tries] = field(default_factory=lambda: defaultdict(Tries))

    async def call(
        self, tool: Tool, call: ToolCall, context: Context, starting: Callable[[], Awaitable[None]]
    ) -> ToolFinished:
        """`starting` is awaited before each try, and may raise to prevent it."""
        tries = self._tries[tool.name]
        if tries.withdrawn:
            return outcomes.failed(call, tries.withdrawn, _WITHDRAWN)
        if call.malformed is not None:
            return outcomes.malformed_arguments(call, call.malformed)
        repeats = 0
        while True:
            outcome, repeatable = await self._try(tool, call, context, starting)
            if outcome.error is None:
                tries.succeeded_in_step |= not outcome.result.is_error
                return outcome
            if outcome.error.severity is not Severity.TRANSIENT:
                return self._conclude(tool, call, outcome.error)

            repeats += 1
            used = repeats + (0 if tries.succeeded_in_step else tries.used)
            failure = self._schedule(tries, outcome.error, repeats if repeatable else used)
            if failure.severity is Severity.UNFIXABLE:
                return self._conclude(tool, call, failure)
            if not repeatable:
                tries.failed_in_step = True
                return outcomes.failed(call, failure, "This may pass. The call can be tried again.")

    def end_step(self) -> None:
        for tries in self._tries.values():
            tries.end_step()

    async def _try(
        self, tool: Tool, call: ToolCall, context: Context, starting: Callable[[], Awaitable[None]]
    ) -> tuple[ToolFinished, bool]:
        """One try's outcome, and whether the loop may repeat the call by itself."""
        try:
            valid = tool._validate(call.arguments)  # afresh: the last try may have changed them
        except ValidationError as error:
            return outcomes.invalid_arguments(call, problems(error)), False
        except Exception as error:  # from a validator of the user's
            return outcomes.failed(call, self._judge(tool, call, error)[0]), False

        circuit = self.breaker._circuit(tool.name, context) if self.breaker else None
        if circuit and (refusal := circuit.refusal()):
            return outcomes.failed(call, refusal), False
        not_before = self._tries[tool.name].not_before
        if not_before and (wait := not_before - asyncio.get_running_loop().time()) > 0:
            await asyncio.sleep(wait)
        async with Slot(needed=tool._threaded) as slot:  # this wait does not use up the timeout
            if circuit and (refusal := circuit.admit()):  # it may have opened during either wait
                return outcomes.failed(call, refusal), False
            outcome = None
            try:
                await starting()
                invocation = await invoke(tool, tool._bind(valid, context), slot)
                outcome, may_have_run = self._outcome(tool, call, invocation)
            finally:
                if circuit:
                    circuit.report(outcome)
        if tool.idempotent is False and may_have_run and outcome.error:
            return outcomes.failed(call, _not_twice(outcome.error)), False
        abandoned = invocation.timed_out and tool._threaded  # its thread may still be running
        return outcome, tool.idempotent is True and not abandoned

    def _outcome(
        self, tool: Tool, call: ToolCall, invocation: Invocation
    ) -> tuple[ToolFinished, bool]:
        """With it, whether the call may have taken effect."""
        if invocation.interrupted:
            return outcomes.interrupted(call, tool), True
        if invocation.timed_out:
            return outcomes.failed(call, self._timed_out(tool, call)), True
        if invocation.exception is not None:
            failure, outcome_unknown = self._judge(tool, call, invocation.exception)
            may_have_run = outcome_unknown or failure.severity is Severity.TRANSIENT
            return outcomes.failed(call, failure), may_have_run
        try:
            return outcomes.succeeded(call, invocation.value, self.max_result_chars), True
        except Exception as error:
            return outcomes.failed(call, self._judge(tool, call, error)[0]), True

    def _timed_out(self, tool: Tool, call: ToolCall) -> Failure:
        error = TimeoutError(f"no result after {tool.timeout:g} s. It may have taken effect.")
        verdict = self.errors._registered(error, tool.name) or timed_out(call.arguments)
        failure = _failure(tool, error, verdict)
        return replace(failure, advice="If it needs longer, raise its tool(timeout=).")

    def _judge(self, tool: Tool, call: ToolCall, error: BaseException) -> tuple[Failure, bool]:
        """The failure, and whether the call's outcome is unknown."""
        if inner := _unfixable_in_another_run(error):
            rule = f"its agent stopped on the tool {inner.tool!r}, where {inner.rule}"
            return replace(inner, tool=tool.name, rule=rule), False
        verdict = self.errors.classify(error, tool=tool.name, arguments=call.arguments)
        failure = _failure(tool, error, verdict)
        if not verdict.recognised:
            _log.warning(
                "tool_error_unrecognised",
                tool=tool.name,
                error=failure.message,
                severity=failure.severity,
                frames=_frames(error),
            )
        return failure, verdict.outcome_unknown

    def _schedule(self, tries: Tries, failure: Failure, used: int) -> Failure:
        """Set the time of the next try, or give up."""
        now = asyncio.get_running_loop().time()
        asked = failure.retry_after or 0
        if used >= self.errors.tries:
            return _give_up(failure, f"it still failed on try {used} of {self.errors.tries}")
        if asked > MAX_WAIT:
            return _give_up(failure, f"it asks for a wait of {asked:g} s, over {MAX_WAIT} s")
        if asked and now + asked > self.deadline:
            return _give_up(failure, f"it asks for a wait of {asked:g} s, past the run's deadline")
        wait = backoff(self.errors.backoff, used) if failure.retry_after is None else asked
        tries.not_before = max(tries.not_before, now + wait)
        _log.info(
            "tool_backoff",
            tool=failure.tool,
            error=failure.message,
            rule=failure.rule,
            tries_used=used,
            seconds=round(wait, 3),
        )
        return failure

    def _conclude(self, tool: Tool, call: ToolCall, failure: Failure) -> ToolFinished:
        if failure.severity is not Severity.UNFIXABLE or not tool.optional:
            return outcomes.failed(call, failure)
        self._tries[tool.name].withdrawn = failure
        _log.warning("tool_withdrawn", tool=tool.name, error=failure.message, rule=failure.rule)
        return outcomes.failed(call, failure, _WITHDRAWN)


def _failure(tool: Tool, error: BaseException, verdict: Verdict) -> Failure:
    kind = type(error).__name__
    return Failure(
        tool=tool.name,
        error_type=kind,
        message=describe(error) if verdict.message is None else redact(verdict.message),
        severity=verdict.severity,
        rule=verdict.rule,
        retry_after=verdict.retry_after,
        advice=_advice(tool.name, kind, verdict.severity),
        recognised=verdict.recognised,
        exception=error,
    )


def _not_twice(failure: Failure) -> Failure:
    if failure.severity is Severity.UNFIXABLE:
        return failure
    why = "the call may have taken effect, and the tool is declared idempotent=False"
    return replace(
        _give_up(failure, why),
        message=f"{failure.message}\n{_MAY_HAVE_RUN}",
        advice="Find out whether it did, then call resume().",
    )


def _give_up(failure: Failure, why: str) -> Failure:
    return replace(failure, severity=Severity.UNFIXABLE, rule=f"{failure.rule}; {why}")


def _unfixable_in_another_run(error: BaseException) -> Failure | None:
    inner = error.error if isinstance(error, RunStopped) else None
    return inner if inner and inner.severity is Severity.UNFIXABLE else None


def _advice(tool: str, error_type: str, severity: Severity) -> str:
    other = "UNFIXABLE" if severity is Severity.FIXABLE else "FIXABLE"
    return (
        f"For another verdict, call errors.register({error_type!r}, Severity.{other}, "
        f"tool={tool!r}) on the agent's ErrorRegistry."
    )


def _frames(error: BaseException) -> list[str]:
    """Where it was raised. Source lines are left out with the locals: either may hold a secret."""
    frames = [
        f"{frame.f_code.co_filename}:{line} in {frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("agentloop._tools.")
    ]
    return frames if len(frames) <= 40 else [*frames[:10], "...", *frames[-30:]]
