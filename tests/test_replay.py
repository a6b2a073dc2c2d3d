"""The manual's recipe for replaying an incident, on conversations of every kind."""

import ast
from dataclasses import replace

import pytest

from agentloop import (
    Agent,
    AssistantMessage,
    Ladder,
    Reply,
    RetriesExhausted,
    SelfCorrect,
    SwitchModel,
    ToolCall,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel
from tests.test_docs import ROOT, code_of

page = ast.parse(code_of(ROOT / "docs/testing.md"))
page.body = [
    node
    for node in page.body
    if isinstance(node, ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef)
]
exec(compile(page, "testing.md", "exec"), recipe := {})
replay = recipe["replay"]


@tool(needs_approval=True)
def pay(amount: int):
    return f"paid {amount}"


@tool(external=True)
def ask_user() -> str: ...


def call(name="pay", **arguments):
    return ToolCall(name=name, arguments=arguments)


def ending(finish_reason, text="", *calls):
    return Reply(message=AssistantMessage(text, tool_calls=calls), finish_reason=finish_reason)


def agent_of(*script, **settings):
    return Agent(ScriptedModel(script), tools=[pay, ask_user], **settings)


def saved(conversation):
    return load_messages(dump_messages(conversation.messages))


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        ([["Looking.", call("gone"), call(amount="x")], "No."], {}),
        ([ToolCall(name="pay", malformed="{"), "No."], {}),
        (["many", "", "7"], {"output_type": int}),
        ([ending("length", "12"), "123"], {"output_type": int}),
        ([ending("length", "It was")], {}),
        ([ending("length", "", call(amount=1)), "Again?"], {}),
        ([ending("refusal", "No.")], {"output_type": int}),
        ([["Done.", call("gone")], "", ""], {}),
        ([AssistantMessage(thinking="Hm."), "Yes."], {}),
        ([ending("tool_calls", "I will pay."), "No."], {}),
    ],
)
async def test_an_unchanged_agent_gives_the_same_history(script, settings):
    agent = agent_of(*script, **settings)
    original = await agent.run("?")
    again = await replay(agent, saved(original))
    assert again.messages == original.messages
    assert (again.stop_reason, again.text) == (original.stop_reason, original.text)
    assert again.usage.model_calls == len(script)


async def test_each_prompt_of_a_stored_conversation_is_replayed_with_its_decisions(tmp_path):
    yes, no, question, dropped = call(amount=1), call(amount=2), call("ask_user"), call(amount=3)
    ignored = call("ask_user")
    agent = agent_of([yes, no], question, "Paid.", [dropped, ignored], "Fine.")
    async with SQLiteStore(tmp_path / "db") as store:
        conversation = agent.conversation(id="c", store=store)
        await conversation.run("Pay both")
        await conversation.resume(approvals={yes.id: True, no.id: False})
        originals = [await conversation.resume(results={question.id: "red"})]
        originals += [await conversation.run("Pay more"), await conversation.run("Never mind")]
        await (loaded := agent.conversation(id="c", store=store)).load()
    for number, original in enumerate(originals):
        again = await replay(agent, saved(loaded), prompt=number)
        assert (again.stop_reason, again.messages) == (original.stop_reason, original.messages)


async def test_a_reply_that_was_wrongly_rejected_completes_the_fixed_run():
    incident = await agent_of("1.5", "2", output_type=int).run("?")
    result = await replay(agent_of(output_type=float), saved(incident))
    assert result.output == 1.5
    assert result.messages[-1] == replace(incident.messages[1], internal=False)


async def test_replies_that_were_not_stored_can_be_added_and_no_named_model_is_asked():
    with pytest.raises(RetriesExhausted) as raised:
        await agent_of("a", "b", retry_strategy=Ladder(int, SelfCorrect())).run("?")
    fixed = agent_of(retry_strategy=Ladder(int, SelfCorrect(), SwitchModel("openai:big")))
    then = [raised.value.attempts[-1].text, "3"]
    assert (await replay(fixed, saved(raised.value), then=then)).output == 3
