from agno.agent import Agent
from agno.models.openai import OpenAIChat
from workload import INSTRUCTIONS, MODEL


class Contender:
    def __init__(self, tools, steps=None):
        self.agent = Agent(
            model=OpenAIChat(id=MODEL), instructions=INSTRUCTIONS, tools=tools, telemetry=False
        )

    async def run(self, prompt):
        output = await self.agent.arun(prompt)
        if output.status != "COMPLETED":
            raise RuntimeError(output.content)
        return output.content

    async def stream(self, prompt, pieces):
        async for event in self.agent.arun(prompt, stream=True):
            if event.event == "RunContent":
                pieces.append(event.content or "")
            elif event.event == "RunError":
                raise RuntimeError(event.content)
        return "".join(pieces)
