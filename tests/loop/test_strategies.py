import pytest

from agentloop import (
    Agent,
    AssistantMessage,
    Behavior,
    InvalidHistory,
    Ladder,
    Limits,
    ModelError,
    RaiseTemperature,
    Reply,
    RetriesExhausted,
    RetryStrategy,
    SelfCorrect,
    SwitchModel,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    UserMessage,
)
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel


async def look():
    return "seen"


LOOK = ToolCall(name="look")


async def test_attempts_count_over_the_run_and_changes_hold_for_the_rest_of_it():
    big = ScriptedModel([LOOK, "still no", "7"], name="big")
    small = ScriptedModel([LOOK, "no", "8"], name="small")
    ladder = Ladder(int, SwitchModel(big), RaiseTemperature(1))
    conversation = Agent(small, tools=[look], retry_strategy=ladder).conversation()
    result = await conversation.run("Count")

    assert result.output == 7
    assert [(a.model, a.accepted) for a in result.attempts] == [
        ("small", False),
        ("big", False),
        ("big", True),
    ]
    assert [call.temperature for call in big.calls] == [None, None, 1]
    assert len(result.messages) == 6  # a rejected reply that no remedy appended stays out
    assert (await conversation.run("Again")).output == 8


async def test_what_a_strategy_appends_joins_the_history_as_internal():
    def nag(call_args, output, error):
        added = [AssistantMessage(output), UserMessage("Digits only")]
        return call_args.replace(messages=[*call_args.messages, *added])

    result = await Agent(ScriptedModel(["one", "1"]), retry_strategy=Ladder(int, nag)).run("Count")
    assert [m.internal for m in result.messages] == [False, True, True, False]
    assert result.messages[1].text == "one"


async def test_any_other_change_to_the_messages_stays_in_this_runs_requests():
    def reword(call_args, output, error):
        return call_args.replace(messages=[UserMessage("Reworded")])

    model = ScriptedModel(["one", LOOK, "1", "2"])
    conversation = Agent(model, tools=[look], retry_strategy=Ladder(int, reword)).conversation()
    await conversation.run("Count")
    await conversation.run("Again")
    assert [c.messages[0].content for c in model.calls] == ["Count", *["Reworded"] * 2, "Count"]
    assert len(model.calls[2].messages) == 3
    assert UserMessage("Reworded") not in conversation.messages


async def test_the_strategy_gets_the_call_args_from_before_prepare():
    def stamp(call_args):
        return call_args.replace(instructions=f"{call_args.instructions}!")

    model = ScriptedModel(["x", "1"])
    await Agent(model, instructions="Hi", prepare=stamp, output_type=int).run("Count")
    assert [call.instructions for call in model.calls] == ["Hi!", "Hi!"]


async def test_a_refusal_bypasses_the_strategy_and_can_be_resumed():
    refusal = Reply(message=AssistantMessage("No."), finish_reason="refusal")
    conversation = Agent(ScriptedModel([refusal, "1"]), output_type=int).conversation()
    result = await conversation.run("Count")
    assert (result.stop_reason, result.text) == ("refused", "No.")
    assert (await conversation.resume()).output == 1


async def test_a_truncated_reply_that_is_returned_stops_the_run():
    cut = Reply(message=AssistantMessage("Once upon"), finish_reason="length")
    result = await Agent(ScriptedModel([cut])).run("Tell")
    assert (result.stop_reason, result.text) == ("truncated", "Once upon")


async def test_an_empty_answer_completes_and_is_never_sent_back():
    model = ScriptedModel(["", "Hello"])
    conversation = Agent(model).conversation()
    assert (await conversation.run("Hi")).output == ""
    await conversation.run("Hi?")
    assert model.calls[1].messages == (UserMessage("Hi"), UserMessage("Hi?"))


async def test_rejected_replies_are_steps():
    class Never(RetryStrategy):
        async def decide(self, call_args, attempt_number, model_output):
            return Behavior.RETRY, call_args, None

    model = ScriptedModel(lambda call_args: "x")
    result = await Agent(model, retry_strategy=Never(), limits=Limits(steps=4)).run("Go")
    assert (result.stop_reason, len(model.calls), result.text) == ("step_limit", 4, "")


async def test_giving_up_raises_with_the_runs_record_and_tools_do_not_run_again():
    runs = []

    async def pay():
        runs.append(1)

    model = ScriptedModel([ToolCall(name="pay"), "x", "y", "3"])
    agent = Agent(model, tools=[pay], retry_strategy=Ladder(int, SelfCorrect()))
    conversation = agent.conversation()
    with pytest.raises(RetriesExhausted) as raised:
        await conversation.run("Go")
    assert raised.value.messages == conversation.messages
    assert (raised.value.usage.model_calls, len(raised.value.attempts)) == (3, 2)
    assert (await conversation.resume()).output == 3
    assert runs == [1]


async def test_a_call_that_the_provider_rejects_is_shown_to_the_model():
    rejected = ModelError("missing property 'name'", kind="invalid_tool_call", status_code=400)
    model = ScriptedModel([rejected, LOOK, "done"])
    result = await Agent(model, tools=[look]).run("Go")
    assert (result.output, result.usage.model_calls, result.usage.cost) == ("done", 3, None)
    assert "missing property 'name'" in model.calls[1].messages[-1].content


async def test_calls_that_the_provider_keeps_rejecting_end_the_run():
    model = ScriptedModel(lambda call_args: ModelError("bad call", kind="invalid_tool_call"))
    result = await Agent(model, tools=[look]).run("Go")
    assert (result.stop_reason, len(model.calls)) == ("repeated_failure", 3)


async def test_messages_that_would_damage_the_history_are_refused_before_they_are_stored():
    def call_again(call_args, output, error):  # valid by itself, but the call's id is taken
        used = ToolResultMessage([ToolResult(tool_call_id=LOOK.id, tool="look", content="")])
        again = [AssistantMessage(tool_calls=[LOOK]), used]
        return call_args.replace(messages=[call_args.messages[-1], *again])

    agent = Agent(
        ScriptedModel([LOOK, "1", "x"]), tools=[look], retry_strategy=Ladder(int, call_again)
    )
    async with SQLiteStore(":memory:") as store:
        conversation = agent.conversation(id="c", store=store)
        await conversation.run("Count")
        with pytest.raises(InvalidHistory, match="already used"):
            await conversation.run("Again")
        assert (await store.load("c"))[-1] == UserMessage("Again")
