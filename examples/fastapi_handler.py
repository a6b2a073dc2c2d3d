"""Run an agent in a plain FastAPI handler. One `Agent` serves every request.

    pip install ".[fastapi]"
    python examples/fastapi_handler.py

That sends the app three requests, in process. To serve it, install uvicorn and run:

    uvicorn examples.fastapi_handler:app

The model is scripted, so this needs no key. For a real one, put "provider:name" in its place.
For streaming, stored conversations and approvals, see `agentloop.fastapi`.
"""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated

import httpx
from fastapi import Depends, FastAPI, HTTPException
from pydantic import BaseModel, StringConstraints

from agentloop import (
    Agent,
    CallArgs,
    Context,
    Limits,
    ModelError,
    StopReason,
    ToolCall,
    ToolResultMessage,
    UserMessage,
)
from agentloop.testing import ScriptedModel


@dataclass
class Orders:
    """Stands in for your database. A real one holds a pool, and opens a session for each call."""

    online: bool = True

    async def status(self, order_id: int) -> str:
        if not self.online:
            raise DatabaseDown("the orders database is not answering")
        if order_id != 42:
            raise LookupError(f"there is no order {order_id}")
        return "shipped"


class DatabaseDown(Exception):
    pass


async def order_status(context: Context[Orders], order_id: int) -> str:
    """Look up where an order is."""
    return await context.deps.status(order_id)


def script(call_args: CallArgs) -> str | ToolCall:
    match call_args.messages[-1]:
        case ToolResultMessage([result]):
            return "I cannot find it." if result.is_error else f"It has {result.content}."
        case UserMessage(str(text)) if number := re.search(r"\d{1,9}", text):
            return ToolCall(name="order_status", arguments={"order_id": int(number[0])})
    return "What is the order's number?"


orders = Orders()
agent = Agent(
    ScriptedModel(script),
    instructions="Answer questions about orders.",
    tools=[order_status],
    unfixable_errors=[DatabaseDown],
    limits=Limits(steps=5, seconds=30),
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with agent:  # closes the connections to the provider at shutdown
        yield


app = FastAPI(lifespan=lifespan)


class Question(BaseModel):
    text: Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"\w", max_length=2000)]


@app.post("/ask")
async def ask(question: Question, deps: Annotated[Orders, Depends(lambda: orders)]) -> str:
    try:
        result = await agent.run(question.text, deps=deps)
    except ModelError as error:
        raise HTTPException(502, "The model is not available.") from error
    if result.stop_reason is not StopReason.COMPLETED:
        # `result.error` says more, but that is for your logs and not for your customers.
        raise HTTPException(503, f"No answer: {result.stop_reason}.")
    return result.output


async def main() -> None:
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app") as http:
        for order_id, online in (42, True), (7, True), (42, False):
            orders.online = online
            response = await http.post("/ask", json={"text": f"Where is order {order_id}?"})
            print(response.status_code, response.text)


if __name__ == "__main__":
    asyncio.run(main())
