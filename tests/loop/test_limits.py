import itertools

import pytest

from agentloop import (
    Agent,
    AssistantMessage,
    Context,
    Ladder,
    Limits,
    ModelError,
    Reply,
    SelfCorrect,
    Usage,
    get_response,
    tool,
)
from agentloop.testing import ScriptedModel
from tests.loop.scripts import assert_can_go_on, call, error_types, forever, playing, results


def busy():
    """A model that makes a new call at every step, for 100 tokens and a dollar."""
    jobs, usage = itertools.count(), Usage(input_tokens=90, output_tokens=10)

    def reply(args):
        calls = [call("work", job=next(jobs))]
        return Reply(message=AssistantMessage(tool_calls=calls), usage=usage)

    return ScriptedModel(reply, cost=1)


@pytest.mark.parametrize(
    ("limits", "reason", "steps"),
    [
        (None, "step_limit", 50),
        (Limits(steps=0), "step_limit", 0),
        (Limits(steps=3), "step_limit", 3),
        (Limits(tokens=250), "token_limit", 3),
        (Limits(cost=2), "cost_limit", 2),
    ],
)
async def test_a_limit_lets_the_last_steps_tools_run_and_starts_afresh(limits, reason, steps):
    conversation = Agent(busy(), tools=[playing("ok")], limits=limits).conversation()
    for runs, result in enumerate([await conversation.run("Go"), await conversation.resume()], 1):
        assert (result.stop_reason, result.usage.model_calls) == (reason, steps)
        assert error_types(result) == [None] * steps * runs


async def test_an_answer_on_the_last_step_completes():
    limits = Limits(steps=1, tokens=1)
    assert (await Agent(ScriptedModel(["Done."])).run("Go", limits=limits)).output == "Done."


async def test_a_rejected_answer_is_a_step():
    agent = Agent(ScriptedModel(["a", "b"]), output_type=int, limits=Limits(steps=2))
    assert (await agent.run("Go")).stop_reason == "step_limit"


async def test_a_cost_limit_on_an_unpriced_model_raises_before_any_call():
    model = ScriptedModel(["Done."])
    with pytest.raises((ValueError, ModelError), match="price"):
        await Agent(model, limits=Limits(cost=1)).run("Go")
    assert not model.calls


async def test_time_runs_out_in_a_model_call(clock):
    conversation = Agent(ScriptedModel(["Late."], delay=60)).conversation()
    result = await conversation.run("Go", limits=Limits(seconds=5))
    assert (result.stop_reason, clock()) == ("time_limit", 5)
    await assert_can_go_on(conversation)


async def test_time_runs_out_in_a_tool_and_finished_results_are_kept(clock):
    model = ScriptedModel([[call("forever"), call("work")]])
    conversation = Agent(model, tools=[forever, playing("ok")]).conversation()
    result = await conversation.run("Go", limits=Limits(seconds=5))
    assert (result.stop_reason, error_types(result)) == ("time_limit", ["Interrupted", None])
    assert "unknown" in results(result)[0].content
    await assert_can_go_on(conversation)


async def test_a_payment_of_unknown_outcome_outranks_the_time_limit(clock):
    pay = tool(forever, name="pay", idempotent=False, timeout=20)
    result = await Agent(ScriptedModel([call("pay")]), tools=[pay]).run(
        "Go", limits=Limits(seconds=5)
    )
    assert (result.stop_reason, clock()) == ("unfixable_error", 20)


@pytest.mark.parametrize("place", ["tool", "prepare"])
async def test_get_response_inside_a_run_stops_at_the_runs_limit(place):
    inner = ScriptedModel(lambda args: "no", cost=1)

    async def extract(context: Context):
        ladder = Ladder(int, *[SelfCorrect()] * 9)
        await get_response("How many?", model=inner, context=context, retry_strategy=ladder)

    prepare = [lambda args: extract(args.context)] if place == "prepare" else []
    agent = Agent(ScriptedModel([call("extract")], cost=1), tools=[extract], prepare=prepare)
    result = await agent.run("Go", limits=Limits(cost=3))
    assert (result.stop_reason, result.usage.cost) == ("cost_limit", 3)


async def test_text_that_no_strategy_accepted_is_never_the_output(clock):
    agent = Agent(ScriptedModel(["Unchecked."]), retry_strategy=Ladder(lambda text: forever()))
    result = await agent.run("Go", limits=Limits(seconds=1))
    assert (result.stop_reason, result.to_dict()["output"], result.text) == ("time_limit", None, "")
