"""Workers that are killed, race, stall or run out of disk. AGENTLOOP_CRASHES sets how many die."""

import asyncio
import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest

from agentloop import Agent, ConversationBusy, tool
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import Gate, until
from tests.loop.scripts import assert_can_go_on, call, playing, results
from tests.stores import workers
from tests.stores.workers import agent_for, lines, processes

CRASHES = int(os.environ.get("AGENTLOOP_CRASHES", 40))


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


def started(work, *arguments):
    process = processes.Process(target=work, args=arguments, daemon=True)
    process.start()
    return process


def status_of(process):
    process.join()
    return process.exitcode


async def finish_and_check(place, id, log):
    """Resume to the end. Returns the results."""
    while ["completed"] not in lines(log, "ended"):
        assert status_of(started(workers.crashing, place, id, log, None)) == 0
        assert len(lines(log, "ended")) < 6
    async with place.open() as store:
        conversation = agent_for(log).conversation(id=id, store=store)
        await conversation.load()
        records = "".join(await store.read(id))
    await assert_can_go_on(conversation)
    stored = {result.tool_call_id: result for result in results(conversation)}
    effects = Counter(id for (id,) in lines(log, "effect"))

    assert len(stored) == workers.STEPS * len(workers.KINDS)
    assert effects.keys() <= stored.keys()  # written before acting
    assert all(stored[id].content.startswith(id) for (id,) in lines(log, "finished"))
    for id, result in stored.items():
        assert result.is_error or effects[id]
        assert result.tool == "read" or effects[id] <= 1
    doubtful = [r for r in stored.values() if (r.tool, r.error_type) == ("pay", "Interrupted")]
    assert records.count('"stop_reason":"unfixable_error"') == len(doubtful)
    return stored.values()


@pytest.mark.timeout(CRASHES * 5)
async def test_killed_at_random_points_a_run_loses_nothing_and_pays_nothing_twice(place, log):
    for id in "makes the tables", "measures a whole run":
        assert status_of(started(workers.crashing, place, id, log, None)) == 0
    span, seen = int(lines(log, "calls")[-1][0]), Counter()
    for seed in range(CRASHES):
        log.write_text("")
        choose, id = random.Random(seed), f"crash-{seed}"
        while status_of(started(workers.crashing, place, id, log, choose.randrange(1, span))) == 0:
            log.write_text("")  # it finished before the kill
            id += "+"
        status_of(started(workers.crashing, place, id, log, choose.randrange(1, span)))  # and again
        seen.update((r.tool, r.error_type) for r in await finish_and_check(place, id, log))
    print(seen)
    assert seen["pay", "Interrupted"] and seen["note", "Interrupted"]
    assert not seen["read", "Interrupted"]


async def test_of_two_racing_workers_one_runs(place, log):
    barrier = processes.Barrier(2)
    racers = [started(workers.racing, place, log, barrier) for _ in range(2)]
    assert list(map(status_of, racers)) == [0, 0]
    assert lines(log, "ended") == [["ConversationBusy"], ["completed"]]
    await finish_and_check(place, "c", log)


@pytest.mark.skipif(not Path("/proc/self").exists(), reason="needs /proc, to see a process stop")
@pytest.mark.parametrize("when", ["in the model", "before a tool"])
async def test_a_worker_paused_past_its_lease_writes_nothing_and_starts_no_tool(place, log, when):
    sleeper = started(workers.pausing, place, log, when)
    await until(lambda: ") T " in Path(f"/proc/{sleeper.pid}/stat").read_text())
    try:
        await finish_and_check(place, "c", log)
        async with place.open() as store:
            before = await store.read("c"), lines(log, "effect")
            os.kill(sleeper.pid, signal.SIGCONT)
            assert (status_of(sleeper), lines(log, "ended")[-1]) == (0, ["ConversationBusy"])
            assert (await store.read("c"), lines(log, "effect")) == before
    finally:
        sleeper.kill()


@pytest.mark.parametrize("kilobytes", range(60, 330, 30))
async def test_on_a_full_disk_no_unstored_call_runs(file, log, kilobytes):
    assert status_of(started(workers.on_a_full_disk, file, log, kilobytes * 1000)) == 0
    assert lines(log, "ended") == [["StoreError"]]
    await finish_and_check(file, "c", log)


@pytest.mark.parametrize("attempt", range(5))  # asyncio cancels its tasks in no fixed order
def test_a_payment_cut_off_by_the_event_loops_end_stops_the_next_run(file, attempt):
    gate = Gate()
    agent = Agent(ScriptedModel([call("wait")]), tools=[tool(gate.wait, idempotent=False)])
    conversation = agent.conversation(id="c", store=file.open(lease=0.2))

    async def leave():
        running = asyncio.create_task(conversation.run("Pay"))
        await gate.reached.wait()
        return running

    asyncio.run(leave())
    assert asyncio.run(conversation.resume()).stop_reason == "unfixable_error"


async def test_a_sub_agent_starts_no_tool_once_its_parents_lease_is_lost(place, store):
    def taken_over(args):
        place.sql("UPDATE agentloop_conversations SET token = 'another worker'")
        return call("work")

    work = playing("paid")
    child = Agent(ScriptedModel([taken_over]), tools=[work]).as_tool(name="child")
    parent = Agent(ScriptedModel([call("child", task="Pay")]), tools=[child])
    with pytest.raises(ConversationBusy):
        await parent.conversation(id="c", store=store).run("Go")
    assert not work.times


async def test_fields_that_a_later_release_adds_are_ignored(place, store):
    await Agent(ScriptedModel(["Hi."])).conversation(id="c", store=store).run("Hi")
    added = """replace(record, '"usage":{', '"new":1,"usage":{"audio":2,')"""
    place.sql(f"UPDATE agentloop_records SET record = {added}")
    assert '"audio"' in (await store.read("c"))[-1]
    assert len(await store.load("c")) == 2
