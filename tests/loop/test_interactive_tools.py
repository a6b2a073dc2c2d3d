"""Progress, artifacts, external tools and final tools, in memory and across stores."""

import asyncio
import json
import threading
from datetime import date

import pytest
from pydantic import BaseModel

from agentloop import (
    Agent,
    CannotResume,
    Context,
    Document,
    Image,
    Limits,
    ToolProgress,
    TransientError,
    UnfixableError,
    UserMessage,
    WithArtifact,
    dump_messages,
    load_messages,
    tool,
)
from agentloop.fastapi import transcript
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, error_types, forever, playing, results
from tests.loop.test_started_runs import finish, open_pair, read  # noqa: F401
from tests.providers.server import Server
from tests.providers.wire import text_reply
from tests.stores.conftest import file, schema, server  # noqa: F401

# ruff: noqa: F811


def agent(*script, tools, **settings):
    return Agent(ScriptedModel(script), tools=tools, **settings)


def reports(events):
    return [event.data for event in events if isinstance(event, ToolProgress)]


@pytest.mark.parametrize("sync", [True, False])
async def test_progress_arrives_in_order_between_the_calls_start_and_end(sync):
    def export(context: Context):
        state = {"done": 0}
        for state["done"] in range(3):
            context.progress(state)
        late.append(context)

    async def export_async(context: Context):
        export(context)

    events, late, declared = [], [], tool(export if sync else export_async, name="export")

    def answer(args):
        late[0].progress("too late")
        return "Done."

    await agent(call("export"), answer, tools=[declared]).run("Go", on_event=events.append)
    assert [e.type for e in events[1:6]] == [
        "tool_started",
        *["tool_progress"] * 3,
        "tool_finished",
    ]
    assert reports(events) == [{"done": 0}, {"done": 1}, {"done": 2}]
    assert json.loads(events[2].to_json())["call"]["name"] == "export"


async def test_a_flood_of_progress_never_blocks_and_a_stalled_reader_gets_the_latest():
    done = threading.Event()

    def flood(context: Context):
        for number in range(30_000):
            context.progress(number)
        context.progress("x" * 20_000)  # over the limit
        done.set()

    async with agent(call("flood"), "Done.", tools=[flood]).stream("Go") as stream:
        assert await asyncio.to_thread(done.wait, 60)
        seen = reports([event async for event in stream])
    assert (seen[-1], seen == sorted(seen), len(seen) < 1500) == (29_999, True, True)


async def test_a_follower_gets_progress_once_and_the_artifact_with_the_result(open_pair):
    async def chart(context: Context):
        for number in range(2):
            context.progress(number)
            await gate.get()
        return WithArtifact("Drawn.", {"points": [1.5, float("nan")], "day": date(2026, 1, 2)})

    gate = asyncio.Queue()
    here, there = open_pair(agent(call("chart"), "Done.", tools=[chart]))
    await here.start("Go")
    cursor = None
    for number in range(2):
        async with there.follow(after=cursor) as events:
            assert (
                await anext(e.data async for e in events if isinstance(e, ToolProgress)) == number
            )
        cursor = events.cursor
        gate.put_nowait(None)
    events, _ = await read(there.follow(after=cursor))
    artifact = {"points": [1.5, None], "day": "2026-01-02"}
    assert (events[0].result.content, events[0].result.artifact) == ("Drawn.", artifact)
    await there.load()
    assert load_messages(dump_messages(there.messages))[2].results[0].artifact == artifact
    assert "artifact" not in transcript(there, show="results")[1]["tool_calls"][0]
    assert transcript(there, show="artifacts")[1]["tool_calls"][0]["artifact"] == artifact


async def test_no_provider_is_sent_an_artifact_and_a_huge_one_does_not_fail_the_call():
    work = playing(WithArtifact("Small.", "hidden"), WithArtifact("Large.", "x" * 3_000_000))
    result = await agent(call("work"), call("work"), "Done.", tools=[work]).run("Go")
    assert [(r.content, r.artifact) for r in results(result)] == [
        ("Small.", "hidden"),
        ("Large.", None),
    ]
    async with Server() as provider, provider.client() as client:
        provider.replies = [text_reply()]
        await Agent("acme:m", client=client).run("And?", result.messages)
    assert "Small." in (sent := json.dumps(provider.requests[0].body)) and "hidden" not in sent


async def test_a_sub_agents_activity_is_its_calls_progress():
    async def search(secret: str, context: Context):
        context.progress("half")

    child = agent(call("search", secret="private"), "Found.", tools=[search]).as_tool(name="child")
    events = []
    await agent(call("child", task="Find"), "Done.", tools=[child]).run(
        "Go", on_event=events.append
    )
    assert reports(events) == [
        {"type": "step_started", "step": 1},
        {"type": "tool_started", "tool": "search"},
        {"type": "tool_progress", "tool": "search", "data": "half"},
        {"type": "tool_finished", "tool": "search", "is_error": False},
        {"type": "step_started", "step": 2},
    ]


class Place(BaseModel):
    city: str
    since: date


@tool(external=True)
def locate(precise: bool = False) -> Place:
    raise AssertionError("an external tool's function is never called")


OSLO = {"city": "Oslo", "since": "2026-01-02"}


async def test_an_external_call_is_answered_once_from_another_worker(open_pair):
    calls = [call("locate"), call("locate", precise="very"), call("work")]
    here, there = open_pair(agent(calls, "In Oslo.", tools=[locate, playing("ok")]))
    await here.start("Where am I?")
    waiting = await finish(there)
    [pending] = waiting.pending
    assert (waiting.stop_reason, error_types(waiting)) == (
        "awaiting_result",
        ["InvalidArguments", None],
    )
    assert (await there.resume()).stop_reason == "awaiting_result"

    for wrong, said in [
        ({"results": {pending.id: {"city": 7}}}, "not what 'locate' returns"),
        ({"results": {calls[2].id: "forged"}}, "No call with the id"),
        ({"approvals": {pending.id: True}}, "results="),
    ]:
        with pytest.raises(CannotResume, match=said):
            await there.resume(**wrong)
        assert there.pending == (pending,)

    await there.start(results={pending.id: OSLO})
    assert (await finish(here)).output == "In Oslo."
    again = await here.resume(results={pending.id: {**OSLO, "city": "Rome"}})
    assert (json.loads(results(again)[0].content), again.usage.model_calls) == (OSLO, 0)


async def test_approvals_and_results_are_not_interchangeable():
    pay = tool(work := playing("paid"), needs_approval=True)
    conversation = agent(
        [call("work"), call("locate")], "Done.", tools=[pay, locate]
    ).conversation()
    first = await conversation.run("Go")
    held, external = first.pending
    with pytest.raises(CannotResume, match="approvals="):
        await conversation.resume(results={held.id: "paid"})
    second = await conversation.resume(approvals={held.id: True})
    assert (first.stop_reason, second.stop_reason) == ("awaiting_approval", "awaiting_result")
    assert transcript(conversation)[1]["tool_calls"][1]["outcome"] == "awaiting_result"
    assert (await conversation.resume(results={external.id: OSLO})).output == "Done."
    assert len(work.times) == 1


@pytest.mark.parametrize(
    ("error", "stop", "severity"),
    [
        (ValueError("no GPS"), "completed", "fixable"),
        (TransientError("busy", retry_after=0), "completed", "transient"),
        (UnfixableError("blocked"), "unfixable_error", "unfixable"),
    ],
)
async def test_an_exception_as_a_result_is_judged_like_any_tools(error, stop, severity):
    conversation = agent(call("locate"), "Sorry.", tools=[locate]).conversation()
    [pending] = (await conversation.run("Go")).pending
    result = await conversation.resume(results={pending.id: error})
    assert (result.stop_reason, results(result)[0].severity) == (stop, severity)


async def test_a_new_prompt_settles_an_external_call_without_saying_that_it_did_not_run():
    waiting = await agent(call("locate"), tools=[locate]).run("Go")
    saved = load_messages(dump_messages(waiting.messages))
    conversation = agent("As you wish.", tools=[locate]).conversation(saved)
    assert error_types(await conversation.run("Never mind")) == ["Unanswered"]


async def test_a_result_for_a_tool_that_prepare_withholds_is_refused():
    def offer(args):
        return args.replace(tools=[locate] if args.context.deps == "browser" else [])

    conversation = agent(call("locate"), "Done.", tools=[], prepare=offer).conversation()
    [pending] = (await conversation.run("Go", deps="browser")).pending
    with pytest.raises(CannotResume, match="does not offer"):
        await conversation.resume(results={pending.id: OSLO})
    assert (await conversation.resume(results={pending.id: OSLO}, deps="browser")).output == "Done."


def test_mistakes_with_external_tools_fail_early():
    def opaque() -> threading.Thread: ...

    with pytest.raises(TypeError, match="return type"):
        tool(opaque, external=True)
    with pytest.raises(TypeError, match="cannot need approval"):
        tool(forever, external=True, needs_approval=True)
    with pytest.raises(ValueError, match="'locate' is external"):
        agent(tools=[locate]).as_tool(name="child")


@tool(final=True)
async def book(city: str) -> Place:
    if city == "Atlantis":
        raise ValueError("no such city")
    return Place(city=city, since=date(2026, 1, 2))


async def test_a_final_tools_success_is_the_output_for_everyone(open_pair):
    script = call("book", city="Atlantis"), [call("work"), call("book", city="Oslo")], "Bye."
    here, there = open_pair(agent(*script, tools=[book, playing("ok")], max_result_chars=10))
    result = await here.run("Go", limits=Limits(steps=2))
    outputs = [result.output, (await finish(there)).output, (await there.resume()).output]
    assert (outputs, error_types(result)) == ([Place(**OSLO)] * 3, ["ValueError", None, None])
    assert (await there.run("Thanks")).output == "Bye."


@pytest.mark.parametrize("value", ["7", 7, None, {"a": [1]}])
async def test_an_unannotated_final_tools_output_is_restored(open_pair, value):
    here, there = open_pair(agent(call("work"), tools=[tool(playing(value), final=True)]))
    assert (await here.run("Go")).output == value
    assert (await finish(there)).output == (await there.resume()).output == value


async def test_a_final_tool_waits_for_its_step_and_never_hides_an_unfixable_error():
    calls = [call("book", city="Oslo"), call("work")]
    pay = tool(playing("paid"), needs_approval=True)
    conversation = agent(calls, tools=[book, pay]).conversation()
    [pending] = (await conversation.run("Go")).pending
    assert (await conversation.resume(approvals={pending.id: True})).output == Place(**OSLO)
    failing = agent(calls, tools=[book, playing(UnfixableError())])
    assert (await failing.run("Go")).stop_reason == "unfixable_error"


async def test_a_message_that_waits_when_a_final_tool_succeeds_is_answered():
    @tool(final=True)
    async def close():
        await conversation.send("Wait!")

    conversation = agent(call("close"), "Still here.", tools=[close]).conversation()
    result = await conversation.run("Go")
    assert (result.output, result.messages[3]) == ("Still here.", UserMessage("Wait!"))


LINK = "https://files.test/a"


@pytest.mark.parametrize(
    ("returns", "sent", "built"),
    [
        (Image, {"url": LINK}, Image(url=LINK)),
        (list[str | Image], ["a", {"url": LINK}], ["a", Image(url=LINK)]),
        (Document | None, {"url": LINK}, Document(url=LINK)),
    ],
)
async def test_only_the_application_can_give_a_link_as_a_result(returns, sent, built):
    def fetch() -> returns: ...

    model = ScriptedModel([asked := call("fetch"), "Seen."])
    chat = Agent(model, tools=[tool(fetch, external=True)]).conversation()
    await chat.run("Go")
    with pytest.raises(CannotResume, match="link"):
        await chat.resume(results={asked.id: sent})
    result = await chat.resume(results={asked.id: built})
    assert [part.url for part in results(result)[0].content if not isinstance(part, str)] == [LINK]
