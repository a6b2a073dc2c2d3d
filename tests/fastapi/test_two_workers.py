"""Started runs on real uvicorn workers and PostgreSQL. AGENTLOOP_TRIALS sets how many trials."""

import asyncio
import json
import os
import random
from collections import Counter
from dataclasses import replace

import httpx
import pytest

from agentloop import UserMessage
from tests.fastapi.serving import PATIENCE, client_of, events_of, until
from tests.fastapi.trials import Trial, shown_text, start_worker, violations
from tests.stores.conftest import schema, server  # noqa: F401
from tests.stores.places import Schema

TRIALS = int(os.environ.get("AGENTLOOP_TRIALS", 8))
AT_ONCE = 25


async def play_trials(place, folder):
    """While each batch plays, one worker is killed and replaced, and then the other."""
    trials = [Trial(seed) for seed in range(TRIALS)]
    workers = []

    async def kill_each(rng):
        for index in rng.sample(range(2), 2):
            await asyncio.sleep(rng.uniform(0.2, 1.5))
            workers[index].__exit__()
            workers[index] = await asyncio.to_thread(start_worker, place.url, folder)

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    try:
        workers += [start_worker(place.url, folder) for _ in range(2)]
        async with httpx.AsyncClient(timeout=PATIENCE, trust_env=False, limits=limits) as http:
            for first in range(0, TRIALS, AT_ONCE):
                batch = trials[first : first + AT_ONCE]
                await asyncio.gather(*(trial.start(http, workers) for trial in batch))
                async with asyncio.timeout(100), asyncio.TaskGroup() as group:
                    group.create_task(kill_each(random.Random(first)))
                    for trial in batch:
                        group.create_task(trial.play(http, workers))
    finally:
        for worker in workers:
            worker.__exit__()
    payments = [line.split() for line in (folder / "payments").read_text().splitlines()]
    async with place.open() as store:
        for trial in trials:
            trial.messages = await store.load(trial.id)
            trial.payments = [int(step) for id, step in payments if id == trial.id]
    return trials


@pytest.fixture(scope="module")
def trials(server, tmp_path_factory):  # noqa: F811
    folder = tmp_path_factory.mktemp("trials")
    played = asyncio.run(play_trials(Schema(server.new_schema()), folder))
    assert [log for log in folder.glob("*.log") if "Traceback" in log.read_text()] == []
    return played


@pytest.mark.timeout(120 + 4 * TRIALS)
def test_nothing_is_lost_or_repeated_across_drops_messages_cancels_and_kills(trials):
    counts = sum((trial.counts for trial in trials), Counter())
    for trial in trials:
        events = trial.followers[0]
        counts["trials with a kill"] += bool(trial.counts["resumed after a kill"])
        counts["payments"] += len(trial.payments)
        counts.update(e["result"]["stop_reason"] for e in events if e["type"] == "run_finished")
        counts.update(e["type"] for e in events if e["type"] == "discarded")
    print(f"\n{len(trials)} trials: {dict(counts)}")
    assert {trial.seed: found for trial in trials if (found := violations(trial))} == {}
    assert all(counts[name] for name in ("resumed after a kill", "messages accepted", "payments"))


@pytest.mark.parametrize("copies", [0, 2], ids=["lost", "repeated"])
def test_the_checks_notice_anything_that_is_lost_or_repeated(trials, copies):
    trial = max(trials, key=lambda t: (any(t.sent.values()), len(t.payments)))

    def damaged(items, wanted):
        at = max(index for index, item in enumerate(items) if wanted(item))
        return [*items[:at], *[items[at]] * copies, *items[at + 1 :]]

    for kind in "text_delta", "tool_started", "tool_finished":
        events = damaged(trial.followers[1], lambda event, kind=kind: event["type"] == kind)
        found = violations(replace(trial, followers=(trial.followers[0], events)))
        assert list(found) == [kind.removesuffix("_delta")]
    messages = damaged(
        trial.messages, lambda m: isinstance(m, UserMessage) and trial.sent.get(m.content)
    )
    assert list(violations(replace(trial, messages=messages))) == ["message"]
    assert list(violations(replace(trial, payments=trial.payments * copies))) == ["payment"]


@pytest.mark.parametrize(
    ("shutdown", "finishes"),
    [({"SHUTDOWN": "null"}, True), ({"SHUTDOWN": "0"}, False), ({}, False)],
    ids=["waited for", "timeout", "the event loop closes"],
)
async def test_sigterm_finishes_a_started_run_or_leaves_it_to_another_worker(
    schema,  # noqa: F811
    tmp_path,
    shutdown,
    finishes,
):
    plan = json.dumps({"steps": [{"look": 1 if finishes else 2}, {"pay": 0}], "words": 3})
    first, second = await asyncio.gather(
        asyncio.to_thread(start_worker, schema.url, tmp_path, lease=10 * PATIENCE, **shutdown),
        asyncio.to_thread(start_worker, schema.url, tmp_path),
    )
    with first, second:
        async with client_of(first.url) as old, client_of(second.url) as new:
            run_id = (await old.post("/c/start", json={"prompt": plan})).json()
            first.terminate()
            await until(lambda: first.poll() is not None)
            before = await new.get("/c/events")
            events = events_of(before.text)
            if not finishes:
                assert events.pop()["code"] == "run_interrupted"
                assert (await new.post("/c/start")).json() == run_id
                ids = [line[4:] for line in before.text.splitlines() if line.startswith("id: ")]
                after = await new.get("/c/events", headers={"last-event-id": ["", *ids][-1]})
                events += events_of(after.text)
    assert events[-1]["result"]["stop_reason"] == "completed"
    assert [text[0] for text in shown_text(events)] == ["0", "1", "2"]
    assert (tmp_path / "payments").read_text() == "c 1\n"
    assert "Traceback" not in first.log


async def test_a_shutdown_timeout_lets_a_payment_finish_and_frees_the_lease(schema, tmp_path):  # noqa: F811
    plan = json.dumps({"steps": [{"pay": 1}], "words": 1})
    with start_worker(schema.url, tmp_path, lease=PATIENCE, SHUTDOWN="0") as worker:
        async with client_of(worker.url) as http:
            await http.post("/c/start", json={"prompt": plan})
        await until((tmp_path / "payments").read_text)
        worker.stop()
    async with schema.open() as store:
        assert (await store.load("c"))[-1].results[0].content == "paid"
        assert [(row.running, row.stop_reason) for row in await store.overview()] == [(False, None)]
