import asyncio
import logging

import pytest
from fastapi import Request

from agentloop import Agent, AssistantMessage, Reply, TextDelta, ToolCall, tool
from agentloop.fastapi import (
    ChatRequest,
    RunResponse,
    cancel_on_disconnect,
    transcript,
    wait_for_runs,
)
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import Gate, connected, until

HELLO = {"prompt": "Hello"}


@pytest.fixture(params=["/streamed", "/plain"])
def path(request):
    return request.param


@pytest.fixture(params=["bare", "behind middleware"])
def route(request, app, caplog):
    async def passing(request, call_next):
        return await call_next(request)

    if request.param != "bare":
        app.middleware("http")(passing)

    def add(conversation):
        @app.post("/streamed")
        async def streamed(body: ChatRequest):
            return RunResponse(conversation.stream(body.prompt))

        @app.post("/plain")
        async def plain(body: ChatRequest, request: Request):
            return (await cancel_on_disconnect(request, conversation.run(body.prompt))).output

    yield add
    assert [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING] == []


async def test_disconnecting_cancels_the_model_and_the_conversation_goes_on(
    http, route, path, store
):
    gate = Gate()
    model = ScriptedModel([lambda _: gate.wait(), "Welcome back."])
    route(Agent(model).conversation(id="a", store=store))

    async with connected(http.base_url.port, path, HELLO):
        await gate.reached.wait()
    await gate.cancelled.wait()
    await wait_for_runs()

    assert "Welcome back." in (await http.post(path, json=HELLO)).text


async def test_disconnecting_cancels_a_silent_tool(http, route, path):
    gate = Gate()
    model = ScriptedModel([ToolCall(name="wait")])
    route(conversation := Agent(model, tools=[gate.wait]).conversation())

    async with connected(http.base_url.port, path, HELLO):
        await gate.reached.wait()
    await wait_for_runs()

    assert gate.cancelled.is_set()
    assert transcript(conversation)[-1]["tool_calls"][0]["outcome"] == "interrupted"


async def test_disconnecting_lets_a_payment_finish_and_be_recorded(http, route, path):
    payment, search = Gate(), Gate()
    tools = [tool(payment.wait, name="pay", idempotent=False), tool(search.wait, name="search")]
    model = ScriptedModel([[ToolCall(name="pay"), ToolCall(name="search")]])
    route(conversation := Agent(model, tools=tools).conversation())

    async with connected(http.base_url.port, path, HELLO):
        await payment.reached.wait()
        await search.reached.wait()
    await search.cancelled.wait()
    payment.opened.set()
    await wait_for_runs()

    calls = transcript(conversation)[-1]["tool_calls"]
    assert [call["outcome"] for call in calls] == ["ok", "interrupted"]
    assert len(model.calls) == 1


async def test_disconnecting_at_once_logs_nothing(http, route, path):
    route(Agent(ScriptedModel(lambda _: Gate().wait())).conversation())
    idle = len(asyncio.all_tasks())
    for turns in range(25):
        async with connected(http.base_url.port, path, HELLO):
            for _ in range(turns):
                await asyncio.sleep(0)
        await http.get("/")
        await wait_for_runs()
    await until(lambda: len(asyncio.all_tasks()) <= idle)


async def test_a_client_that_does_not_read_holds_the_run_back(http, route):
    class Endless:
        name, sent = "endless", 0

        async def generate(self, call_args, on_event=None):
            while self.sent < 2000:
                await on_event(TextDelta("x" * 65536))
                self.sent += 1
            return Reply(message=AssistantMessage("x"))

    route(Agent(model := Endless()).conversation())
    async with connected(http.base_url.port, "/streamed", HELLO):
        seen = 0
        while not seen or model.sent != seen:
            seen = model.sent
            await asyncio.sleep(0.05)
        assert model.sent < 1000  # what the sockets' own buffers hold
    await wait_for_runs()
    assert model.sent < 1000
