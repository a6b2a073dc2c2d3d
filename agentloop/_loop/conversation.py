"""`Conversation`: the controller. The loop, and the one decision between its steps, are here."""

import asyncio
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Generic, Protocol

import anyio

from agentloop._loop.asking import ask_model
from agentloop._loop.history import History
from agentloop._loop.lifecycle import conduct
from agentloop._loop.limits import Limits
from agentloop._loop.opening import open_run
from agentloop._loop.records import Replayed, replayed
from agentloop._loop.run import Request, Run
from agentloop._loop.settings import Settings
from agentloop._loop.stream import EventStream
from agentloop._loop.task import RunTask
from agentloop._types.callbacks import OnEvent, as_emit
from agentloop._types.calls import Reply
from agentloop._types.content import Content
from agentloop._types.events import RunFinished
from agentloop._types.exceptions import AgentLoopError, CannotResume, ConversationBusy
from agentloop._types.messages import Message, ToolCall, ToolResultMessage, UserMessage
from agentloop._types.results import OutputT, RunResult
from agentloop._types.stops import StopReason
from agentloop._types.store import Lease, Store
from agentloop._types.usage import Usage
from agentloop._types.validity import check_history, is_empty

_WRAP_UP = UserMessage(
    "No tool can be called for this reply. Give the best answer you can from what you already "
    "know, and say what is missing.",
    internal=True,
)
_WRAP_UP_STEPS = 5


class _HasSettings(Protocol):
    @property
    def _settings(self) -> Settings: ...


class Conversation(Generic[OutputT]):
    """A history, and the runs that extend it, one at a time. Make one with `agent.conversation()`.

    After any stop, exception or cancellation, `messages` is valid and `resume()` carries on.
    """

    def __init__(
        self,
        agent: _HasSettings,
        history: Iterable[Message] = (),
        *,
        id: str | None = None,
        store: Store | None = None,
    ) -> None:
        messages = check_history(history, open_end=True)
        if store is not None and not (isinstance(id, str) and id):
            raise ValueError("A stored conversation needs an id. Pass id= as a non-empty string.")
        if store is not None and messages:
            raise ValueError("A stored conversation has its own history. Pass history= or store=.")
        self.id = id
        self._settings = agent._settings
        self._store = store
        self._history = History(messages)
        self._state: dict[object, Any] = {}
        self._earlier_usage = Usage()
        self._current: Run | None = None
        self._task: weakref.ref[asyncio.Task[Any]] | None = None  # a finished one holds its run

    async def _loop(self) -> None:
        run = self._run
        go_on = True
        if left_open := await open_run(run):
            reply, results = left_open
            go_on = await self._handle_continue_conversation(reply, tool_result_message=results)
        while go_on and run.begin_step():
            reply = await ask_model(run)
            if calls := reply.message.tool_calls:
                results = await run.call_tools(calls)
                go_on = await self._handle_continue_conversation(reply, tool_result_message=results)
            else:
                go_on = await self._handle_continue_conversation(reply)

    async def _handle_continue_conversation(
        self, reply: Reply, tool_result_message: ToolResultMessage | None = None
    ) -> bool:
        """Whether to ask the model again. This is called after every step.

        A subclass may override it. Its own False stops the run as `stopped`. Its True overrules
        an unfixable error or repeats, but never an answer, an approval or a limit.

        Args:
            reply: The model's reply. Its message is `internal` if the strategy rejected it.
            tool_result_message: The step's results, if there were tool calls.
        """
        run = self._run
        if tool_result_message is not None:
            for result in tool_result_message.results:
                if result.is_error and run.is_unfixable(result):
                    return run.stop(StopReason.UNFIXABLE_ERROR, run.failure_of(result))
        elif not reply.message.internal and not reply.message.tool_calls:
            return run.stop(run.ending or StopReason.COMPLETED)
        if run.ending is StopReason.AWAITING_APPROVAL:
            return run.stop(run.ending)
        if run.repetition.stop:
            return run.stop(run.repetition.stop, run.repetition.failure)
        if limit := run.budget.exhausted():
            return run.stop(limit)
        return True

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history so far. A stored conversation has none until it is run or loaded."""
        return self._history.messages

    @property
    def usage(self) -> Usage:
        """Summed over all runs."""
        return self._earlier_usage + (self._current.budget.usage if self._current else Usage())

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that await approval."""
        return self._history.pending

    async def run(
        self,
        prompt: Content,
        *,
        deps: Any = None,
        limits: Limits | None = None,
        on_event: OnEvent | None = None,
    ) -> RunResult[OutputT]:
        """Add a prompt, and run until the model answers or something stops it.

        Args:
            prompt: A string, or a list of strings, `Image`s and `Document`s. It denies any call
                that still awaits approval.
            deps: What tools find in `Context.deps`.
            limits: Replaces the agent's, for this run.
            on_event: A sync or async function. Given one, the run is streamed to it.
        """
        request = Request(prompt=_prompt(prompt), deps=deps, limits=limits, emit=as_emit(on_event))
        return await self._start(request).result()

    async def resume(
        self,
        *,
        approvals: Mapping[str, bool | str] | None = None,
        deps: Any = None,
        limits: Limits | None = None,
        on_event: OnEvent | None = None,
    ) -> RunResult[OutputT]:
        """Carry on from where the last run stopped. If it completed, its answer is given again.

        `approvals` maps a pending call's id to True, or to False or a reason to deny it.
        """
        emit = as_emit(on_event)
        request = Request(approvals=approvals or {}, deps=deps, limits=limits, emit=emit)
        return await self._start(request).result()

    def stream(
        self,
        prompt: Content | None = None,
        *,
        approvals: Mapping[str, bool | str] | None = None,
        deps: Any = None,
        limits: Limits | None = None,
        on_event: OnEvent | None = None,
    ) -> EventStream[OutputT]:
        """Like `run`, or like `resume` with no prompt, but giving the run's events as they come."""
        message = None if prompt is None else _prompt(prompt)
        request = Request(prompt=message, approvals=approvals or {}, deps=deps, limits=limits)
        return EventStream(lambda emit: self._start(replace(request, emit=emit)), as_emit(on_event))

    async def wrap_up(
        self, *, deps: Any = None, limits: Limits | None = None, on_event: OnEvent | None = None
    ) -> RunResult[OutputT]:
        """After a stop, get a best-effort answer from what is known. No tool runs."""
        limits = limits or replace(self._settings.limits, steps=_WRAP_UP_STEPS)
        emit = as_emit(on_event)
        request = Request(prompt=_WRAP_UP, deps=deps, limits=limits, emit=emit, tools_allowed=False)
        return await self._start(request).result()

    async def load(self) -> None:
        """Read `messages`, `usage` and `pending` from the store, with no run and no lease."""
        if self._store is not None and self.id:
            stored = await replayed(self.id, await self._store.read(self.id) or ())
            if not self._busy:  # a run under way knows more than the store did
                self._adopt(stored)

    @property
    def _busy(self) -> bool:
        task = self._task() if self._task else None
        return task is not None and not task.done()

    @property
    def _run(self) -> Run:
        """The current run. Between runs it is an idle one, so a subclass can be tested alone."""
        if self._current is None:
            self._current = Run(self._settings, Request(), self._history, self._state)
        return self._current

    def _start(self, request: Request) -> RunTask[RunResult[OutputT]]:
        if not isinstance(request.limits, Limits | None):
            raise TypeError(
                f"limits is {request.limits!r}. Pass a Limits, such as Limits(steps=9)."
            )
        if self._busy:
            raise self._annotated(
                ConversationBusy(
                    "This conversation has a run in progress. Wait for it to end, or give each "
                    "concurrent run a conversation of its own."
                )
            )
        emit = request.emit
        started = RunTask(
            lambda cancellation: self._execute(request, cancellation),
            (lambda result: emit(RunFinished(result))) if emit else None,
        )
        self._task = weakref.ref(started.task)
        return started

    async def _execute(self, request: Request, cancellation: anyio.CancelScope) -> RunResult[Any]:
        self._current = None
        try:
            if self._store is None or not self.id:
                self._current = Run(self._settings, request, self._history, self._state)
                result = await conduct(self._current, self._loop, cancellation)
            else:
                async with self._store.lease(self.id) as lease:
                    self._current = await self._stored_run(self.id, lease, request)
                    result = await conduct(self._current, self._loop, cancellation)
        except AgentLoopError as error:
            self._annotated(error)
            raise
        finally:  # a conversation that is kept must not keep a request's deps
            self._earlier_usage, self._current = self.usage, None
        return result

    async def _stored_run(self, id: str, lease: Lease, request: Request) -> Run:
        stored = await replayed(id, lease.records)
        last = stored.last_run
        if request.run_id:
            earlier = stored.runs.pop(request.run_id, None)
            if earlier and earlier.prompted and earlier is not last:
                raise CannotResume(
                    f"Another run has gone on with conversation {id!r:.80} since this one was "
                    "interrupted. Read it from the store, and run one job on it at a time."
                )
        elif last and not last.ended and request.prompt is None:
            earlier = stored.runs.pop(last.id)
        else:
            earlier = None
        self._adopt(stored)
        run = Run(self._settings, request, self._history, self._state, lease, earlier)
        if last and last.stop_reason is None and request.prompt is None:
            run.called_tools |= last.called_tools  # cancelled, it may have had a stop to report
        return run

    def _adopt(self, stored: Replayed) -> None:
        self._history, self._earlier_usage, self._current = stored.history, stored.usage, None

    def _annotated(self, error: AgentLoopError) -> AgentLoopError:
        error.messages = self.messages
        if self._current:
            error.usage, error.attempts = self._current.budget.usage, self._current.attempts
        return error


def _prompt(content: Content) -> UserMessage:
    message = content if isinstance(content, UserMessage) else UserMessage(content)
    if is_empty(message.content):
        raise ValueError("The prompt is empty. Pass some text, or call resume() to carry on.")
    return message
