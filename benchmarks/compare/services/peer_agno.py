from agno.agent import Agent
from agno.models.openai import OpenAIChat
from agno.os import AgentOS
from workload import INSTRUCTIONS, MODEL


def build(tools):
    model = OpenAIChat(id=MODEL)
    agent = Agent(
        id="support", model=model, instructions=INSTRUCTIONS, tools=tools, telemetry=False
    )
    return AgentOS(agents=[agent], telemetry=False).get_app()
