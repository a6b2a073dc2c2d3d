"""The application's own exceptions, raised inside a streamed run."""

import asyncio

import pytest
from fastapi import HTTPException
from fastapi.responses import JSONResponse

from agentloop import Agent, Client, Context, WithArtifact
from agentloop.fastapi import RunResponse
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import events_of
from tests.loop.scripts import call, playing, results


class OverQuota(Exception):
    pass


def raising(error, where):
    async def refuse(*args):
        await asyncio.sleep(0.01)
        raise error

    return {"client": Client(around_request=refuse)} if where == "around" else {where: refuse}


def route(app, agent, **options):
    app.get("/")(lambda: RunResponse(agent.stream("Hi"), **options))


@pytest.mark.parametrize("where", ["check_prompt", "instructions", "prepare", "around"])
@pytest.mark.parametrize("error", [HTTPException(402, "Top up", {"x-plan": "free"}), OverQuota()])
async def test_before_the_first_request_it_reaches_the_apps_handlers(app, http, where, error):
    answer = JSONResponse({"detail": "Top up"}, 402, {"x-plan": "free"})
    app.add_exception_handler(OverQuota, lambda request, error: answer)
    route(app, Agent(ScriptedModel([]), **raising(error, where)))
    response = await http.get("/")
    assert (response.status_code, response.json()) == (402, {"detail": "Top up"})
    assert response.headers["x-plan"] == "free"


@pytest.mark.parametrize("followed", [False, True])
async def test_later_the_error_event_has_its_status_and_detail(app, http, store, followed):
    def until_broke(args):
        if results(args):
            raise HTTPException(402, {"owed": 5})
        return args

    agent = Agent(ScriptedModel([call("work")]), tools=[playing("ok")], prepare=until_broke)
    conversation = agent.conversation(id="c", store=store)
    if followed:
        await conversation.start("Hi")
    app.get("/")(lambda: RunResponse(conversation.follow() if followed else agent.stream("Hi")))
    response = await http.get("/")
    last = events_of(response.text)[-1]
    assert (response.status_code, last["type"]) == (200, "error")
    assert (last["status"], last["code"], last["detail"]) == (402, "http_error", {"owed": 5})


@pytest.mark.parametrize("slow", ["prepare", "model"])
async def test_a_slow_start_does_not_hold_the_response_back(app, http, slow):
    async def wait(args):
        await heard.wait()
        return args if slow == "prepare" else "Hello."

    heard = asyncio.Event()
    if slow == "prepare":
        route(app, Agent(ScriptedModel(["Hello."]), prepare=wait), heartbeat=0.05)
    else:
        route(app, Agent(ScriptedModel([wait])), heartbeat=600)
    async with http.stream("GET", "/") as response:
        heard.set()
        kinds = [event["type"] for event in events_of((await response.aread()).decode())]
    assert kinds == ["step_started", "text_delta", "run_finished"]


@pytest.mark.parametrize("show", [(), ("progress", "artifacts")])
async def test_progress_and_artifacts_are_sent_only_if_shown(app, http, show):
    async def draw(context: Context):
        context.progress("half-way")
        return WithArtifact("Drawn.", "the-chart")

    route(app, Agent(ScriptedModel([call("draw"), "Done."]), tools=[draw]), show=show)
    text = (await http.get("/")).text
    assert ("half-way" in text, "the-chart" in text, "Drawn" in text) == (*[bool(show)] * 2, False)
