"""A step that is resumed follows the same rules as a live one."""

import asyncio

import pytest

from agentloop import (
    Agent,
    AssistantMessage,
    CannotResume,
    CircuitBreaker,
    ErrorRegistry,
    Limits,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    TransientError,
    UnfixableError,
    UserMessage,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, forever, playing, results


def crashed_in(*calls):
    return [UserMessage("Go"), AssistantMessage(tool_calls=calls)]


def for_staff(args):
    return args if args.context.deps == "staff" else args.replace(tools=[])


@pytest.mark.parametrize("order", [1, -1])
async def test_an_idempotent_call_is_finished_even_though_another_stops_the_run(order):
    charge = playing("charged")
    tools = [tool(charge, idempotent=True), tool(forever, idempotent=False)]
    history = crashed_in(*[call("work"), call("forever")][::order])
    result = await Agent(ScriptedModel([]), tools=tools).conversation(history).resume()
    assert (result.stop_reason, error_types(result)[::order]) == (
        "unfixable_error",
        [None, "Interrupted"],
    )


async def test_a_recovered_call_behind_a_failed_one_is_unknown_and_does_not_run():
    work = playing("ok")
    tools = [tool(forever), tool(work, idempotent=True)]
    agent = Agent(ScriptedModel(["Done."]), tools=tools, parallel_tools=False)
    result = await agent.conversation(crashed_in(call("forever"), call("work"))).resume()
    assert (error_types(result), work.times) == (["Interrupted"] * 2, [])


async def test_a_recovered_call_with_no_time_left_is_unknown():
    agent = Agent(ScriptedModel([]), tools=[tool(playing("ok"), idempotent=True)])
    result = await agent.conversation(crashed_in(call("work"))).resume(limits=Limits(seconds=0))
    assert error_types(result) == ["Interrupted"]


async def test_a_recovered_call_whose_arguments_no_longer_pass_is_unknown():
    agent = Agent(ScriptedModel(["Done."]), tools=[tool(playing("ok"), idempotent=True)])
    result = await agent.conversation(crashed_in(call("work", removed=1))).resume()
    assert error_types(result) == ["Interrupted"]


async def test_a_retry_that_the_breaker_refuses_does_not_deny_the_first_try():
    work = tool(playing(TransientError("reset")), idempotent=True)
    settings = {"errors": ErrorRegistry(backoff=0), "breaker": CircuitBreaker(failures=1)}
    result = await Agent(ScriptedModel([call("work")]), tools=[work], **settings).run("Go")
    assert result.error.error_type == "CircuitOpen"
    assert "may have taken effect" in results(result)[0].content


@pytest.mark.parametrize(("idempotent", "stop"), [(True, "completed"), (False, "unfixable_error")])
async def test_a_withheld_tool_does_not_run_after_a_crash(idempotent, stop):
    work = playing("secret")
    tools = [tool(work, idempotent=idempotent)]
    agent = Agent(ScriptedModel(["Done."]), tools=tools, prepare=for_staff)
    result = await agent.conversation(crashed_in(call("work"))).resume(deps="guest")
    assert (result.stop_reason, error_types(result), work.times) == (stop, ["Interrupted"], [])


async def test_an_approval_that_prepare_would_not_allow_changes_nothing():
    tools = [tool(playing("refunded"), needs_approval=True)]
    model = ScriptedModel([[call("work", job=1), call("work", job=2)], "Done."])
    conversation = Agent(model, tools=tools, prepare=for_staff).conversation()
    first, second = (await conversation.run("Go", deps="staff")).pending
    decisions = {first.id: False, second.id: True}
    with pytest.raises(CannotResume, match="prepare does not offer the tool 'work'"):
        await conversation.resume(approvals=decisions, deps="guest")
    assert conversation.pending == (first, second)
    result = await conversation.resume(approvals=decisions, deps="staff")
    assert error_types(result) == ["Denied", None]


async def test_a_withdrawal_is_remembered_when_prepare_no_longer_supplies_the_tool():
    search = tool(playing(UnfixableError("down")), optional=True)
    held = tool(forever, needs_approval=True)
    model = ScriptedModel([[call("work"), call("forever")], "Done."])
    agent = Agent(model, tools=[held], prepare=lambda a: a.replace(tools=[*a.tools, search]))
    waiting = await agent.run("Go")
    later = agent.replace(prepare=()).conversation(load_messages(dump_messages(waiting.messages)))
    assert (await later.resume(approvals={waiting.pending[0].id: False})).output == "Done."


async def test_an_optional_tools_error_in_an_older_history_does_not_end_the_run():
    search, held = call("work"), ToolCall(name="forever", needs_approval=True)
    failed = ToolResult(
        tool_call_id=search.id, tool="work", content="down", is_error=True, severity="unfixable"
    )
    supplied = tool(playing("ok"), optional=True)
    agent = Agent(ScriptedModel(["Done."]), prepare=lambda args: args.replace(tools=[supplied]))
    conversation = agent.conversation([*crashed_in(search, held), ToolResultMessage([failed])])
    assert (await conversation.resume(approvals={held.id: False})).output == "Done."


async def test_in_memory_a_cancelled_payment_of_unknown_outcome_is_reported_once(clock):
    pay = tool(forever, idempotent=False, timeout=5)
    conversation = Agent(ScriptedModel([call("forever"), "Done."]), tools=[pay]).conversation()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(conversation.run("Pay"), 1)
    stops = [(await conversation.resume()).stop_reason for _ in range(2)]
    assert stops == ["unfixable_error", "completed"]


async def test_a_run_with_pending_calls_awaits_approval_even_if_its_time_is_up(clock):
    tools = [tool(playing("ok"), needs_approval=True), forever]
    agent = Agent(ScriptedModel([[call("work"), call("forever")]]), tools=tools)
    result = await agent.run("Go", limits=Limits(seconds=1))
    assert (result.stop_reason, len(result.pending)) == ("awaiting_approval", 1)
