from fastapi import FastAPI, Request, Response
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.ui.vercel_ai import VercelAIAdapter
from workload import INSTRUCTIONS, MODEL


def build(tools):
    agent = Agent(OpenAIChatModel(MODEL), instructions=INSTRUCTIONS, tools=tools)
    app = FastAPI()

    @app.post("/chat")
    async def chat(request: Request) -> Response:
        return await VercelAIAdapter.dispatch_request(request, agent=agent)

    return app
