"""What a plain handler's client gets when uvicorn's grace period ends."""

import asyncio

import pytest
import uvicorn
from fastapi import HTTPException, Request, Response

from agentloop import Agent
from agentloop.fastapi import add_exception_handlers, cancel_on_disconnect
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import Gate, client_of, until


async def response_at_shutdown(app, on_error=None):
    gate = Gate()

    @app.post("/chat")
    async def chat(request: Request):
        agent = Agent(ScriptedModel(lambda _: gate.wait()))
        try:
            return await cancel_on_disconnect(request, agent.run("Hello"))
        except HTTPException as error:
            if on_error is None:
                raise
            return on_error(error)

    config = uvicorn.Config(app, port=0, timeout_graceful_shutdown=0, log_config=None, ws="none")
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve())
    await until(lambda: server.started)
    async with client_of(
        f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
    ) as http:
        response = asyncio.create_task(http.post("/chat"))
        await gate.reached.wait()
        server.should_exit = True
        await serving
        return await response


@pytest.mark.parametrize("with_handlers", [True, False])
async def test_the_client_gets_the_shutting_down_problem(app, with_handlers):
    if with_handlers:
        add_exception_handlers(app)
    response = await response_at_shutdown(app)
    assert response.status_code == 503
    assert response.headers["content-type"] == "application/problem+json"
    assert response.json() == {
        "title": "Service Unavailable",
        "status": 503,
        "code": "shutting_down",
        "detail": "The server is shutting down. Try again.",
    }


async def test_the_handler_can_catch_it_as_an_http_exception(app):
    response = await response_at_shutdown(app, lambda error: [error.status_code, error.detail])
    assert response.json() == [503, "The server is shutting down. Try again."]


@pytest.mark.parametrize("handled", [HTTPException, HTTPException.__base__, 503])
async def test_the_apps_own_exception_handler_is_kept(app, handled):
    app.add_exception_handler(handled, lambda request, error: Response("ours", error.status_code))
    response = await response_at_shutdown(app)
    assert (response.status_code, response.text) == (503, "ours")
