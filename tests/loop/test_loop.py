import asyncio

import pytest

from agentloop import (
    Agent,
    AssistantMessage,
    CannotResume,
    Context,
    Conversation,
    ConversationBusy,
    ErrorRegistry,
    InvalidHistory,
    Limits,
    ModelError,
    Reply,
    RunStopped,
    Severity,
    ToolCall,
    ToolResult,
    ToolResultMessage,
    UnfixableError,
    UserMessage,
)
from agentloop.testing import ScriptedModel
from tests.loop.scripts import assert_can_go_on, call, error_types, playing, results
from tests.providers.server import Server, as_json
from tests.providers.wire import completion


class ControllerOffline(Exception):
    pass


async def test_over_http_a_minor_error_is_mended_and_a_critical_one_stops_the_run():
    def move_mouse(x: int):
        raise ValueError("off-screen") if x > 1920 else ControllerOffline("no route")

    def moving(x):
        function = {"name": "move_mouse", "arguments": f'{{"x": {x}}}'}
        return as_json(completion("tool_calls", tool_calls=[{"id": "c", "function": function}]))

    async with Server() as server, server.client() as client:
        server.replies = [moving(2500), moving(80)]
        settings = {"tools": [move_mouse], "unfixable_errors": [ControllerOffline]}
        result = await Agent("acme:m", client=client, **settings).run("Open the menu")

    assert (result.stop_reason, len(server.requests)) == ("unfixable_error", 2)
    assert "off-screen" in server.requests[1].body["messages"][-1]["content"]
    assert error_types(result) == ["ValueError", "ControllerOffline"]
    assert isinstance(result.error.exception, ControllerOffline)
    with pytest.raises(
        RunStopped, match=r"(?s)'move_mouse'.*unfixable_errors.*errors\.register"
    ) as why:
        _ = result.output
    assert why.value.messages == result.messages


@pytest.mark.parametrize("match", [ControllerOffline, "ControllerOffline"])
async def test_unfixable_errors_changes_no_shared_registry(match):
    errors, work = ErrorRegistry(), playing(ControllerOffline())
    agent = Agent(
        ScriptedModel([call("work")]), tools=[work], errors=errors, unfixable_errors=[match]
    )
    assert (await agent.run("Go")).stop_reason == "unfixable_error"
    assert errors.classify(ControllerOffline()).severity is Severity.FIXABLE


async def test_resume_carries_on_once_the_backend_is_back():
    model = ScriptedModel([call("work"), call("work"), "Done."])
    conversation = Agent(model, tools=[playing(UnfixableError(), "ok")]).conversation()
    first, second = await conversation.run("Go"), await conversation.resume()
    assert (first.stop_reason, second.output) == ("unfixable_error", "Done.")
    assert second.messages[:3] == first.messages
    assert [u.model_calls for u in (first.usage, second.usage, conversation.usage)] == [1, 2, 3]


async def test_resuming_a_completed_conversation_costs_nothing():
    conversation = Agent(ScriptedModel(["7"]), output_type=int).conversation()
    await conversation.run("Go")
    again = await conversation.resume()
    assert (again.output, again.usage.model_calls) == (7, 0)


async def test_an_empty_conversation_cannot_be_resumed():
    with pytest.raises(CannotResume, match=r"run\(prompt\)"):
        await Agent(ScriptedModel([])).conversation().resume()


async def test_wrap_up_answers_with_no_tool_even_if_the_model_insists():
    work = playing(UnfixableError())
    model = ScriptedModel([call("work"), call("work"), "I could not."])
    conversation = Agent(model, tools=[work]).conversation()
    await conversation.run("Go")
    assert (await conversation.wrap_up()).output == "I could not."
    assert (len(work.times), model.calls[-1].tool_choice) == (1, "none")


async def test_a_provider_failure_carries_the_run_and_can_be_resumed():
    model = ScriptedModel([call("work"), ModelError(kind="auth"), "Done."])
    conversation = Agent(model, tools=[playing("ok")]).conversation()
    with pytest.raises(ModelError) as failed:
        await conversation.run("Go")
    assert (results(failed.value)[0].content, failed.value.usage.model_calls) == ("ok", 1)
    assert (await conversation.resume()).output == "Done."


@pytest.mark.parametrize(("finish", "stop"), [("length", "truncated"), ("refusal", "refused")])
async def test_an_answer_that_ends_abnormally_is_no_output(finish, stop):
    model = ScriptedModel([Reply(message=AssistantMessage("Well"), finish_reason=finish)])
    conversation = Agent(model).conversation()
    result = await conversation.run("Go")
    assert (result.stop_reason, result.text) == (stop, "Well")
    await assert_can_go_on(conversation)


async def test_calls_in_a_reply_that_was_cut_off_do_not_run():
    work, message = playing("ok"), AssistantMessage(tool_calls=[call("work")])
    model = ScriptedModel([Reply(message=message, finish_reason="length"), "Done."])
    assert error_types(await Agent(model, tools=[work]).run("Go")) == ["InvalidArguments"]
    assert not work.times


async def test_a_call_that_the_provider_rejects_is_shown_to_the_model():
    model = ScriptedModel([ModelError("x is no integer", kind="invalid_tool_call"), "Done."])
    assert (await Agent(model).run("Go")).output == "Done."
    assert "x is no integer" in model.calls[1].messages[-1].content


async def test_an_empty_answer_is_never_sent_back():
    conversation = Agent(ScriptedModel(["", "Hello."])).conversation()
    assert (await conversation.run("Hi")).output == ""
    assert (await conversation.run("Well?")).output == "Hello."


async def test_ids_that_a_model_reuses_are_made_unique():
    same = ToolCall(id="0", name="work")
    agent = Agent(ScriptedModel([[same, same], same, "Done."]), tools=[playing(1)])
    assert len({result.tool_call_id for result in results(await agent.run("Go"))}) == 3


async def test_one_agent_serves_concurrent_runs_each_with_its_own_deps():
    async def whoami(context: Context[int]):
        await asyncio.sleep(0)
        return context.deps

    def reply(args):
        return (
            f"{args.instructions} {results(args)[0].content}" if results(args) else call("whoami")
        )

    agent = Agent(ScriptedModel(reply), tools=[whoami], instructions=lambda c: f"For {c.deps}")
    done = await asyncio.gather(*(agent.run("Go", deps=n) for n in range(200)))
    assert [result.output for result in done] == [f"For {n} {n}" for n in range(200)]


async def test_a_conversation_takes_one_run_at_a_time():
    conversation = Agent(ScriptedModel(["One."])).conversation()
    first, second = await asyncio.gather(
        conversation.run("1"), conversation.run("2"), return_exceptions=True
    )
    assert isinstance(second, ConversationBusy)
    assert first.messages == (UserMessage("1"), AssistantMessage("One."))


async def test_prepare_shapes_the_request_and_leaves_the_history_alone():
    async def shout(args):
        return args.replace(messages=[UserMessage(args.messages[0].content.upper())])

    model = ScriptedModel(["Done."])
    result = await Agent(model, prepare=[shout, lambda a: a.replace(temperature=1)]).run("go")
    assert (model.calls[0].messages[0].content, model.calls[0].temperature) == ("GO", 1)
    assert result.messages[0].content == "go"


async def test_a_tool_that_prepare_withholds_cannot_run():
    model = ScriptedModel([call("work"), "Done."])
    agent = Agent(model, tools=[playing("ok")], prepare=lambda args: args.replace(tools=[]))
    assert error_types(await agent.run("Go")) == ["UnknownTool"]


async def test_the_decision_sees_every_step_and_results_only_where_there_were_calls():
    seen = []

    class Watching(Conversation):
        async def _handle_continue_conversation(self, reply, **given):
            seen.append(list(given))
            return await super()._handle_continue_conversation(reply, **given)

    model = ScriptedModel([call("work"), "no", "7"])
    await Agent(model, tools=[playing(1)], output_type=int, conversation_class=Watching).run("Go")
    assert seen == [["tool_result_message"], [], []]


@pytest.mark.parametrize(
    ("fields", "goes_on"),
    [
        ({"is_error": True, "error_type": "ControllerOffline"}, False),
        ({"is_error": True, "severity": "unfixable"}, False),
        ({"is_error": True, "error_type": "ControllerOffline", "severity": "fixable"}, True),
        ({"is_error": True, "error_type": "ValueError"}, True),
        ({"is_error": False, "error_type": "ControllerOffline"}, True),
    ],
)
async def test_the_decision_goes_by_severity_and_then_by_error_type(fields, goes_on):
    conversation = Agent(ScriptedModel([]), unfixable_errors=[ControllerOffline]).conversation()
    message = ToolResultMessage([ToolResult(tool_call_id="c", tool="work", content="", **fields)])
    reply = Reply(message=AssistantMessage(tool_calls=[ToolCall(id="c", name="work")]))
    assert await conversation._handle_continue_conversation(reply, message) is goes_on


@pytest.mark.parametrize(
    ("decision", "script", "ending"),
    [
        (False, [call("work")], ("stopped", 1)),
        (False, ["Done."], ("completed", 1)),
        (True, [call("work"), "Done."], ("completed", 2)),
        (True, lambda args: call("work"), ("step_limit", 5)),
    ],
)
async def test_a_subclass_overrules_errors_but_no_answer_or_limit(decision, script, ending):
    class Stubborn(Conversation):
        async def _handle_continue_conversation(self, reply, tool_result_message=None):
            return decision

    tools = [playing(UnfixableError())]
    agent = Agent(ScriptedModel(script), tools=tools, conversation_class=Stubborn)
    result = await agent.run("Go", limits=Limits(steps=5))
    assert (result.stop_reason, result.usage.model_calls) == ending


@pytest.mark.parametrize(
    ("mistake", "error", "fix"),
    [
        (lambda: Agent("antropic:claude"), ValueError, "Did you mean 'anthropic:claude'"),
        (lambda: Agent("openai:m", tools=[playing(1), playing(2)]), ValueError, "name"),
        (lambda: Agent("openai:m", limits=5), TypeError, r"Limits\("),
        (lambda: Agent("openai:m", prepare="trim"), TypeError, "function"),
        (lambda: Limits(steps=-1), ValueError, "0 or more"),
        (lambda: Limits(seconds=float("nan")), ValueError, "0 or more"),
        (lambda: Agent("openai:m").conversation([{"role": "user"}]), InvalidHistory, "UserMessage"),
        (lambda: Agent("openai:m").stream(" "), ValueError, "empty"),
    ],
)
def test_a_mistake_fails_early_and_names_its_fix(mistake, error, fix):
    with pytest.raises(error, match=fix):
        mistake()


async def test_a_missing_key_is_named_at_the_first_request():
    agent = Agent("anthropic:claude-haiku-4-5")
    with pytest.raises(ModelError, match="ANTHROPIC_API_KEY.* with its api_key"):
        await agent.run("Hi")
