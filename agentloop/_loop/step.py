"""`StepRunner`: carries out one step's plan, and stores each result as it arrives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from agentloop._eventlog import EventLog
from agentloop._loop.history import Approved, RunRecord
from agentloop._loop.journal import Journal
from agentloop._loop.plan import Step, ends_run, plan_step
from agentloop._tools.executor import ToolExecutor
from agentloop._tools.outcomes import log_failure
from agentloop._tools.progress import Progress, current_progress
from agentloop._types.callbacks import resolved
from agentloop._types.context import Context
from agentloop._types.events import ToolFinished, ToolStarted
from agentloop._types.messages import ToolCall
from agentloop._types.scope import Tracer


@dataclass(slots=True)
class StepRunner:
    step: Step
    executor: ToolExecutor
    journal: Journal
    counts: Callable[[], RunRecord]
    events: EventLog
    tracer: Tracer | None
    is_stopping: Callable[[], bool]
    context: Callable[[str, Progress], Context]
    report: Callable[[ToolFinished], None]
    """Is given each outcome, since a cancelled step returns nothing."""
    _announced: set[str] = field(default_factory=set)
    _started: set[str] = field(default_factory=set)

    async def run(self) -> None:
        """However this ends, every call has exactly one result, or is pending."""
        history = self.journal.history
        try:
            while history.is_open:
                plan = plan_step(self.step, history.results, self._started, stopping=False)
                if plan.results:
                    await self._give(plan.results)
                elif plan.execute:
                    await self._execute_together(plan.execute)
                else:
                    break
                await self.events.wait_for_listener()
        except BaseException:
            plan = plan_step(self.step, history.results, self._started, stopping=True)
            await self._give(plan.results)
            raise
        if self.is_stopping():
            await checkpoint_if_cancelled()
        if self.journal.error:  # a sub-agent may have been the one to find the lease lost
            raise self.journal.error

    async def _execute_together(self, calls: Sequence[ToolCall]) -> None:
        """A failure that ends the run cancels the other calls."""
        for call in calls:
            self._announce(call)
        await self.events.wait_for_listener()
        if len(calls) == 1:  # the usual case, which need not pay for a task group
            await self._store(await self._execute(calls[0], has_siblings=False))
            return
        errors: list[Exception] = []

        async def execute(call: ToolCall) -> None:
            try:
                outcome = await self._execute(call, has_siblings=True)
                if ends_run(outcome.result, self.step.known):
                    group.cancel_scope.cancel()
                await self._store(outcome)
                await self.events.wait_for_listener()
            except Exception as error:  # from the listener or the store: raised below, unwrapped
                errors.append(error)
                group.cancel_scope.cancel()

        async with anyio.create_task_group() as group:
            for call in calls:
                group.start_soon(execute, call)
        if errors:
            raise errors[0]

    async def _execute(self, call: ToolCall, *, has_siblings: bool) -> ToolFinished:
        async def starting() -> None:
            if has_siblings:
                await checkpoint_if_cancelled()
            await self.journal.confirm_lease()
            if self.is_stopping():  # after the store has answered, which can take long
                await checkpoint_if_cancelled()
            if call.needs_approval and call.id not in self.journal.history.approved:
                await self.journal.append(Approved(call.id), self.counts())
            self._started.add(call.id)

        progress, recovered = Progress(call, self.events), call.id in self.step.recovered
        context = self.context(call.id, progress)
        proceed = partial(
            self.executor.call, self.step.declared, call, context, starting, recovered
        )
        token = current_progress.set(progress)
        try:
            return await (self.tracer.tool(call, proceed) if self.tracer else proceed())
        finally:
            current_progress.reset(token)
            progress.close()

    async def _give(self, planned: Sequence[ToolFinished]) -> None:
        """Store results that the plan gave. The failures among them are traced like any other."""
        for outcome in planned:
            if self.tracer and outcome.error:
                await self.tracer.tool(outcome.call, partial(resolved, outcome))
        if planned:
            await self._store(*planned)

    async def _store(self, *finished: ToolFinished) -> None:
        for outcome in finished:
            self.report(outcome)
            if outcome.error:
                log_failure(outcome.error)
        await self.journal.record(*(outcome.result for outcome in finished), self.counts())
        for outcome in () if self.journal.error else finished:  # report only what is stored
            self._announce(outcome.call)
            self.events.append(outcome)

    def _announce(self, call: ToolCall) -> None:
        if call.id not in self._announced:
            self._announced.add(call.id)
            self.events.append(ToolStarted(call))
