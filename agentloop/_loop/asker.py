"""`Asker`: the requests that a run sends to its agent's model, and the attempts that come back."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from agentloop import _log
from agentloop._eventlog import EventLog
from agentloop._loop.settings import Settings
from agentloop._retry.answers import Accepted, Rejected, ask, judge
from agentloop._types.calls import CallArgs, Reply, attempt_of, name_of
from agentloop._types.context import Attempt, Context
from agentloop._types.exceptions import ModelError, ModelErrorKind
from agentloop._types.messages import AssistantMessage, FinishReason, Message, without_blanks
from agentloop._types.scope import scope_of
from agentloop._types.usage import Usage

_TOO_LONG = (
    "To keep long histories in the window, add prepare=trim_history(tokens) or "
    "prepare=summarize_history(tokens) to the Agent, or lower the budget of the one it has."
)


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
        self._settings, self._events, self._spend = settings, events, spend
        self._tools_allowed = tools_allowed
        self.call_args = settings.call_args
        """The next request, before `prepare`. It holds the history up to `_seen`."""
        self._seen = self._overflows = 0
        self.tools = settings.tools
        """The tools that the latest request declared."""
        self.attempts = attempts
        self.recent_attempts: tuple[Attempt, ...] = ()
        """Those since the last accepted answer. A run answers again after a sent message."""

    async def make_instructions(self, context: Context) -> None:
        text = await self._settings.instructions_for(context)
        self.call_args = self.call_args.replace(instructions=text, context=context)

    async def recall_tools(self, messages: Sequence[Message]) -> None:
        """Prepare an earlier step's request again, to learn which tools it may use now."""
        await self._prepare(self.call_args.replace(messages=without_blanks(messages)))

    async def ask(self, history: Sequence[Message], context: Callable[[], Context]) -> Reply:
        """After a context overflow, `prepare` gets one chance to make the request smaller."""
        settings, refused = self._settings, None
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

    async def judge(self, reply: Reply, context: Context) -> Accepted | Rejected:
        """The caller adds a rejection's messages to the history. A refusal is not judged."""
        earlier, attempt = self.attempts, attempt_of(reply)
        self.attempts, self.recent_attempts = (*earlier, attempt), (*self.recent_attempts, attempt)
        if reply.finish_reason is FinishReason.REFUSAL:
            return Accepted(None)
        call_args = self.call_args.replace(context=replace(context, attempts=self.recent_attempts))
        verdict = await judge(self._settings.strategy, call_args, self._events)
        if isinstance(verdict, Accepted):
            self.attempts, self.recent_attempts = (*earlier, replace(attempt, accepted=True)), ()
        else:
            self.call_args, self._seen = verdict.call_args, self._seen + len(verdict.added)
        return verdict

    async def judge_again(
        self, text: str, history: Sequence[Message], context: Context
    ) -> Accepted | Rejected:
        """Judge the answer that ends the history. It is no attempt of this run's."""
        attempt = attempt_of(
            Reply(message=AssistantMessage(text), model=name_of(self.call_args.model))
        )
        context = replace(context, attempts=(attempt,))
        call_args = self.call_args.replace(messages=without_blanks(history[:-1]), context=context)
        return await judge(self._settings.strategy, call_args, EventLog())

    def _catch_up(self, history: Sequence[Message], context: Context) -> CallArgs:
        if self._overflows and (scope := scope_of(context)):
            context = replace(context, _scope=replace(scope, overflows=self._overflows))
        new, self._seen = history[self._seen :], len(history)
        messages = (*self.call_args.messages, *without_blanks(new))
        self.call_args = self.call_args.replace(messages=messages, context=context)
        return self.call_args

    async def _prepare(self, call_args: CallArgs) -> CallArgs:
        request, self.tools = await self._settings.prepared(call_args)
        if not self._tools_allowed and request.tools:
            return request.replace(tool_choice="none")
        return request
