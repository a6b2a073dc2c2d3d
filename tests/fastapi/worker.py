"""One uvicorn worker of a service with started runs, on the PostgreSQL database at DATABASE.

A prompt is the JSON of a plan: the tools to call at each step. Each payment is a line in PAYMENTS.
SHUTDOWN is the `timeout` of `wait_for_runs` as JSON. Without it, the lifespan does not wait.
"""

import asyncio
import json
import os
import signal
from contextlib import asynccontextmanager
from typing import Annotated

import uvicorn
from fastapi import Body, FastAPI, Header

from agentloop import Agent, Context, Limits, ToolResultMessage, tool
from agentloop.fastapi import RunResponse, add_exception_handlers, wait_for_runs
from agentloop.stores import PostgresStore
from agentloop.testing import ScriptedModel
from tests.loop.scripts import call


@tool(idempotent=False)
async def pay(context: Context, step: int, seconds: float):
    with open(os.environ["PAYMENTS"], "a") as payments:
        payments.write(f"{context.deps} {step}\n")
    await asyncio.sleep(seconds)
    return "paid"


@tool(idempotent=True)
async def look(step: int, seconds: float):
    await asyncio.sleep(seconds)
    return "seen"


def reply(call_args):
    """Unless the plan is `repeatable`, no two attempts at a step have the same text."""
    plan = json.loads(call_args.messages[0].content)
    step = sum(isinstance(message, ToolResultMessage) for message in call_args.messages)
    attempt = "é" if plan.get("repeatable") else os.urandom(2).hex()
    text = " ".join(f"{step}.{word}.{attempt}" for word in range(plan["words"]))
    tools = plan["steps"][step] if step < len(plan["steps"]) else {}
    return [text, *(call(name, step=step, seconds=seconds) for name, seconds in tools.items())]


@asynccontextmanager
async def lifespan(app):
    async with store:
        yield
        if "SHUTDOWN" in os.environ:
            await wait_for_runs(timeout=json.loads(os.environ["SHUTDOWN"]))


agent = Agent(ScriptedModel(reply, delay=0.03), tools=[pay, look], limits=Limits(steps=100))
store = PostgresStore(os.environ["DATABASE"], lease=float(os.environ["LEASE"]))
app = FastAPI(lifespan=lifespan)
add_exception_handlers(app)


@app.post("/{id}/start")
async def start(id: str, prompt: Annotated[str | None, Body(embed=True)] = None):
    return await agent.conversation(id=id, store=store).start(prompt, deps=id)


@app.get("/{id}/events")
async def events(id: str, last_event_id: Annotated[str | None, Header()] = None):
    return RunResponse(agent.conversation(id=id, store=store).follow(after=last_event_id))


@app.post("/{id}/send")
async def send(id: str, text: Annotated[str, Body(embed=True)]):
    return await agent.conversation(id=id, store=store).send(text)


@app.post("/{id}/cancel")
async def cancel(id: str):
    return await agent.conversation(id=id, store=store).cancel()


# uvicorn raises SIGTERM again once it has shut down, which would end the process before its loop.
signal.signal(signal.SIGTERM, lambda *_: None)
uvicorn.run(app, port=0, timeout_graceful_shutdown=0, access_log=False, ws="none")
