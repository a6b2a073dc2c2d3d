import pytest
from pydantic import BaseModel

from agentloop import Agent, AssistantMessage, Discarded, Reply, dump_messages, load_messages, tool
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, notes, playing, results

THINKING_ONLY = AssistantMessage(" \n", thinking="The answer is surely 7.")
CALL = '{"name": "work", "arguments": {"job": 1}}'


def agent(*script, work=None, **settings):
    return Agent(ScriptedModel(script), tools=[work or playing("ok")], **settings)


@pytest.mark.parametrize("script", [[call("work"), ""], [THINKING_ONLY]])
async def test_an_empty_reply_after_tools_or_reasoning_is_asked_for_again(script):
    result = await agent(*script, "It is 7.").run("Go")
    assert (result.output, len(notes(result))) == ("It is 7.", 1)


async def test_after_a_second_empty_reply_the_runs_last_text_is_the_answer():
    conversation = agent(["It is 7.", call("work")], call("work", job=2), "", "").conversation()
    result = await conversation.run("Go")
    later = agent().conversation(load_messages(dump_messages(result.messages)))
    assert result.output == result.text == (await later.resume()).output == "It is 7."


async def test_with_no_text_in_the_run_two_empty_replies_do_not_complete_it():
    conversation = agent("An older answer.", call("work"), "", "", "At last.").conversation()
    await conversation.run("Hi")
    assert (await conversation.run("Go")).stop_reason == "no_progress"
    assert (await conversation.resume()).output == "At last."


async def test_a_reply_that_announces_calls_and_has_none_is_not_the_answer():
    events, lost = [], Reply(message=AssistantMessage("I will look."), finish_reason="tool_calls")
    result = await agent(lost, call("work"), "Done.").run("Go", on_event=events.append)
    assert (result.output, "none arrived" in notes(result)[0]) == ("Done.", True)
    assert Discarded() in events


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        f"[{CALL}]",
        f"```json\n{CALL}\n```",
        f"<tool_call>\n{CALL}\n</tool_call>",
        f"I will look.\n<tool_call>{CALL}</tool_call><tool_call>{CALL}</tool_call>",
        f"[TOOL_CALLS] [{CALL}]",
        '[TOOL_CALLS]work[ARGS]{"job": 1}',
        '<|python_tag|>{"type": "function", "name": "work", "parameters": {}}',
        f'{{"tool_calls": [{{"type": "function", "function": {CALL}}}]}}',
        "<tool_call>\n<function=work>\n<parameter=job>1</parameter>\n</function>\n</tool_call>",
    ],
)
async def test_a_call_written_as_text_is_reported_and_never_executed(text):
    work = playing("ok")
    result = await agent(text, "Done.", work=work).run("Go")
    assert (result.output, work.times, "as text" in notes(result)[0]) == ("Done.", [], True)


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "Ada", "arguments": {}}',
        '{"name": "work", "age": 7}',
        '{"name": "work", "description": "Works.", "parameters": {}}',
        f"A call looks like this: {CALL}",
        f"{CALL} is how a call looks, as in {{}}",
        f"Write `<tool_call>{CALL}</tool_call>`",
        "[" * 5000 + "]" * 5000,
    ],
    ids=range(7),
)
async def test_an_answer_that_only_resembles_a_call_stands(text):
    assert (await agent(text).run("Go")).output == text


async def test_an_output_type_may_have_the_shape_of_a_call():
    class Planned(BaseModel):
        name: str
        arguments: dict

    assert (await agent(CALL, output_type=Planned).run("Go")).output.name == "work"


async def test_a_model_that_keeps_writing_calls_as_text_is_stopped():
    result = await agent(*[CALL] * 9).run("Go")
    assert (result.stop_reason, result.usage.model_calls) == ("repeated_failure", 3)


@pytest.mark.parametrize(("idempotent", "runs"), [(False, 3), (None, 5)])
async def test_identical_calls_that_must_not_repeat_run_once_in_a_reply(idempotent, runs):
    work = playing("sent")
    twice = [call("work", job=0), call("work"), call("work", job="0"), call("work", job=1)]
    result = await agent(twice, call("work"), "Done.", work=tool(work, idempotent=idempotent)).run(
        "Go"
    )
    assert len(work.times) == runs
    assert idempotent is None or "call it again" in results(result)[1].content


async def test_a_person_is_asked_once_about_identical_calls():
    pay = tool(playing("paid"), idempotent=False, needs_approval=True)
    conversation = agent([call("work"), call("work")], "Done.", work=pay).conversation()
    [pending] = (await conversation.run("Go")).pending
    assert error_types(await conversation.resume(approvals={pending.id: True})) == [None, "Skipped"]
