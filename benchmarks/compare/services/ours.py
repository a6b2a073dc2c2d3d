import contextlib
import os
import uuid

from fastapi import FastAPI
from workload import INSTRUCTIONS, MODEL

from agentloop import Agent, Client
from agentloop.fastapi import ChatRequest, RunResponse, add_exception_handlers


def build(tools, postgres=False, pyqwest=False, **settings):
    if pyqwest:
        from services import over_pyqwest
    client = over_pyqwest.client() if pyqwest else Client(**settings)
    agent = Agent(f"openai-chat:{MODEL}", instructions=INSTRUCTIONS, tools=tools, client=client)
    store = None
    if postgres:
        from agentloop.stores import PostgresStore

        store = PostgresStore(os.environ["DATABASE_URL"])

    @contextlib.asynccontextmanager
    async def lifespan(app):
        async with agent, store or contextlib.nullcontext():
            yield

    app = FastAPI(lifespan=lifespan)
    add_exception_handlers(app)

    @app.post("/chat", response_class=RunResponse)
    async def chat(body: ChatRequest):
        if store:
            conversation = agent.conversation(id=uuid.uuid4().hex, store=store)
            return RunResponse(conversation.stream(body.prompt))
        return RunResponse(agent.stream(body.prompt, body.history))

    return app
