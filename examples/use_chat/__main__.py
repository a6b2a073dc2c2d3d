"""Serve a React chat page on this machine. With no --model it is scripted, and needs no key."""

import argparse
import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles

from agentloop import Agent, CallArgs, Context, ToolCall, ToolResultMessage, UserMessage, tool
from agentloop.fastapi import (
    VercelRequest,
    VercelResponse,
    add_exception_handlers,
    wait_for_runs,
)
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel


@tool(needs_approval=True, idempotent=False)
async def book_table(context: Context, guests: int) -> str:
    """Book a table for tonight."""
    context.progress("Calling the restaurant")
    await asyncio.sleep(1)
    return f"A table for {guests} is booked."


@tool(external=True)
def time_zone() -> str:
    """The time zone of the user's browser."""
    raise NotImplementedError("chat.jsx carries this out")


def script(call_args: CallArgs) -> str | ToolCall:
    last = call_args.messages[-1]
    if isinstance(last, ToolResultMessage):
        return "I did not do that." if last.results[0].is_error else str(last.results[0].content)
    prompts = [m.content for m in call_args.messages if isinstance(m, UserMessage)]
    *files, text = [prompts[-1]] if isinstance(prompts[-1], str) else prompts[-1]
    if "book" in str(text).lower():
        return ToolCall(name="book_table", arguments={"guests": 2})
    if "zone" in str(text).lower():
        return ToolCall(name="time_zone")
    return f"Message {len(prompts)} has {len(files)} files, and says: {text}"


parser = argparse.ArgumentParser(prog="python -m examples.use_chat", description=__doc__)
parser.add_argument("--model", metavar="PROVIDER:NAME")
parser.add_argument("--port", type=int, default=8000)
parser.add_argument("--data", type=Path, default=Path(__file__).with_name("chats.db"))
given = parser.parse_args()

agent = Agent(given.model or ScriptedModel(script, delay=0.03), tools=[book_table, time_zone])
store = SQLiteStore(given.data)  # with users, give each store.for_tenant(user)
SHOW = "arguments", "results", "progress"


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with agent, store:
        yield
        await wait_for_runs(timeout=5)


app = FastAPI(lifespan=lifespan)
add_exception_handlers(app)


class ChatBody(VercelRequest):
    max_attachments = 4


@app.post("/api/chat", response_class=VercelResponse)
async def chat(body: ChatBody) -> VercelResponse:
    return VercelResponse(body.stream(agent, store), body, show=SHOW)


@app.get("/api/chat/{id}")
async def messages(id: str) -> list[dict[str, Any]]:
    conversation = agent.conversation(id=id, store=store)
    await conversation.load()
    return VercelResponse.messages(conversation, show=SHOW)


@app.get("/api/chat/{id}/stream", response_class=VercelResponse)
async def resume(id: str) -> VercelResponse:
    return VercelResponse(agent.conversation(id=id, store=store).follow(), show=SHOW)


@app.post("/api/chat/{id}/cancel")
async def cancel(id: str) -> bool:
    return await agent.conversation(id=id, store=store).cancel()


app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
uvicorn.run(app, port=given.port, timeout_graceful_shutdown=5)
