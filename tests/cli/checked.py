"""An agent in a module of its own, because its tool imports jsonschema."""

from agentloop import Agent, Ladder, SelfCorrect, ToolCall, tool
from agentloop.testing import ScriptedModel

SCHEMA = {"type": "object", "properties": {"id": {}}, "required": ["id"]}


def is_odd(number, context):
    if number % 2 == 0:
        raise ValueError("That is even.")


agent = Agent(
    ScriptedModel([ToolCall(name="find"), "2", "3"]),
    tools=[tool(lambda id: id, name="find", parameters=SCHEMA)],
    retry_strategy=Ladder(int, SelfCorrect(), verify=is_odd),
)
