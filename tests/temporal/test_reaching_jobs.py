"""Jobs are followed, steered and cancelled through `Conversation`, from outside their worker."""

import asyncio
import subprocess
import sys
import uuid
from contextlib import suppress

import pytest
from temporalio.client import WorkflowFailureError
from temporalio.worker import Worker

from agentloop import Agent, Limits, RunInterrupted, UserMessage, tool
from agentloop.temporal import AgentWorkflow, agent_activity
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import PATIENCE, ROOT, Gate, until
from tests.fastapi.trials import shown_text
from tests.loop.scripts import call, playing
from tests.stores.conftest import file, place, schema, server, store  # noqa: F401
from tests.temporal.test_temporal import start

# ruff: noqa: F811


class Reader:
    """Follows a conversation through all its runs, reconnecting as an EventSource does."""

    def __init__(self, store):
        self.conversation = Agent(ScriptedModel([])).conversation(id="c", store=store)
        self.events, self.cursor, self.interruptions = [], None, 0

    async def read_until(self, condition):
        async with asyncio.timeout(PATIENCE):
            while True:
                try:
                    async with self.conversation.follow(after=self.cursor) as events:
                        async for event in events:
                            self.events.append(event)
                            self.cursor = events.cursor
                            if condition(event):
                                return event
                except RunInterrupted:
                    self.interruptions += 1
                await asyncio.sleep(0.05)

    async def next(self, type):
        return await self.read_until(lambda event: event.type == type)

    @property
    def texts(self):
        return shown_text([event.to_dict() for event in self.events])


@pytest.fixture
def queue():
    return uuid.uuid4().hex


@pytest.fixture
def spawn(address, queue, place, tmp_path):
    """Starts a worker process."""
    (tmp_path / "calls").touch()
    command = [sys.executable, "-m", "tests.temporal.worker", address, queue, tmp_path]
    workers = []

    def spawn():
        workers.append(subprocess.Popen([*command, place.address], cwd=ROOT))
        return workers[-1]

    yield spawn
    for worker in workers:
        worker.kill()
        worker.wait()


def worker_for(client, queue, agent, store):
    activities = [agent_activity({"a": agent}, store)]
    return Worker(
        client,
        task_queue=queue,
        workflows=[AgentWorkflow],
        activities=activities,
        max_cached_workflows=0,
    )


async def pending_of(handle):
    async with asyncio.timeout(PATIENCE):
        while not (pending := await handle.query(AgentWorkflow.pending)):
            await asyncio.sleep(0.05)
    return [each["id"] for each in pending]


async def attempts_of(handle):
    started = [
        e.activity_task_started_event_attributes async for e in handle.fetch_history_events()
    ]
    return [each.attempt for each in started if each.attempt]


async def test_a_job_is_followed_and_steered_across_a_death_and_an_approval_then_cancelled(
    client, queue, store, spawn, tmp_path
):
    first, reader = spawn(), Reader(store)
    handle = await start(client, queue, agent="talker")
    await reader.next("tool_started")
    await until((tmp_path / "calls").read_text)
    assert await reader.conversation.send("Before the death")
    first.kill()
    spawn()

    stopped = (await reader.next("run_finished")).result
    assert (stopped.stop_reason, reader.interruptions > 0) == ("awaiting_approval", True)
    assert not await reader.conversation.send("No run is going")
    assert not await reader.conversation.cancel()
    assert await pending_of(handle) == [stopped.pending[0].id]
    await handle.execute_update(AgentWorkflow.approve, {stopped.pending[0].id: True})

    await reader.next("text_delta")  # of a reply that takes minutes
    assert await reader.conversation.cancel()
    result, outcome = (await reader.next("run_finished")).result, await handle.result()
    assert (result.stop_reason, outcome.stop_reason) == ("cancelled", "cancelled")
    assert reader.texts == ["Working.", "You said: Go, Before the death.", outcome.text]
    tools = [(e.type, e.call.name) for e in reader.events if e.type.startswith("tool_")]
    assert tools == [(f"tool_{t}", n) for n in ("work", "refund") for t in ("started", "finished")]
    assert await attempts_of(handle) == [2, 1]


@pytest.mark.parametrize("place", ["schema"], indirect=True)
async def test_a_cancel_that_a_dead_worker_never_saw_ends_the_retry(
    client, queue, store, spawn, tmp_path
):
    first, reader = spawn(), Reader(store)
    handle = await start(client, queue, agent="talker")
    await until((tmp_path / "calls").read_text)
    await reader.next("tool_started")
    first.kill()
    first.wait()
    assert await reader.conversation.cancel()  # its lease has yet to run out
    spawn()
    outcome = await handle.result()
    assert (outcome.stop_reason, outcome.usage.model_calls) == ("cancelled", 1)
    assert len((tmp_path / "calls").read_text().splitlines()) == 1


@pytest.mark.parametrize("place", ["file"], indirect=True)
async def test_a_workers_shutdown_is_an_interruption_to_followers(client, queue, store):
    gate, reader = Gate(), Reader(store)
    agent = Agent(ScriptedModel([lambda _: gate.wait(), "Done."]))
    async with worker_for(client, queue, agent, store):
        handle = await start(client, queue)
        await gate.reached.wait()
    with pytest.raises(RunInterrupted):
        async with reader.conversation.follow() as events:
            async for _ in events:
                pass
    async with worker_for(client, queue, agent, store):
        assert (await reader.next("run_finished")).result.text == "Done."
        assert (await handle.result()).text == "Done."
    assert [m for m in await store.load("c") if isinstance(m, UserMessage)] == [UserMessage("Go")]


@pytest.mark.parametrize("place", ["file"], indirect=True)
async def test_followers_see_a_cancelled_workflow_as_cancelled(client, queue, store):
    gate = Gate()
    async with worker_for(client, queue, Agent(ScriptedModel(lambda _: gate.wait())), store):
        handle = await start(client, queue, heartbeat_timeout=1)
        await gate.reached.wait()
        await handle.cancel()
        with suppress(WorkflowFailureError):
            await handle.result()
    assert (await Reader(store).next("run_finished")).result.stop_reason == "cancelled"


@pytest.mark.parametrize("place", ["file"], indirect=True)
async def test_a_call_that_the_time_limit_kept_from_starting_is_decided_again(client, queue, store):
    async def outlast():
        await asyncio.sleep(2.1)

    pay = playing("paid")
    agent = Agent(
        ScriptedModel([[call("outlast"), call("work")], "Done."]),
        tools=[tool(each, idempotent=False, needs_approval=True) for each in (outlast, pay)],
        parallel_tools=False,
        limits=Limits(seconds=2),
    )
    async with worker_for(client, queue, agent, store):
        handle = await start(client, queue)
        slow, late = await pending_of(handle)
        await handle.execute_update(AgentWorkflow.approve, {slow: True, late: True})
        assert (await pending_of(handle), pay.times) == ([late], [])
        await handle.execute_update(AgentWorkflow.approve, {late: True})
        assert ((await handle.result()).text, len(pay.times)) == ("Done.", 1)
