"""Where two features meet: handoffs, final and external tools, stores, followers and stops."""

import asyncio
import gc
import uuid
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import date

import pytest
from pydantic import BaseModel, Field

from agentloop import (
    Agent,
    AssistantMessage,
    Behavior,
    CannotResume,
    Context,
    FinishReason,
    Limits,
    RunStopped,
    ToolProgress,
    UnfixableError,
    UserMessage,
    tool,
)
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, forever, playing, results


@dataclass(frozen=True)
class DictStore:
    """A custom store for one conversation. Being frozen, it has a `__hash__`, which raises."""

    records: list = field(default_factory=list)
    while_confirming: list = field(default_factory=list)

    async def read(self, id):
        return list(self.records)

    @asynccontextmanager
    async def lease(self, id):
        yield self

    async def append(self, records):
        self.records.extend(records)

    async def confirm(self):
        for action in self.while_confirming:
            await action()


class Ticket(BaseModel):
    number: int


@tool(final=True)
async def open_ticket() -> Ticket:
    return Ticket(number=7)


async def followed(conversation):
    async with conversation.follow() as events:
        async for _ in events:
            pass
    return events.result


async def test_a_custom_store_need_not_be_hashable():
    conversation = Agent(ScriptedModel(["Hello."])).conversation(id="a", store=DictStore())
    assert (await conversation.run("Hi")).output == "Hello."


async def test_no_tool_starts_if_the_time_ran_out_while_the_lease_was_checked(clock):
    paid = []

    @tool(idempotent=False)
    async def pay():
        paid.append(1)

    store = DictStore(while_confirming=[lambda: asyncio.sleep(20)])
    agent = Agent(ScriptedModel([call("pay")]), tools=[pay], limits=Limits(seconds=5))
    result = await agent.conversation(id="a", store=store).run("Pay")
    assert (result.stop_reason, error_types(result), paid) == ("time_limit", ["Skipped"], [])


async def test_identical_calls_run_once_even_if_validation_gives_each_a_new_id():
    class Order(BaseModel):
        item: str
        id: uuid.UUID = Field(default_factory=uuid.uuid4)

    @tool(idempotent=False)
    async def place(order: Order):
        return "Placed."

    calls = [call("place", order={"item": "lamp"}) for _ in range(2)]
    result = await Agent(ScriptedModel([calls, "Done."]), tools=[place]).run("Go")
    assert error_types(result) == [None, "Skipped"]


async def test_a_final_call_beside_a_handoff_is_the_answer_for_everyone():
    billing = Agent(ScriptedModel([]), name="billing")
    model = ScriptedModel([[call("open_ticket"), call("transfer_to_billing")]])
    triage = Agent(model, name="triage", tools=[open_ticket], handoffs=[billing])
    conversation = triage.conversation(id="a", store=DictStore())

    assert (await conversation.run("Help")).output == Ticket(number=7)
    assert (await followed(conversation)).output == Ticket(number=7)
    assert (await conversation.resume()).output == Ticket(number=7)


async def test_a_result_is_not_made_final_by_the_next_agents_tool_of_the_same_name():
    billing = Agent(ScriptedModel(["Refunded."]), name="billing", tools=[open_ticket])
    model = ScriptedModel([[call("open_ticket"), call("transfer_to_billing")]])
    triage = Agent(model, name="triage", tools=[open_ticket.function], handoffs=[billing])
    conversation = triage.conversation()

    assert (await conversation.run("Help", limits=Limits(steps=1))).stop_reason == "step_limit"
    assert (await conversation.resume()).output == "Refunded."


async def test_a_prompt_is_checked_by_the_agent_that_an_open_step_hands_over_to():
    def refuse(content, context):
        raise PermissionError

    refund = tool(lambda: "Refunded.", name="refund", needs_approval=True)
    billing = Agent(ScriptedModel(["Seen."]), name="billing", check_prompt=refuse)
    model = ScriptedModel([[call("refund"), call("transfer_to_billing")]])
    conversation = Agent(model, name="triage", tools=[refund], handoffs=[billing]).conversation()
    await conversation.run("Help")

    with pytest.raises(PermissionError):
        await conversation.run("My card is 4242")
    assert conversation.pending


@pytest.mark.parametrize(
    ("hint", "value"),
    [(object, 4711), (int | str, "12"), (int | str, 12), (str | None, None), (str, "")],
)
async def test_a_final_value_is_the_same_however_it_is_read_again(hint, value):
    async def finish():
        return value

    if hint is not object:
        finish.__annotations__["return"] = hint
    agent = Agent(ScriptedModel([call("finish")]), tools=[tool(finish, final=True)])
    conversation = agent.conversation(id="a", store=DictStore())

    outputs = [(await conversation.run("Go")).output, (await followed(conversation)).output]
    outputs.append((await conversation.resume()).output)
    await conversation.start()
    outputs.append((await followed(conversation)).output)
    assert outputs == [value] * 4


async def test_storing_an_output_does_not_use_it_up():
    class Lines:
        async def decide(self, call_args, attempt, text):
            return Behavior.RETURN, call_args, (line for line in text.splitlines())

    agent = Agent(ScriptedModel(["a\nb"]), retry_strategy=Lines())
    result = await agent.conversation(id="a", store=DictStore()).run("Go")
    assert list(result.output) == ["a", "b"]


async def test_a_follower_gets_an_output_whose_keys_are_not_strings():
    totals = tool(lambda: {date(2026, 1, 2): 3}, name="totals", final=True)
    agent = Agent(ScriptedModel([call("totals")]), tools=[totals])
    conversation = agent.conversation(id="a", store=DictStore())
    await conversation.run("Go")
    assert (await followed(conversation)).output == {"2026-01-02": 3}


async def test_text_that_was_cut_off_never_stands_in_for_an_empty_answer():
    history = [UserMessage("Total?"), AssistantMessage("It is 1", cut_short=FinishReason.LENGTH)]
    result = await Agent(ScriptedModel(["", ""])).conversation(history).resume()
    assert result.stop_reason == "no_progress"


async def test_approving_a_tool_that_has_become_external_does_not_call_its_function():
    def locate():
        raise AssertionError("This only gives the schema.")

    before = Agent(ScriptedModel([call("locate")]), tools=[tool(locate, needs_approval=True)])
    held = await before.run("Where am I?")
    after = Agent(ScriptedModel(["Here."]), tools=[tool(locate, external=True)])
    with pytest.raises(CannotResume, match="still pending"):
        await after.conversation(held.messages).resume(approvals={held.pending[0].id: True})


async def test_start_raises_if_the_run_stops_before_its_prompt_is_stored(clock):
    agent = Agent(ScriptedModel([]), check_prompt=lambda content, context: forever())
    with pytest.raises(RunStopped) as stopped:
        await agent.conversation().start("Hi", limits=Limits(seconds=1))
    assert stopped.value.stop_reason == "time_limit"


async def test_progress_that_has_been_read_is_not_kept_until_the_step_ends():
    async def export(context: Context):
        for row in range(2000):
            context.progress(row)
            await asyncio.sleep(0)
        return sum(type(each) is ToolProgress for each in gc.get_objects())

    agent = Agent(ScriptedModel([call("export"), "Done."]), tools=[export])
    async with agent.stream("Go") as events:
        rows = [event.data async for event in events if isinstance(event, ToolProgress)]
    assert rows == list(range(2000))
    assert int(events.result.messages[2].results[0].content) < 500


async def test_a_listener_that_raises_a_cancellation_of_its_own_ends_the_run():
    ran = []

    async def listener(event):
        closed = asyncio.get_running_loop().create_future()
        closed.cancel()
        await closed

    agent = Agent(
        ScriptedModel([call("pay"), "Done."]), tools=[tool(lambda: ran.append(1), name="pay")]
    )
    with pytest.raises(asyncio.CancelledError):
        await agent.run("Go", on_event=listener)
    assert not ran


async def test_nobody_is_asked_again_for_the_result_of_a_withdrawn_tool():
    locate = tool(lambda: None, name="locate", external=True, optional=True)
    model = ScriptedModel([call("locate"), call("locate"), "I cannot find you."])
    conversation = Agent(model, tools=[locate]).conversation()
    [pending] = (await conversation.run("Where am I?")).pending

    result = await conversation.resume(results={pending.id: UnfixableError("Not allowed.")})
    assert result.output == "I cannot find you."
    assert [each.withdrawn for each in results(result)] == [True, True]


async def test_a_sub_agent_does_not_repeat_a_payment_that_its_prepare_added():
    pay = tool(playing("Paid."), idempotent=False)
    child = Agent(
        ScriptedModel([call("work"), call("work")]),
        prepare=lambda call_args: call_args.replace(tools=[pay]),
        limits=Limits(steps=1),
    ).as_tool(name="child", idempotent=False)
    model = ScriptedModel([call("child", task="Pay"), call("child", task="Pay"), "Done."])
    result = await Agent(model, tools=[child]).run("Go")
    assert (result.stop_reason, len(pay.function.times)) == ("unfixable_error", 1)
