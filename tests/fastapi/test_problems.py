import asyncio

import pytest
from fastapi import Request, Response

from agentloop import (
    Agent,
    AssistantMessage,
    ConversationBusy,
    FinishReason,
    Ladder,
    Limits,
    ModelError,
    Reply,
    ToolCall,
    TransientError,
    UnfixableError,
    load_messages,
    tool,
)
from agentloop.fastapi import RunResponse, add_exception_handlers, cancel_on_disconnect
from agentloop.stores import SQLiteStore
from agentloop.testing import ScriptedModel
from tests.fastapi.serving import Gate, events_of


def failing(kind, **fields):
    return Agent(ScriptedModel([ModelError("secret", kind=kind, **fields)]))


def calling(error=None, limits=None, **options):
    def work(note: str):
        if error:
            raise error

    model = ScriptedModel([ToolCall(id="c1", name="work", arguments={"note": "secret"})])
    return Agent(model, tools=[tool(work, **options)], limits=limits)


def ending(reason):
    return Agent(ScriptedModel([Reply(message=AssistantMessage("secret"), finish_reason=reason)]))


def route(app, agent, **options):
    add_exception_handlers(app, **options)

    @app.post("/ask")
    async def ask(request: Request):
        return (await cancel_on_disconnect(request, agent.run("Hello"))).output


def problem_in(response):
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert problem["status"] == response.status_code
    assert problem["title"] and problem["detail"]
    return response.status_code, problem["code"]


@pytest.mark.parametrize(
    ("agent", "status", "code", "retry_after"),
    [
        (failing("auth", status_code=401), 502, "model_error", None),
        (failing("quota", status_code=429, retry_after=5), 502, "model_error", None),
        (failing("rate_limit", status_code=429, retry_after=90.5), 503, "model_unavailable", "91"),
        (failing("overloaded", retry_after=float("inf")), 503, "model_unavailable", None),
        (failing("timeout", retryable=False), 504, "model_timeout", None),
        (failing("context_overflow"), 413, "context_overflow", None),
        (Agent("openai:gpt-5"), 502, "model_error", None),
        (calling(UnfixableError("secret")), 502, "unfixable_error", None),
        (calling(TransientError("secret", retry_after=120)), 503, "unfixable_error", "120"),
        (calling(limits=Limits(steps=1)), 422, "step_limit", None),
        (calling(needs_approval=True), 409, "awaiting_approval", None),
        (ending(FinishReason.LENGTH), 502, "truncated", None),
        (ending(FinishReason.REFUSAL), 422, "refused", None),
        (
            Agent(ScriptedModel(["a"], delay=60), limits=Limits(seconds=0.01)),
            504,
            "time_limit",
            None,
        ),
        (
            Agent(ScriptedModel(["secret"]), retry_strategy=Ladder(int)),
            502,
            "retries_exhausted",
            None,
        ),
    ],
    ids=lambda value: "" if isinstance(value, Agent) else None,
)
async def test_a_failed_run_gets_the_right_status(app, http, agent, status, code, retry_after):
    route(app, agent)
    response = await http.post("/ask")
    assert problem_in(response) == (status, code)
    assert response.headers.get("retry-after") == retry_after
    assert "secret" not in response.text
    assert "API_KEY" not in response.text


async def test_error_text_is_redacted_when_it_is_shown(app, http):
    route(app, calling(UnfixableError("postgres://app:hunter2@db/x is down")), show="errors")
    error = (await http.post("/ask")).json()["error"]
    assert "is down" in error
    assert "hunter2" not in error


async def test_the_calls_that_await_approval_are_listed(app, http):
    route(app, calling(needs_approval=True), show="arguments")
    assert (await http.post("/ask")).json()["pending"] == [
        {"id": "c1", "name": "work", "arguments": {"note": "secret"}}
    ]


async def test_a_dump_that_is_not_a_history_is_a_422(app, http):
    add_exception_handlers(app)
    app.post("/load")(lambda: load_messages("[1]"))
    assert problem_in(await http.post("/load")) == (422, "invalid_history")


@pytest.fixture(params=["with handlers", "without"])
def stream(request, app):
    if request.param != "without":
        add_exception_handlers(app)

    def add(events):
        @app.post("/chat")
        async def chat():
            return RunResponse(events())

    return add


@pytest.mark.parametrize("stored", [True, False])
async def test_a_busy_conversation_is_a_409_and_the_first_run_goes_on(http, stream, store, stored):
    gate = Gate()
    agent = Agent(ScriptedModel(lambda _: gate.wait()))
    kept = agent.conversation()
    stream(lambda: (agent.conversation(id="a", store=store) if stored else kept).stream("Hello"))

    first = asyncio.create_task(http.post("/chat"))
    await gate.reached.wait()
    second = await http.post("/chat")
    gate.opened.set()

    assert problem_in(second) == (409, "conversation_busy")
    assert ("retry-after" in second.headers) == stored
    assert events_of((await first).text)[-1]["result"]["text"] == "done"


@pytest.mark.parametrize("approvals", [None, {"no such call": True}])
async def test_a_stream_with_nothing_to_resume_is_a_422(http, stream, store, approvals):
    conversation = Agent(ScriptedModel(["Hi."])).conversation(id="a", store=store)
    if approvals:
        await conversation.run("Hello")
    stream(lambda: conversation.stream(approvals=approvals))
    assert problem_in(await http.post("/chat")) == (422, "cannot_resume")


async def test_a_stream_whose_store_is_broken_is_a_503(http, stream, tmp_path):
    (tmp_path / "secret.db").write_text("not a database" * 100)
    async with SQLiteStore(tmp_path / "secret.db") as store:
        stream(lambda: Agent(ScriptedModel([])).conversation(id="a", store=store).stream("Hello"))
        response = await http.post("/chat")
    assert problem_in(response) == (503, "store_error")
    assert "secret" not in response.text


async def test_the_apps_own_handler_is_kept_and_sees_a_streams_refusal(app, http, store):
    app.add_exception_handler(ConversationBusy, lambda request, error: Response(status_code=423))
    add_exception_handlers(app)
    conversation = Agent(ScriptedModel([])).conversation(id="a", store=store)
    app.post("/chat")(lambda: RunResponse(conversation.stream("Hello")))
    async with store.lease("a"):
        assert (await http.post("/chat")).status_code == 423
