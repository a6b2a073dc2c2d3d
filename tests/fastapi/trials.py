"""Seeded trials of started runs on two workers, and what must hold after each.

A trial is one conversation. Two followers read it, each dropping its connection again and again
and reattaching to the other worker. A user sends messages and cancels. Whenever a run stops short
or its worker is killed, the first follower resumes it, until the model has answered.
"""

import asyncio
import itertools
import json
import random
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import httpx

from agentloop import AssistantMessage, ToolResultMessage, UserMessage
from tests.fastapi.serving import Process


def start_worker(database, folder, lease=1, **environment):
    (payments := folder / "payments").touch()
    settings = {"DATABASE": database, "PAYMENTS": str(payments), "LEASE": str(lease)}
    return Process(["tests.fastapi.worker"], folder, **settings, **environment)


async def read_events(response):
    """The `id` and the data of each complete server-sent event."""
    fields = {}
    async for line in response.aiter_lines():
        if line:
            name, _, value = line.partition(": ")
            fields[name] = value
        else:
            if "data" in fields:
                yield fields.get("id"), json.loads(fields["data"])
            fields = {}


@dataclass
class Trial:
    seed: int
    followers: tuple[list, list] = field(default_factory=lambda: ([], []))
    """The events that each was sent, over all its connections."""
    sent: dict[str, bool | None] = field(default_factory=dict)
    """What `send` returned for each text. None if the worker died before it answered."""
    messages: tuple = ()
    payments: list[int] = field(default_factory=list)
    """The step of each payment that was made."""
    counts: Counter = field(default_factory=Counter)

    @property
    def id(self):
        return f"trial-{self.seed}"

    async def start(self, http, workers):
        rng = self._random("plan")
        kinds = ["pay"], ["look"], ["pay", "look"]
        steps = [{name: rng.uniform(0, 0.4) for name in rng.choice(kinds)} for _ in range(8)]
        plan = {"steps": steps, "words": rng.randint(5, 20), "repeatable": rng.random() < 0.3}
        url = f"{rng.choice(workers).url}/{self.id}"
        (await http.post(f"{url}/start", json={"prompt": json.dumps(plan)})).raise_for_status()
        # Both followers begin in the first run, since one with no cursor would get the latest.
        async with http.stream("GET", f"{url}/events") as response:
            self._first_cursor, event = await anext(read_events(response))
        for events in self.followers:
            events.append(event)

    async def play(self, http, workers):
        """`workers` is a list of two, in which a killed one is replaced."""
        async with asyncio.TaskGroup() as group:
            resumer = group.create_task(self._follow(http, workers, 0, None))
            group.create_task(self._follow(http, workers, 1, resumer))
            group.create_task(self._act(http, workers, resumer))

    def _random(self, purpose):
        return random.Random(f"{self.seed} {purpose}")

    async def _post(self, http, worker, action, **body):
        """The answer, False if it was refused, or None if the worker died on the way."""
        try:
            response = await http.post(f"{worker.url}/{self.id}/{action}", json=body)
        except httpx.ConnectError:
            return False
        except httpx.TransportError:
            return None
        assert response.status_code in (200, 409), response.text
        return response.is_success and response.json()

    async def _act(self, http, workers, resumer):
        """The user keeps trying until enough has been accepted, or the model has answered."""
        rng = self._random("user")
        wanted = rng.randint(4, 10)
        while self.counts["cancels"] + self.counts["messages accepted"] < wanted:
            if resumer.done():
                return
            await asyncio.sleep(rng.uniform(0, 0.8))
            worker = rng.choice(workers)
            if rng.random() < 0.25:
                self.counts["cancels"] += bool(await self._post(http, worker, "cancel"))
            else:
                text = f"message {len(self.sent)}"
                self.sent[text] = await self._post(http, worker, "send", text=text)
                self.counts["messages accepted"] += bool(self.sent[text])

    async def _follow(self, http, workers, index, resumer):
        rng, events, cursor = self._random(index), self.followers[index], self._first_cursor
        for turn in itertools.count(index):
            headers, over = {"last-event-id": cursor}, resumer is None or resumer.done()
            url, idle = f"{workers[turn % 2].url}/{self.id}/events", False
            with suppress(httpx.TransportError):
                async with http.stream("GET", url, headers=headers) as response:
                    assert response.status_code in (200, 204), await response.aread()
                    self.counts["connections"] += 1
                    idle, left = response.status_code == 204, rng.randint(1, 25)
                    async for id, event in read_events(response):
                        if event["type"] == "error":
                            assert event["code"] in _WORKER_LOST, event
                            idle = True
                            break
                        events.append(event)
                        cursor, left = id, left - 1
                        if not left:
                            break
                if response.status_code == 204 and over and _is_answer(events[-1]):
                    return
            if idle and not resumer:
                run = await self._post(http, rng.choice(workers), "start")
                died = response.status_code == 200
                self.counts["resumed after a kill"] += bool(run and died)
            await asyncio.sleep(rng.uniform(0, 0.3))


_WORKER_LOST = "run_interrupted", "conversation_busy"


def _is_answer(event):
    return event["type"] == "run_finished" and event["result"]["stop_reason"] == "completed"


def shown_text(events):
    """What a page shows: the text of each step, without what was discarded."""
    steps = [""]
    for event in events:
        if event["type"] == "step_started":
            steps.append("")
        elif event["type"] == "text_delta":
            steps[-1] += event["text"]
        elif event["type"] == "discarded":
            steps[-1] = ""
    return [text for text in steps if text]


def violations(trial):
    """Each rule that the trial broke, with the evidence."""
    replies = [m for m in trial.messages if isinstance(m, AssistantMessage)]
    calls = {call.id: call for reply in replies for call in reply.tool_calls}
    results = [r for m in trial.messages if isinstance(m, ToolResultMessage) for r in m.results]
    found = {}
    for events in trial.followers:
        if (shown := shown_text(events)) != (stored := [reply.text for reply in replies]):
            found["text"] = shown, stored
        for kind in "tool_started", "tool_finished":
            seen = Counter(event["call"]["id"] for event in events if event["type"] == kind)
            if seen != Counter(list(calls)):
                found[kind] = {id: seen[id] for id in {*seen, *calls} if seen[id] != (id in calls)}

    texts = Counter(m.content for m in trial.messages[1:] if isinstance(m, UserMessage))
    for text, accepted in trial.sent.items():
        if texts[text] not in ((0, 1) if accepted is None else (accepted,)):
            found["message"] = text, accepted, texts[text]
    accepted = [text for text in trial.sent if trial.sent[text]]
    if "message" not in found and [text for text in texts if text in accepted] != accepted:
        found["order"] = list(texts)
    if not isinstance(trial.messages[-1], AssistantMessage):
        found["unanswered"] = trial.messages[-1]

    paid = [calls[r.tool_call_id].arguments["step"] for r in results if r.content == "paid"]
    if len(set(trial.payments)) < len(trial.payments) or not set(paid) <= set(trial.payments):
        found["payment"] = trial.payments, paid
    return found
