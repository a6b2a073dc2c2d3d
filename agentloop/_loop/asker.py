"""`Asker`: the model's half of a step. It builds the request, asks, and reads the reply."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from agentloop import _log
from agentloop._eventlog import EventLog
from agentloop._loop.history import History
from agentloop._loop.non_answers import (
    CALL_REJECTED,
    EMPTY_REPLY,
    is_missing_answer,
    last_text,
    missed_call,
)
from agentloop._loop.pending import hold_calls
from agentloop._loop.plan import Step
from agentloop._loop.settings import Settings
from agentloop._retry.answers import Accepted, ask, judge
from agentloop._tools import outcomes
from agentloop._tools.executor import ToolExecutor
from agentloop._tools.repair import repair_calls
from agentloop._tools.tool import Tool
from agentloop._types.calls import CallArgs, Reply, attempt_of, name_of
from agentloop._types.context import Attempt, Context
from agentloop._types.events import Discarded, ToolFinished
from agentloop._types.exceptions import ModelError, ModelErrorKind
from agentloop._types.messages import (
    AssistantMessage,
    FinishReason,
    Message,
    ToolCall,
    UserMessage,
    without_blanks,
)
from agentloop._types.scope import scope_of
from agentloop._types.stops import CUT_SHORT
from agentloop._types.usage import Usage

_TOO_LONG = (
    "To keep long histories in the window, add prepare=trim_history(tokens) or "
    "prepare=summarize_history(tokens) to the Agent, or lower the budget of the one it has."
)


class Calls(NamedTuple):
    reply: Reply
    step: Step


class Answer(NamedTuple):
    reply: Reply
    text: str
    output: Any


class Retry(NamedTuple):
    """The reply cannot be used, and does not join the history."""

    reply: Reply
    notes: Sequence[Message]
    """What joins it instead, for the next attempt."""
    mistake: ToolFinished | None = None
    """The failed call that it counts as."""
    hopeless: bool = False


class Asker:
    def __init__(
        self,
        settings: Settings,
        events: EventLog,
        spend: Callable[[Usage], None],
        *,
        tools_allowed: bool,
        attempts: tuple[Attempt, ...] = (),
    ) -> None:
        """`attempts` are those of the agents that had the run before this one."""
        self.settings, self._events, self._spend = settings, events, spend
        self._tools_allowed = tools_allowed
        self._call_args = settings.call_args
        """The next request, before `prepare`. It holds the history up to `_seen`."""
        self._seen = self._overflows = 0
        self.tools = settings.tools
        """The tools that the latest request declared."""
        self.attempts = attempts
        self.recent_attempts: tuple[Attempt, ...] = ()
        """Those since the last accepted answer. A run answers again after a sent message."""

    async def make_instructions(self, context: Context) -> None:
        text = await self.settings.instructions_for(context)
        self._call_args = self._call_args.replace(instructions=text, context=context)

    async def recall_tools(self, messages: Sequence[Message]) -> None:
        """Prepare an earlier step's request again, to learn which tools it may use now."""
        await self._prepare(self._call_args.replace(messages=without_blanks(messages)))

    async def ask(
        self, history: History, context: Callable[[], Context], executor: Callable[[], ToolExecutor]
    ) -> Calls | Answer | Retry:
        try:
            reply = await self._generate(history.closed, context)
        except ModelError as error:
            if error.kind is not ModelErrorKind.INVALID_TOOL_CALL:
                raise
            if not error.usage.model_calls:
                self._spend(Usage(model_calls=1, cost=0))
            reply = Reply(message=AssistantMessage(), usage=error.usage, model=error.model or "")
            return _failed_call(reply, str(error))
        message = reply.message
        if reply.finish_reason in CUT_SHORT:
            message = replace(message, cut_short=reply.finish_reason)
            if reply.finish_reason is FinishReason.REFUSAL and message.tool_calls:
                message = replace(message, tool_calls=(), state=None)
        if not message.tool_calls:
            return await self._read_answer(
                replace(reply, message=message), history.closed, context()
            )
        may_run = self.tools if self._tools_allowed and not message.cut_short else {}
        message = repair_calls(history.with_unique_ids(message), may_run)
        message, settled = await hold_calls(message, may_run, context, executor)
        reply = reply if message is reply.message else replace(reply, message=message)
        return Calls(reply, self.step(message, settled))

    async def answer_again(self, history: Sequence[Message], context: Context) -> Answer | None:
        """The answer that ends the history, if it still stands. It is no attempt of this run's."""
        message = cast(AssistantMessage, history[-1])
        if message.internal or message.cut_short:
            return None
        was_empty = not message.text.strip() and list(history[-2:-1]) == [EMPTY_REPLY]
        text = last_text(history) if was_empty else message.text
        reply = Reply(message=AssistantMessage(text), model=name_of(self._call_args.model))
        context = replace(context, attempts=(attempt_of(reply),))
        call_args = self._call_args.replace(messages=without_blanks(history[:-1]), context=context)
        verdict = await judge(self.settings.strategy, call_args, EventLog())
        return Answer(reply, text, verdict.output) if isinstance(verdict, Accepted) else None

    def step(self, message: AssistantMessage, settled: Mapping[str, ToolFinished]) -> Step:
        return Step(
            reply=message,
            declared=self.tools,
            known=self.known_tools,
            parallel=self.settings.parallel_tools,
            tools_allowed=self._tools_allowed,
            settled=settled,
        )

    @property
    def known_tools(self) -> Mapping[str, Tool]:
        own = self.settings.tools
        return own if self.tools is own else {**own, **self.tools}

    async def _generate(self, history: Sequence[Message], context: Callable[[], Context]) -> Reply:
        """After a context overflow, `prepare` gets one chance to make the request smaller."""
        settings, refused = self.settings, None
        while True:
            request = await self._prepare(self._catch_up(history, context()))
            if refused and request.messages == refused[0].messages:
                raise refused[1]
            try:
                return await ask(
                    settings.models, request, settings.fallback, self._events, self._spend
                )
            except ModelError as error:
                if error.kind is not ModelErrorKind.CONTEXT_OVERFLOW:
                    raise
                error.args = (f"{error} {_TOO_LONG}",)
                if refused or not settings.prepare:
                    raise
                refused = request, error
            _log.info("context_overflow", action="preparing the request again")
            self._overflows += 1

    async def _read_answer(
        self, reply: Reply, history: Sequence[Message], context: Context
    ) -> Answer | Retry:
        message, text = reply.message, reply.message.text
        if not message.cut_short and (problem := missed_call(reply, self._call_args, self.tools)):
            self._events.append(Discarded())
            return _failed_call(reply, problem)
        if self.settings.strategy is None and is_missing_answer(reply, history):
            asked_again = history[-1] == EMPTY_REPLY
            if not (asked_again and (text := last_text(history))):
                _log.info("empty_reply", model=reply.model)
                self._events.append(Discarded())
                return Retry(reply, () if asked_again else (EMPTY_REPLY,), hopeless=asked_again)
        earlier, attempt = self.attempts, replace(attempt_of(reply), text=text)
        self.attempts, self.recent_attempts = (*earlier, attempt), (*self.recent_attempts, attempt)
        if reply.finish_reason is FinishReason.REFUSAL:
            return Answer(reply, text, None)
        call_args = self._call_args.replace(context=replace(context, attempts=self.recent_attempts))
        verdict = await judge(self.settings.strategy, call_args, self._events)
        if isinstance(verdict, Accepted):
            self.attempts, self.recent_attempts = (*earlier, replace(attempt, accepted=True)), ()
            return Answer(reply, text, verdict.output)
        self._call_args, self._seen = verdict.call_args, self._seen + len(verdict.added)
        return Retry(reply, verdict.added)

    def _catch_up(self, history: Sequence[Message], context: Context) -> CallArgs:
        if self._overflows and (scope := scope_of(context)):
            context = replace(context, _scope=replace(scope, overflows=self._overflows))
        new, self._seen = history[self._seen :], len(history)
        messages = (*self._call_args.messages, *without_blanks(new))
        self._call_args = self._call_args.replace(messages=messages, context=context)
        return self._call_args

    async def _prepare(self, call_args: CallArgs) -> CallArgs:
        request, self.tools = await self.settings.prepared(call_args)
        if not self._tools_allowed and request.tools:
            return request.replace(tool_choice="none")
        return request


def _failed_call(reply: Reply, problem: str) -> Retry:
    """The model tried to call a tool, but no usable call arrived. It can fix that."""
    mistake = outcomes.invalid_arguments(ToolCall(name="a tool"), problem)
    _log.info("tool_call_rejected", error=mistake.result.content)
    note = UserMessage(f"{CALL_REJECTED} {mistake.result.content}", internal=True)
    return Retry(reply, (note,), mistake=mistake)
