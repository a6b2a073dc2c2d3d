import asyncio
import contextvars
from typing import Annotated

import pytest
from fastapi import BackgroundTasks, Depends
from fastapi.middleware.gzip import GZipMiddleware
from pydantic import BaseModel

from agentloop import (
    Agent,
    AssistantMessage,
    Context,
    Ladder,
    ModelError,
    Reply,
    SelfCorrect,
    ToolCall,
    UnfixableError,
    tool,
)
from agentloop.fastapi import ChatRequest, RunResponse, transcript
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import Gate, events_of, streamed_text, until

HELLO = {"prompt": "Hello"}


def route(app, agent, **options):
    @app.post("/chat", response_class=RunResponse)
    async def chat(body: ChatRequest) -> RunResponse:
        return RunResponse(agent.stream(body.prompt, body.history), **options)


@pytest.mark.parametrize(("show", "values"), [((), []), ("output", [{}, {"a": "b"}])])
async def test_partial_output_is_sent_only_where_output_is_shown(app, http, show, values):
    @app.post("/chat", response_class=RunResponse)
    async def chat() -> RunResponse:
        agent = Agent(ScriptedModel(['{"a": "b"}']))
        return RunResponse(agent.stream("?", partial_output=True), show=show)

    events = events_of((await http.post("/chat")).text)
    assert [event["value"] for event in events if event["type"] == "partial_output"] == values


async def test_a_run_arrives_as_named_events_with_proxy_safe_headers(app, http):
    call = ToolCall(id="c1", name="clock")
    clock = tool(lambda: "noon", name="clock")
    route(app, Agent(ScriptedModel([call, "At noon."]), tools=[clock]), headers={"x-mine": "1"})

    response = await http.post("/chat", json=HELLO)

    assert events_of(response.text) == [
        {"type": "step_started", "step": 1},
        {"type": "tool_started", "call": {"id": "c1", "name": "clock"}},
        {"type": "tool_finished", "call": {"id": "c1", "name": "clock", "outcome": "ok"}},
        {"type": "step_started", "step": 2},
        {"type": "text_delta", "text": "At "},
        {"type": "text_delta", "text": "noon."},
        {
            "type": "run_finished",
            "result": {"stop_reason": "completed", "text": "At noon.", "pending": []},
        },
    ]
    assert response.text.startswith("event: step_started\ndata: ")
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    assert response.headers["cache-control"] == "no-cache, no-transform"
    assert response.headers["x-accel-buffering"] == "no"
    assert response.headers["x-mine"] == "1"


async def test_heartbeats_are_sent_during_silence_even_behind_gzip(app, http):
    gate = Gate()
    app.add_middleware(GZipMiddleware, minimum_size=1)
    route(app, Agent(ScriptedModel(lambda _: gate.wait())), heartbeat=0.01)

    lines = []
    async with http.stream("POST", "/chat", json=HELLO) as response:
        async for line in response.aiter_lines():
            lines.append(line)
            if lines.count(": ping") == 3:
                gate.opened.set()

    assert streamed_text(events_of("\n".join(lines))) == "done"


async def test_a_rejected_answer_is_followed_by_discarded(app, http):
    route(app, Agent(ScriptedModel(["four", "4"]), retry_strategy=Ladder(int, SelfCorrect())))
    events = events_of((await http.post("/chat", json=HELLO)).text)
    at = events.index({"type": "discarded", "reason": "rejected"})
    assert (streamed_text(events[:at]), streamed_text(events[at:])) == ("four", "4")


async def test_no_text_can_forge_an_event_or_break_the_json(app, http):
    text = 'a\n\nevent: error\r\ndata: {"type":"error"}\r\r\u2028\x00\ud83d é'
    call = ToolCall(name="x\n\ndata: 1", arguments={"n": float("nan")})
    route(app, Agent(ScriptedModel([call, text])), show="arguments")

    events = events_of((await http.post("/chat", json=HELLO)).text)

    assert streamed_text(events) == text
    assert events[1]["call"] == {"id": call.id, "name": call.name, "arguments": {"n": None}}
    assert "error" not in [event["type"] for event in events]


async def test_an_exception_after_the_first_byte_ends_in_an_error_event(app, http, caplog):
    failure = ModelError("org-42 is over its limit", kind="rate_limit", retry_after=66.2)
    route(app, Agent(ScriptedModel([failure])))

    response = await http.post("/chat", json=HELLO)

    last = events_of(response.text)[-1]
    assert (last["type"], last["status"], last["retry_after"]) == ("error", 503, 67)
    assert "org-42" not in response.text
    assert "org-42" in caplog.text


async def test_a_bug_ends_in_an_error_event_and_reaches_dependencies_and_the_log(app, http, caplog):
    rolled_back = []

    async def transaction():
        try:
            yield
        except ZeroDivisionError:
            rolled_back.append(True)
            raise

    @app.post("/chat", dependencies=[Depends(transaction)])
    async def chat():
        return RunResponse(Agent(ScriptedModel(lambda _: 1 / 0)).stream("Hello"))

    response = await http.post("/chat")

    assert events_of(response.text)[-1]["code"] == "internal_error"
    assert "division" not in response.text
    await until(lambda: "Traceback" in caplog.text)
    assert rolled_back


async def test_dependencies_and_context_last_as_long_as_the_run(app, http):
    order, user = [], contextvars.ContextVar("user")

    async def session():
        user.set("ada")
        yield order
        order.append("closed")

    def look(context: Context[list]):
        context.deps.append(f"tool for {user.get()}")

    agent = Agent(ScriptedModel([ToolCall(name="look"), "Done."]), tools=[look])

    @app.post("/chat")
    def chat(deps: Annotated[list, Depends(session)], tasks: BackgroundTasks):
        tasks.add_task(order.append, "background")
        return RunResponse(agent.stream("Hello", deps=deps))

    await http.post("/chat")
    await until(lambda: "closed" in order)
    assert order == ["tool for ada", "background", "closed"]


async def test_openapi_describes_the_body_and_the_stream(app, http):
    route(app, Agent(ScriptedModel([])))
    schema = (await http.get("/openapi.json")).json()
    responses = schema["paths"]["/chat"]["post"]["responses"]
    assert list(responses["200"]["content"]) == ["text/event-stream"]
    assert list(schema["components"]["schemas"]["ChatRequest"]["properties"]) == [
        "prompt",
        "history",
    ]


SECRETS = {
    "thinking": "secret-thought",
    "arguments": "secret-argument",
    "results": "secret-result",
    "errors": "secret-error",
}


def agent_with_secrets():
    def look(query: str):
        return "secret-result"

    def fail():
        raise UnfixableError("secret-error")

    call = ToolCall(name="look", arguments={"query": "secret-argument"})
    first = AssistantMessage("Looking.", thinking="secret-thought", tool_calls=[call])
    model = ScriptedModel([first, ToolCall(name="fail")])
    return Agent(model, instructions="secret-instructions", tools=[look, fail])


@pytest.mark.parametrize("show", [(), *SECRETS, set(SECRETS)], ids=["none", *SECRETS, "all"])
async def test_a_client_sees_only_what_the_handler_shows(app, http, show):
    route(app, agent_with_secrets(), show=show)
    streamed = (await http.post("/chat", json=HELLO)).text
    redrawn = str(transcript((await agent_with_secrets().run("Hello")).messages, show=show))

    for seen in streamed, redrawn:
        assert {name for name, secret in SECRETS.items() if secret in seen} == (
            {show} if isinstance(show, str) else set(show)
        )
        assert "secret-instructions" not in seen
        assert "unfixable" in seen


async def test_output_and_usage_are_sent_when_asked_for(app, http):
    class Answer(BaseModel):
        n: int

    route(app, Agent(ScriptedModel(['{"n": 4}']), output_type=Answer), show={"output", "usage"})
    result = events_of((await http.post("/chat", json=HELLO)).text)[-1]["result"]
    assert (result["output"], result["usage"]["model_calls"]) == ({"n": 4}, 1)


async def test_a_model_that_does_not_stream_still_gives_text(app, http):
    class Plain:
        name = "plain"

        async def generate(self, call_args, on_event=None):
            return Reply(message=AssistantMessage("All at once."))

    route(app, Agent(Plain()))
    assert streamed_text(events_of((await http.post("/chat", json=HELLO)).text)) == "All at once."


async def test_a_transcript_hides_rejected_answers_and_corrections():
    agent = Agent(ScriptedModel(["four", "4"]), retry_strategy=Ladder(int, SelfCorrect()))
    assert transcript((await agent.run("2 + 2?")).messages) == [
        {"role": "user", "content": "2 + 2?"},
        {"role": "assistant", "content": "4"},
    ]


async def test_a_transcript_can_be_sent_whatever_was_said(app, http):
    odd = ToolCall(name="none", arguments={"\udc00": [float("nan")]})
    result = await Agent(ScriptedModel([odd, "Half \ud83d"])).run("Hi \ud800 😀")
    app.get("/history")(lambda: transcript(result.messages, show="arguments"))
    asked, called, answered = (await http.get("/history")).json()
    assert (asked["content"], answered["content"]) == ("Hi \ufffd 😀", "Half \ufffd")
    assert called["tool_calls"][0]["arguments"] == {"\ufffd": [None]}


async def test_a_transcript_follows_a_call_from_waiting_to_running_to_done(store):
    gate = Gate()
    pay = tool(gate.wait, name="pay", needs_approval=True)
    agent = Agent(ScriptedModel([ToolCall(id="c1", name="pay"), "Paid."]), tools=[pay])

    async def outcome():
        conversation = agent.conversation(id="a", store=store)
        await conversation.load()
        return transcript(conversation)[1]["tool_calls"][0]["outcome"]

    conversation = agent.conversation(id="a", store=store)
    await conversation.run("Pay")
    assert await outcome() == "awaiting_approval"
    resumed = asyncio.create_task(conversation.resume(approvals={"c1": True}))
    await gate.reached.wait()
    assert await outcome() == "running"
    gate.opened.set()
    await resumed
    assert await outcome() == "ok"


@pytest.mark.parametrize(
    ("options", "error", "mend"),
    [
        ({"show": "everything"}, ValueError, "Choose from: 'thinking'"),
        ({"show": True}, TypeError, "Pass a set"),
        ({"heartbeat": 0}, ValueError, "seconds above 0"),
        ({"events": "Hello"}, TypeError, "takes agent.stream"),
    ],
)
def test_a_wrong_argument_error_says_how_to_fix_it(options, error, mend):
    with pytest.raises(error, match=mend):
        RunResponse(**{"events": Agent(ScriptedModel([])).stream("Hello")} | options)
