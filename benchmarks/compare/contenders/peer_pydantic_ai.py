from pydantic_ai import Agent, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from workload import INSTRUCTIONS, MODEL


class Contender:
    def __init__(self, tools, steps=None):
        self.agent = Agent(OpenAIChatModel(MODEL), instructions=INSTRUCTIONS, tools=tools)
        self.limits = UsageLimits(request_limit=steps) if steps else None

    async def run(self, prompt):
        return (await self.agent.run(prompt, usage_limits=self.limits)).output

    async def stream(self, prompt, pieces):
        async with self.agent.run_stream(prompt) as result:
            async for piece in result.stream_text(delta=True):
                pieces.append(piece)
        return "".join(pieces)
