import asyncio
import json

import pytest

from agentloop import (
    Agent,
    Client,
    Discarded,
    Limits,
    ModelError,
    TextDelta,
    ToolFinished,
    get_response,
)
from agentloop.testing import ScriptedModel
from tests.loop.scripts import assert_can_go_on, call, forever, playing
from tests.providers.server import HANG, Server, as_events
from tests.providers.wire import chunk


async def test_a_run_is_told_in_order_and_each_event_has_a_json_form():
    bug = KeyError("missing")
    agent = Agent(ScriptedModel([call("work"), "no", "7"]), tools=[playing(bug)], output_type=int)
    async with agent.stream("Go") as stream:
        events = [event async for event in stream]
    assert [json.loads(event.to_json())["type"] for event in events] == [
        *("step_started", "tool_started", "tool_finished"),
        *("step_started", "text_delta", "discarded"),
        *("step_started", "text_delta", "run_finished"),
    ]
    assert events[2].exception is bug
    assert events[-1].result.output == stream.result.output == 7


async def test_an_exception_raises_from_the_iteration():
    seen = []
    async with Agent(ScriptedModel([ModelError(kind="auth")])).stream("Go") as events:
        with pytest.raises(ModelError):
            async for event in events:
                seen.append(event.type)
    assert seen == ["step_started"]


async def test_text_cut_off_by_the_time_limit_is_discarded(clock):
    events, agent = [], Agent(ScriptedModel(["a b c d"], delay=1), limits=Limits(seconds=2.5))
    await agent.run("Go", on_event=events.append)
    assert events[1:-1] == [TextDelta("a "), TextDelta("b "), Discarded("cut_off")]


async def test_a_slow_reader_slows_the_run(clock):
    made, agent = [], Agent(ScriptedModel(["word " * 1000]))
    async with agent.stream("Go", on_event=made.append) as events:
        read = 0
        async for _ in events:
            read += 1
            await asyncio.sleep(1)
            assert len(made) - read <= 64
    assert read == 1002


@pytest.mark.parametrize("http", ["httpx", "aiohttp"])
async def test_leaving_the_block_from_another_task_closes_the_providers_connection(http):
    async with Server() as server, server.client(http=http) as client:
        server.replies = [as_events(chunk(content="Hel"), HANG)]
        conversation = Agent("acme:m", client=client).conversation()
        events = await conversation.stream("Go").__aenter__()
        while await anext(events) != TextDelta("Hel"):
            pass
        await asyncio.create_task(events.__aexit__(None, None, None))
        await server.all_closed()
    await assert_can_go_on(conversation)


async def test_a_listener_that_raises_ends_the_run_with_a_valid_history():
    def listen(event):
        if isinstance(event, ToolFinished):
            raise LookupError

    model = ScriptedModel([[call("work"), call("work")]])
    conversation = Agent(model, tools=[playing("ok")]).conversation()
    with pytest.raises(LookupError):
        await conversation.run("Go", on_event=listen)
    await assert_can_go_on(conversation)


async def test_a_stalled_reader_holds_the_run_between_steps_until_its_time_is_up(clock):
    model = ScriptedModel([["word " * 500, call("work")], "Hello."])
    conversation = Agent(model, tools=[playing("ok")]).conversation()
    async with conversation.stream("Go", limits=Limits(seconds=5)) as stalled:
        await asyncio.sleep(4)
        assert (len(model.calls), len(conversation.messages)) == (1, 3)
        await asyncio.sleep(2)
        assert (await conversation.resume()).output == "Hello."
        events = [event async for event in stalled]
    assert sum(isinstance(event, TextDelta) for event in events) == 500
    assert stalled.result.stop_reason == "time_limit"


@pytest.mark.parametrize("reader", ["stream", "listener", "get_response"])
async def test_a_stalled_reader_holds_no_provider_slot(clock, reader):
    model, client = ScriptedModel(lambda args: "word " * 500), Client(max_concurrency=1)
    agent = Agent(model, client=client)

    async def stall():
        if reader == "get_response":
            await get_response("Go", model=model, client=client, on_event=lambda e: forever())
        elif reader == "listener":
            await agent.run("Go", on_event=lambda e: isinstance(e, TextDelta) and forever())
        async with agent.stream("Go"):
            await forever()

    stalled = asyncio.create_task(stall())
    await asyncio.sleep(1)
    assert (await asyncio.wait_for(agent.run("Go"), 1)).stop_reason == "completed"
    stalled.cancel()
    await asyncio.wait([stalled])
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_listener_that_never_returns_cannot_hold_a_run_past_its_time(clock):
    agent = Agent(ScriptedModel(["Hi."]), limits=Limits(seconds=5))
    result = await agent.run("Go", on_event=lambda event: forever())
    assert (result.stop_reason, clock()) == ("time_limit", 6)


async def test_once_time_is_up_a_slow_listener_gets_the_rest_of_the_text_in_one_piece(clock):
    heard = []

    async def listen(event):
        heard.append(event)
        await asyncio.sleep(0.1)

    await Agent(ScriptedModel(["word " * 500]), limits=Limits(seconds=2)).run("Go", on_event=listen)
    assert "".join(e.text for e in heard if isinstance(e, TextDelta)) == "word " * 500
    assert (heard[-1].type, clock() < 3) == ("run_finished", True)


async def test_a_listener_that_raises_as_a_call_starts_prevents_it():
    def listen(event):
        if event.type == "tool_started":
            raise LookupError

    work = playing("ok")
    with pytest.raises(LookupError):
        await Agent(ScriptedModel([call("work")]), tools=[work]).run("Go", on_event=listen)
    assert not work.times
