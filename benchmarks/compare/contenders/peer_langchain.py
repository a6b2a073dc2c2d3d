from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from workload import INSTRUCTIONS, MODEL


class Contender:
    def __init__(self, tools, steps=None):
        self.agent = create_agent(ChatOpenAI(model=MODEL), tools, system_prompt=INSTRUCTIONS)

    async def run(self, prompt):
        state = await self.agent.ainvoke({"messages": [{"role": "user", "content": prompt}]})
        return state["messages"][-1].content

    async def stream(self, prompt, pieces):
        state = {"messages": [{"role": "user", "content": prompt}]}
        async for chunk, _ in self.agent.astream(state, stream_mode="messages"):
            pieces.append(chunk.content)
        return "".join(pieces)
