"""Events that are there together go out in one write."""

import asyncio
import re

import httpx
import pytest
from fastapi import FastAPI, Response

from agentloop import Agent, AssistantMessage, ModelError, Reply, TextDelta, ToolCall
from agentloop.fastapi import AGUIRequest, AGUIResponse, RunResponse, VercelResponse
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import events_of, until

AGUI = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Hi"}]}
RESPONSES = {
    "events": RunResponse,
    "vercel": VercelResponse,
    "ag-ui": lambda events: AGUIResponse(events, AGUIRequest.model_validate(AGUI)),
}


@pytest.fixture(params=RESPONSES)
def respond(request):
    return RESPONSES[request.param]


class Bursts:
    """A model that gives each burst of deltas at once, when the one before has been written."""

    name = "bursts"

    def __init__(self, writes, *bursts):
        self.writes, self.bursts = writes, bursts

    async def generate(self, call_args, on_event=None):
        text = ""
        for burst in self.bursts:
            await until(lambda sent=text: text_of("".join(self.writes)) == sent)
            for delta in burst:
                if isinstance(delta, Exception):
                    raise delta
                await on_event(TextDelta(delta))
                text += delta
        return Reply(message=AssistantMessage(text))


def deltas_of(text):
    events = events_of(text.replace("data: [DONE]", ""))
    kinds = "text_delta", "text-delta", "TEXT_MESSAGE_CONTENT"
    return [event.get("text", event.get("delta")) for event in events if event["type"] in kinds]


def text_of(text):
    return "".join(deltas_of(text))


async def get(response, writes):
    """Request an app that returns the response, and note the body of each ASGI send."""
    app = FastAPI()
    app.get("/")(lambda: response)

    async def send(message):
        if message["type"] == "http.response.body":
            writes.append(message["body"].decode())

    scope = {"type": "http", "method": "GET", "path": "/", "headers": [], "query_string": b""}
    await app(scope, asyncio.Event().wait, send)


@pytest.mark.parametrize("kind", [RunResponse, VercelResponse])
async def test_repeated_headers_are_kept_and_defaults_can_be_replaced(kind):
    app = FastAPI()

    @app.get("/")
    async def chat(response: Response):
        response.set_cookie("session", "s")
        response.set_cookie("csrf", "c")
        response.headers["Cache-Control"] = "private"
        return kind(Agent(ScriptedModel(["Hi"])).stream("Hi"), headers=response.headers)

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        got = await client.get("http://app.test/")
    assert dict(got.cookies) == {"session": "s", "csrf": "c"}
    assert (got.headers["cache-control"], got.headers["x-accel-buffering"]) == ("private", "no")


async def test_each_burst_is_one_write_and_none_waits_for_the_next(respond):
    writes, bursts = [], [["a", "b", "c"], ["d"], ["e", "f"]]
    await get(respond(Agent(Bursts(writes, *bursts)).stream("Hi")), writes)
    assert list(filter(None, map(deltas_of, writes))) == bursts


async def test_a_large_burst_is_split_into_writes_of_a_bounded_size(respond):
    writes, burst = [], ["x" * 1000] * 500
    await get(respond(Agent(Bursts(writes, burst)).stream("Hi")), writes)
    sizes = [len(write) for write in writes if deltas_of(write)[:1] == burst[:1]]
    assert deltas_of("".join(writes)) == burst
    assert 7 < len(sizes) < 16
    assert max(sizes[:-1]) < 70_000


async def test_the_text_before_a_failure_is_sent_before_the_error(respond):
    writes, failure = [], ModelError("Refused.", kind="auth")
    await get(respond(Agent(Bursts(writes, ["a"], ["b", "c", failure])).stream("Hi")), writes)
    before, error, _ = re.split('("type":"(?:error|RUN_ERROR)")', "".join(writes))
    assert error
    assert deltas_of(before.rpartition("\n\n")[0]) == ["a", "b", "c"]


async def test_a_follower_gets_a_stored_run_in_one_write_with_an_id_for_each_event(store):
    def clock():
        return "noon"

    agent = Agent(ScriptedModel([ToolCall(name="clock"), "At noon."]), tools=[clock])
    conversation, writes = agent.conversation(id="a", store=store), []
    await conversation.run("When?")

    await get(RunResponse(conversation.follow()), writes)

    (write,) = filter(None, writes)
    ids = re.findall("^id: (.+)$", write, re.MULTILINE)
    assert len(set(ids)) == len(events_of(write)) == 6
    async with conversation.follow(after=ids[3]) as events:
        assert [event.type async for event in events] == ["text_delta", "run_finished"]


async def test_a_response_that_has_sent_heartbeats_leaves_no_task():
    writes, tasks = [], asyncio.all_tasks()

    async def answer(_):
        await until(lambda: ": ping\n\n" in writes)
        return "Hi."

    await get(RunResponse(Agent(ScriptedModel(answer)).stream("Hi"), heartbeat=0.01), writes)
    assert asyncio.all_tasks() == tasks
