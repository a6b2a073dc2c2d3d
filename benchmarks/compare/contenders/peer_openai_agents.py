from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI
from workload import INSTRUCTIONS, MODEL

set_tracing_disabled(True)


class Contender:
    def __init__(self, tools, steps=None):
        self.agent = Agent(
            name="support",
            instructions=INSTRUCTIONS,
            model=OpenAIChatCompletionsModel(MODEL, AsyncOpenAI()),
            tools=[function_tool(tool) for tool in tools],
        )
        self.limits = {"max_turns": steps} if steps else {}

    async def run(self, prompt):
        return (await Runner.run(self.agent, prompt, **self.limits)).final_output

    async def stream(self, prompt, pieces):
        async for event in Runner.run_streamed(self.agent, prompt).stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta":
                pieces.append(event.data.delta)
        return "".join(pieces)
