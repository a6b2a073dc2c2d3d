"""A worker process: `python -m tests.temporal.worker ADDRESS QUEUE FOLDER [STORE]`."""

import asyncio
import os
import sys
from pathlib import Path

from temporalio.client import Client
from temporalio.worker import Worker

from agentloop import Agent, Limits, UserMessage, tool
from agentloop.stores import PostgresStore, SQLiteStore
from agentloop.temporal import AgentWorkflow, agent_activity
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call, forever, results


@tool(idempotent=False, needs_approval=True)
async def refund():
    return "Refunded."


def talk(args):
    said = ", ".join(m.content for m in args.messages if isinstance(m, UserMessage))
    replies = ["Working.", call("work", step=2)], [f"You said: {said}.", call("refund")]
    return [*replies, "and on " * 10_000][len(results(args))]


async def main(address, queue, folder, location=""):
    log = Path(folder, "calls")

    async def work(step: int):
        """The first call at step 2 hangs, for the test to kill its worker."""
        again = f"{step} " in log.read_text()
        with log.open("a") as file:
            file.write(f"{step} {os.getpid()}\n")
        if step == 2 and not again:
            await forever()

    model = ScriptedModel(lambda args: call("work", step=len(results(args))))
    agents = {
        name: Agent(model, tools=[tool(work, idempotent=idempotent)], limits=Limits(steps=5))
        for name, idempotent in {"reader": True, "payer": False}.items()
    }
    agents["talker"] = Agent(
        ScriptedModel(talk, delay=0.01), tools=[tool(work, idempotent=True), refund]
    )
    kind = PostgresStore if location.startswith("postgresql:") else SQLiteStore
    activity = agent_activity(agents, kind(location or Path(folder, "db"), lease=1))
    client = await Client.connect(address)
    await Worker(
        client,
        task_queue=queue,
        workflows=[AgentWorkflow],
        activities=[activity],
        max_cached_workflows=0,  # or the server first waits 10 s for the dead worker's cache
    ).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
