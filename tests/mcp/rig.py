"""Starting the test server, and calling its tools through an agent."""

import asyncio
import json
import os
import sys
from pathlib import Path

from agentloop import Agent, ErrorRegistry, ToolCall, ToolFinished
from agentloop.testing import ScriptedModel

COMMAND = [sys.executable, Path(__file__).with_name("server.py")]
RAW_COMMAND = [sys.executable, Path(__file__).with_name("raw_server.py")]


class HttpServer:
    def __init__(self, command=COMMAND, **env):
        self.command, self.env, self.port = command, env, 0

    async def start(self):
        self.process = await asyncio.create_subprocess_exec(
            *self.command, str(self.port), env=os.environ | self.env, stdout=asyncio.subprocess.PIPE
        )
        self.port = int(await self.process.stdout.readline())
        self.url = f"http://127.0.0.1:{self.port}/mcp"

    async def kill(self):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.wait()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exc_info):
        await self.kill()


def agent_for(tools, *script, errors=None, **settings):
    model = ScriptedModel([*script, "done"])
    return Agent(model, tools=tools, errors=errors or ErrorRegistry(backoff=0), **settings)


def call(name, /, **arguments):
    return ToolCall(name=name, arguments=arguments)


async def outcome(tools, name, /, **arguments):
    """The `ToolFinished` of one call that a model makes."""
    events = []
    await agent_for(tools, call(name, **arguments)).run("go", on_event=events.append)
    return next(event for event in events if isinstance(event, ToolFinished))


async def state(tools):
    return json.loads((await outcome(tools, "state")).result.content)


async def until(tools, **expected):
    async with asyncio.timeout(60):
        while not expected.items() <= (await state(tools)).items():
            await asyncio.sleep(0.02)


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True
