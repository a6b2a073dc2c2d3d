"""Citations reach a page as web links, live, after a reconnection and after a reload."""

import json

import httpx
import pytest
from fastapi import FastAPI

from agentloop import Agent, AssistantMessage, Citation, ToolCall, dump_messages, load_messages
from agentloop.fastapi import RunResponse, transcript
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel

MET = Citation("https://met.example/oslo?d=1&u=%20", "Oslo <b>today</b>")
ODD = Citation('HTTP://a.example/x y"><img>\n', "")
UNSAFE = ["javascript:alert(1)", " https://a.example", "data:text/html,x", "//a.example", "https:x"]
SHOWN = [
    {"url": MET.url, "title": MET.title},
    {"url": "HTTP://a.example/x%20y%22%3E%3Cimg%3E%0A", "title": ""},
]


def note() -> str:
    return "Noted"


def researcher():
    first = AssistantMessage("Looking.", tool_calls=[ToolCall(name="note")], citations=[MET])
    answer = AssistantMessage("Rain.", citations=[MET, ODD, *map(Citation, UNSAFE)])
    return Agent(ScriptedModel([first, answer, "Bye."]), tools=[note])


async def last_event(events):
    app = FastAPI()
    app.get("/")(lambda: RunResponse(events))
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
        lines = (await http.get("http://app/")).text.splitlines()
    return json.loads([line for line in lines if line.startswith("data:")][-1][5:])


async def test_a_stream_a_follower_and_a_transcript_show_only_web_links(tmp_path):
    agent = researcher()
    async with SQLiteStore(tmp_path / "db") as store:
        live = await last_event(agent.conversation(id="c", store=store).stream("Oslo?"))
    async with SQLiteStore(tmp_path / "db") as store:
        reopened = agent.conversation(id="c", store=store)
        followed = await last_event(reopened.follow())
        await reopened.load()
    assert live["result"]["citations"] == followed["result"]["citations"] == SHOWN
    assert [entry.get("citations") for entry in transcript(reopened)] == [None, SHOWN[:1], SHOWN]


async def test_a_result_has_the_citations_of_its_own_run_and_a_dump_keeps_them():
    conversation = researcher().conversation()
    first, second = await conversation.run("Oslo?"), await conversation.run("Thanks")
    assert first.citations == (MET, ODD, *map(Citation, UNSAFE))
    assert first.to_dict()["citations"][0] == SHOWN[0]
    assert second.citations == ()
    assert load_messages(dump_messages(second.messages)) == second.messages


def test_a_citation_that_is_not_text_is_refused():
    with pytest.raises(TypeError, match="must be strings"):
        Citation(None)
    with pytest.raises(TypeError, match="Expected a Citation"):
        AssistantMessage("Hi", citations=["https://a.example"])
