"""The model's half of a step: build the request, ask, and record or judge the reply."""

from collections.abc import Mapping
from dataclasses import replace

from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from agentloop import _log
from agentloop._loop.approvals import hold_for_approval
from agentloop._loop.run import Run
from agentloop._retry.strategy import Behavior, appended, consult
from agentloop._tools import outcomes
from agentloop._tools.tool import Tool
from agentloop._types.callbacks import resolved
from agentloop._types.calls import CallArgs, Reply, attempt_of
from agentloop._types.events import Discarded, StepStarted, ToolFinished
from agentloop._types.exceptions import ModelError, ModelErrorKind
from agentloop._types.messages import (
    AssistantMessage,
    FinishReason,
    ToolCall,
    UserMessage,
    without_blanks,
)
from agentloop._types.stops import CUT_SHORT, StopReason
from agentloop._types.usage import Usage

_TOO_LONG = (
    "To keep long histories in the window, add prepare=trim_history(tokens) or "
    "prepare=summarize_history(tokens) to the Agent, or lower the budget of the one it has."
)


async def ask_model(run: Run) -> Reply:
    """One reply. It is in the history on return, or else it was rejected and is `internal`."""
    await checkpoint_if_cancelled()
    if run.repetition.warning:
        await run.ledger.append(UserMessage(run.repetition.warning, internal=True))
        run.repetition = run.repetition._replace(warning=None)
    if run.emit:
        await run.emit(StepStarted(run.budget.steps))
    run.streaming = True
    try:
        reply = await _generate(run)
    except ModelError as error:
        if error.kind is not ModelErrorKind.INVALID_TOOL_CALL:
            raise
        return await _report_rejected_call(run, error)
    run.budget.spend(reply.usage)

    message = reply.message
    if reply.finish_reason in CUT_SHORT:
        message = replace(message, cut_short=reply.finish_reason)
        if reply.finish_reason is FinishReason.REFUSAL and message.tool_calls:
            message = replace(message, tool_calls=(), state=None)
    if not message.tool_calls:
        return await _judge(run, replace(reply, message=message))
    message = run.history.with_unique_ids(message)
    run.decided = _barred_calls(run, message)
    message = await hold_for_approval(run, message)
    await _keep(run, message)
    return reply if message is reply.message else replace(reply, message=message)


def _barred_calls(run: Run, message: AssistantMessage) -> dict[str, ToolFinished]:
    """The outcomes of a reply's calls, if none of them may run."""
    if message.cut_short:
        problem = "your reply was cut off at the token limit. Make fewer or shorter calls"
        return {call.id: outcomes.invalid_arguments(call, problem) for call in message.tool_calls}
    if not run.request.tools_allowed:
        why = "no more tools may be called. Answer with what you know"
        return {call.id: outcomes.skipped(call, why) for call in message.tool_calls}
    return {}


def next_call_args(run: Run) -> CallArgs:
    """Bring the run's `CallArgs` up to date with its history and its context."""
    news = without_blanks(run.history.closed[run.seen :])
    run.seen = len(run.history.closed)
    messages = (*run.call_args.messages, *news)
    run.call_args = run.call_args.replace(messages=messages, context=run.context())
    return run.call_args


async def _generate(run: Run, refused: tuple[CallArgs, ModelError] | None = None) -> Reply:
    """After a context overflow, `prepare` gets one chance to make the request smaller."""
    request = await _prepare(run, next_call_args(run))
    if refused and request.messages == refused[0].messages:
        raise refused[1]
    try:
        return await run.settings.client._generate(request, run.settings.fallback, run.emit)
    except ModelError as error:
        run.budget.spend(error.usage)  # what failed may still have been billed
        if error.kind is not ModelErrorKind.CONTEXT_OVERFLOW:
            raise
        error.args = (f"{error} {_TOO_LONG}",)
        if refused or not run.settings.prepare:
            raise
        refused = request, error
    _log.info("context_overflow", action="preparing the request again")
    run.scope.overflows += 1
    return await _generate(run, refused)


async def _prepare(run: Run, call_args: CallArgs) -> CallArgs:
    for prepare in run.settings.prepare:
        context, call_args = call_args.context, await resolved(prepare(call_args))
        if not isinstance(call_args, CallArgs):
            raise TypeError(
                f"The prepare function {prepare!r} returned {type(call_args).__name__}. "
                "Return call_args, or call_args.replace(...)."
            )
        if call_args.context._scope is None:
            call_args = call_args.replace(context=context)
    if not run.request.tools_allowed and call_args.tools:
        call_args = call_args.replace(tool_choice="none")
    run.tools = _declared(run, call_args)
    return call_args


async def recall_tools(run: Run) -> None:
    """Prepare the open step's request again: `prepare` may have supplied the tools it calls."""
    messages = without_blanks(run.history.closed[:-1])
    await _prepare(run, run.call_args.replace(messages=messages, context=run.context()))
    run.tools = {**run.settings.tools, **run.tools}


def _declared(run: Run, call_args: CallArgs) -> Mapping[str, Tool]:
    """Only a tool that the request declares can run, so `prepare` can withhold one."""
    own = run.settings.tools
    if call_args.tools is run.settings.call_args.tools:
        return own
    found = (spec if isinstance(spec, Tool) else own.get(spec.name) for spec in call_args.tools)
    return {tool.name: tool for tool in found if tool}


async def _judge(run: Run, reply: Reply) -> Reply:
    strategy, earlier = run.settings.strategy, run.attempts
    run.attempts = (*earlier, attempt_of(reply))
    if reply.finish_reason is not FinishReason.REFUSAL:
        run.output = reply.message.text
        if strategy:
            judged = run.call_args.replace(context=run.context())
            behavior, returned, run.output = await consult(strategy, judged)
            if behavior is Behavior.RETRY:
                await _retry_with(run, returned)
                _log.info("answer_rejected", attempt=len(earlier), model=reply.model)
                return replace(reply, message=replace(reply.message, internal=True))
        run.attempts = (*earlier, attempt_of(reply, accepted=True))
    await _keep(run, reply.message)
    run.ending = CUT_SHORT.get(reply.finish_reason, StopReason.COMPLETED)
    return reply


async def _keep(run: Run, message: AssistantMessage) -> None:
    await run.ledger.append(message)
    run.text, run.streaming = message.text, False


async def _retry_with(run: Run, call_args: CallArgs) -> None:
    await run.ledger.append(*appended(run.call_args.messages, call_args.messages))
    run.seen = len(run.history.closed)
    run.call_args = call_args.replace(messages=without_blanks(call_args.messages))
    run.streaming = False
    if run.emit:
        await run.emit(Discarded())
    await checkpoint()  # a model and a strategy that never wait must not starve the event loop


async def _report_rejected_call(run: Run, error: ModelError) -> Reply:
    """The provider refused the model's tool call. That is the model's mistake to mend."""
    if not error.usage.model_calls:
        run.budget.spend(Usage(model_calls=1, cost=0))
    run.streaming = False
    mistake = outcomes.invalid_arguments(ToolCall(name="a tool"), str(error))
    run.repetition = run.repeats.observe([mistake], {})
    text = f"Your tool call was rejected. {mistake.result.content}"
    await run.ledger.append(UserMessage(text, internal=True))
    _log.info("tool_call_rejected_by_provider", error=mistake.result.content)
    return Reply(
        message=AssistantMessage(internal=True), usage=error.usage, model=error.model or ""
    )
