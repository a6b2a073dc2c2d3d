"""`Run`: one run's state, and every change to it.

Only the methods here assign that state. What they call takes values and returns values.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentloop import _log
from agentloop._eventlog import EventLog
from agentloop._loop.asker import Asker
from agentloop._loop.history import Entry, RunRecord
from agentloop._loop.journal import Journal
from agentloop._loop.limits import Budget, Limits
from agentloop._loop.non_answers import EMPTY_REPLY, is_missing_answer, last_text, missed_call
from agentloop._loop.pending import Answers, hold_calls, reopen
from agentloop._loop.plan import Step, ends_run
from agentloop._loop.relay import Inbox, LocalRelay, Sent
from agentloop._loop.repeats import Repeats, Repetition
from agentloop._loop.settings import Settings
from agentloop._loop.step import StepRunner
from agentloop._loop.team import Team, final_result
from agentloop._retry.answers import Accepted
from agentloop._tools import outcomes
from agentloop._tools.executor import ToolExecutor
from agentloop._tools.repair import repair_calls
from agentloop._tools.tool import Tool
from agentloop._types.calls import Reply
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
)
from agentloop._types.results import RunResult
from agentloop._types.scope import RunScope
from agentloop._types.stops import (
    CUT_SHORT,
    ORDINARY,
    Failure,
    StopReason,
    awaited,
    recorded_failure,
)
from agentloop._types.usage import Usage

_ANSWERED = StopReason.COMPLETED, *CUT_SHORT.values()
_ANSWER_AGAIN = UserMessage(
    "Your last reply could not be used. Answer again, in full.", internal=True
)


@dataclass(frozen=True, slots=True, kw_only=True)
class RunRequest:
    """What a run is asked to do."""

    prompt: UserMessage | None = None
    answers: Answers = field(default_factory=Answers)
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
        team: Team,
        request: RunRequest,
        journal: Journal,
        events: EventLog,
        conversation_id: str | None,
        notes: dict[object, Any],
    ) -> None:
        self._team, self._request, settings = team, request, team.agent(journal.history.agent)
        self._journal, self._events, self.history = journal, events, journal.history
        parent, limits = request.parent, request.limits or team.first.limits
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
            tracer=team.first.models.tracer or (parent.tracer if parent else None),
            notes=notes,
            summaries=self.history.summaries,
            keep_summary=journal.keep_summary,
            confirm_lease=journal.confirm_lease,
            depth=parent.depth + 1 if parent else 0,
        )
        self._repeats = Repeats(limits.repeats)
        self._executors: dict[str | None, ToolExecutor] = {}
        self._take_over(settings, attempts=())
        self._inbox: Inbox = LocalRelay(self.history)
        self._stopping = anyio.CancelScope(deadline=self.budget.own_deadline)
        self._checked = self._cancelled = self.has_messages = False
        self._outcomes: list[ToolFinished] | None = None
        """This run's outcomes in a tool step on which it has not yet decided whether to go on."""
        self.repetition = Repetition()
        self._text = ""
        self._prompted = bool(earlier and earlier.prompted)
        # A run that was cancelled or died after its tools may have had a stop to report.
        last = self.history.last_run if request.prompt is None else None
        unreported = (
            last is not None
            and last.called_tools
            and last.stop_reason in (None, StopReason.CANCELLED)
        )
        self._called_tools = unreported or bool(earlier and earlier.called_tools)
        self._ending: Ending | None = None
        if earlier and earlier.stop_reason and earlier.stop_reason is not StopReason.COMPLETED:
            # The run had already stopped when its worker died. Report that stop again.
            self._ending = Ending(earlier.stop_reason, earlier.error)

    # Start and end

    async def execute(
        self, loop: Callable[[], Awaitable[None]], cancellation: anyio.CancelScope, inbox: Inbox
    ) -> RunResult[Any]:
        """Run the loop, and store how it ended. Raises CancelledError if the scope is cancelled."""
        if self._ending:
            return self._result()
        self._inbox = inbox
        _log.bind_run(self.scope.run_id, self.scope.conversation_id)
        proceed, tracer = partial(self._within_limits, loop, cancellation), self.scope.tracer
        try:
            result = await (tracer.run(self.scope, proceed) if tracer else proceed())
        except BaseException as error:
            if not self._checked:  # the run never began, so the last run's record still stands
                raise
            if isinstance(error, asyncio.CancelledError):
                _log.info("run_cancelled", steps=self.budget.steps)
            else:
                _log.info("run_failed", error_type=type(error).__name__, steps=self.budget.steps)
            try:
                await self._store_end(error)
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
            with self._stopping:
                try:
                    await loop()
                    limit = None
                except RunStopped as stopped:  # a model call was refused by this run's budget
                    if stopped.stop_reason is not (limit := self.budget.exhausted(steps=False)):
                        raise
            if limit and self._cancelled:
                self.stop(StopReason.CANCELLED)
            elif limit:  # a payment of unknown outcome matters more than a limit
                undecided = self._outcomes is not None
                failure = self.unfixable_in(self.history.step_results()) if undecided else None
                self.stop(StopReason.UNFIXABLE_ERROR if failure else limit, failure)
            return self._result()
        raise asyncio.CancelledError

    def cancel(self) -> None:
        if not self._cancelled:
            self._cancelled, self._events.deadline = True, asyncio.get_running_loop().time()
            self._stopping.cancel()

    async def open(self) -> tuple[Reply, ToolResultMessage] | None:
        """Settle what an earlier run left open, and add the prompt.

        Returns the last tool step, if this run has to decide whether to go on from it.
        """
        history, answers = self.history, self._request.answers
        prompt = None if self._prompted else self._request.prompt
        last = history.closed[-1] if history.closed else None
        answers.check(history)
        if not (prompt or last):
            raise CannotResume(
                "The conversation is empty, so there is nothing to resume. Call run(prompt)."
            )
        if prompt and not prompt.internal:
            await self._team.check_prompt(prompt.content, self.context(), history.agent)
        after_tools = isinstance(last, ToolResultMessage)
        # An answer that is sent twice must not carry the run past the stop that it led to.
        if after_tools and (self._called_tools or answers):
            self._outcomes = []
        open_calls, undecided = history.open_calls, self._outcomes is not None
        unsettled = open_calls or undecided or (after_tools and not prompt)
        if prepared := bool(unsettled and self._settings.prepare and self._needs_tools()):
            await self._asker.make_instructions(self.context())
            await self._asker.recall_tools(history.closed[: -1 if open_calls else -2])
        answers = answers.validated(history, self._asker.tools, prepared=prepared)
        self._checked = True

        reply = history.last_calls
        if not prompt:
            if self._events.published:  # so that followers find the run even if it dies now
                await self._append()
            self._events.begin(self.scope.run_id)
        if open_calls:
            self._text, step = "" if prompt else reply.text, self._step(reply, {})
            step = await reopen(
                step, history, answers, self._executor, self.context(), superseded=bool(prompt)
            )
            await self._run_step(step)
        if prompt:
            await self._deliver(self._inbox.left_over)
            self._prompted = True
            await self._append(prompt)
            self._events.begin(self.scope.run_id)
        if not prepared:  # this comes last, so that the prompt is kept if it fails
            await self._asker.make_instructions(self.context())
        if not prompt and unsettled:
            await self._accept_final()
        elif (
            not prompt and isinstance(last, AssistantMessage) and not await self._accept_again(last)
        ):
            await self._append(_ANSWER_AGAIN)  # providers refuse a request that ends in their reply
        if open_calls or undecided:
            return Reply(
                message=reply, finish_reason=FinishReason.TOOL_CALLS
            ), history.step_results()
        return None

    def _needs_tools(self) -> bool:
        """Whether settling the last step depends on which tools `prepare` declares for it."""
        history, own, deciding = self.history, self._asker.tools, self._outcomes is not None
        return (
            len(history.pending) < len(history.open_calls)
            or any(map(self._request.answers.uses, history.pending))
            or any(
                ends_run(result, own) and (deciding or bool(history.open_calls))
                if result.is_error
                else result.tool not in own
                for result in history.results.values()
            )
        )

    def _take_over(self, settings: Settings, attempts: tuple[Attempt, ...]) -> None:
        """Go on as this agent. What a tool's failures have taught is kept for when it is back."""
        self._settings, allowed = settings, self._request.tools_allowed
        self._asker = Asker(
            settings, self._events, self.budget.spend, tools_allowed=allowed, attempts=attempts
        )
        new = ToolExecutor(
            settings.errors, settings.breaker, settings.max_result_chars, self.budget.deadline
        )
        self._executor = self._executors.setdefault(settings.name, new)

    async def _accept_again(self, answer: AssistantMessage) -> bool:
        """Resuming a completed conversation gives its answer again, with no model call."""
        if answer.internal or answer.cut_short:
            return False
        closed, text = self.history.closed, answer.text
        if not text.strip() and closed[-2:-1] == [EMPTY_REPLY]:
            text = last_text(closed)
        verdict = await self._asker.judge_again(text, closed, self.context())
        if isinstance(verdict, Accepted):
            await self._accept(text, None, verdict.output)
        return isinstance(verdict, Accepted)

    # Between steps

    async def begin_step(self) -> bool:
        """Whether the model may be asked. Nothing overrules an answer, an approval or a limit."""
        if self.history.open_calls or self.answered:
            return False
        self._ending = self._outcomes = None
        await self._events.wait_for_stream()
        if limit := self.budget.exhausted():
            return self.stop(limit)
        self.budget.spend(steps=1)  # before the call, so that parallel runs cannot overrun together
        await checkpoint_if_cancelled()
        await self._deliver(await self._inbox.waiting())
        if (agent := self._team.agent(self.history.agent)) is not self._settings:
            _log.info("handed_off", agent=agent.name)
            self._take_over(agent, self.attempts)
            self.scope = replace(self.scope, agent_name=agent.name, models=agent.models)
            await self._asker.make_instructions(self.context())
        return True

    async def _deliver(self, waiting: Sequence[Sent]) -> None:
        """Add sent messages to the history. Their ids go with them, in case this run dies now."""
        self.has_messages = False
        if new := {s.id: s.message for s in waiting if s.id not in self.history.delivered}:
            await self._journal.append(*new.values(), replace(self._record(), delivered=[*new]))
            self._repeats, self.repetition = Repeats(self.budget.limits.repeats), Repetition()
        if waiting:
            await self._inbox.remove(waiting)

    @property
    def answered(self) -> bool:
        return self._ending is not None and self._ending.reason in _ANSWERED

    def stop(self, reason: StopReason, error: Failure | None = None) -> bool:
        """End the run for this reason, unless the model has answered. Returns False."""
        if not self.answered:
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
            if ends_run(result, self._known_tools):
                live = {outcome.call.id: outcome.error for outcome in self._outcomes or ()}
                rule = "the result was recorded with an unfixable error"
                return live.get(result.tool_call_id) or recorded_failure(result, rule)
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
                reply = await self._asker.ask(self.history.closed, self.context)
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
            may_run = (
                self._asker.tools if self._request.tools_allowed and not message.cut_short else {}
            )
            message = repair_calls(self.history.with_unique_ids(message), may_run)
            message, settled = await hold_calls(message, may_run, self.context())
        except (asyncio.CancelledError, RunStopped):
            await self._keep_cut_off()
            raise
        await self._append(message)
        self._text = message.text
        kept = reply if message is reply.message else replace(reply, message=message)
        return kept, self._step(message, settled)

    async def _judge(self, reply: Reply) -> Reply:
        asker, answer, closed = self._asker, reply.message, self.history.closed
        if not answer.cut_short and (problem := missed_call(reply, asker.call_args, asker.tools)):
            self._events.append(Discarded())
            return await self._report_failed_call(reply, problem)
        if self._settings.strategy is None and is_missing_answer(reply, closed):
            if closed[-1] != EMPTY_REPLY or not (text := last_text(closed)):
                return await self._report_empty(reply)
            reply = replace(reply, message=replace(answer, text=text))
        verdict = await asker.judge(reply, self.context())
        if not isinstance(verdict, Accepted):
            await self._append(*verdict.added)
            return replace(reply, message=replace(reply.message, internal=True))
        await self._append(answer)
        await self._accept(reply.message.text, CUT_SHORT.get(reply.finish_reason), verdict.output)
        return reply

    async def _accept(self, text: str, cut_short: StopReason | None, output: Any) -> None:
        """The run ends on this answer, unless a message has been sent to it meanwhile."""
        self._text = text
        while not cut_short and not await self._inbox.close():
            waiting = await self._inbox.waiting()
            if any(sent.id not in self.history.delivered for sent in waiting):
                self.has_messages = True
                return
            if not waiting:  # the lease is lost, which the last write reports
                break
            await self._inbox.remove(waiting)
        self._ending = (
            Ending(cut_short) if cut_short else Ending(StopReason.COMPLETED, None, output)
        )

    async def _keep_cut_off(self) -> None:
        """After `cancel()`, the text that was streamed stays. Otherwise it is discarded."""
        draft = self._events.draft
        if self._cancelled and (text := draft.text.since(0)).strip():
            thinking = draft.thinking.since(0)
            await self._append(
                AssistantMessage(text, thinking=thinking, cut_short=FinishReason.LENGTH)
            )
            self._text = text
        else:
            self._events.append(Discarded("cut_off"))

    async def _report_failed_call(self, reply: Reply, problem: str) -> Reply:
        """The model tried to call a tool, but no usable call arrived. It can fix that."""
        mistake = outcomes.invalid_arguments(ToolCall(name="a tool"), problem)
        self.repetition = self._repeats.observe([mistake], self._asker.tools)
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

    def _step(self, message: AssistantMessage, settled: Mapping[str, ToolFinished]) -> Step:
        return Step(
            reply=message,
            declared=self._asker.tools,
            known=self._known_tools,
            parallel=self._settings.parallel_tools,
            tools_allowed=self._request.tools_allowed,
            settled=settled,
        )

    async def call_tools(self, step: Step) -> ToolResultMessage:
        """Run the step's calls, and return the results that it has so far."""
        await self._run_step(step)
        await self._accept_final()
        return self.history.step_results()

    async def _accept_final(self) -> None:
        """A final tool's success is the answer, once its step is closed with no fatal error."""
        last, tools = self.history.closed[-1], self._known_tools
        if (result := final_result(last, tools)) and not self.unfixable_in(
            self.history.step_results()
        ):
            live = [each._value for each in self._outcomes or () if each.result is result]
            recorded = self.history.last_run.output if self.history.last_run else ()
            output = (
                live[0] if live else tools[result.tool]._returns.restore(result.content, recorded)
            )
            await self._accept(self.history.last_calls.text, None, output)

    async def _run_step(self, step: Step) -> None:
        self._called_tools, self._outcomes = True, []
        await StepRunner(
            step,
            self._executor,
            self._journal,
            self._record,
            self._events,
            self.scope.tracer,
            self.context(),
            self._outcomes.append,
        ).run()
        self._executor.end_step()
        self.repetition = self._repeats.observe(self._outcomes, step.known)

    # What the state looks like from outside

    @property
    def attempts(self) -> tuple[Attempt, ...]:
        return self._asker.attempts

    @property
    def _known_tools(self) -> Mapping[str, Tool]:
        own, declared = self._settings.tools, self._asker.tools
        return own if declared is own else {**own, **declared}

    def context(self) -> Context:
        return Context(
            deps=self._request.deps,
            usage=self.budget.usage,
            attempts=self._asker.recent_attempts,
            run_id=self.scope.run_id,
            _scope=self.scope,
        )

    def _result(self) -> RunResult[Any]:
        ending, pending = self._ending or Ending(StopReason.STOPPED), self.history.pending
        if pending and ending.reason not in (StopReason.UNFIXABLE_ERROR, StopReason.CANCELLED):
            ending = Ending(awaited(pending))
        return RunResult(
            stop_reason=ending.reason,
            text=self._text,
            messages=self.history.messages,
            usage=self.budget.usage,
            attempts=self.attempts,
            error=ending.error,
            pending=pending,
            run_id=self.scope.run_id,
            citations=self.history.citations(self.scope.run_id),
            agent=self.history.agent or self._settings.name,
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

    async def _store_end(self, outcome: RunResult[Any] | BaseException) -> None:
        record = self._record()
        if isinstance(outcome, RunResult):
            record = record.stopped(outcome, typed=self._settings.read_output is not None)
        elif isinstance(outcome, Exception) or not self._events.detached:
            record = record.failed(outcome)
        # A started run that a shutdown cancels has not ended: the next start() continues it.
        if self.history.closed:
            await self._journal.record(record)
