"""`Run`: one run's state, and every change to it.

Only the methods here assign that state. What they call takes values and returns values.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentloop import _log
from agentloop._eventlog import EventLog
from agentloop._loop.approvals import check_approvals, check_offered, hold_calls, reopen
from agentloop._loop.history import Entry, RunRecord
from agentloop._loop.journal import Journal
from agentloop._loop.limits import Budget, Limits
from agentloop._loop.non_answers import EMPTY_REPLY, is_missing_answer, last_text, missed_call
from agentloop._loop.plan import Step, ends_run
from agentloop._loop.repeats import Repeats, Repetition
from agentloop._loop.settings import Settings
from agentloop._loop.step import StepRunner
from agentloop._retry.answers import Accepted, ask, judge
from agentloop._tools import outcomes
from agentloop._tools.executor import ToolExecutor
from agentloop._tools.repair import repair_calls
from agentloop._types.calls import CallArgs, Reply, attempt_of, name_of
from agentloop._types.context import Attempt, Context
from agentloop._types.events import Discarded, StepStarted, ToolFinished
from agentloop._types.exceptions import (
    AgentLoopError,
    CannotResume,
    ModelError,
    ModelErrorKind,
    RunStopped,
)
from agentloop._types.messages import (
    AssistantMessage,
    FinishReason,
    ToolCall,
    ToolResultMessage,
    UserMessage,
    without_blanks,
)
from agentloop._types.results import RunResult
from agentloop._types.scope import RunScope
from agentloop._types.severity import Severity
from agentloop._types.stops import CUT_SHORT, ORDINARY, Failure, StopReason
from agentloop._types.usage import Usage

_ANSWERED = StopReason.COMPLETED, *CUT_SHORT.values()
_ANSWER_AGAIN = UserMessage(
    "Your last reply could not be used. Answer again, in full.", internal=True
)
_MOVED_ON = "The conversation moved on before anyone decided."
_TOO_LONG = (
    "To keep long histories in the window, add prepare=trim_history(tokens) or "
    "prepare=summarize_history(tokens) to the Agent, or lower the budget of the one it has."
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRequest:
    """What a run is asked to do."""

    prompt: UserMessage | None = None
    approvals: Mapping[str, bool | str] = field(default_factory=dict)
    deps: Any = None
    limits: Limits | None = None
    tools_allowed: bool = True
    parent: RunScope | None = None
    """The run that this one is nested in."""
    run_id: str | None = None
    """Requested again with the same id, a run keeps its counts and adds its prompt only once."""


@dataclass(frozen=True, slots=True)
class Ending:
    """How a run ended."""

    reason: StopReason
    error: Failure | None = None
    output: Any = None


class Run:
    def __init__(
        self,
        settings: Settings,
        request: RunRequest,
        journal: Journal,
        events: EventLog,
        conversation_id: str | None,
        notes: dict[object, Any],
    ) -> None:
        self._settings, self._request = settings, request
        self._journal, self._events, self.history = journal, events, journal.history
        parent, limits = request.parent, request.limits or settings.limits
        earlier = self.history.run_to_continue(request.run_id, resuming=request.prompt is None)
        self.budget = Budget(limits, parent.budget if parent else None, earlier)
        events.deadline = self.budget.deadline
        self.scope = RunScope(
            run_id=earlier.id if earlier else request.run_id or os.urandom(8).hex(),
            conversation_id=conversation_id or (parent.conversation_id if parent else None),
            agent_name=settings.name,
            model=settings.call_args.model,
            prompt=request.prompt,
            budget=self.budget,
            models=settings.models,
            tracer=settings.models.tracer or (parent.tracer if parent else None),
            notes=notes,
            confirm_lease=journal.confirm_lease,
            depth=parent.depth + 1 if parent else 0,
        )
        self._repeats = Repeats(limits.repeats)
        self._executor = ToolExecutor(
            settings.errors, settings.breaker, settings.max_result_chars, self.budget.deadline
        )

        self._call_args = settings.call_args
        """The next request, before `prepare`. It holds the history up to `_seen`."""
        self._seen = 0
        self._tools = settings.tools
        """The tools that the latest request declared."""
        self._outcomes: list[ToolFinished] | None = None
        """This run's outcomes in a tool step on which it has not yet decided whether to go on."""
        self.repetition = Repetition()
        self.attempts: tuple[Attempt, ...] = ()
        self._text = ""
        self._prompted = bool(earlier and earlier.prompted)
        # A run that was cancelled or died after its tools may have had a stop to report.
        last = self.history.last_run if request.prompt is None else None
        unreported = last is not None and last.stop_reason is None and last.called_tools
        self._called_tools = unreported or bool(earlier and earlier.called_tools)
        self._ending: Ending | None = None
        if earlier and earlier.stop_reason and earlier.stop_reason is not StopReason.COMPLETED:
            # The run had already stopped when its worker died. Report that stop again.
            self._ending = Ending(earlier.stop_reason, earlier.error)

    # Start and end

    async def execute(
        self, loop: Callable[[], Awaitable[None]], cancellation: anyio.CancelScope
    ) -> RunResult[Any]:
        """Run the loop, and store how it ended. Raises CancelledError if the scope is cancelled."""
        if self._ending:
            return self._result()
        _log.bind_run(self.scope.run_id, self.scope.conversation_id)
        proceed, tracer = partial(self._within_limits, loop, cancellation), self.scope.tracer
        try:
            result = await (tracer.run(self.scope, proceed) if tracer else proceed())
        except CannotResume:  # the run never began, so the last run's record still stands
            raise
        except BaseException as error:
            if isinstance(error, asyncio.CancelledError):
                _log.info("run_cancelled", steps=self.budget.steps)
            else:
                _log.info("run_failed", error_type=type(error).__name__, steps=self.budget.steps)
            try:
                await self._store_end(None)
            except AgentLoopError as also:  # the first failure is the one to raise
                _log.warning("run_end_not_stored", error=str(also))
            raise
        await self._store_end(result)
        failure = result.error
        (_log.info if result.stop_reason in ORDINARY else _log.warning)(
            "run_stopped",
            stop_reason=result.stop_reason,
            steps=self.budget.steps,
            tokens=result.usage.total_tokens,
            tool=failure and failure.tool,
            error=failure and failure.message,
            rule=failure and failure.rule,
        )
        return result

    async def _within_limits(
        self, loop: Callable[[], Awaitable[None]], cancellation: anyio.CancelScope
    ) -> RunResult[Any]:
        with cancellation:
            limit: StopReason | None = StopReason.TIME_LIMIT
            with anyio.CancelScope(deadline=self.budget.own_deadline):
                try:
                    await loop()
                    limit = None
                except RunStopped as stopped:  # a model call was refused by this run's budget
                    if stopped.stop_reason is not (limit := self.budget.exhausted(steps=False)):
                        raise
            if limit:  # a payment of unknown outcome matters more than a limit
                undecided = self._outcomes is not None
                failure = self.unfixable_in(self.history.step_results()) if undecided else None
                self.stop(StopReason.UNFIXABLE_ERROR if failure else limit, failure)
            return self._result()
        raise asyncio.CancelledError

    async def open(self) -> tuple[Reply, ToolResultMessage] | None:
        """Settle what an earlier run left open, and add the prompt.

        Returns the last tool step, if this run has to decide whether to go on from it.
        """
        history, approvals = self.history, self._request.approvals
        prompt = None if self._prompted else self._request.prompt
        check_approvals(approvals, history)
        last = history.closed[-1] if history.closed else None
        if not (prompt or last):
            raise CannotResume(
                "The conversation is empty, so there is nothing to resume. Call run(prompt)."
            )
        # An approval that is sent twice must not carry the run past the stop that it led to.
        if isinstance(last, ToolResultMessage) and (self._called_tools or approvals):
            self._outcomes = []
        reply = history.last_calls if history.open_calls or self._outcomes == [] else None
        if prepared := bool(reply and self._settings.prepare and self._needs_tools()):
            await self._make_instructions()
            before = history.closed[: -1 if history.open_calls else -2]
            await self._prepare(self._call_args.replace(messages=without_blanks(before)))
            check_offered(approvals, history, self._tools)
        if reply and history.open_calls:
            self._text = "" if prompt else reply.text
            if prompt:  # it denies what is still pending
                approvals = {**{call.id: _MOVED_ON for call in history.pending}, **approvals}
            step = await reopen(self._step(reply, {}), history, approvals, self._context())
            await self.call_tools(step)
        if prompt:
            self._prompted = True
            await self._append(prompt)
        if not prepared:
            await self._make_instructions()  # last, so that the prompt is kept if this fails
        if reply:
            calling = Reply(message=reply, finish_reason=FinishReason.TOOL_CALLS)
            return calling, history.step_results()
        if not prompt and isinstance(last, AssistantMessage) and not await self._accept_again(last):
            await self._append(_ANSWER_AGAIN)  # providers refuse a request that ends in their reply
        return None

    def _needs_tools(self) -> bool:
        """Whether settling the last step depends on which tools `prepare` declares for it."""
        history = self.history
        return (
            len(history.pending) < len(history.open_calls)
            or any(self._request.approvals.get(call.id) is True for call in history.pending)
            or any(ends_run(result, self._tools) for result in history.results.values())
        )

    async def _accept_again(self, answer: AssistantMessage) -> bool:
        """Resuming a completed conversation gives its answer again, with no model call."""
        if answer.internal or answer.cut_short:
            return False
        call_args, text = self._next_call_args(), answer.text
        if not text.strip() and self.history.closed[-2:-1] == [EMPTY_REPLY]:
            text = last_text(self.history.closed)
        attempt = attempt_of(Reply(message=AssistantMessage(text), model=name_of(call_args.model)))
        call_args = call_args.replace(
            messages=[message for message in call_args.messages if message is not answer],
            context=replace(call_args.context, attempts=(attempt,)),
        )
        verdict = await judge(self._settings.strategy, call_args, EventLog())
        if isinstance(verdict, Accepted):
            self._text, self._ending = (
                text,
                Ending(StopReason.COMPLETED, None, verdict.output),
            )
        return isinstance(verdict, Accepted)

    # Between steps

    async def begin_step(self) -> bool:
        """Whether the model may be asked. Nothing overrules an answer, an approval or a limit."""
        if self.history.open_calls or (self._ending and self._ending.reason in _ANSWERED):
            return False
        self._ending = self._outcomes = None
        await self._events.wait_for_stream()
        if limit := self.budget.exhausted():
            return self.stop(limit)
        self.budget.spend(steps=1)  # before the call, so that parallel runs cannot overrun together
        return True

    def stop(self, reason: StopReason, error: Failure | None = None) -> bool:
        """End the run for this reason, unless the model has answered. Returns False."""
        if not (self._ending and self._ending.reason in _ANSWERED):
            self._ending = Ending(reason, error)
        return False

    def unfixable_in(self, message: ToolResultMessage) -> Failure | None:
        """The first failure that ends the run, by its recorded severity or else by its name."""
        for result in message.results:
            if not result.is_error:
                continue
            if result.severity is None and result.error_type:
                named = self._settings.errors._severity_by_name(result.error_type, result.tool)
                result = replace(result, severity=named)
            if ends_run(result, {**self._settings.tools, **self._tools}):
                live = {outcome.call.id: outcome.error for outcome in self._outcomes or ()}
                return live.get(result.tool_call_id) or Failure(
                    tool=result.tool,
                    error_type=result.error_type or "",
                    message=result.content if isinstance(result.content, str) else "",
                    severity=Severity.UNFIXABLE,
                    rule="the result was recorded with an unfixable error",
                )
        return None

    # A step

    async def ask_model(self) -> tuple[Reply, Step | None]:
        """One reply, and its tool calls if it has any. A rejected reply is `internal`."""
        await checkpoint_if_cancelled()
        if warning := self.repetition.warning:
            await self._append(UserMessage(warning, internal=True))
        self.repetition = Repetition()
        self._events.append(StepStarted(self.budget.steps))
        try:
            await self._events.wait_for_listener()
            try:
                reply = await self._generate()
            except ModelError as error:
                if error.kind is not ModelErrorKind.INVALID_TOOL_CALL:
                    raise
                if not error.usage.model_calls:
                    self.budget.spend(Usage(model_calls=1, cost=0))
                reply = Reply(
                    message=AssistantMessage(), usage=error.usage, model=error.model or ""
                )
                return await self._report_failed_call(reply, str(error)), None
            message = reply.message
            if reply.finish_reason in CUT_SHORT:
                message = replace(message, cut_short=reply.finish_reason)
                if reply.finish_reason is FinishReason.REFUSAL and message.tool_calls:
                    message = replace(message, tool_calls=(), state=None)
            if not message.tool_calls:
                return await self._judge(replace(reply, message=message)), None
            may_run = self._tools if self._request.tools_allowed and not message.cut_short else {}
            message = repair_calls(self.history.with_unique_ids(message), may_run)
            message, refused = await hold_calls(message, may_run, self._context())
        except (asyncio.CancelledError, RunStopped):
            self._events.append(Discarded("cut_off"))
            raise
        await self._append(message)
        self._text = message.text
        kept = reply if message is reply.message else replace(reply, message=message)
        return kept, self._step(message, refused)

    async def _generate(self, refused: tuple[CallArgs, ModelError] | None = None) -> Reply:
        """After a context overflow, `prepare` gets one chance to make the request smaller."""
        settings, request = self._settings, await self._prepare(self._next_call_args())
        if refused and request.messages == refused[0].messages:
            raise refused[1]
        try:
            spend = self.budget.spend
            return await ask(settings.models, request, settings.fallback, self._events, spend)
        except ModelError as error:
            if error.kind is not ModelErrorKind.CONTEXT_OVERFLOW:
                raise
            error.args = (f"{error} {_TOO_LONG}",)
            if refused or not settings.prepare:
                raise
            refused = request, error
        _log.info("context_overflow", action="preparing the request again")
        self.scope = replace(self.scope, overflows=self.scope.overflows + 1)
        return await self._generate(refused)

    async def _make_instructions(self) -> None:
        context = self._context()
        text = await self._settings.instructions_for(context)
        self._call_args = self._call_args.replace(instructions=text, context=context)

    def _next_call_args(self) -> CallArgs:
        new, self._seen = self.history.closed[self._seen :], len(self.history.closed)
        messages = (*self._call_args.messages, *without_blanks(new))
        self._call_args = self._call_args.replace(messages=messages, context=self._context())
        return self._call_args

    async def _prepare(self, call_args: CallArgs) -> CallArgs:
        request, self._tools = await self._settings.prepared(call_args)
        if not self._request.tools_allowed and request.tools:
            return request.replace(tool_choice="none")
        return request

    async def _judge(self, reply: Reply) -> Reply:
        strategy, closed = self._settings.strategy, self.history.closed
        if not reply.message.cut_short and (
            problem := missed_call(reply, self._call_args, self._tools)
        ):
            self._events.append(Discarded())
            return await self._report_failed_call(reply, problem)
        answer = reply.message
        if strategy is None and is_missing_answer(reply, closed):
            if closed[-1] != EMPTY_REPLY or not (text := last_text(closed)):
                return await self._report_empty(reply)
            reply = replace(reply, message=replace(answer, text=text))
        earlier, output = self.attempts, None
        self.attempts = (*earlier, attempt_of(reply))
        if reply.finish_reason is not FinishReason.REFUSAL:
            call_args = self._call_args.replace(context=self._context())
            verdict = await judge(strategy, call_args, self._events)
            if not isinstance(verdict, Accepted):
                await self._append(*verdict.added)
                self._call_args, self._seen = verdict.call_args, len(self.history.closed)
                return replace(reply, message=replace(reply.message, internal=True))
            self.attempts, output = (*earlier, attempt_of(reply, accepted=True)), verdict.output
        await self._append(answer)
        self._text, cut = reply.message.text, CUT_SHORT.get(reply.finish_reason)
        self._ending = Ending(cut) if cut else Ending(StopReason.COMPLETED, None, output)
        return reply

    async def _report_failed_call(self, reply: Reply, problem: str) -> Reply:
        """The model tried to call a tool, but no usable call arrived. It can fix that."""
        mistake = outcomes.invalid_arguments(ToolCall(name="a tool"), problem)
        self.repetition = self._repeats.observe([mistake], self._tools)
        text = f"Your tool call was rejected. {mistake.result.content}"
        await self._append(UserMessage(text, internal=True))
        _log.info("tool_call_rejected", error=mistake.result.content)
        return replace(reply, message=replace(reply.message, internal=True))

    async def _report_empty(self, reply: Reply) -> Reply:
        """Ask once more. If that has been tried, there is no answer to be had."""
        _log.info("empty_reply", model=reply.model)
        self._events.append(Discarded())
        if self.history.closed[-1] == EMPTY_REPLY:
            self.repetition = Repetition(StopReason.NO_PROGRESS)
        else:
            await self._append(EMPTY_REPLY)
        return replace(reply, message=replace(reply.message, internal=True))

    def _step(self, message: AssistantMessage, refused: Mapping[str, ToolFinished]) -> Step:
        own, declared = self._settings.tools, self._tools
        return Step(
            reply=message,
            declared=declared,
            known=own if declared is own else {**own, **declared},
            parallel=self._settings.parallel_tools,
            tools_allowed=self._request.tools_allowed,
            refused=refused,
        )

    async def call_tools(self, step: Step) -> ToolResultMessage:
        """Run the step's calls, and return the results that it has so far."""
        self._called_tools, self._outcomes = True, []
        await StepRunner(
            step,
            self._executor,
            self._journal,
            self._record,
            self._events,
            self.scope.tracer,
            self._context(),
            self._outcomes.append,
        ).run()
        self._executor.end_step()
        self.repetition = self._repeats.observe(self._outcomes, step.known)
        return self.history.step_results()

    # What the state looks like from outside

    def _context(self) -> Context:
        return Context(
            deps=self._request.deps,
            usage=self.budget.usage,
            attempts=self.attempts,
            _scope=self.scope,
        )

    def _result(self) -> RunResult[Any]:
        ending, pending = self._ending or Ending(StopReason.STOPPED), self.history.pending
        if pending and ending.reason is not StopReason.UNFIXABLE_ERROR:
            ending = Ending(StopReason.AWAITING_APPROVAL)
        return RunResult(
            stop_reason=ending.reason,
            text=self._text,
            messages=self.history.messages,
            usage=self.budget.usage,
            attempts=self.attempts,
            error=ending.error,
            pending=pending,
            _output=ending.output,
        )

    def _record(self) -> RunRecord:
        return RunRecord(
            id=self.scope.run_id,
            steps=self.budget.steps,
            usage=self.budget.usage,
            seconds=round(self.budget.seconds, 3),
            prompted=self._prompted,
            called_tools=self._called_tools,
        )

    async def _append(self, *entries: Entry) -> None:
        await self._journal.append(*entries, self._record())

    async def _store_end(self, result: RunResult[Any] | None) -> None:
        record = replace(self._record(), ended=True)
        if result:  # a live exception would keep the request's deps for as long as the history
            error = result.error and replace(result.error, exception=None)
            record = replace(record, stop_reason=result.stop_reason, error=error)
        if self.history.closed:
            await self._journal.record(record)
